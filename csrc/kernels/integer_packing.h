// The order of a block that the kernel in integer_blocks.h reads. A group is four inputs of 32 channels.
//   8 bits  [8 groups][32 channels][4 inputs]
//   4 bits  [4 groups][32 channels][4 bytes]: group g is the low nibbles, and group g + 4 the high ones
//   5 bits  as 4, and a fifth group whose bit g is the top bit of group g
//   6 bits  as 4, and two more groups of the top bits, in pairs
// Each block has 32 scales of two bytes, and each superblock two more sets.
#pragma once

#include "../half.h"
#include "block_place.h"

namespace forerun {

template <Format F>
struct IntegerPacking {
  static constexpr size_t kUnit = 4;
  static constexpr int kTopBits = bits_of(F) - 4;

  static void pack_stored(const uint8_t* row, int block, int, const BlockPlace& place) {
    pack(traits(F).read(row + stored_bytes(F, size_t(block) * kBlock), block % kSuperblock), place);
  }

  static void pack_floats(const float* values, const BlockPlace& place) { pack(traits(F).quantise(values), place); }

  static void unpack(const BlockPlace& place, float* values) {
    uint8_t bytes[kBlock];
    gather<F, kUnit>(place, bytes);
    const uint16_t scale = read_scale(place.scales, place.lane);
    for (int i = 0; i < kBlock; ++i) {
      if constexpr (!has_superblocks(F)) {
        values[i] = level(bytes, i) * from_f16(scale);
      } else {
        const int8_t factor = int8_t(scale >> (has_half_scales(F) ? i / 16 * 8 : 0));
        values[i] = level(bytes, i) * (from_f16(read_scale(place.super_scales, place.lane)) * factor);
        if constexpr (has_minimum(F))
          values[i] -= from_f16(read_scale(place.super_scales + kScaleBytes, place.lane)) * (scale >> 8);
      }
    }
  }

 private:
  static void pack(const Levels& levels, const BlockPlace& place) {
    if constexpr (bits_of(F) == 8) {
      scatter<F, kUnit>(levels.values, place);
    } else {
      uint32_t groups[8], packed[6] = {};
      std::memcpy(groups, levels.values, kBlock);
      for (int group = 0; group < 8; ++group) {
        packed[group % 4] |= (groups[group] & 0x0f0f0f0f) << group / 4 * 4;
        packed[4 + group * kTopBits / 8] |= (groups[group] >> 4 & 0x03030303) << group * kTopBits % 8;
      }
      scatter<F, kUnit>(packed, place);
    }
    std::memcpy(place.scales + 2 * place.lane, &levels.scale, 2);
    if constexpr (has_superblocks(F))
      for (int which = 0; which < 2; ++which)
        std::memcpy(place.super_scales + which * kScaleBytes + 2 * place.lane, &levels.super_scales[which], 2);
  }

  static int level(const uint8_t* bytes, int i) {
    if constexpr (bits_of(F) == 8) return int8_t(bytes[i]);
    int stored = bytes[i % 16] >> i / 16 * 4 & 15;
    if constexpr (kTopBits > 0) {
      const int bit = i / 4 * kTopBits;
      stored |= (bytes[16 + bit / 8 * 4 + i % 4] >> bit % 8 & ((1 << kTopBits) - 1)) << 4;
    }
    return stored - traits(F).level_bias;
  }

  static uint16_t read_scale(const uint8_t* scales, size_t lane) {
    uint16_t scale;
    std::memcpy(&scale, scales + 2 * lane, 2);
    return scale;
  }
};

}  // namespace forerun
