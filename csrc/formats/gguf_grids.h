// Reads the blocks of GGUF's types whose weights come from a grid. A block's first words hold the low byte of each
// index. If the weights have signs, its last word holds those. The first side byte has the factors, a nibble each, and
// the others the indices' high bits.
#pragma once

#include <bit>
#include <cstring>

#include "levels.h"
#include "traits.h"

namespace forerun::gguf {

template <class T>
static inline T read(const uint8_t* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

static inline int nibble_at(const uint8_t* bytes, int index) { return bytes[index / 2] >> index % 2 * 4 & 15; }

// Moves each of the four lowest bits to the bottom of its own byte.
static inline uint32_t spread_over_bytes(uint32_t bits) { return (bits & 15) * 0x00204081u & low_bits(1); }

// Takes a sign bit for each weight in turn. Eight weights go to the same bit of the word's eight nibbles, in the order
// that a codebook's entry has them.
static inline uint32_t arrange_signs(uint32_t signs) {
  uint32_t word = 0;
  for (int group = 0; group < kGroups; ++group)
    word |= spread_over_bytes(signs >> 4 * group) << (group % 2 * 4 + group / 2);
  return word;
}

// Takes seven signs for each eight weights. The eighth makes the number of minuses even, so the word's nibbles XOR to
// zero. That leaves room for `hidden`, four bits that the kernels get back as the XOR of the nibbles.
static inline uint32_t arrange_even_signs(uint32_t sevens, uint32_t hidden) {
  uint32_t signs = 0;
  for (int index = 0; index < 4; ++index) {
    const uint32_t seven = sevens >> 7 * index & 127;
    signs |= (seven | uint32_t(std::popcount(seven) % 2) << 7) << 8 * index;
  }
  return arrange_signs(signs) ^ hidden;
}

// Most of these types start with the superblock's scale, and the indices' low bytes.
static inline ChannelBlock with_indices(const uint8_t* scale, const uint8_t* indices, int count) {
  ChannelBlock out{};
  std::memcpy(out.super_scales, scale, 2);
  std::memcpy(out.words, indices, count);
  return out;
}

static inline ChannelBlock read_iq3_s(const uint8_t* unit, int part) {
  ChannelBlock out = with_indices(unit, unit + 2 + 8 * part, 8);
  out.words[2] = arrange_signs(read<uint32_t>(unit + 74 + 4 * part));
  out.side[0] = nibble_at(unit + 106, part);
  out.side[1] = unit[66 + part];
  return out;
}

// The factor is hidden in the signs.
static inline ChannelBlock read_iq3_xxs(const uint8_t* unit, int part) {
  ChannelBlock out = with_indices(unit, unit + 2 + 8 * part, 8);
  const uint32_t signs_and_factor = read<uint32_t>(unit + 66 + 4 * part);
  out.words[2] = arrange_even_signs(signs_and_factor, signs_and_factor >> 28);
  return out;
}

static inline ChannelBlock read_iq2_s(const uint8_t* unit, int part) {
  ChannelBlock out = with_indices(unit, unit + 2 + 4 * part, 4);
  out.words[1] = arrange_signs(read<uint32_t>(unit + 34 + 4 * part));
  out.side[0] = unit[74 + part];
  out.side[1] = unit[66 + part];
  return out;
}

// The indices' ninth bits are hidden in the signs.
static inline ChannelBlock read_iq2_xs(const uint8_t* unit, int part) {
  uint8_t low_bytes[4];
  uint32_t sevens = 0, ninth_bits = 0;
  for (int index = 0; index < 4; ++index) {
    const uint32_t stored = read<uint16_t>(unit + 2 + 8 * part + 2 * index);
    low_bytes[index] = uint8_t(stored);
    ninth_bits |= (stored >> 8 & 1) << index;
    sevens |= stored >> 9 << 7 * index;
  }
  ChannelBlock out = with_indices(unit, low_bytes, 4);
  out.words[1] = arrange_even_signs(sevens, ninth_bits);
  out.side[0] = unit[66 + part];
  return out;
}

// The factor is hidden in the signs.
static inline ChannelBlock read_iq2_xxs(const uint8_t* unit, int part) {
  ChannelBlock out = with_indices(unit, unit + 2 + 8 * part, 4);
  const uint32_t signs_and_factor = read<uint32_t>(unit + 6 + 8 * part);
  out.words[1] = arrange_even_signs(signs_and_factor, signs_and_factor >> 28);
  return out;
}

// The side bytes are as in the file: three high bits for each index, a 3-bit factor, and a top bit for all indices.
static inline ChannelBlock read_iq1_s(const uint8_t* unit, int part) {
  ChannelBlock out = with_indices(unit, unit + 2 + 4 * part, 4);
  std::memcpy(out.side, unit + 34 + 2 * part, 2);
  return out;
}

// Four 16-bit fields each hold four 3-bit factors, and then a nibble of the superblock's scale.
static inline ChannelBlock read_iq1_m(const uint8_t* unit, int part) {
  const auto field = [&](int index) { return read<uint16_t>(unit + 48 + 2 * index); };
  ChannelBlock out{};
  out.words[0] = read<uint32_t>(unit + 4 * part);
  const int factors = field(part / 2) >> part % 2 * 6;
  out.side[0] = (factors & 7) | (factors >> 3 & 7) << 4;
  std::memcpy(out.side + 1, unit + 32 + 2 * part, 2);
  for (int index = 0; index < 4; ++index) out.super_scales[0] |= field(index) >> 12 << 4 * index;
  return out;
}

}  // namespace forerun::gguf
