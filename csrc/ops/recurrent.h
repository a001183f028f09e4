// Layers whose state does not grow with the text.
#pragma once

#include "ops.h"

namespace forerun {

// Where a layer keeps its part of a sequence's state and of a log row.
struct StateSlot {
  std::vector<size_t> blocks;  // each one's first float, counting through the state's pages. None crosses a page.
  size_t log_offset;
};

// Causal, and each channel by itself. It has a block of state for each earlier token that it reads, the latest first.
struct Convolution {
  int taps, dilation;
  std::vector<float> weights;  // [tap][channel], the earliest tap first. With none, the taps are given side by side.
};

// For each head: state = decay * state + key * update, and the output is query * state. The update is rate * value,
// where the delta rule first takes from the value what the decayed state already gives for the key.
// It has a block of state for each 32 value dimensions of each head.
struct Scan {
  int heads, key_heads;
  bool is_delta;
  bool is_tiled;  // heads take the key heads in turn, and not in runs
};

struct ScanInputs {
  Buffer queries, keys, values, decays, rates;
};

namespace ops {

// `out` must not overlap the inputs.
void conv(Pass& pass, const Convolution& convolution, const StateSlot& slot, const Buffer& in, const Buffer& out);
void scan(Pass& pass, const Scan& scan, const StateSlot& slot, const ScanInputs& in, const Buffer& out);

}  // namespace ops
}  // namespace forerun
