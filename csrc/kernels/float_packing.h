// The order of a block that the kernel in float_blocks.h reads:
//   f32, f16  [32 inputs][32 channels]
//   bf16      [16 pairs][32 channels][2 inputs]: a shift widens one input and a mask the other
#pragma once

#include <type_traits>

#include "../half.h"
#include "block_place.h"

namespace forerun {

template <Format F>
struct FloatPacking {
  using Element = std::conditional_t<F == Format::f32, float, uint16_t>;
  static constexpr size_t kUnit = F == Format::f16 ? 2 : 4;

  // `count` is below a whole block only at the end of a row.
  static void read(const uint8_t* row, int block, int count, Element (&elements)[kBlock]) {
    const uint8_t* source = row + size_t(block) * sizeof elements;
    if (count == kBlock) return void(std::memcpy(elements, source, sizeof elements));  // at a fixed size, for speed
    std::memset(elements, 0, sizeof elements);
    std::memcpy(elements, source, count * sizeof(Element));
  }

  static void widen(const Element (&elements)[kBlock], float* values) {
    for (int i = 0; i < kBlock; ++i) {
      if constexpr (F == Format::f32) values[i] = elements[i];
      if constexpr (F == Format::f16) values[i] = from_f16(elements[i]);
      if constexpr (F == Format::bf16) values[i] = from_bf16(elements[i]);
    }
  }

  static void pack_stored(const uint8_t* row, int block, int count, const BlockPlace& place) {
    Element elements[kBlock];
    read(row, block, count, elements);
    scatter<F, kUnit>(elements, place);
  }

  static void pack_floats(const float* values, const BlockPlace& place) {
    Element elements[kBlock];
    for (int i = 0; i < kBlock; ++i) {
      if constexpr (F == Format::f32) elements[i] = values[i];
      if constexpr (F == Format::f16) elements[i] = to_f16(values[i]);
      if constexpr (F == Format::bf16) elements[i] = to_bf16(values[i]);
    }
    scatter<F, kUnit>(elements, place);
  }

  static void unpack(const BlockPlace& place, float* values) {
    Element elements[kBlock];
    gather<F, kUnit>(place, elements);
    widen(elements, values);
  }
};

}  // namespace forerun
