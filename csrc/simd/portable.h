// Any processor. Without a fused multiply-add in hardware the C library emulates one: slow, but the same bits.
#pragma once

#include "../half.h"
#include "../layout.h"

namespace forerun::portable {

constexpr int kLanes = 4;
#include "vectors.h"

constexpr int kTileVectors = 4;
constexpr int kFloatTileRows = 3;
constexpr int kByteTileRows = 2;

static inline Floats fma(Floats a, Floats b, Floats c) {
  const auto lane = [&](int at) { return __builtin_fmaf(a[at], b[at], c[at]); };
  return Floats{lane(0), lane(1), lane(2), lane(3)};
}

static inline void add_product(Floats& sum, Floats a, Floats b) { sum = fma(a, b, sum); }
static inline Words upper_halves(Words pairs) { return pairs & 0xffff0000u; }

static inline Floats load_halves(const void* from) {
  Floats values{};
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = from_f16(load<uint16_t>((const uint8_t*)from + 2 * lane));
  return values;
}

static inline Words load_shorts(const void* from) {
  using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Shorts>(from), Words);
}

static inline void store_halves(void* to, Floats values) {
  for (int lane = 0; lane < kLanes; ++lane) store((uint8_t*)to + 2 * lane, to_f16(values[lane]));
}

struct ByteDot {
  static constexpr int kBias = 0;
  static Ints prepare(Ints weights) { return weights; }
  static Ints begin(int32_t offset) { return splat(offset); }
  static Ints add(Ints sums, Ints weights, Ints inputs) {
    for (int shift = 0; shift < 32; shift += 8)
      sums += ((Ints)((Words)weights << shift) >> 24) * ((Ints)((Words)inputs << shift) >> 24);
    return sums;
  }
  static Ints end(Ints sums, int32_t) { return sums; }
};

using NibbleDot = ByteDot;
using LevelDot = ByteDot;

}  // namespace forerun::portable
