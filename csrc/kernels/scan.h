// One token's step of a recurrent state, for a strip of 32 value dimensions: [key dimension][32].
// Lanes are value dimensions, so no sum over the state crosses lanes.
#pragma once

static float dot(const float* left, const float* right, int count) {
  Floats sums[kPanelVectors] = {};
  for (int first = 0; first < count; first += kPanel) {
    FORERUN_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const int at = first + v * kLanes;
      sums[v] = fma(load_some(left + at, count - at, 0.f), load_some(right + at, count - at, 0.f), sums[v]);
    }
  }
  return fold<kPanel, float>(sums, kAdd);
}

// The output is taken from the state before the step, so a node without children never writes a state.
template <bool IsDelta, bool HasOutput>
static void scan_step_of(const ScanStep& step) {
  const float *const key = step.key, *const query = step.query, *const before = step.before;
  const int height = step.key_dim;
  Floats recalled[kPanelVectors] = {}, read[kPanelVectors] = {}, update[kPanelVectors];
  for (int i = 0; (IsDelta || HasOutput) && i < height; ++i) {
    FORERUN_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const Floats state = load<Floats>(before + i * kPanel + v * kLanes);
      if constexpr (IsDelta) recalled[v] = fma(state, splat(key[i]), recalled[v]);
      if constexpr (HasOutput) read[v] = fma(state, splat(query[i]), read[v]);
    }
  }
  const Floats decay = splat(step.decay), overlap = splat(HasOutput ? dot(key, query, height) : 0.f);
  FORERUN_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    const int at = v * kLanes;
    const Floats value = load_some(step.value + at, step.width - at, 0.f);
    update[v] = (IsDelta ? fma(recalled[v], -decay, value) : value) * step.rate;
    if constexpr (HasOutput) store_some(step.out + at, step.width - at, fma(read[v], decay, update[v] * overlap));
  }
  float* const after = step.after;
  for (int i = 0; after && i < height; ++i) {
    const Floats share = splat(key[i]);
    FORERUN_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const int at = i * kPanel + v * kLanes;
      store(after + at, fma(load<Floats>(before + at), decay, update[v] * share));
    }
  }
}

static void scan_step(const ScanStep& step) {
  if (step.is_delta)
    step.out ? scan_step_of<true, true>(step) : scan_step_of<true, false>(step);
  else
    step.out ? scan_step_of<false, true>(step) : scan_step_of<false, false>(step);
}
