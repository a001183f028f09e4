// The inner loop of every product: a few rows against one panel, with the sums in registers.
// Each output is one chain of fused multiply-adds in input order, so it cannot depend on the tile's shape.
#pragma once

template <Format F, int Rows>
static void run_tile(const Tile& tile) {
  // One or two rows take the panel's whole width, for enough independent chains to hide their latency.
  constexpr int vectors = Rows <= (is_quantised(F) ? 1 : 2) ? kPanelVectors : kTileVectors;
  const size_t pace = tile.pace * vectors / kPanelVectors;
  Cursor cursor{
      nullptr,  tile.plane_stride, tile.ahead, tile.flat ? pace : tile.plane_stride, pace / kLinesPerSweep<F, vectors>,
      tile.near};
  const size_t advance = tile.flat ? kPlanes * pace : pace;
  _Pragma("GCC unroll 1") for (int channel = 0; channel < kPanel; channel += vectors * kLanes) {
    Floats sums[Rows][vectors];
    FORERUN_UNROLL for (int r = 0; r < Rows; ++r) {
      const float* out = tile.out + r * tile.out_stride + channel;
      FORERUN_UNROLL for (int v = 0; v < vectors; ++v) {
        sums[r][v] = tile.resume ? load<Floats>(out + v * kLanes) : Floats{};
      }
    }
    cursor.weights = tile.weights;
    for (size_t block = 0; block < size_t(tile.blocks); ++block) {
      const ByteBlock* bytes = (const ByteBlock*)tile.inputs + block * Rows;
      if constexpr (is_quantised(F)) {
        const size_t index = tile.first_block + block;
        const uint8_t* scales = tile.scales + index * kScaleBytes;
        const uint8_t* supers =
            has_superblocks(F) ? tile.super_scales + index / kSuperblock * 2 * kScaleBytes : nullptr;
        if constexpr (has_superblocks(F))
          __builtin_prefetch((const void*)(uintptr_t(supers) + (8 + index % 2) * kScaleBytes), 0, 2);
        if constexpr (bits_of(F) == 8)
          add_integer_block<F, ByteDot>(sums, cursor, scales, supers, channel, bytes);
        else if constexpr (bits_of(F) == 4)
          add_integer_block<F, NibbleDot>(sums, cursor, scales, supers, channel, bytes);
        else
          add_integer_block<F, LevelDot>(sums, cursor, scales, supers, channel, bytes);
      } else {
        add_float_block<F>(sums, cursor, channel, (const float*)tile.inputs + block * Rows * kBlock);
      }
      cursor.weights += tile.block_stride;
      cursor.ahead += advance;
    }
    FORERUN_UNROLL for (int r = 0; r < Rows; ++r) {
      float* out = tile.out + r * tile.out_stride + channel;
      FORERUN_UNROLL for (int v = 0; v < vectors; ++v) store(out + v * kLanes, sums[r][v]);
    }
  }
}

using TileKernel = void (*)(const Tile&);

static constexpr int most_tile_rows(Format format) { return is_quantised(format) ? kByteTileRows : kFloatTileRows; }

template <Format F, int Most = most_tile_rows(F)>
FORERUN_INLINE TileKernel tile_kernel_of(int rows) {
  if constexpr (Most > 1)
    if (rows < Most) return tile_kernel_of<F, Most - 1>(rows);
  return run_tile<F, Most>;
}

static TileKernel tile_kernel(Format format, int rows) {
  return with_format(format, [rows]<Format F>() { return tile_kernel_of<F>(rows); });
}
