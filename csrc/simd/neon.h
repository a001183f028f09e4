// NEON with the dot product extension: 32 registers of 4 lanes.
#pragma once

#include <arm_neon.h>

#include "../layout.h"

namespace forerun::neon {

constexpr int kLanes = 4;
#include "vectors.h"

constexpr int kTileVectors = 4;
constexpr int kFloatTileRows = 6;  // 24 sums, 4 weights, inputs and the bf16 mask
constexpr int kByteTileRows = 4;   // 16 integer sums, leaving room for weights and most float sums

FORERUN_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
FORERUN_INLINE void add_product(Floats& sum, Floats a, Floats b) { sum = fma(a, b, sum); }
FORERUN_INLINE Words upper_halves(Words pairs) { return pairs & 0xffff0000u; }
FORERUN_INLINE Floats load_halves(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
FORERUN_INLINE Words load_shorts(const void* from) { return vmovl_u16(load<uint16x4_t>(from)); }
FORERUN_INLINE void store_halves(void* to, Floats values) { store(to, vcvt_f16_f32(values)); }

struct ByteDot {
  static constexpr int kBias = 0;
  static Ints prepare(Ints weights) { return weights; }
  static Ints begin(int32_t offset) { return splat(offset); }
  static Ints add(Ints sums, Ints weights, Ints inputs) {
    return vdotq_s32(sums, (int8x16_t)weights, (int8x16_t)inputs);
  }
  static Ints end(Ints sums, int32_t) { return sums; }
};

using NibbleDot = ByteDot;
using LevelDot = ByteDot;

}  // namespace forerun::neon
