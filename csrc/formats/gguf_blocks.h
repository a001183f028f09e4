// Reads the blocks of GGUF's quantised types, with their values unchanged.
// `unit` is a GGUF block or superblock, and `part` says which block of a superblock to read.
#pragma once

#include "gguf_grids.h"

namespace forerun::gguf {

// Packs the levels that `levels_of(group)` gives, one in each byte.
template <int Bits, class LevelsOf>
static inline ChannelBlock with_levels(const LevelsOf& levels_of) {
  ChannelBlock out{};
#pragma GCC unroll 8
  for (int group = 0; group < kGroups; ++group) {
    uint32_t levels = levels_of(group);
#pragma GCC unroll 3
    for (int index = 0; index < kMostPieces; ++index) {
      const Piece piece = piece_of(Bits, group, index);
      out.words[piece.word] |= (levels & low_bits(piece.bits)) << piece.shift;
      levels >>= piece.bits;
    }
  }
  return out;
}

// Of 32 bytes that each hold a field of every weight.
static inline uint32_t fields(const uint8_t* bytes, int group, int shift, int bits) {
  return read<uint32_t>(bytes + 4 * group) >> shift & low_bits(bits);
}

// The first 16 weights are the low nibbles of 16 bytes, and the others the high ones.
static inline uint32_t nibbles(const uint8_t* bytes, int group) { return fields(bytes, group % 4, group / 4 * 4, 4); }

// Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL and MXFP4: the side bytes, any fifth bits, and the levels.
template <Format F>
static inline ChannelBlock read_small_block(const uint8_t* unit) {
  const uint8_t* levels = unit + traits(F).side_bytes;
  ChannelBlock out = with_levels<bits_of(F)>([&](int group) {
    if constexpr (bits_of(F) == 8) return read<uint32_t>(levels + 4 * group);
    if constexpr (bits_of(F) == 4) return nibbles(levels, group);
    return nibbles(levels + 4, group) | spread_over_bytes(read<uint32_t>(levels) >> 4 * group) << 4;
  });
  std::memcpy(out.side, unit, traits(F).side_bytes);
  if constexpr (has_minimum(F)) out.side[3] ^= 0x80;  // these types add their minimum, and the kernels subtract it
  return out;
}

static inline ChannelBlock read_q2_k(const uint8_t* unit, int part) {
  ChannelBlock out =
      with_levels<2>([&](int group) { return fields(unit + 16 + part / 4 * 32, group, part % 4 * 2, 2); });
  std::memcpy(out.side, unit + 2 * part, 2);
  std::memcpy(out.super_scales, unit + 80, 4);
  return out;
}

static inline ChannelBlock read_q3_k(const uint8_t* unit, int part) {
  ChannelBlock out = with_levels<3>([&](int group) {
    return fields(unit + 32 + part / 4 * 32, group, part % 4 * 2, 2) | fields(unit, group, part, 1) << 2;
  });
  for (int half = 0; half < 2; ++half) {
    const int index = 2 * part + half;
    const int low = unit[96 + index % 8] >> index / 8 * 4 & 15;
    const int high = unit[104 + index % 4] >> index / 4 * 2 & 3;
    out.side[half] = uint8_t((low | high << 4) - 32);
  }
  std::memcpy(out.super_scales, unit + 108, 2);
  return out;
}

// Q4_K and Q5_K. Two blocks share 32 bytes of nibbles.
template <int Bits>
static inline ChannelBlock read_with_minimum(const uint8_t* unit, int part) {
  const uint8_t* low_nibbles = unit + (Bits == 5 ? 48 : 16) + part / 2 * 32;
  ChannelBlock out = with_levels<Bits>([&](int group) {
    const uint32_t low = fields(low_nibbles, group, part % 2 * 4, 4);
    return Bits == 5 ? low | fields(unit + 16, group, part, 1) << 4 : low;
  });
  // Twelve bytes hold a 6-bit factor and minimum for eight blocks. The last four borrow the top bits of the first four.
  for (int which = 0; which < 2; ++which) {
    const uint8_t* early = unit + 4 + 4 * which;
    out.side[which] = part < 4 ? early[part] & 63 : (unit[8 + part] >> 4 * which & 15) | early[part - 4] >> 6 << 4;
  }
  std::memcpy(out.super_scales, unit, 4);
  return out;
}

static inline ChannelBlock read_q6_k(const uint8_t* unit, int part) {
  const uint8_t* low_nibbles = unit + part / 4 * 64 + part % 2 * 32;
  const uint8_t* tops = unit + 128 + part / 4 * 32;
  ChannelBlock out = with_levels<6>([&](int group) {
    return fields(low_nibbles, group, part % 4 / 2 * 4, 4) | fields(tops, group, part % 4 * 2, 2) << 4;
  });
  std::memcpy(out.side, unit + 192 + 2 * part, 2);
  std::memcpy(out.super_scales, unit + 208, 2);
  return out;
}

static inline ChannelBlock read_iq4_xs(const uint8_t* unit, int part) {
  ChannelBlock out = with_levels<4>([&](int group) { return nibbles(unit + 8 + 16 * part, group); });
  const int high = read<uint16_t>(unit + 2) >> 2 * part & 3;
  out.side[0] = uint8_t((nibble_at(unit + 4, part) | high << 4) - 32);
  std::memcpy(out.super_scales, unit, 2);
  return out;
}

// Each 16 weights have a scale, and are the low and then the high nibbles of eight bytes.
static inline ChannelBlock read_nvfp4(const uint8_t* unit, int part) {
  const uint8_t* levels = unit + 4 + 16 * part;
  ChannelBlock out =
      with_levels<4>([&](int group) { return fields(levels + group / 4 * 8, group % 2, group % 4 / 2 * 4, 4); });
  std::memcpy(out.side, unit + 2 * part, 2);
  return out;
}

template <Format F>
static inline ChannelBlock read_block(const uint8_t* unit, [[maybe_unused]] int part) {
  if constexpr (blocks_in_unit(F) == 1) return read_small_block<F>(unit);
  if constexpr (F == Format::nvfp4) return read_nvfp4(unit, part);
  if constexpr (F == Format::q2k) return read_q2_k(unit, part);
  if constexpr (F == Format::q3k) return read_q3_k(unit, part);
  if constexpr (F == Format::q4k || F == Format::q5k) return read_with_minimum<bits_of(F)>(unit, part);
  if constexpr (F == Format::q6k) return read_q6_k(unit, part);
  if constexpr (F == Format::iq4_xs) return read_iq4_xs(unit, part);
  if constexpr (F == Format::iq3_s) return read_iq3_s(unit, part);
  if constexpr (F == Format::iq3_xxs) return read_iq3_xxs(unit, part);
  if constexpr (F == Format::iq2_s) return read_iq2_s(unit, part);
  if constexpr (F == Format::iq2_xs) return read_iq2_xs(unit, part);
  if constexpr (F == Format::iq2_xxs) return read_iq2_xxs(unit, part);
  if constexpr (F == Format::iq1_s) return read_iq1_s(unit, part);
  if constexpr (F == Format::iq1_m) return read_iq1_m(unit, part);
}

}  // namespace forerun::gguf
