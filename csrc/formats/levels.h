// One channel's block of integer weights, in the order that the kernels read. A group is four weights.
#pragma once

#include "../layout.h"

namespace forerun {

struct ChannelBlock {
  uint32_t words[kGroups];   // as many as the format has bits
  uint8_t side[4];           // as many as it has side bytes
  uint16_t super_scales[2];  // float16: the scale, and the minimum if there is one
};

// Some bits of a group's levels. They are at the same place in each of a word's four bytes.
struct Piece {
  int word = 0, shift = 0, bits = 0;
};

// Each byte holds as many whole levels as fit, since those take the fewest instructions to read. The other levels are
// pieced together from the bits left over, lowest piece first.
constexpr int kMostPieces = 3;
// clang-format off
constexpr Piece kPiecesOf3Bits[kGroups][kMostPieces] = {
  {{0, 0, 3}}, {{0, 3, 3}}, {{1, 0, 3}}, {{0, 6, 2}, {1, 6, 1}},
  {{1, 3, 3}}, {{2, 0, 3}}, {{2, 3, 3}}, {{1, 7, 1}, {2, 6, 2}}};
constexpr Piece kPiecesOf5Bits[kGroups][kMostPieces] = {
  {{0, 0, 5}}, {{1, 0, 5}}, {{0, 5, 3}, {1, 5, 2}}, {{2, 0, 5}},
  {{3, 0, 5}}, {{1, 7, 1}, {2, 5, 3}, {3, 5, 1}}, {{4, 0, 5}}, {{3, 6, 2}, {4, 5, 3}}};
constexpr Piece kPiecesOf6Bits[kGroups][kMostPieces] = {
  {{0, 0, 6}}, {{1, 0, 6}}, {{2, 0, 6}}, {{0, 6, 2}, {1, 6, 2}, {2, 6, 2}},
  {{3, 0, 6}}, {{4, 0, 6}}, {{5, 0, 6}}, {{3, 6, 2}, {4, 6, 2}, {5, 6, 2}}};
// clang-format on

// A piece that the group does not need has no bits.
static constexpr Piece piece_of(int bits, int group, int index) {
  if (bits == 3) return kPiecesOf3Bits[group][index];
  if (bits == 5) return kPiecesOf5Bits[group][index];
  if (bits == 6) return kPiecesOf6Bits[group][index];
  return index == 0 ? Piece{group * bits / 8, group * bits % 8, bits} : Piece{};
}

// The lowest bits of each byte of a word.
static constexpr uint32_t low_bits(int bits) { return ((1u << bits) - 1) * 0x01010101u; }

// Floats, rounded to the levels of Q8_0 and Q4_0.
struct Levels {
  uint8_t values[kBlock];
  uint16_t scale;  // float16
};

Levels quantise_q8(const float* values);
Levels quantise_q4(const float* values);

}  // namespace forerun
