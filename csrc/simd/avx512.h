// AVX-512 with VNNI.
#pragma once

#include <immintrin.h>

#include "../layout.h"

namespace forerun::avx512 {

#include "avx512_floats.h"

constexpr int kByteTileRows = 12;  // 24 integer sums; the float ones are touched once a block and may spill

// VNNI multiplies unsigned by signed bytes, so weights are raised by 128.
struct ByteDot : BasicDot {
  static constexpr int kSignedBias = 128;
  static Ints prepare(Ints weights) { return (Ints)((Words)weights ^ 0x80808080u); }
  static Ints add(Ints sums, Ints weights, Ints inputs) {
    // GCC copies the sums around the intrinsic.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
  }
};

#include "whole_dots.h"

}  // namespace forerun::avx512
