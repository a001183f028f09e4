// Sums of byte products on x86 without VNNI, by way of 16-bit sums of pairs. dots.h says what a dot is.
#pragma once

constexpr bool kSumsInPairs = true;

// Stops GCC from regrouping a block's additions, which would spill every product.
FORERUN_INLINE Ints pinned(Ints sums) {
  asm("" : "+v"(sums));
  return sums;
}

// Unsigned levels of up to seven bits, whose pair sums fit 16 bits.
struct LevelDot : BasicDot {
  static Ints add(Ints sums, Ints weights, Ints inputs) {
    return pinned(sums + add_pairs(byte_pairs(weights, inputs)));
  }
};

// Unsigned levels so small that `Run` groups are summed in 16 bits. Each of a channel's two sums starts at its own
// offset. So it may wrap around on the way, and only the sum without the bias has to fit.
template <int Run>
struct ShortDot : BasicDot {
  static constexpr int kRun = Run;
  static int32_t offset(int32_t front, int32_t back) { return int32_t(uint16_t(front) | uint32_t(back) << 16); }
  static Ints add(Ints sums, Ints weights, Ints inputs) {
    return pinned(add_shorts(sums, byte_pairs(weights, inputs)));
  }
  static Ints end(Ints sums) { return add_pairs(sums); }
};

// Signed bytes. Raised to be unsigned they would saturate the pair sums, so their signs move to the inputs instead.
struct ByteDot : BasicDot {
  static Ints prepare(Ints weights) { return weights; }
  static Ints begin(int32_t) { return Ints{}; }
  static Ints add(Ints sums, Ints weights, Ints inputs) {
    return pinned(sums + add_pairs(byte_pairs(byte_magnitudes(weights), times_signs(inputs, weights))));
  }
};

// clang-format off
template <LevelSize Size> struct DotChoice { using Dot = LevelDot; };
template <> struct DotChoice<LevelSize::small> { using Dot = ShortDot<kGroups>; };
template <> struct DotChoice<LevelSize::medium> { using Dot = ShortDot<kGroups / 2>; };
template <> struct DotChoice<LevelSize::signed_byte> { using Dot = ByteDot; };
// clang-format on

template <LevelSize Size>
using DotFor = typename DotChoice<Size>::Dot;
