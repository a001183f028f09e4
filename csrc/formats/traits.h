// The weight formats. A new one is a name in `Format`, a row of `kFormats`, and the reader that the row names.
#pragma once

#include "levels.h"

namespace forerun {

enum class Format { f32, f16, bf16, q8, q4, q5, q4k, q5k, q6k };

// How an integer level becomes a weight.
enum class Scaling {
  none,                     // the weights are floats
  block,                    // level * the block's float16 scale
  superblock_with_minimum,  // level * scale * the block's first byte - minimum * its second byte
  superblock_by_halves,     // level * scale * a signed byte for each half of the block
};

struct FormatTraits {
  const char* name;
  const char* stored_name;  // the type in a checkpoint whose values it holds unchanged
  int bits;
  Scaling scaling = Scaling::none;
  int level_bias = 0;    // what a stored level stands above its value
  int stored_bytes = 0;  // of a GGUF block or superblock
  Levels (*read)(const uint8_t* unit, int part) = nullptr;
  Levels (*quantise)(const float* values) = nullptr;  // null if the format only comes from a file
};

constexpr FormatTraits kFormats[] = {
    {"f32", "f32", 32},
    {"f16", "f16", 16},
    {"bf16", "bf16", 16},
    {"q8", "q8_0", 8, Scaling::block, 0, 34, read_q8_0, quantise_q8},
    {"q4", "q4_0", 4, Scaling::block, 8, 18, read_q4_0, quantise_q4},
    {"q5", "q5_0", 5, Scaling::block, 16, 22, read_q5_0},
    {"q4k", "q4_k", 4, Scaling::superblock_with_minimum, 0, 144, read_q4_k},
    {"q5k", "q5_k", 5, Scaling::superblock_with_minimum, 0, 176, read_q5_k},
    {"q6k", "q6_k", 6, Scaling::superblock_by_halves, 32, 210, read_q6_k},
};
constexpr int kFormatCount = sizeof kFormats / sizeof kFormats[0];

static constexpr const FormatTraits& traits(Format format) { return kFormats[int(format)]; }
static constexpr int bits_of(Format format) { return traits(format).bits; }
static constexpr bool is_quantised(Format format) { return traits(format).scaling != Scaling::none; }
static constexpr bool has_minimum(Format format) { return traits(format).scaling == Scaling::superblock_with_minimum; }
static constexpr bool has_half_scales(Format format) { return traits(format).scaling == Scaling::superblock_by_halves; }
static constexpr bool has_superblocks(Format format) { return has_minimum(format) || has_half_scales(format); }

static constexpr size_t block_bytes(Format format) { return kPanel * kBlock * bits_of(format) / 8; }
static constexpr size_t slice_bytes(Format format) { return block_bytes(format) / kPlanes; }

// Otherwise a slice is not whole cache lines, and the matrix is always flat.
static constexpr bool fits_planes(Format format) { return bits_of(format) % 4 == 0; }

// Of the first `inputs` weights of a row in a checkpoint, rounded down to whole blocks or superblocks if it has them.
static constexpr size_t stored_bytes(Format format, size_t inputs) {
  if (!is_quantised(format)) return inputs * bits_of(format) / 8;
  const size_t unit = has_superblocks(format) ? kSuperblock * kBlock : kBlock;
  return inputs / unit * traits(format).stored_bytes;
}

// Calls a generic lambda with the format as its template argument, so that its inner loops have no branch on it.
template <int Index = 0, class Function>
static inline auto with_format(Format format, const Function& function) {
  if constexpr (Index + 1 < kFormatCount)
    if (int(format) != Index) return with_format<Index + 1>(format, function);
  return function.template operator()<Format(Index)>();
}

}  // namespace forerun
