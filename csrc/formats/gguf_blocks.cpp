// Reads the blocks of GGUF's quantised types.
#include <cstring>

#include "levels.h"

namespace forerun {
namespace {

// The first 16 weights are the low nibbles of 16 bytes, and the others the high ones.
Levels with_nibbles(const uint8_t* scale, const uint8_t* nibbles) {
  Levels out{};
  std::memcpy(&out.scale, scale, 2);
  for (int i = 0; i < 16; ++i) {
    out.values[i] = nibbles[i] & 15;
    out.values[i + 16] = nibbles[i] >> 4;
  }
  return out;
}

// Twelve bytes hold a 6-bit scale and minimum for eight blocks. The last four borrow the top bits of the first four.
uint16_t scale_and_minimum(const uint8_t* packed, int part) {
  const auto six_bits = [&](int which) {
    const uint8_t* early = packed + 4 * which;
    return part < 4 ? early[part] & 63 : (packed[part + 4] >> 4 * which & 15) | early[part - 4] >> 6 << 4;
  };
  return uint16_t(six_bits(0) | six_bits(1) << 8);
}

// Two blocks of a superblock share 32 bytes of nibbles.
Levels with_minimum(const uint8_t* unit, const uint8_t* nibbles, int part) {
  Levels out{};
  for (int i = 0; i < kBlock; ++i) out.values[i] = nibbles[part / 2 * 32 + i] >> part % 2 * 4 & 15;
  out.scale = scale_and_minimum(unit + 4, part);
  std::memcpy(out.super_scales, unit, 4);
  return out;
}

}  // namespace

Levels read_q8_0(const uint8_t* unit, int) {
  Levels out{};
  std::memcpy(&out.scale, unit, 2);
  std::memcpy(out.values, unit + 2, kBlock);
  return out;
}

Levels read_q4_0(const uint8_t* unit, int) { return with_nibbles(unit, unit + 2); }

Levels read_q5_0(const uint8_t* unit, int) {
  Levels out = with_nibbles(unit, unit + 6);
  for (int i = 0; i < kBlock; ++i) out.values[i] |= (unit[2 + i / 8] >> i % 8 & 1) << 4;
  return out;
}

Levels read_q4_k(const uint8_t* unit, int part) { return with_minimum(unit, unit + 16, part); }

Levels read_q5_k(const uint8_t* unit, int part) {
  Levels out = with_minimum(unit, unit + 48, part);
  for (int i = 0; i < kBlock; ++i) out.values[i] |= (unit[16 + i] >> part & 1) << 4;
  return out;
}

Levels read_q6_k(const uint8_t* unit, int part) {
  const uint8_t* nibbles = unit + part / 4 * 64 + part % 2 * 32;
  const uint8_t* tops = unit + 128 + part / 4 * 32;
  Levels out{};
  for (int i = 0; i < kBlock; ++i)
    out.values[i] = (nibbles[i] >> part % 4 / 2 * 4 & 15) | (tops[i] >> part % 4 * 2 & 3) << 4;
  std::memcpy(&out.scale, unit + 192 + 2 * part, 2);
  std::memcpy(out.super_scales, unit + 208, 2);
  return out;
}

}  // namespace forerun
