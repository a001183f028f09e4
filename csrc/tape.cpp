#include "tape.h"

#include <algorithm>
#include <cmath>

#include "dispatch.h"
#include "require.h"

namespace forerun {

Tape::Tape(std::shared_ptr<Pool> pool, std::shared_ptr<KvStore> store, Rotation rotation)
    : pool_(std::move(pool)), store_(std::move(store)), rotation_(std::move(rotation)) {
  require(pool_ && store_, "a tape needs a pool and a store");
  require(2 * rotation_.frequencies.size() <= size_t(store_->shape().head_dim),
          "there are more frequencies than pairs");
}

int Tape::width(int value) const {
  require(value >= first_usable_ && size_t(value) < widths_.size(), "there is no such value");
  return widths_[value];
}

int Tape::append(int64_t width, Operation operation) {
  require(!results_, "the tape is complete");
  require(width >= 0 && width <= kLargestSize, "a value is too narrow or too wide");
  widths_.push_back(int(width));
  operations_.push_back(std::move(operation));
  return int(widths_.size()) - 1;
}

template <class Function>
int Tape::combine(int left, int right, Function function) {
  require(width(left) == width(right), "the values differ in width");
  return append(width(left), [=](Pass& pass, const Buffer& out) {
    for (int row = 0; row < pass.rows; ++row) {
      const float* x = pass.buffers[left].row(row);
      std::transform(x, x + out.width, pass.buffers[right].row(row), out.row(row), function);
    }
  });
}

static void copy_rows(const Pass& pass, const Buffer& in, const Buffer& out) {
  for (int row = 0; row < pass.rows; ++row) std::copy_n(in.row(row), in.width, out.row(row));
}

int Tape::input(int width) {
  require(first_usable_ == 0, "an input has every row");
  inputs_.push_back(append(checked_size(width, "a value is too narrow or too wide"), nullptr));
  return inputs_.back();
}

int Tape::multiply(const Matrix& matrix, int in) {
  require(width(in) == matrix.inputs(), "the rows do not match the matrix");
  return append(matrix.channels(),
                [=](Pass& pass, const Buffer& out) { forerun::multiply(pass, matrix, pass.buffers[in], out); });
}

int Tape::rms_norm(int in, std::vector<float> weight, float epsilon) {
  const int run = checked_size(weight.size(), "the norm does not match its value");
  require(width(in) % run == 0, "the norm does not match its value");
  return append(width(in), [=](Pass& pass, const Buffer& out) {
    const Buffer& x = pass.buffers[in];
    for (int at = 0; at < out.width; at += run)
      forerun::rms_norm(pass, {x.data + at, run, x.stride}, weight, epsilon, {out.data + at, run, out.stride});
  });
}

int Tape::add_bias(int in, std::vector<float> bias) {
  require(bias.size() == size_t(width(in)), "the bias does not match its value");
  return append(width(in), [=](Pass& pass, const Buffer& out) {
    copy_rows(pass, pass.buffers[in], out);
    forerun::add_bias(pass, bias, out);
  });
}

int Tape::add(int left, int right) { return combine(left, right, std::plus<float>()); }

int Tape::times(int left, int right) { return combine(left, right, std::multiplies<float>()); }

int Tape::scale(int in, float factor) {
  return combine(in, in, [=](float x, float) { return x * factor; });
}

int Tape::silu(int in) {
  return append(width(in), [=, ones = std::vector<float>(width(in), 1)](Pass& pass, const Buffer& out) {
    for (int row = 0; row < pass.rows; ++row)
      pass.kernels.gate(Activation::silu, pass.buffers[in].row(row), ones.data(), out.width, out.row(row));
  });
}

int Tape::gelu(int in) {
  return combine(in, in, [](float x, float) { return x * std::erfc(x * -0.70710678f) / 2; });
}

int Tape::join(std::vector<Columns> parts) {
  int64_t total = 0;
  for (const auto& [value, first, count] : parts) {
    require(first >= 0 && count >= 0 && count <= width(value) - first, "the columns are outside their value");
    total += count;
  }
  return append(total, [=](Pass& pass, Buffer out) {
    for (const auto& [value, first, count] : parts) {
      copy_rows(pass, {pass.buffers[value].data + first, count, pass.buffers[value].stride}, out);
      out.data += count;
    }
  });
}

static Batch seeing_each_other(Batch batch) {
  std::vector<Row>& rows = batch.rows;
  for (size_t at = rows.size(); at-- > 0;) {
    require(rows[at].branch.empty(), "only the nodes of a chain can see each other");
    if (at + 1 < rows.size() && rows[at + 1].pages == rows[at].pages) rows[at].prefix = rows[at + 1].prefix;
  }
  return batch;
}

int Tape::attend(int qkv, int layer, int heads, const Scoring& scoring, bool mutual) {
  const KvShape& shape = store_->shape();
  require(first_usable_ == 0, "attention needs every row");
  require(layer >= 0 && layer < shape.layers, "the layer is outside the cache");
  require(heads >= 0 && heads <= 4096 && heads % shape.heads == 0, "query heads must be a multiple of key heads");
  require(scoring.window >= 0, "the window is negative");
  require(width(qkv) == (heads + 2 * shape.heads) * shape.head_dim, "the heads do not match their value");
  const int turned = join({{qkv, 0, width(qkv)}}), pairs = int(rotation_.frequencies.size());
  attends_ = true;
  return append(heads * shape.head_dim, [=](Pass& pass, const Buffer& out) {
    rotate(pass, pass.buffers[turned], heads + shape.heads, shape.head_dim, 0, pairs);
    if (!mutual) return forerun::attend(pass, pass.buffers[turned], layer, heads, scoring, out);
    const Batch blocks = seeing_each_other(pass.batch);
    Pass own{pass.kernels, pass.pool, pass.store, pass.scratch, blocks, pass.rows};
    forerun::attend(own, pass.buffers[turned], layer, heads, scoring, out);
  });
}

int Tape::keep_outputs(int in) {
  require(first_usable_ == 0, "the outputs are already chosen");
  return first_usable_ = append(width(in), [=](Pass& pass, const Buffer& out) {
           forerun::keep_outputs(pass, {in});
           copy_rows(pass, pass.buffers[in], out);
         });
}

void Tape::finish(std::vector<int> results) {
  require(!results_ && !inputs_.empty(), "a tape is finished once, and has an input");
  for (int value : results) width(value);
  results_ = std::move(results);
}

std::vector<Rows> Tape::run(const std::vector<Segment>& segments, const std::vector<std::span<const float>>& inputs) {
  require(results_.has_value(), "the tape is not finished");
  require(inputs.size() == inputs_.size(), "the inputs do not match the tape");
  const int rows = checked_size(inputs[0].size() / widths_[inputs_[0]], "too few or too many rows");
  for (size_t at = 0; at < inputs.size(); ++at)
    require(inputs[at].size() == size_t(rows) * widths_[inputs_[at]], "the inputs do not match the tape");
  const Batch batch(segments, *store_);
  require(batch.rows.size() == size_t(rows) || !(attends_ || first_usable_), "the segments do not match the inputs");

  const std::lock_guard lock(pool_->turn);
  Pass pass{active_kernels(), *pool_, *store_, scratch_, batch, rows};
  // Not kept from run to run, since a whole prompt may come at once.
  const std::unique_ptr<float[]> values(new float[floats_for(widths_, rows)]);
  lay_out_buffers(pass, widths_, values.get());
  if (attends_) add_turns(pass, rotation_);
  for (size_t at = 0; at < inputs.size(); ++at) {
    const Buffer& own = pass.buffers[inputs_[at]];
    copy_rows(pass, {const_cast<float*>(inputs[at].data()), own.width, size_t(own.width)}, own);
  }
  for (size_t value = 0; value < operations_.size() && pass.rows > 0; ++value)
    if (operations_[value]) operations_[value](pass, pass.buffers[value]);

  std::vector<Rows> results;
  for (int value : *results_) {
    const size_t count = pass.rows, width = widths_[value];
    results.push_back({std::unique_ptr<float[]>(new float[count * width]), count, width});
    copy_rows(pass, pass.buffers[value], {results.back().values.get(), int(width), width});
  }
  return results;
}

}  // namespace forerun
