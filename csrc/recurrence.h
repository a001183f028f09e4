// One sequence's way through the recurrent layers of a pass. Each node starts from its parent's state.
#pragma once

#include <span>
#include <vector>

#include "batch.h"

namespace forerun {

// A state is kept for one point of the text only. Nodes between it and the new rows are replayed from their log rows,
// which hold what they gave each recurrent layer.
struct Recurrence {
  std::vector<int32_t> source;                   // the pages of the state to start from; none stands for zeros
  std::vector<std::span<const float>> replayed;  // the log rows of the first nodes
  std::vector<int32_t> parents;                  // of those, and then of the segment's rows; -1 is the source
  std::span<float> log;                          // to be filled in, for the segment's last rows
  int saved = -1;                                // the node whose state is written,
  std::vector<int32_t> destination = {};         // and the pages for it
};

// What the recurrent layers of a graph keep of a sequence.
struct StateSize {
  int pages = 0;
  size_t log_width = 0;  // floats in a log row
};

// A recurrence, checked and put in an order that needs few states at once.
class Walk {
 public:
  // Where a step finds or leaves a state. From 0 up, it is one of the scratch states.
  static constexpr int kSource = -1, kDestination = -2, kNowhere = -3;
  struct Step {
    int node, from, to;
  };

  // `recurrence` must outlive it.
  Walk(const Recurrence& recurrence, int first_row, int rows, const StateSize& size, const KvStore& store);

  // A node's row of the pass, or -1 if it is replayed.
  int row_of(int node) const { return node < replayed_ ? -1 : first_row_ + node - replayed_; }
  // Where to log a new node, or null.
  float* log_row(int node) const;
  int nodes() const { return int(recurrence.parents.size()); }

  const Recurrence& recurrence;
  std::vector<Step> steps;  // without the replayed nodes that lead nowhere
  int scratch_states = 0;

 private:
  void order_steps();

  const int first_row_, replayed_;
  const size_t log_width_;
};

}  // namespace forerun
