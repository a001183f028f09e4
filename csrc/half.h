// Scalar conversions between float32 and the two 16-bit formats. All round to nearest, ties to even.
#pragma once

#include <cstdint>

namespace forerun {

static inline uint32_t float_bits(float value) { return __builtin_bit_cast(uint32_t, value); }
static inline float bits_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }

constexpr float kLargestF16 = 65504;

// Compared as integers, a NaN wins.
static inline float largest_magnitude(const float* values, int count) {
  int32_t largest = 0;
  for (int i = 0; i < count; ++i) {
    const int32_t magnitude = int32_t(float_bits(values[i]) & 0x7fffffff);
    largest = magnitude > largest ? magnitude : largest;
  }
  return bits_float(largest);
}

static inline float from_bf16(uint16_t bits) { return bits_float(uint32_t{bits} << 16); }

static inline uint16_t to_bf16(float value) {
  const uint32_t bits = float_bits(value);
  if (value != value) return 0x7fc0;
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

static inline float from_f16(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000u} << 16, magnitude = bits & 0x7fff;
  if (magnitude < 0x400) return bits_float(sign | float_bits(magnitude * 0x1p-24f));
  const uint32_t rebias = magnitude >= 0x7c00 ? 224 : 112;
  return bits_float(sign | ((magnitude << 13) + (rebias << 23)));
}

static inline uint16_t to_f16(float value) {
  const uint32_t sign = (float_bits(value) >> 16) & 0x8000, magnitude = float_bits(value) & 0x7fffffff;
  if (magnitude > 0x7f800000) return sign | 0x7e00;
  if (magnitude >= 0x47800000) return sign | 0x7c00;
  // Next to 0.5 a float's last place is 2^-24, the step of a subnormal half, so the addition does the rounding.
  if (magnitude < 0x38800000) return sign | (float_bits(bits_float(magnitude) + 0.5f) - float_bits(0.5f));
  return sign | ((magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13);
}

}  // namespace forerun
