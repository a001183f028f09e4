// A dot sums the products of a block's levels and inputs exactly, with a channel in each lane. Its `add` takes a group.
// Included inside an instruction set's namespace, after vectors.h.
#pragma once

enum class LevelSize { small, medium, large, signed_byte };

struct BasicDot {
  static constexpr int kRun = kGroups;   // the most groups between `begin` and `end`
  static constexpr int kSignedBias = 0;  // what signed levels are raised by

  // What cancels the levels' bias, given that for the front two and the back two inputs of all groups.
  static int32_t offset(int32_t front, int32_t back) { return front + back; }
  static Ints begin(int32_t offset) { return splat(offset); }
  static Ints end(Ints sums) { return sums; }
};
