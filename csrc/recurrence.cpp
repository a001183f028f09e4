#include "recurrence.h"

#include <algorithm>

namespace forerun {

Walk::Walk(const Recurrence& recurrence, int first_row, int rows, const StateSize& size, const KvStore& store)
    : recurrence(recurrence),
      first_row_(first_row),
      replayed_(int(recurrence.replayed.size())),
      log_width_(size.log_width) {
  require(recurrence.parents.size() == recurrence.replayed.size() + rows, "the parents do not match the nodes");
  for (int node = 0; node < nodes(); ++node)
    require(recurrence.parents[node] >= -1 && recurrence.parents[node] < node, "a parent must come before its child");
  for (std::span<const float> row : recurrence.replayed)
    require(row.size() == log_width_, "a log row does not match the graph");
  require(recurrence.log.size() % log_width_ == 0 && recurrence.log.size() / log_width_ <= size_t(rows),
          "the log does not match the rows");
  require(recurrence.saved >= -1 && recurrence.saved < nodes(), "there is no such node to save");
  const size_t slots = size_t(size.pages) * kPageSlots;
  if (!recurrence.source.empty()) store.check_table(recurrence.source, slots);
  if (recurrence.saved >= 0) store.check_table(recurrence.destination, slots);
  order_steps();
}

float* Walk::log_row(int node) const {
  const size_t from_end = size_t(nodes() - node) * log_width_;
  return from_end <= recurrence.log.size() ? recurrence.log.data() + (recurrence.log.size() - from_end) : nullptr;
}

// Depth first. A node's last child overwrites its state, so a chain needs only one, which stays in the cache.
void Walk::order_steps() {
  std::vector<std::vector<int>> children(nodes() + 1);  // the source's come first; each list falls
  for (int node = nodes() - 1; node >= 0; --node) {
    const bool is_needed = node >= replayed_ || node == recurrence.saved || !children[node + 1].empty();
    if (is_needed) children[recurrence.parents[node] + 1].push_back(node);
  }

  struct Visit {
    int node, from, first_free;
  };
  std::vector<Visit> stack;
  for (int child : children[0]) stack.push_back({child, kSource, 0});
  while (!stack.empty()) {
    const auto [node, from, first_free] = stack.back();
    stack.pop_back();
    const std::vector<int>& next = children[node + 1];
    const int to = node == recurrence.saved ? kDestination : next.empty() ? kNowhere : first_free;
    steps.push_back({node, from, to});
    scratch_states = std::max(scratch_states, to + 1);
    for (int child : next) {
      const bool must_keep_parent = to >= 0 && child != next.front();
      stack.push_back({child, to, first_free + must_keep_parent});
    }
  }
}

}  // namespace forerun
