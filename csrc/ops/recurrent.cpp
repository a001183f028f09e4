// Prefill, trees and replay all take the same steps, one token at a time. Chunked algebra would round differently.
#include "recurrent.h"

#include <algorithm>

namespace forerun::ops {
namespace {

float* block_in(const Pass& pass, const std::vector<int32_t>& pages, size_t first_float) {
  const size_t page_floats = pass.store->page_bytes() / sizeof(float);
  return (float*)pass.store->page(pages[first_float / page_floats]) + first_float % page_floats;
}

// Runs task(walk, node, row) for each row of the pass.
template <class Task>
void for_each_node(Pass& pass, const Task& task) {
  pass.for_each_row([&](int row) {
    const auto ends_later = [&](const Walk& walk) { return walk.row_of(walk.nodes() - 1) >= row; };
    const Walk& walk = *std::find_if(pass.walks.begin(), pass.walks.end(), ends_later);
    task(walk, walk.nodes() - 1 - (walk.row_of(walk.nodes() - 1) - row), row);
  });
}

// A convolution's input, `lag` tokens before a node. Null stands for zeros.
const float* earlier_input(const Pass& pass, const Walk& walk, const StateSlot& slot, const Buffer& in, int node,
                           int lag) {
  const Recurrence& recurrence = walk.recurrence;
  for (; node >= 0 && lag > 0; --lag) node = recurrence.parents[node];
  if (node < 0) return recurrence.source.empty() ? nullptr : block_in(pass, recurrence.source, slot.blocks[lag]);
  const int row = walk.row_of(node);
  return row >= 0 ? in.row(row) : recurrence.replayed[node].data() + slot.log_offset;
}

void copy_or_clear(const float* from, int count, float* to) {
  if (from)
    std::copy_n(from, count, to);
  else
    std::fill_n(to, count, 0.f);
}

// What one node gives a scan. A log row has them in this order.
struct ScanRow {
  const float *keys, *values, *decays, *rates;
};

ScanRow scan_row(const Walk& walk, const StateSlot& slot, const ScanInputs& in, int node) {
  if (const int row = walk.row_of(node); row >= 0)
    return {in.keys.row(row), in.values.row(row), in.decays.row(row), in.rates.row(row)};
  const float* keys = walk.recurrence.replayed[node].data() + slot.log_offset;
  const float* decays = keys + in.keys.width + in.values.width;
  return {keys, keys + in.keys.width, decays, decays + in.decays.width};
}

}  // namespace

void conv(Pass& pass, const Convolution& convolution, const StateSlot& slot, const Buffer& in, const Buffer& out) {
  const int channels = in.width;
  for_each_node(pass, [&](const Walk& walk, int node, int row) {
    if (float* log = walk.log_row(node)) std::copy_n(in.row(row), channels, log + slot.log_offset);
    float* sums = out.row(row);
    std::fill_n(sums, out.width, 0.f);
    for (int tap = 0; tap < convolution.taps; ++tap) {
      const float* input =
          earlier_input(pass, walk, slot, in, node, (convolution.taps - 1 - tap) * convolution.dilation);
      if (convolution.weights.empty()) {
        copy_or_clear(input, channels, sums + size_t(tap) * channels);
      } else if (input) {
        const float* weights = &convolution.weights[size_t(tap) * channels];
        for (int at = 0; at < channels; ++at) sums[at] += weights[at] * input[at];
      }
    }
  });
  for (const Walk& walk : pass.walks) {
    const Recurrence& recurrence = walk.recurrence;
    for (size_t lag = 0; recurrence.saved >= 0 && lag < slot.blocks.size(); ++lag)
      copy_or_clear(earlier_input(pass, walk, slot, in, recurrence.saved, int(lag)), channels,
                    block_in(pass, recurrence.destination, slot.blocks[lag]));
  }
}

void scan(Pass& pass, const Scan& scan, const StateSlot& slot, const ScanInputs& in, const Buffer& out) {
  for_each_node(pass, [&](const Walk& walk, int node, int row) {
    float* log = walk.log_row(node);
    if (!log) return;
    log += slot.log_offset;
    for (const Buffer* part : {&in.keys, &in.values, &in.decays, &in.rates})
      log = std::copy_n(part->row(row), part->width, log);
  });

  const int key_dim = in.keys.width / scan.key_heads, value_dim = in.values.width / scan.heads;
  const int strips = int(slot.blocks.size()), strips_in_a_head = strips / scan.heads;
  const size_t strip_floats = size_t(key_dim) * kPanel;
  int states = 0;
  for (const Walk& walk : pass.walks) states = std::max(states, walk.scratch_states);
  const size_t room = (states + 1) * strip_floats;  // the last is the zeros that a text starts from
  float* all_scratch = pass.pool.scratch.floats(room * pass.pool.threads());

  // A strip stays in the first-level cache while the whole tree walks over it.
  pass.pool.run(int(pass.walks.size()) * strips, [&](int task, int thread) {
    const Walk& walk = pass.walks[task / strips];
    const Recurrence& recurrence = walk.recurrence;
    const int strip = task % strips, head = strip / strips_in_a_head, first_value = strip % strips_in_a_head * kPanel;
    const int key_head = scan.is_tiled ? head % scan.key_heads : head / (scan.heads / scan.key_heads);
    const int key_column = key_head * key_dim, value_column = head * value_dim + first_value;
    float *scratch = all_scratch + room * thread, *source = scratch + states * strip_floats;
    if (recurrence.source.empty())
      std::fill_n(source, strip_floats, 0.f);
    else
      source = block_in(pass, recurrence.source, slot.blocks[strip]);
    const auto state_at = [&](int place) -> float* {
      if (place == Walk::kDestination) return block_in(pass, recurrence.destination, slot.blocks[strip]);
      return place == Walk::kNowhere ? nullptr : place == Walk::kSource ? source : scratch + place * strip_floats;
    };
    for (const Walk::Step& step : walk.steps) {
      const ScanRow given = scan_row(walk, slot, in, step.node);
      const int row = walk.row_of(step.node);
      pass.kernels.scan_step({.before = state_at(step.from),
                              .after = state_at(step.to),
                              .query = row >= 0 ? in.queries.row(row) + key_column : nullptr,
                              .key = given.keys + key_column,
                              .value = given.values + value_column,
                              .out = row >= 0 ? out.row(row) + value_column : nullptr,
                              .decay = given.decays[head],
                              .rate = given.rates[head],
                              .key_dim = key_dim,
                              .width = std::min(kPanel, value_dim - first_value),
                              .is_delta = scan.is_delta});
    }
  });
}

}  // namespace forerun::ops
