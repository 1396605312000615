// The exponentials of a softmax, whose operands are never above zero.
#pragma once
#include "simd.h"

// In place, with a relative error of 2e-7 and 2e-8 for each unit below zero. NaN stays NaN, and
// results too small to be normal numbers are zero. One vector's steps each wait for the last, so
// several vectors take each step together.
template <int N>
INLINE void exp_of_negative(Vec (&x)[N]) {
  constexpr float kRounder = 12582912.f + 127;  // Leaves an exponent's bits at the bottom.
  constexpr float kLog2E = 1.44269504f;
  constexpr float kTerms[] = {1.f, 6.93146978e-01f, 2.40222421e-01f, 5.55073375e-02f,
                              9.67151286e-03f, 1.32647271e-03f};
  Vec scales[N], sums[N];
  UNROLL for (int i = 0; i < N; ++i) x[i] = at_least(x[i], splat(-88.f));
  UNROLL for (int i = 0; i < N; ++i) scales[i] = x[i] * kLog2E + kRounder;
  UNROLL for (int i = 0; i < N; ++i) x[i] = x[i] * kLog2E - (scales[i] - kRounder);
  UNROLL for (int i = 0; i < N; ++i) sums[i] = splat(kTerms[5]);
  UNROLL for (int term = 4; term >= 0; --term) {
    UNROLL for (int i = 0; i < N; ++i) sums[i] = sums[i] * x[i] + kTerms[term];
  }
  UNROLL for (int i = 0; i < N; ++i) x[i] = sums[i] * Vec(Bits(scales[i]) << 23);
}

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls body(at, Count<n>) for runs of n vectors that cover the whole vectors from begin to end.
template <class Body>
INLINE void in_runs(long begin, long end, Body body) {
  for (; begin + 4 * kLanes <= end; begin += 4 * kLanes) body(begin, Count<4>{});
  for (; begin < end; begin += kLanes) body(begin, Count<1>{});
}
