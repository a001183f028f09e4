// AVX-512 without VNNI, as on Skylake.
#pragma once

#include <immintrin.h>

#include "../layout.h"

namespace forerun::avx512bw {

#include "avx512_floats.h"

constexpr int kByteTileRows = 8;  // 16 integer sums, 2 weights with their magnitudes, an input and temporaries

FORERUN_INLINE Ints byte_pairs(Ints levels, Ints inputs) {
  return (Ints)_mm512_maddubs_epi16((__m512i)levels, (__m512i)inputs);
}
FORERUN_INLINE Ints add_pairs(Ints shorts) { return (Ints)_mm512_madd_epi16((__m512i)shorts, _mm512_set1_epi16(1)); }
FORERUN_INLINE Ints add_shorts(Ints a, Ints b) { return (Ints)_mm512_add_epi16((__m512i)a, (__m512i)b); }
FORERUN_INLINE Ints byte_magnitudes(Ints bytes) { return (Ints)_mm512_abs_epi8((__m512i)bytes); }
FORERUN_INLINE Ints times_signs(Ints bytes, Ints of) {
  return (Ints)_mm512_mask_sub_epi8((__m512i)bytes, _mm512_movepi8_mask((__m512i)of), __m512i{}, (__m512i)bytes);
}
#include "pair_dots.h"

}  // namespace forerun::avx512bw
