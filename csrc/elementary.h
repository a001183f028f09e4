// Scalar functions from additions and multiplications alone, because C libraries differ in the last place.
#pragma once

#include <cmath>

namespace forerun {

struct CosineAndSine {
  double cosine, sine;
};

inline CosineAndSine cosine_and_sine(double angle) {
  // 2 pi in two parts; the first has few enough bits that its product with a whole number of turns is exact.
  constexpr double kTauHigh = 0x1.921fb54p+2, kTauLow = 0x1.10b4611a62633p-28;
  const double turns = std::floor(angle / (kTauHigh + kTauLow) + 0.5);
  const double rest = angle - turns * kTauHigh - turns * kTauLow, square = rest * rest;
  double cosine = 1, sine = 1;
  for (int order = 26; order > 0; order -= 2) {
    cosine = 1 - cosine * square * (1. / (order * (order - 1)));
    sine = 1 - sine * square * (1. / (order * (order + 1)));
  }
  return {cosine, sine * rest};
}

inline double natural_log(double value) {
  int exponent;
  const double mantissa = 2 * std::frexp(value, &exponent);
  const double ratio = (mantissa - 1) / (mantissa + 1);
  double series = 0;
  for (int order = 31; order > 0; order -= 2) series = series * ratio * ratio + 2. / order;
  return (exponent - 1) * 0.6931471805599453 + series * ratio;
}

}  // namespace forerun
