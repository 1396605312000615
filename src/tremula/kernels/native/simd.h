// Vectors of floats, in the compiler's own vector types, so that one source serves AVX2, AVX-512
// and NEON. Defining TREMULA_LANES runs the code of another width on any processor.
#pragma once
#include <cstdint>
#include <cstring>

#ifndef TREMULA_LANES
#if defined(__AVX512F__)
#define TREMULA_LANES 16
#elif defined(__AVX2__)
#define TREMULA_LANES 8
#else
#define TREMULA_LANES 4
#endif
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 64")

constexpr long kLanes = TREMULA_LANES;
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));  // A comparison gives -1 or 0.
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
constexpr float kInfinity = __builtin_inff();

constexpr long least(long a, long b) { return a < b ? a : b; }
constexpr long most(long a, long b) { return a > b ? a : b; }
constexpr long divide_up(long a, long b) { return (a + b - 1) / b; }
constexpr long round_up(long a, long b) { return divide_up(a, b) * b; }

INLINE Vec splat(float x) { return x - Vec{}; }

INLINE Ints lane_numbers() {
  Ints numbers;
  UNROLL for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

using Unaligned = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
INLINE Vec load(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }
INLINE void store(float* to, Vec x) { *reinterpret_cast<Unaligned*>(to) = x; }

// The sanitiser does not see masked moves.
#ifndef __SANITIZE_ADDRESS__
#if defined(__AVX512F__) && TREMULA_LANES == 16
#define TREMULA_MASKS_512
#elif defined(__AVX2__) && TREMULA_LANES == 8
#define TREMULA_MASKS_256
#endif
#endif

// The first `count` floats, and zeros. Any count will do.
INLINE Vec load(const float* from, long count) {
  if (count >= kLanes) return load(from);
#if defined(TREMULA_MASKS_512)
  return __builtin_ia32_loadups512_mask(from, Vec{}, (1 << most(count, 0)) - 1);
#elif defined(TREMULA_MASKS_256)
  return __builtin_ia32_maskloadps256((const Vec*)from, lane_numbers() < int32_t(count));
#else
  Vec x{};
  for (long i = 0; i < count; ++i) x[i] = from[i];
  return x;
#endif
}

INLINE void store(float* to, Vec x, long count) {
  if (count >= kLanes) return store(to, x);
  if (count <= 0) return;
#if defined(TREMULA_MASKS_512)
  __builtin_ia32_storeups512_mask(to, x, (1 << count) - 1);
#else  // AVX2's masked store takes AMD's processors dozens of cycles.
  float spilled[kLanes];
  store(spilled, x);
  long done = 0;
  UNROLL for (long size = kLanes / 2; size > 0; size /= 2) {
    if (count & size) std::memcpy(to + done, spilled + done, 4 * size), done += size;
  }
#endif
}

INLINE Vec abs(Vec x) { return Vec(Bits(x) & 0x7FFFFFFF); }
INLINE Vec copy_sign(Vec size, Vec sign) { return Vec(Bits(abs(size)) | (Bits(sign) & 1u << 31)); }

// If either operand is NaN, these give x.
#if defined(__AVX2__) && TREMULA_LANES == 8  // GCC would compare and blend.
INLINE Vec at_least(Vec x, Vec low) { return __builtin_ia32_maxps256(low, x); }
INLINE Vec at_most(Vec x, Vec high) { return __builtin_ia32_minps256(high, x); }
#elif defined(__AVX512F__) && TREMULA_LANES == 16
INLINE Vec at_least(Vec x, Vec low) { return __builtin_ia32_maxps512_mask(low, x, x, -1, 4); }
INLINE Vec at_most(Vec x, Vec high) { return __builtin_ia32_minps512_mask(high, x, x, -1, 4); }
#else
INLINE Vec at_least(Vec x, Vec low) { return x < low ? low : x; }
INLINE Vec at_most(Vec x, Vec high) { return x > high ? high : x; }
#endif

INLINE Vec sqrt(Vec x) {
  UNROLL for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

// Combines all lanes, as a tree.
template <class Combine>
INLINE float fold(Vec x, Combine combine) {
  UNROLL for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    x = combine(x, __builtin_shuffle(x, lane_numbers() ^ distance));
  }
  return x[0];
}

INLINE float sum(Vec x) {
  return fold(x, [](Vec a, Vec b) { return a + b; });
}

// May pass over NaN.
INLINE float largest(Vec x) {
  return fold(x, [](Vec a, Vec b) { return at_least(a, b); });
}

// Of a square of kLanes vectors, by exchanging ever smaller blocks.
INLINE void transpose(Vec* rows) {
  const Ints lanes = lane_numbers();
  UNROLL for (int block = kLanes / 2; block > 0; block /= 2) {
    const Ints low = (lanes & block) != 0 ? lanes + int(kLanes - block) : lanes, high = low + block;
    UNROLL for (int i = 0; i < kLanes; ++i) {
      if (i & block) continue;
      Vec first = rows[i], second = rows[i + block];
      rows[i] = __builtin_shuffle(first, second, low);
      rows[i + block] = __builtin_shuffle(first, second, high);
    }
  }
}
