// Sums of byte products on x86 without VNNI, by way of 16-bit sums of pairs.
#pragma once

// Stops GCC from regrouping a block's additions, which would spill every product.
FORERUN_INLINE Ints pinned(Ints sums) {
  asm("" : "+v"(sums));
  return sums;
}

// Biased weights would saturate the 16-bit pair sums, so their signs move to the inputs instead.
struct ByteDot {
  static constexpr int kBias = 0;
  static Ints prepare(Ints weights) { return weights; }
  static Ints begin(int32_t) { return Ints{}; }
  static Ints add(Ints sums, Ints weights, Ints inputs) {
    return pinned(sums + add_pairs(byte_pairs(byte_magnitudes(weights), times_signs(inputs, weights))));
  }
  static Ints end(Ints sums, int32_t) { return sums; }
};

// Unsigned levels of up to six bits, whose pair sums fit 16 bits.
struct LevelDot {
  static Ints begin(int32_t offset) { return splat(offset); }
  static Ints add(Ints sums, Ints weights, Ints inputs) {
    return pinned(sums + add_pairs(byte_pairs(weights, inputs)));
  }
  static Ints end(Ints sums, int32_t) { return sums; }
};

// Half a block of nibbles sums to at most 16 * 15 * 127, which fits 16 bits.
struct NibbleDot {
  static Ints begin(int32_t) { return Ints{}; }
  static Ints add(Ints sums, Ints weights, Ints inputs) {
    return pinned(add_shorts(sums, byte_pairs(weights, inputs)));
  }
  static Ints end(Ints sums, int32_t offset) { return add_pairs(sums) + offset; }
};
