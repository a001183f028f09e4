#include "program.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "dispatch.h"
#include "require.h"

namespace forerun {

Program::Program(std::shared_ptr<Pool> pool, std::shared_ptr<KvStore> store)
    : pool_(std::move(pool)), store_(std::move(store)) {
  require(pool_ && store_, "a program needs a pool and a store");
}

int Program::width(int buffer) const {
  require(buffer >= 0 && size_t(buffer) < widths_.size(), "there is no such buffer");
  return widths_[buffer];
}

void Program::append(std::function<void(Pass&)> operation) {
  require(!head_, "the program is complete");
  stages_.back().push_back(std::move(operation));
}

int Program::stage() {
  require(!head_, "the program is complete");
  stages_.emplace_back();
  return int(stages_.size()) - 1;
}

int Program::buffer(int width) {
  require(!head_, "the program is complete");
  widths_.push_back(checked_size(width, "a buffer is too narrow or too wide"));
  return int(widths_.size()) - 1;
}

int Program::rotation(std::vector<float> frequencies, float scale) {
  require(!head_, "the program is complete");
  require(2 * frequencies.size() <= size_t(store_->shape().head_dim), "there are more frequencies than pairs");
  rotations_.push_back({std::move(frequencies), scale});
  return int(rotations_.size()) - 1;
}

void Program::embed(const Matrix& table, float scale, int out) {
  require(!narrowed_ && width(out) == table.inputs(), "the embeddings do not match their buffer");
  append([=](Pass& pass) { forerun::embed(pass, table, scale, pass.buffers[out]); });
  residual_ = out;
  vocabulary_ = std::min(vocabulary_, table.channels());
}

void Program::rms_norm(int in, std::vector<float> weight, float epsilon, int out) {
  require(width(in) == width(out) && weight.size() == size_t(width(in)), "the norm does not match its buffers");
  append([=](Pass& pass) { forerun::rms_norm(pass, pass.buffers[in], weight, epsilon, pass.buffers[out]); });
}

void Program::norm_heads(int buffer, std::vector<float> weight, float epsilon) {
  const int head_dim = store_->shape().head_dim;
  require(weight.size() % head_dim == 0 && weight.size() <= size_t(width(buffer)), "the norm does not match its heads");
  append([=](Pass& pass) { forerun::norm_heads(pass, pass.buffers[buffer], weight, epsilon, head_dim); });
}

void Program::multiply(std::vector<Matrix> matrices, int in, int out) {
  int64_t channels = 0;
  for (const Matrix& matrix : matrices) {
    require(width(in) == matrix.inputs() && channels % kPanel == 0, "the matrix does not match its buffers");
    channels += matrix.channels();
  }
  require(width(out) == channels, "the matrix does not match its buffers");
  append([=](Pass& pass) {
    Buffer part = pass.buffers[out];
    for (const Matrix& matrix : matrices) {
      forerun::multiply(pass, matrix, pass.buffers[in], part);
      part.data += matrix.channels();
    }
  });
}

void Program::add_bias(std::vector<float> bias, int total) {
  require(bias.size() == size_t(width(total)), "the bias does not match its buffer");
  append([=](Pass& pass) { forerun::add_bias(pass, bias, pass.buffers[total]); });
}

void Program::add(int in, int total) {
  require(width(in) == width(total), "the buffers of a sum differ in width");
  append([=](Pass& pass) { forerun::add(pass, pass.buffers[in], pass.buffers[total]); });
}

void Program::gate(int gate_and_up, Activation activation, int out) {
  require(width(gate_and_up) == 2 * width(out), "the gate's input must be twice as wide as its output");
  append([=](Pass& pass) { forerun::gate(pass, pass.buffers[gate_and_up], activation, pass.buffers[out]); });
}

void Program::rotate(int buffer, int heads, int rotation) {
  require(rotation >= 0 && size_t(rotation) < rotations_.size(), "there is no such rotation");
  const int pairs = int(rotations_[rotation].frequencies.size());
  const int head_dim = store_->shape().head_dim;
  require(!narrowed_ && heads >= 0 && heads <= width(buffer) / head_dim, "the heads do not fit their buffer");
  append([=](Pass& pass) { forerun::rotate(pass, pass.buffers[buffer], heads, head_dim, rotation, pairs); });
}

void Program::attend(int qkv, int layer, int heads, float scale, float cap, int window, int out) {
  require(window >= 0, "the window is negative");
  const KvShape& shape = store_->shape();
  require(!narrowed_, "attention needs every row");
  require(layer >= 0 && layer < shape.layers, "the layer is outside the cache");
  require(heads >= 1 && heads <= 4096 && heads % shape.heads == 0, "query heads must be a multiple of key heads");
  require(width(qkv) == (heads + 2 * shape.heads) * shape.head_dim && width(out) == heads * shape.head_dim,
          "the heads do not match their buffers");
  append([=](Pass& pass) {
    forerun::attend(pass, pass.buffers[qkv], layer, heads, {scale, cap, window}, pass.buffers[out]);
  });
}

void Program::keep_outputs(std::vector<int> buffers) {
  require(!narrowed_, "the outputs are already chosen");
  for (int buffer : buffers) width(buffer);
  append([=](Pass& pass) {
    if (!pass.keeps_every_row) forerun::keep_outputs(pass, buffers);
  });
  narrowed_ = true;
  narrowing_stage_ = int(stages_.size()) - 1;
}

void Program::head(const Matrix& matrix, int in, float cap) {
  require(!head_ && narrowed_, "the head comes once, after keep_outputs");
  require(width(in) == matrix.inputs(), "the head does not match its buffer");
  head_ = matrix;
  head_input_ = in;
  logit_cap_ = cap;
}

static std::vector<int32_t> panels_holding(std::span<const bool> wanted) {
  std::vector<int32_t> panels;
  for (size_t first = 0; first < wanted.size(); first += kPanel) {
    constexpr bool none[kPanel] = {};
    if (std::memcmp(&wanted[first], none, std::min<size_t>(kPanel, wanted.size() - first)) != 0)
      panels.push_back(int32_t(first / kPanel));
  }
  return panels;
}

std::vector<int> Program::checked_stages(const Route& route, size_t rows) const {
  std::vector<int> stages = route.stages;
  if (stages.empty()) {
    stages.resize(stages_.size());
    std::iota(stages.begin(), stages.end(), 0);
  }
  const auto rise = [](const std::vector<int>& numbers) {
    return std::adjacent_find(numbers.begin(), numbers.end(), std::greater_equal()) == numbers.end();
  };
  require(rise(stages) && stages.front() >= 0 && size_t(stages.back()) < stages_.size(), "the stages are out of order");
  require(rise(route.taps) && std::includes(stages.begin(), stages.end(), route.taps.begin(), route.taps.end()),
          "a tap must follow a stage that runs");
  require(route.states.size() == (stages.front() > 0 ? rows * state_width() : 0), "the states do not match the rows");
  return stages;
}

Logits Program::run(const std::vector<Segment>& segments, std::span<const bool> wanted,
                    const std::function<void()>& poll, const Route& route) {
  require(head_.has_value(), "the program has no head");
  require(wanted.empty() || wanted.size() == size_t(head_->channels()), "the mask does not match the vocabulary");
  const Batch batch(segments, *store_);
  for (const Row& row : batch.rows) require(row.token >= 0 && row.token < vocabulary_, "a token is out of range");
  const std::vector<int> stages = checked_stages(route, batch.rows.size());
  const std::vector<int32_t> panels = panels_holding(wanted);
  Logits logits{nullptr, batch.outputs.size(), size_t(head_->panels()) * kPanel};
  logits.values.reset(new float[logits.rows * logits.width]);
  if (!wanted.empty()) std::fill_n(logits.values.get(), logits.rows * logits.width, -INFINITY);
  if (!route.taps.empty()) logits.states.reset(new float[route.taps.size() * batch.rows.size() * state_width()]);

  const std::lock_guard lock(pool_->turn);
  Pass pass{active_kernels(), *pool_, *store_, scratch_, batch, int(batch.rows.size())};
  lay_out_buffers(pass, widths_, activations_.floats(floats_for(widths_, pass.rows)));
  for (const Rotation& rotation : rotations_) add_turns(pass, rotation);
  pass.keeps_every_row = !route.taps.empty() && route.taps.back() >= narrowing_stage_;
  for (int row = 0; row < pass.rows && !route.states.empty(); ++row)
    std::copy_n(&route.states[size_t(row) * state_width()], state_width(), pass.buffers[residual_].row(row));
  float* tapped = logits.states.get();
  for (int stage : stages) {
    for (const auto& operation : stages_[stage]) {
      if (pass.rows == 0) break;
      operation(pass);
      if (poll) poll();
    }
    if (std::binary_search(route.taps.begin(), route.taps.end(), stage))
      for (int row = 0; row < pass.rows; ++row)
        tapped = std::copy_n(pass.buffers[residual_].row(row), state_width(), tapped);
  }
  if (!pass.narrowed) forerun::keep_outputs(pass, {head_input_});
  if (pass.rows > 0)
    forerun::multiply(pass, *head_, pass.buffers[head_input_], {logits.values.get(), int(logits.width), logits.width},
                      wanted.empty() ? nullptr : &panels);
  if (logit_cap_)
    pass.for_each_row(
        [&](int row) { pass.kernels.soft_cap(&logits.values[row * logits.width], int(logits.width), 1, logit_cap_); });
  return logits;
}

}  // namespace forerun
