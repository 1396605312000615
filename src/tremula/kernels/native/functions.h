// Elementary functions of vectors, within 4 units in the last place. NaN stays NaN.
#pragma once
#include "simd.h"

// The coefficients run from the constant term upwards.
template <class... Rest>
INLINE Vec polynomial(Vec x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return polynomial(x, rest...) * x + first;
  }
}

// Results too small to be normal numbers are zero.
INLINE Vec exp(Vec x) {
  constexpr float kRounder = 12582912.f + 126;  // Leaves an exponent's bits at the bottom.
  Vec bounded = at_most(x, splat(89.f));
  Vec shifted = bounded * 1.44269504f + kRounder, n = shifted - kRounder;
  Vec r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
  // Twice exp(r), times half of 2^n, so that n = 128 still has an exponent.
  Vec twice = polynomial(r, 2.f, 2.f, 0.99999988f, 0.33333040f, 8.3336778e-2f, 1.6747633e-2f,
                         2.7629227e-3f);
  return x < -86.9f ? Vec{} : twice * Vec(Bits(shifted) << 23);
}

INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }

INLINE Vec tanh(Vec x) {
  Vec square = x * x;
  Vec small = x + x * square * polynomial(square, -3.33332819e-1f, 1.33314422e-1f, -5.37397156e-2f,
                                          2.06390888e-2f, -5.70498873e-3f);
  Vec large = 1.f - 2.f / (exp(2.f * abs(x)) + 1.f);
  return square < 0.390625f ? small : copy_sign(large, x);
}

// A ratio of polynomials, with an absolute error below 5e-7.
INLINE Vec erf(Vec x) {
  Vec bounded = at_most(at_least(x, splat(-4.f)), splat(4.f)), square = bounded * bounded;
  Vec above = polynomial(square, -1.60960333e-2f, -2.95459981e-3f, -7.34990630e-4f, -5.69250639e-5f,
                         -2.10102402e-6f, 2.77068142e-8f, -2.72614226e-10f);
  Vec below = polynomial(square, -1.42647391e-2f, -7.37332917e-3f, -1.68282697e-3f, -2.13374055e-4f,
                         -1.45660718e-5f);
  return abs(x) > 3.84f ? copy_sign(splat(1.f), x) : bounded * above / below;
}
