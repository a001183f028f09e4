// The order of a panel's block that packed_block.h reads:
//   weights       [words][32 channels][4 bytes]
//   side bytes    [fields][32 channels], where a field is a float16 or else a byte
//   super scales  [scale, minimum][32 channels], for each superblock
#pragma once

#include "../formats/gguf_blocks.h"
#include "block_place.h"

namespace forerun {

template <Format F>
struct IntegerPacking {
  static void pack_stored(const uint8_t* row, int block, int, const BlockPlace& place) {
    pack(gguf::read_block<F>(row + stored_bytes(F, size_t(block) * kBlock), block % blocks_in_unit(F)), place);
  }

  static void pack_floats(const float* values, const BlockPlace& place) {
    const Levels levels = F == Format::q8 ? quantise_q8(values) : quantise_q4(values);
    ChannelBlock block =
        gguf::with_levels<bits_of(F)>([&](int group) { return gguf::read<uint32_t>(levels.values + 4 * group); });
    std::memcpy(block.side, &levels.scale, 2);
    pack(block, place);
  }

 private:
  static void pack(const ChannelBlock& block, const BlockPlace& place) {
    scatter<F, 4>(block.words, place);
    constexpr int field = traits(F).scaling == Scaling::float16 ? 2 : 1;
    for (int at = 0; at < traits(F).side_bytes; at += field)
      std::memcpy(place.scales + at * kPanel + field * place.lane, block.side + at, field);
    for (size_t at = 0; at != super_scale_bytes(F); at += kScaleBytes)
      std::memcpy(place.super_scales + at + 2 * place.lane, &block.super_scales[at / kScaleBytes], 2);
  }
};

}  // namespace forerun
