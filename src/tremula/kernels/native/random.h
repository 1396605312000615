// The numbers of ops/random_bits.py, bit for bit, in 32-bit lanes.
#pragma once
#include "simd.h"

// Of a uint32_t, or of Bits.
template <class Word>
INLINE Word mix(Word x) {
  x = (x ^ x >> 16) * 0x21F0AAADu;
  x = (x ^ x >> 15) * 0x735A2D97u;
  return x ^ x >> 15;
}

// What `uniform(key, shape)` draws. An index counts the elements of `shape` in row-major order,
// and only its low 32 bits matter.
struct Stream {
  uint32_t key, step;
  explicit Stream(long seed) : key(uint32_t(seed)), step(mix(uint32_t(seed)) >> 2 | 1) {}

  // Whole numbers below 2^24, for the indices first, first + stride, first + 2 stride...
  Ints grid(long first, long stride = 1) const {
    Bits offsets = Bits(lane_numbers()) * (uint32_t(stride) * step);
    return Ints(mix(offsets + (uint32_t(first) * step + key)) >> 8);
  }

  Vec uniform(long first, long stride = 1) const {
    return __builtin_convertvector(grid(first, stride), Vec) * 0x1p-24f;
  }
};

// `grid(...) >= grid_threshold(p)` is `uniform(...) >= p`, which is what dropout keeps.
inline int32_t grid_threshold(float p) { return int32_t(__builtin_ceilf(p * 0x1p24f)); }
