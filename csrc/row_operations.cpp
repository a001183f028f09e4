// Operations that treat each row by itself.
#include <algorithm>
#include <cmath>

#include "elementary.h"
#include "pass.h"

namespace forerun {

static void normalise(const float* x, int width, const float* weight, float epsilon, float* y) {
  float sums[kBlock] = {};
  int at = 0;
  for (; at + kBlock <= width; at += kBlock)
    for (int lane = 0; lane < kBlock; ++lane) sums[lane] += x[at + lane] * x[at + lane];
  for (int lane = 0; at + lane < width; ++lane) sums[lane] += x[at + lane] * x[at + lane];
  for (int half = kBlock / 2; half > 0; half /= 2)
    for (int lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
  const float scale = 1 / std::sqrt(sums[0] / width + epsilon);
  for (at = 0; at < width; ++at) y[at] = x[at] * scale * weight[at];
}

// The extra line keeps the rows of a tile out of each other's cache sets.
static size_t stride_for(int width) { return round_up(width, kBlock) + kLine / sizeof(float); }

size_t floats_for(const std::vector<int>& widths, int rows) {
  size_t total = 0;
  for (int width : widths) total += rows * stride_for(width);
  return total;
}

void lay_out_buffers(Pass& pass, const std::vector<int>& widths, float* memory) {
  pass.buffers.reserve(widths.size());
  for (int width : widths) {
    const Buffer& buffer = pass.buffers.emplace_back(Buffer{memory, width, stride_for(width)});
    memory += pass.rows * buffer.stride;
    for (int row = 0; row < pass.rows; ++row)
      std::fill(buffer.row(row) + width, buffer.row(row) + round_up(width, kBlock), 0.f);
  }
}

void embed(Pass& pass, const Matrix& table, float scale, const Buffer& out) {
  pass.for_each_row([&](int row) {
    float* y = out.row(row);
    table.unpack(pass.batch.rows[row].token, y);
    for (int at = 0; at < out.width; ++at) y[at] *= scale;
  });
}

void rms_norm(Pass& pass, const Buffer& in, const std::vector<float>& weight, float epsilon, const Buffer& out) {
  pass.for_each_row([&](int row) { normalise(in.row(row), in.width, weight.data(), epsilon, out.row(row)); });
}

void norm_heads(Pass& pass, const Buffer& heads, const std::vector<float>& weight, float epsilon, int head_dim) {
  pass.for_each_row([&](int row) {
    for (size_t at = 0; at < weight.size(); at += head_dim)
      normalise(heads.row(row) + at, head_dim, &weight[at], epsilon, heads.row(row) + at);
  });
}

void add_bias(Pass& pass, const std::vector<float>& bias, const Buffer& total) {
  add(pass, {const_cast<float*>(bias.data()), total.width, 0}, total);
}

void add(Pass& pass, const Buffer& in, const Buffer& total) {
  pass.for_each_row([&](int row) {
    const float* x = in.row(row);
    float* y = total.row(row);
    for (int at = 0; at < in.width; ++at) y[at] += x[at];
  });
}

void gate(Pass& pass, const Buffer& gate_and_up, Activation activation, const Buffer& out) {
  pass.for_each_row([&](int row) {
    pass.kernels.gate(activation, gate_and_up.row(row), gate_and_up.row(row) + out.width, out.width, out.row(row));
  });
}

void add_turns(Pass& pass, const Rotation& rotation) {
  const std::vector<float>& frequencies = rotation.frequencies;
  const size_t pairs = frequencies.size();
  pass.turns.emplace_back(pass.rows * 2 * pairs);
  pass.for_each_row([&](int row) {
    float* turns = pass.turns.back().data() + row * 2 * pairs;
    for (size_t pair = 0; pair < pairs; ++pair) {
      // The angle is rounded to float32, as it was when the model was trained.
      const Turn turn = cosine_and_sine(float(pass.batch.rows[row].position()) * frequencies[pair]);
      turns[pair] = float(turn.cosine) * rotation.scale;
      turns[pairs + pair] = float(turn.sine) * rotation.scale;
    }
  });
}

void rotate(Pass& pass, const Buffer& heads, int count, int head_dim, int rotation, int pairs) {
  pass.for_each_row([&](int row) {
    const float *cosines = pass.turns[rotation].data() + size_t(row) * 2 * pairs, *sines = cosines + pairs;
    for (int head = 0; head < count; ++head) {
      float *first = heads.row(row) + head * head_dim, *second = first + pairs;
      for (int pair = 0; pair < pairs; ++pair) {
        const float a = first[pair], b = second[pair];
        first[pair] = a * cosines[pair] - b * sines[pair];
        second[pair] = b * cosines[pair] + a * sines[pair];
      }
    }
  });
}

void keep_outputs(Pass& pass, const std::vector<int>& buffers) {
  pass.rows = int(pass.batch.outputs.size());
  pass.narrowed = true;
  for (int index : buffers) {
    const Buffer& buffer = pass.buffers[index];
    for (int row = 0; row < pass.rows; ++row)
      if (const int from = pass.batch.outputs[row]; from != row)
        std::copy_n(buffer.row(from), buffer.width, buffer.row(row));
  }
}

}  // namespace forerun
