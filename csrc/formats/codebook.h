// The tables that the IQ types' weights index. Python hands them over before it makes such a matrix.
#pragma once

#include "traits.h"

namespace forerun {

struct Codebook {
  // Raised by the format's bias. For a grid, the second eight are the first eight negated.
  uint8_t levels[16];
  // A grid's entries, as indices into `levels`: four weights in the low nibbles, and any others in the high ones.
  uint32_t entries[1 << 12];
  bool is_set;
};

extern Codebook codebooks[kFormatCount];

// Twice the values of E2M1, the 4-bit float of the OCP's microscaling formats, raised by 12.
constexpr uint8_t kFp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// How many values the format's codebook has, or 0 if it needs none.
static constexpr size_t codebook_size(Format format) {
  if (traits(format).coding == Coding::grid) return size_t(traits(format).grid_width) << traits(format).index_bits;
  return traits(format).coding == Coding::table && !is_fp4(format) ? 16 : 0;
}

// Takes a table's levels, or a grid's entries one after another.
void set_codebook(Format format, const int8_t* values, size_t count);

}  // namespace forerun
