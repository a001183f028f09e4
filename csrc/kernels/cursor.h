// A tile of a product, and its way through the weights.
#pragma once

struct Tile {
  const uint8_t* weights;
  size_t plane_stride, block_stride;
  const uint8_t *scales, *super_scales;  // of the whole matrix
  size_t first_block;
  const void* inputs;
  int blocks;
  float* out;
  size_t out_stride;
  bool resume;      // carry on from the sums in `out`
  uintptr_t ahead;  // memory to prefetch meanwhile, laid out as the weights are,
  size_t pace;      // and how far to move on in each slice of it for each block
  bool flat;
  bool near;  // it is wanted so soon that it goes to the first-level cache
};

// Where a tile has got to. Prefetches are spread through the arithmetic: in bursts they would stall it.
struct Cursor {
  const uint8_t* weights;
  size_t plane_stride;
  uintptr_t ahead;
  size_t ahead_stride, line_step;
  bool near;

  // Unless it is inlined, GCC takes a function that only prefetches to do nothing, and drops it.
  template <int Lines>
  FORERUN_INLINE_METHOD void prefetch(int plane) const {
    const uintptr_t first = ahead + plane * ahead_stride;
    if (near) {
      FORERUN_UNROLL for (int line = 0; line < Lines; ++line)
          __builtin_prefetch((const void*)(first + line * line_step), 0, 3);
    } else {
      FORERUN_UNROLL for (int line = 0; line < Lines; ++line)
          __builtin_prefetch((const void*)(first + line * line_step), 0, 2);
    }
  }
};

template <Format F, int Vectors>
constexpr int kLinesPerSweep = divide_up(slice_bytes(F) * Vectors, kLine* kPanelVectors);
