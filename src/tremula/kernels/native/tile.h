// The innermost loop of every product: a tile of the result, summed in registers.
//
// The left operand is read where it lies, one number at a time, through a pointer for each row. So
// it needs no packing, may be transposed, and may be the windows of a convolution. The right
// operand is read as whole vectors, best from a packed panel.
#pragma once
#include "simd.h"

constexpr long kRows = 6;
constexpr long kVectors = kLanes == 8 ? 2 : 4;  // AVX2 has 16 registers, and the others 32.
constexpr long kColumns = kVectors * kLanes;

struct Tile {
  const float* const* left;  // kRows pointers for each segment.
  long left_step;            // From one term of the sum to the next.
  const float* right;        // Each row can be read up to a whole number of vectors.
  long right_step = kColumns;
  long depth;  // The terms in each segment. The right operand runs on through all segments.
  long segments = 1;
  float* result;
  long result_step;
  const float* addend = nullptr;  // A bias if its step is 0. It may be the result itself.
  long addend_step = 0;
  const long* places = nullptr;  // If set, the offsets of the result's rows, instead of its step.

  long place(long row) const { return places ? places[row] : row * result_step; }
  const float* addend_row(long row) const {
    return addend + (addend == result ? place(row) : row * addend_step);
  }
};

INLINE void add_product(Vec& sum, Vec left, Vec right) {
#if defined(__FMA__) && TREMULA_LANES == 8
  // With one register to spare, GCC would move the sums about, and spill some.
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(left), "x"(right));
#elif defined(__AVX512F__) && TREMULA_LANES == 16
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
#else
  sum += left * right;
#endif
}

// Adds `Count` terms to each sum, and moves `at` and `right` past them.
template <int Count, int R, int V>
INLINE void add_terms(Vec (&sums)[R][V], const float* const* rows, long& at, long left_step,
                      const float*& right, long right_step) {
  asm("" : "+r"(at), "+r"(right));  // One index for all rows, not a pointer to advance for each.
  UNROLL for (int i = 0; i < Count; ++i) {
    Vec factors[V];
    UNROLL for (int v = 0; v < V; ++v) factors[v] = load(right + i * right_step + v * kLanes);
    UNROLL for (int r = 0; r < R; ++r) {
      const Vec left = splat(rows[r][at + i * left_step]);
      UNROLL for (int v = 0; v < V; ++v) add_product(sums[r][v], left, factors[v]);
    }
  }
  at += Count * left_step, right += Count * right_step;
}

// A `Step` is the left operand's, for packed panels. Known, it saves a tenth of the instructions.
template <int R, int V, int Step = 0>
__attribute__((noinline)) void multiply_tile(const Tile& t, long columns) {
  Vec sums[R][V] = {};
  UNROLL for (int r = 0; r < R; ++r) {
    UNROLL for (int at = 0; at < V * kLanes; at += 16) {
      __builtin_prefetch(t.result + t.place(r) + at, 1);
    }
  }
  const float* right = t.right;
  const long left_step = Step ? Step : t.left_step, right_step = Step ? kColumns : t.right_step;
  for (long segment = 0; segment < t.segments; ++segment) {
    const float* rows[R];
    UNROLL for (int r = 0; r < R; ++r) rows[r] = t.left[segment * kRows + r];
    long k = t.depth, at = 0;
    for (; Step && k >= 4; k -= 4) add_terms<4>(sums, rows, at, left_step, right, right_step);
    for (; k > 0; --k) add_terms<1>(sums, rows, at, left_step, right, right_step);
  }
  if (columns == V * kLanes) {
    if (t.addend) {
      UNROLL for (int r = 0; r < R; ++r) {
        const float* addend = t.addend_row(r);
        UNROLL for (int v = 0; v < V; ++v) sums[r][v] += load(addend + v * kLanes);
      }
    }
    UNROLL for (int r = 0; r < R; ++r) {
      float* result = t.result + t.place(r);
      UNROLL for (int v = 0; v < V; ++v) store(result + v * kLanes, sums[r][v]);
    }
    return;
  }
  Vec spilled[R * V];
  UNROLL for (int i = 0; i < R * V; ++i) spilled[i] = sums[i / V][i % V];
#pragma GCC unroll 1
  for (int i = 0; i < R * V; ++i) {
    long r = i / V, at = i % V * kLanes;
    if (t.addend) spilled[i] += load(t.addend_row(r) + at, columns - at);
    store(t.result + t.place(r) + at, spilled[i], columns - at);
  }
}

// Up to kRows rows and kColumns columns.
template <int R = kRows, int V = kVectors>
INLINE void multiply(const Tile& t, long rows, long columns) {
  if constexpr (R > 1) {
    if (rows < R) return multiply<R - 1, V>(t, rows, columns);
  }
  if constexpr (V > 1 && R == kRows) {
    if (columns <= (V - 1) * kLanes) return multiply<R, V - 1>(t, rows, columns);
  } else if constexpr (V > 1) {  // Short tiles are rare, so they have fewer forms to compile.
    if (columns < V * kLanes) {
      Tile part = t;
      for (long at = 0; at < columns; at += kLanes) {
        part.right = t.right + at, part.result = t.result + at;
        part.addend = t.addend ? t.addend + at : nullptr;
        multiply_tile<R, 1>(part, least(columns - at, kLanes));
      }
      return;
    }
  }
  if constexpr (R == kRows && V == kVectors) {
    if (t.right_step == kColumns && t.left_step == 1) return multiply_tile<R, V, 1>(t, columns);
    if (t.right_step == kColumns && t.left_step == R) return multiply_tile<R, V, R>(t, columns);
  }
  multiply_tile<R, V>(t, columns);
}
