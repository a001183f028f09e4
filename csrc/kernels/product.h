// Matrix products: lays the inputs out in tiles, and walks tiles over panels.
#pragma once

// In each plane. Further ahead, software prefetches only get in the hardware prefetcher's way.
constexpr size_t kPrefetchDistance = 1024, kFlatPrefetchDistance = 2048;
// 16 blocks of 12 float rows are 24 KiB, so a tile's inputs stay in the first-level cache from panel to panel.
constexpr int kLongStretch = 16;
// With few rows memory is still the limit, and a short stretch keeps the prefetches near.
constexpr int kShortStretch = 4, kFewRows = 16;

// Splits rows evenly, since a small last tile would run at a fraction of the rate.
struct Tiling {
  int rows, count;

  explicit Tiling(const Product& product)
      : rows(product.rows), count(divide_up(product.rows, most_tile_rows(product.format))) {}
  int first_row(int tile) const { return unsigned(tile) * rows / count; }
  int size(int tile) const { return first_row(tile + 1) - first_row(tile); }
  int tile_of(int row) const { return (unsigned(row + 1) * count - 1) / rows; }
};

static void* staged_inputs(const Product& product, const Tiling& tiling, int tile, int block, int row = 0) {
  const size_t index = size_t(tiling.first_row(tile)) * product.blocks + size_t(block) * tiling.size(tile) + row;
  return (uint8_t*)product.inputs + index * (is_quantised(product.format) ? sizeof(ByteBlock) : kBlock * 4);
}

FORERUN_INLINE void quantise_block(const float* values, int bias, bool halves, ByteBlock* out) {
  Floats x[kPanelVectors];
  Ints magnitudes[kPanelVectors], rounded[kPanelVectors];
  FORERUN_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    x[v] = load<Floats>(values + v * kLanes);
    magnitudes[v] = (Ints)x[v] & 0x7fffffff;
  }
  // Compared as integers, a NaN wins and so reaches the scale.
  const float largest = __builtin_bit_cast(float, fold<kBlock, int32_t>(magnitudes, kLarger));
  const float inverse = largest > 1e-30f ? 127.f / largest : 0.f;
  FORERUN_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    using Bytes = int8_t __attribute__((vector_size(kLanes)));
    rounded[v] = (Ints)((Words)(x[v] * inverse + kRounder) << 24) >> 24;
    store(out->values + v * kLanes, __builtin_convertvector(rounded[v], Bytes));
  }
  out->scale = largest / 127.f;
  const int32_t sum = fold<kBlock, int32_t>(rounded, kAdd),
                first = halves ? fold<kBlock / 2, int32_t>(rounded, kAdd) : sum;
  out->minus_sum = float(-sum) * out->scale;
  out->offsets[0] = -bias * first;
  out->offsets[1] = -bias * (sum - first);
}

static void stage_row(const Product& product, int row, const float* values, int count) {
  const Tiling tiling(product);
  const int tile = tiling.tile_of(row);
  const size_t step = tiling.size(tile);
  void* out = staged_inputs(product, tiling, tile, 0, row - tiling.first_row(tile));
  const bool is_integer = is_quantised(product.format), by_halves = has_half_scales(product.format);
  const int bias = bits_of(product.format) == 8 ? ByteDot::kBias : traits(product.format).level_bias;
  const auto stage_block = [&](int block, const float* inputs) {
    if (is_integer)
      quantise_block(inputs, bias, by_halves, (ByteBlock*)out + block * step);
    else
      __builtin_memcpy((float*)out + block * step * kBlock, inputs, kBlock * sizeof(float));
  };
  // What lies past the last input belongs to another value, so a last block that is not full is padded with zeros.
  const int whole_blocks = count / kBlock;
  float padded[kBlock] = {};
  __builtin_memcpy(padded, values + whole_blocks * kBlock, count % kBlock * sizeof(float));
  for (int block = 0; block < product.blocks; ++block)
    stage_block(block, block < whole_blocks ? values + block * kBlock : padded);
}

// The panels to compute are counted from 0; this gives one's place in the matrix.
static size_t place_of(const Product& product, int panel) {
  panel = smaller(panel, product.panel_count - 1);
  return product.panels ? product.panels[panel] : panel;
}

static size_t block_index(const Product& product, int panel, int block) {
  return place_of(product, panel) * product.blocks + block;
}

// Starts at `block` of a panel, for the rows from `first_row` on.
FORERUN_INLINE Tile tile_at(const Product& product, int panel, int block, int first_row) {
  const size_t index = block_index(product, panel, block), slice = slice_bytes(product.format);
  const uint8_t* weights = product.weights + index * product.block_stride;
  return {.weights = weights,
          .plane_stride = product.plane_stride,
          .block_stride = product.block_stride,
          .scales = product.scales,
          .super_scales = product.super_scales,
          .first_block = index,
          .inputs = product.inputs,
          .blocks = product.blocks,
          .out = product.out + first_row * product.out_stride + place_of(product, panel) * kPanel,
          .out_stride = product.out_stride,
          .resume = block > 0,
          .ahead = uintptr_t(weights) + (product.flat ? kFlatPrefetchDistance : kPrefetchDistance),
          .pace = slice,
          .flat = product.flat,
          .near = product.flat};
}

// One sweep covers every row, so the weights stream straight through.
static void multiply_streaming(const Product& product, int first_panel, int last_panel) {
  const TileKernel kernel = tile_kernel(product.format, product.rows);
  for (int panel = first_panel; panel < last_panel; ++panel) kernel(tile_at(product, panel, 0, 0));
}

// Tiles take turns on a stretch of the weights, and each prefetches its share of the next stretch.
static void multiply_in_stretches(const Product& product, int first_panel, int last_panel) {
  const Tiling tiling(product);
  const size_t slice = slice_bytes(product.format), pace = (slice + tiling.count - 1) / tiling.count;
  const int longest = product.rows <= kFewRows && !is_quantised(product.format) ? kShortStretch : kLongStretch;
  const int stretch = divide_up(product.blocks, divide_up(product.blocks, longest));
  for (int block = 0; block < product.blocks; block += stretch) {
    const int blocks = smaller(stretch, product.blocks - block);
    for (int index = 0; index < tiling.count; ++index) {
      const TileKernel kernel = tile_kernel(product.format, tiling.size(index));
      const void* inputs = staged_inputs(product, tiling, index, block);
      for (int panel = first_panel; panel < last_panel; ++panel) {
        const size_t next = block + blocks < product.blocks ? block_index(product, panel, block + blocks)
                                                            : block_index(product, panel + last_panel - first_panel, 0);
        Tile tile = tile_at(product, panel, block, tiling.first_row(index));
        tile.inputs = inputs;
        tile.blocks = blocks;
        tile.ahead = uintptr_t(product.weights) + next * product.block_stride +
                     index * blocks * pace * (product.flat ? kPlanes : 1);
        tile.pace = pace;
        tile.near = false;
        kernel(tile);
      }
    }
  }
}

static void multiply(const Product& product, int first_panel, int last_panel) {
  const bool whole_width = kTileVectors == kPanelVectors || product.rows <= (is_quantised(product.format) ? 1 : 2);
  if (whole_width && product.rows <= most_tile_rows(product.format))
    multiply_streaming(product, first_panel, last_panel);
  else
    multiply_in_stretches(product, first_panel, last_panel);
}
