// A small network as a recorded run of operations. Each one makes a new value, and is checked when it is added.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <tuple>

#include "pass.h"

namespace forerun {

struct Rows {
  std::unique_ptr<float[]> values;
  size_t count, width;
};

class Tape {
 public:
  using Columns = std::tuple<int, int, int>;  // a value, the first column and how many

  Tape(std::shared_ptr<Pool> pool, std::shared_ptr<KvStore> store, Rotation rotation);

  int width(int value) const;
  int input(int width);
  int multiply(const Matrix& matrix, int in);
  // Of each run as long as the weight.
  int rms_norm(int in, std::vector<float> weight, float epsilon);
  int add_bias(int in, std::vector<float> bias);
  int add(int left, int right);
  int times(int left, int right);
  int scale(int in, float factor);
  int silu(int in);
  int gelu(int in);  // exact, where a model's is the approximation by tanh
  int join(std::vector<Columns> parts);
  // Turns the queries and keys, stores keys and values, and attends. With no heads it only stores.
  // If `mutual`, each segment's nodes must be a chain, and they all see each other.
  int attend(int qkv, int layer, int heads, const Scoring& scoring, bool mutual);
  // From here on only the segments' outputs are computed, and no earlier value may be used.
  int keep_outputs(int in);
  void finish(std::vector<int> results);

  // Only a tape that attends or keeps outputs needs segments.
  std::vector<Rows> run(const std::vector<Segment>& segments, const std::vector<std::span<const float>>& inputs);

 private:
  using Operation = std::function<void(Pass&, const Buffer& out)>;

  int append(int64_t width, Operation operation);
  template <class Function>
  int combine(int left, int right, Function function);

  std::shared_ptr<Pool> pool_;
  std::shared_ptr<KvStore> store_;
  Rotation rotation_;
  std::vector<int> widths_, inputs_;
  std::vector<Operation> operations_;  // for each value; an input has none
  std::optional<std::vector<int>> results_;
  int first_usable_ = 0;
  bool attends_ = false;
  Scratch scratch_;
};

}  // namespace forerun
