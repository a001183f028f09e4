// Functions of one number, applied to a run of them.
#pragma once

// log(1 + e^x). The quotient makes up for what adding 1 rounds away from a small term.
FORERUN_INLINE Floats softplus(Floats x) {
  const Floats term = exponential(smaller(x, -x)), sum = 1.f + term;
  return larger(Floats{}, x) + (sum == 1.f ? term : logarithm(sum) * (term / (sum - 1.f)));
}

FORERUN_INLINE Floats function_of(Function function, Floats x) {
  switch (function) {
    case Function::exp: return exponential(x);
    case Function::log: return logarithm(larger(splat(0x1p-126f), x));
    case Function::softplus: return softplus(x);
    case Function::sigmoid: return 1.f / (1.f + exponential(-x));
    case Function::reciprocal: return 1.f / x;
    case Function::sign: return x > 0.f ? splat(1.f) : x < 0.f ? splat(-1.f) : x;
    case Function::sqrt:
      for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
      return x;
    default:  // `soft_cap` computes tanh
      return x;
  }
}

static void apply(Function function, const float* values, int count, float* out) {
  for (int at = 0; at < count; at += kLanes)
    store_some(out + at, count - at, function_of(function, load_some(values + at, count - at, 1.f)));
  if (function == Function::tanh) soft_cap(out, count, 1, 1);
}
