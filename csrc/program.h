// A model as a list of operations over numbered buffers. Each is checked when added, so that a pass cannot go wrong.
#pragma once

#include <functional>
#include <optional>

#include "pass.h"
#include "require.h"

namespace forerun {

struct Logits {
  std::unique_ptr<float[]> values;
  size_t rows, width;                    // the width is whole panels
  std::unique_ptr<float[]> states = {};  // [taps][rows of the pass][width of the residual stream]
};

// Which of a program runs. The residual stream is the buffer that the embeddings go to.
struct Route {
  std::vector<int> stages;        // rising; none means all
  std::span<const float> states;  // the residual stream of each row at the start, if stage 0 is left out
  std::vector<int> taps;          // the stages after which the residual stream is read, rising
};

class Program {
 public:
  Program(std::shared_ptr<Pool> pool, std::shared_ptr<KvStore> store);

  // Begins the next stage, and returns its number. A route takes or leaves a stage's operations together.
  int stage();
  int buffer(int width);
  int rotation(std::vector<float> frequencies, float scale);
  void embed(const Matrix& table, float scale, int out);
  void rms_norm(int in, std::vector<float> weight, float epsilon, int out);
  void norm_heads(int buffer, std::vector<float> weight, float epsilon);
  // The matrices' channels follow each other in `out`. All but the last must be whole panels.
  void multiply(std::vector<Matrix> matrices, int in, int out);
  void add_bias(std::vector<float> bias, int total);
  void add(int in, int total);
  void gate(int gate_and_up, Activation activation, int out);
  void rotate(int buffer, int heads, int rotation);
  void attend(int qkv, int layer, int heads, float scale, float cap, int window, int out);
  // From here on, only the rows that need logits are computed, and only these buffers keep their contents.
  void keep_outputs(std::vector<int> buffers);
  void head(const Matrix& matrix, int in, float cap);

  // `poll` is called between operations, and may throw to abandon the pass. Committed slots are never written.
  // If `wanted` is not empty it marks tokens, and panels of the head that hold none give minus infinity.
  Logits run(const std::vector<Segment>& segments, std::span<const bool> wanted, const std::function<void()>& poll,
             const Route& route = {});
  int state_width() const { return width(residual_); }

 private:
  int width(int buffer) const;
  std::vector<int> checked_stages(const Route& route, size_t rows) const;
  void append(std::function<void(Pass&)> operation);

  std::shared_ptr<Pool> pool_;
  std::shared_ptr<KvStore> store_;
  std::vector<Rotation> rotations_;
  std::vector<int> widths_;
  std::vector<std::vector<std::function<void(Pass&)>>> stages_{1};
  int residual_ = -1, narrowing_stage_ = 0;
  int vocabulary_ = kLargestSize;
  bool narrowed_ = false;
  std::optional<Matrix> head_;  // once set, the program is complete and no longer changes
  int head_input_ = 0;
  float logit_cap_ = 0;
  Scratch activations_, scratch_;
};

}  // namespace forerun
