#include "quantise.h"

#include <algorithm>
#include <cmath>

#include "half.h"
#include "layout.h"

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

uint16_t quantise_q8(const float* values, int8_t* bytes) {
  const uint16_t scale = to_f16(largest_magnitude(values, kBlock) / 127);
  float levels[kBlock];
  round_all(values, from_f16(scale), -127, 127, levels);
  for (int i = 0; i < kBlock; ++i) bytes[i] = int8_t(levels[i]);
  return scale;
}

// Tries several levels for the largest weight, refits the scale to each rounding, and keeps the least squared error.
uint16_t quantise_q4(const float* values, int8_t* bytes) {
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
  const uint16_t scale = to_f16(best_scale);
  round_all(values, from_f16(scale), -8, 7, levels);
  for (int i = 0; i < kBlock / 2; ++i) bytes[i] = int8_t((int(levels[i]) + 8) | (int(levels[i + 16]) + 8) << 4);
  return scale;
}

}  // namespace forerun
