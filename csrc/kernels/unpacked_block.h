// A block of integer weights, unpacked into the first-level cache once for all of a product's rows.
#pragma once

template <Arithmetic A>
struct UnpackedBlock {
  static constexpr Arithmetic kArithmetic = A;
  static constexpr int kParts = A.halves ? 2 : 1;
  static constexpr int kScales = A.minimum ? 2 * kParts : kParts;

  Ints all_levels[kGroups][kPanelVectors];
  Floats all_scales[kScales][kPanelVectors];  // and then the minimums

  FORERUN_INLINE_METHOD Ints levels(int group, unsigned channel) const { return all_levels[group][channel / kLanes]; }
  FORERUN_INLINE_METHOD Floats scales(int part, unsigned channel) const { return all_scales[part][channel / kLanes]; }
  FORERUN_INLINE_METHOD Floats minimums(int part, unsigned channel) const { return scales(kParts + part, channel); }
};

// Room for a stretch of blocks. It leaves about half of a 32 KiB cache to the inputs.
constexpr size_t kUnpackedBytes = 18 << 10;

template <Format F>
constexpr int kUnpackedBlocks = kUnpackedBytes / sizeof(UnpackedBlock<arithmetic_of(F)>);

// Unpacks the tile's blocks.
template <Format F>
static void unpack_blocks(const Tile& tile, void* to) {
  using Unpacked = UnpackedBlock<arithmetic_of(F)>;
  for (int block = 0; block < tile.blocks; ++block) {
    const PackedBlock<F> packed(tile, block);
    Unpacked& out = ((Unpacked*)to)[block];
    _Pragma("GCC unroll 1") for (int v = 0; v < kPanelVectors; ++v) {
      // Everything is read first, since after a store the compiler would read it again.
      Ints levels[kGroups];
      Floats scales[Unpacked::kScales];
      FORERUN_UNROLL for (int group = 0; group < kGroups; ++group) levels[group] = packed.levels(group, v * kLanes);
      FORERUN_UNROLL for (int part = 0; part < Unpacked::kParts; ++part) {
        scales[part] = packed.scales(part, v * kLanes);
        if constexpr (has_minimum(F)) scales[Unpacked::kParts + part] = packed.minimums(part, v * kLanes);
      }
      FORERUN_UNROLL for (int group = 0; group < kGroups; ++group) out.all_levels[group][v] = levels[group];
      FORERUN_UNROLL for (int at = 0; at < Unpacked::kScales; ++at) { out.all_scales[at][v] = scales[at]; }
    }
  }
}

// Writes one channel's weights in the tile's blocks as floats. It reads them just as a product does.
template <Format F>
static void dequantise_blocks(const Tile& tile, int channel, float* out) {
  const int lane = channel % kLanes, first = channel - lane;
  for (int block = 0; block < tile.blocks; ++block, out += kBlock) {
    const PackedBlock<F> packed(tile, block);
    int8_t levels[kBlock];
    FORERUN_UNROLL for (int group = 0; group < kGroups; ++group) {
      store<uint32_t>(levels + 4 * group, packed.stored_levels(group, first)[lane]);
    }
    constexpr int parts = has_half_scales(F) ? 2 : 1;
    FORERUN_UNROLL for (int part = 0; part < parts; ++part) {
      const float scale = packed.scales(part, first)[lane];
      const float minimum = has_minimum(F) ? packed.minimums(part, first)[lane] : 0;
      for (int at = part * kBlock / parts; at < (part + 1) * kBlock / parts; ++at)
        out[at] = float(levels[at] - traits(F).level_bias) * scale - minimum;
    }
  }
}
