// The state of one pass through a program, and the operations that it can run.
#pragma once

#include <memory>
#include <vector>

#include "batch.h"
#include "matrix.h"
#include "pool.h"

namespace forerun {

// Activations, one row for each row of the pass. Rows are padded with zeros to whole blocks.
struct Buffer {
  float* data;
  int width;
  size_t stride;

  float* row(int index) const { return data + index * stride; }
};

// Memory that is kept from pass to pass and grows when it must.
class Scratch {
 public:
  float* floats(size_t count) {
    if (!arena_ || arena_->size() < count * sizeof(float)) {
      arena_.reset();
      arena_ = std::make_unique<Arena>(2 * count * sizeof(float));
    }
    return (float*)arena_->data();
  }

 private:
  std::unique_ptr<Arena> arena_;
};

struct Rotation {
  std::vector<float> frequencies;  // one for each pair of dimensions that turns
  float scale;
};

struct Scoring {
  float scale, cap;
  int window;
};

struct Pass {
  const Kernels& kernels;
  Pool& pool;
  KvStore& store;
  Scratch& scratch;  // free for each operation to overwrite
  const Batch& batch;
  int rows;                      // falls to the number of outputs at `keep_outputs`
  bool keeps_every_row = false;  // until the head
  bool narrowed = false;
  std::vector<Buffer> buffers = {};
  std::vector<std::vector<float>> turns = {};  // for each rotation and row, the cosines and then the sines

  template <class Task>
  void for_each_row(const Task& task) {
    // Below this, handing rows to another core costs more than the work.
    constexpr int kParallelRows = 4;
    if (rows >= kParallelRows) return pool.run(rows, [&](int row, int) { task(row); });
    for (int row = 0; row < rows; ++row) task(row);
  }
};

size_t floats_for(const std::vector<int>& widths, int rows);
void lay_out_buffers(Pass& pass, const std::vector<int>& widths, float* memory);
void embed(Pass& pass, const Matrix& table, float scale, const Buffer& out);
void rms_norm(Pass& pass, const Buffer& in, const std::vector<float>& weight, float epsilon, const Buffer& out);
void add(Pass& pass, const Buffer& in, const Buffer& total);
void add_bias(Pass& pass, const std::vector<float>& bias, const Buffer& total);
// In place, on as many heads as `weight` covers.
void norm_heads(Pass& pass, const Buffer& heads, const std::vector<float>& weight, float epsilon, int head_dim);
void gate(Pass& pass, const Buffer& gate_and_up, Activation activation, const Buffer& out);
void add_turns(Pass& pass, const Rotation& rotation);
void rotate(Pass& pass, const Buffer& heads, int count, int head_dim, int rotation, int pairs);
void keep_outputs(Pass& pass, const std::vector<int>& buffers);
// `panels` lists the panels to compute; null means all.
void multiply(Pass& pass, const Matrix& matrix, const Buffer& in, const Buffer& out,
              const std::vector<int32_t>* panels = nullptr);
// `qkv` holds the query heads, then the key heads, then the value heads.
void attend(Pass& pass, const Buffer& qkv, int layer, int heads, const Scoring& scoring, const Buffer& out);

}  // namespace forerun
