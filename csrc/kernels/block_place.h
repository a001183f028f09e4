// Where one channel's part of a block lies in a packed matrix.
#pragma once

#include <cstring>

#include "../formats/traits.h"

namespace forerun {

struct BlockPlace {
  uint8_t* weights;
  size_t plane_stride;
  uint8_t *scales, *super_scales;  // of this block and its superblock
  size_t lane;                     // the channel, within its panel
};

// A block interleaves its channels' bytes, `Unit` at a time. This finds the unit that starts at a channel's byte `at`.
template <Format F, size_t Unit>
static inline uint8_t* unit_at(const BlockPlace& place, size_t at) {
  constexpr size_t slice = slice_bytes(F);
  const size_t in_group = place.lane * Unit;
  const size_t group = at * kPanel;
  return place.weights + (in_group / slice + group / slice) * place.plane_stride + in_group % slice + group % slice;
}

template <Format F, size_t Unit>
static inline void scatter(const void* bytes, const BlockPlace& place) {
  for (size_t at = 0; at < block_bytes(F) / kPanel; at += Unit)
    std::memcpy(unit_at<F, Unit>(place, at), (const uint8_t*)bytes + at, Unit);
}

template <Format F, size_t Unit>
static inline void gather(const BlockPlace& place, void* bytes) {
  for (size_t at = 0; at < block_bytes(F) / kPanel; at += Unit)
    std::memcpy((uint8_t*)bytes + at, unit_at<F, Unit>(place, at), Unit);
}

}  // namespace forerun
