// The inner loop of every product: a few rows against one panel, with the sums in registers.
// Each output is one chain of fused multiply-adds in input order, so it cannot depend on the tile's shape.
#pragma once

template <Format F>
FORERUN_INLINE Floats load_weights(const uint8_t* pair, int second, int channel) {
  if constexpr (F == Format::f32) return load<Floats>(pair + (second * kPanel + channel) * 4);
  if constexpr (F == Format::f16) return load_halves(pair + (second * kPanel + channel) * 2);
  const Words both = load<Words>(pair + channel * 4);
  return (Floats)(second ? upper_halves(both) : both << 16);
}

template <Format F, int Rows, int Vectors>
FORERUN_INLINE void add_float_block(Floats (&sums)[Rows][Vectors], Cursor cursor, int channel, const float* inputs) {
  constexpr int depth = kBlock / kPlanes;
  _Pragma("GCC unroll 1") for (int plane = 0; plane < kPlanes; ++plane, inputs += depth) {
    cursor.prefetch<kLinesPerSweep<F, Vectors>>(plane);
    FORERUN_UNROLL for (int k = 0; k < depth; ++k) {
      const uint8_t* pair = cursor.weights + plane * cursor.plane_stride + k / 2 * (slice_bytes(F) / 2);
      Floats w[Vectors];
      FORERUN_UNROLL for (int v = 0; v < Vectors; ++v) w[v] = load_weights<F>(pair, k % 2, channel + v * kLanes);
      FORERUN_UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats x = splat(inputs[r * kBlock + k]);
        FORERUN_UNROLL for (int v = 0; v < Vectors; ++v) add_product(sums[r][v], w[v], x);
      }
    }
  }
}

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
        if constexpr (F == Format::q8)
          add_byte_block<F, ByteDot>(sums, cursor, scales, supers, channel, bytes);
        else if constexpr (bits_of(F) == 4)
          add_byte_block<F, NibbleDot>(sums, cursor, scales, supers, channel, bytes);
        else
          add_byte_block<F, LevelDot>(sums, cursor, scales, supers, channel, bytes);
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
  switch (format) {
    case Format::f32: return tile_kernel_of<Format::f32>(rows);
    case Format::f16: return tile_kernel_of<Format::f16>(rows);
    case Format::bf16: return tile_kernel_of<Format::bf16>(rows);
    case Format::q8: return tile_kernel_of<Format::q8>(rows);
    case Format::q4: return tile_kernel_of<Format::q4>(rows);
    case Format::q5: return tile_kernel_of<Format::q5>(rows);
    case Format::q4k: return tile_kernel_of<Format::q4k>(rows);
    case Format::q5k: return tile_kernel_of<Format::q5k>(rows);
    default: return tile_kernel_of<Format::q6k>(rows);
  }
}
