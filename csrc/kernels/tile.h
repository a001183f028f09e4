// The inner loop of every product: a few rows against one panel, with the sums in registers.
// Each output is one chain of fused multiply-adds in input order, so it cannot depend on the tile's shape.
#pragma once

template <int Rows, int Vectors>
FORERUN_INLINE void begin_sums(Floats (&sums)[Rows][Vectors], const Tile& tile, int channel) {
  FORERUN_UNROLL for (int r = 0; r < Rows; ++r) {
    const float* out = tile.out + r * tile.out_stride + channel;
    FORERUN_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] =
        tile.resume ? load<Floats>(out + v * kLanes) : Floats{};
  }
}

template <int Rows, int Vectors>
FORERUN_INLINE void store_sums(const Floats (&sums)[Rows][Vectors], const Tile& tile, int channel) {
  FORERUN_UNROLL for (int r = 0; r < Rows; ++r) {
    float* out = tile.out + r * tile.out_stride + channel;
    FORERUN_UNROLL for (int v = 0; v < Vectors; ++v) store(out + v * kLanes, sums[r][v]);
  }
}

// Reads the weights where they lie in the matrix.
template <Format F, int Rows>
static void run_tile(const Tile& tile) {
  // One or two rows take the panel's whole width, for enough independent chains to hide their latency.
  constexpr int vectors = Rows <= (is_quantised(F) ? 1 : 2) ? kPanelVectors : kTileVectors;
  const size_t pace = tile.pace * vectors / kPanelVectors;
  // Only a tile of the whole width streams its weights, so the others need no branch on `near`.
  Cursor cursor{nullptr,
                tile.plane_stride,
                tile.ahead,
                tile.flat ? pace : tile.plane_stride,
                pace / kLinesPerSweep<F, vectors>,
                vectors == kPanelVectors && tile.near};
  const size_t advance = tile.flat ? planes_of(F) * pace : pace;
  _Pragma("GCC unroll 1") for (int channel = 0; channel < kPanel; channel += vectors * kLanes) {
    Floats sums[Rows][vectors];
    begin_sums(sums, tile, channel);
    cursor.weights = tile.weights;
    for (size_t block = 0; block < size_t(tile.blocks); ++block) {
      if constexpr (is_quantised(F)) {
        const PackedBlock<F> packed(tile, block);
        packed.prefetch_scales(block);
        add_integer_block(sums, packed, channel, (const ByteBlock*)tile.inputs + block * Rows,
                          [&](int group) FORERUN_INLINE_LAMBDA {
                            if (group < planes_of(F)) cursor.prefetch<kLinesPerSweep<F, vectors>>(group);
                          });
      } else {
        add_float_block<F>(sums, cursor, channel, (const float*)tile.inputs + block * Rows * kBlock);
      }
      cursor.weights += tile.block_stride;
      cursor.ahead += advance;
    }
    store_sums(sums, tile, channel);
  }
}

// The tile's weights are unpacked blocks.
template <Arithmetic A, int Rows>
static void run_unpacked_tile(const Tile& tile) {
  const UnpackedBlock<A>* blocks = (const UnpackedBlock<A>*)tile.weights;
  for (int first = 0; first < kPanelVectors; first += kTileVectors) {
    asm("" : "+r"(first));  // GCC would unroll this loop in spite of a pragma, for twice the code
    Floats sums[Rows][kTileVectors];
    begin_sums(sums, tile, first * kLanes);
    for (size_t block = 0; block < size_t(tile.blocks); ++block)
      add_integer_block(sums, blocks[block], first * kLanes, (const ByteBlock*)tile.inputs + block * Rows, [](int) {});
    store_sums(sums, tile, first * kLanes);
  }
}

using TileKernel = void (*)(const Tile&);

static constexpr int most_tile_rows(Format format) { return is_quantised(format) ? kByteTileRows : kFloatTileRows; }

// A product of more rows than this unpacks its weights first. Each format that reads them in place needs its own code
// for every height of tile, so the rarer ones do that for one row only.
static constexpr int most_rows_in_place(Format format) {
  if (!is_quantised(format)) return INT32_MAX;
  if (format == Format::q8 && kMostRowsInPlace > 0) return INT32_MAX;  // there is nothing to unpack
  const bool is_common = format <= Format::q6k || is_fp4(format);
  return is_common || kMostRowsInPlace == 0 ? kMostRowsInPlace : 1;
}

// Calls a generic lambda with the number of rows as its template argument.
template <int Most, class Function>
FORERUN_INLINE TileKernel with_rows(int rows, const Function& function) {
  if constexpr (Most > 1)
    if (rows < Most) return with_rows<Most - 1>(rows, function);
  if constexpr (Most > 0) return function.template operator()<Most>();
  return nullptr;
}

static TileKernel tile_kernel(Format format, int rows) {
  return with_format(format, [rows]<Format F>() {
    constexpr int most = most_rows_in_place(F) < most_tile_rows(F) ? most_rows_in_place(F) : most_tile_rows(F);
    return with_rows<most>(rows, []<int Rows>() { return run_tile<F, Rows>; });
  });
}

template <Arithmetic A>
static TileKernel unpacked_tile_kernel(int rows) {
  return with_rows<kByteTileRows>(rows, []<int Rows>() { return run_unpacked_tile<A, Rows>; });
}
