// Gumbel noise as a pure function of a key, a position and a token id.
#pragma once

// The first word of Threefry-2x32 with 20 rounds (Salmon et al., 2011). It needs no wide multiply, so it vectorises.
FORERUN_INLINE Words threefry(uint64_t key, Words first, Words second) {
  constexpr int rotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t low = uint32_t(key), high = uint32_t(key >> 32), keys[] = {low, high, low ^ high ^ 0x1bd11bdau};
  first += low;
  second += high;
  FORERUN_UNROLL for (uint32_t round = 0; round < 20; ++round) {
    first += second;
    second = (second << rotations[round % 8] | second >> (32 - rotations[round % 8])) ^ first;
    if (round % 4 == 3) {
      const uint32_t injection = round / 4 + 1;
      first += keys[injection % 3];
      second += keys[(injection + 1) % 3] + injection;
    }
  }
  return first;
}

// -log(-log(1 - u)). Large noise comes from small u, where floats are dense, so unlikely tokens get their due.
FORERUN_INLINE Floats gumbel(Words bits) {
  const Floats uniform = smaller((to_floats((Ints)(bits >> 1)) + 0.5f) * 0x1p-31f, splat(1.f - 0x1p-24f));
  const Floats rest = 1.f - uniform;
  const Floats rounding = ((1.f - rest) - uniform) / rest;
  return -logarithm(-(logarithm(rest) + rounding));
}

static void add_noise(float* values, const uint32_t* tokens, int count, uint64_t key, uint32_t position, float scale) {
  for (int at = 0; at < count; at += kLanes) {
    const Floats before = load_some(values + at, count - at, -kInfinity);
    if (fold<kLanes, float>(&before, kLarger) == -kInfinity) continue;
    const Words ids =
        tokens ? (Words)load_some((const float*)tokens + at, count - at, 0.f) : (Words)lane_numbers() + at;
    const Floats noise = gumbel(threefry(key, ids, position - Words{}));
    store_some(values + at, count - at, fma(noise, splat(scale), before));
  }
}
