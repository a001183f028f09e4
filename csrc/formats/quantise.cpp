// Rounds 32 weights to small integers with a float16 scale.
#include <algorithm>
#include <cmath>

#include "../half.h"
#include "levels.h"

namespace forerun {
namespace {

// A NaN becomes `lowest`, so the result always converts to an integer.
void round_all(const float* values, float scale, float lowest, float highest, float* levels) {
  const float inverse = scale != 0 ? 1 / scale : 0;
  for (int i = 0; i < kBlock; ++i) {
    const float level = values[i] * inverse + 0x1.8p23f - 0x1.8p23f;
    levels[i] = std::min(highest, std::max(lowest, level));
  }
}

float dot(const float* a, const float* b) {
  float sums[4] = {};
  for (int i = 0; i < kBlock; i += 4)
    for (int lane = 0; lane < 4; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

}  // namespace

Levels quantise_q8(const float* values) {
  Levels out{};
  out.scale = to_f16(largest_magnitude(values, kBlock) / 127);
  float levels[kBlock];
  round_all(values, from_f16(out.scale), -127, 127, levels);
  for (int i = 0; i < kBlock; ++i) out.values[i] = uint8_t(int(levels[i]));
  return out;
}

// Tries several levels for the largest weight, refits the scale to each rounding, and keeps the least squared error.
Levels quantise_q4(const float* values) {
  const float largest = largest_magnitude(values, kBlock);
  const float peak = std::find(values, values + kBlock, largest) != values + kBlock ? largest : -largest;
  float levels[kBlock], best_scale = peak / -8, best_fit = 0;
  for (float level : {-8.f, -7.f, -7.3f, -7.6f, -8.3f, -8.6f, -9.f}) {
    round_all(values, peak / level, -8, 7, levels);
    const float overlap = dot(values, levels), length = dot(levels, levels);
    if (length > 0 && overlap * overlap / length > best_fit) {
      best_scale = overlap / length;
      best_fit = overlap * overlap / length;
    }
  }
  Levels out{};
  out.scale = to_f16(best_scale);
  round_all(values, from_f16(out.scale), -8, 7, levels);
  for (int i = 0; i < kBlock; ++i) out.values[i] = uint8_t(int(levels[i]) + 8);
  return out;
}

}  // namespace forerun
