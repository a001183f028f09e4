// The two ways to get a block of integer weights: from a GGUF file, with its values unchanged, or by rounding floats.
#pragma once

#include "../layout.h"

namespace forerun {

// 32 weights of one channel.
struct Levels {
  uint8_t values[kBlock];    // signed in 8 bits, and otherwise raised by the format's `level_bias`
  uint16_t scale;            // a float16, or with superblocks two bytes that multiply the superblock's scales
  uint16_t super_scales[2];  // float16: the scale, and the minimum if there is one
};

// `unit` is a GGUF block or superblock, and `part` says which block of a superblock to read.
Levels read_q8_0(const uint8_t* unit, int part);
Levels read_q4_0(const uint8_t* unit, int part);
Levels read_q5_0(const uint8_t* unit, int part);
Levels read_q4_k(const uint8_t* unit, int part);
Levels read_q5_k(const uint8_t* unit, int part);
Levels read_q6_k(const uint8_t* unit, int part);

Levels quantise_q8(const float* values);
Levels quantise_q4(const float* values);

}  // namespace forerun
