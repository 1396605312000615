// The tile of a product whose right operand was packed beforehand. It fetches the weights that come
// next as it multiplies, and adds a bias and a residual, and clamps, in its registers.
#pragma once
#include <initializer_list>

#include "activations.h"
#include "tile.h"

struct FrozenTile {
  const float* const* left;  // kRows pointers for each segment, all of them readable.
  long first = 0, terms, segments = 1;  // The part of each segment that is summed.
  const float* right;
  float* result;
  long step;  // Of the result's rows, and of the addend's.
  const float *bias = nullptr, *addend = nullptr;
  const Activation* activation = nullptr;
  const float* ahead;  // To be fetched: `pace` bytes for each fetch.
  long pace = 0;

  static constexpr int kTerms = 4, kFetches = kColumns > 16 ? 6 : 2;

  // Spreads the fetching of `floats` floats over this tile's terms.
  void fetch(const float* from, long floats) {
    const int fetches = most(terms / kTerms * segments, 1) * kFetches;
    ahead = from, pace = least(unsigned(4 * floats + fetches - 1) / fetches, 64);
  }
};

// In place, while the rows are in the cache.
__attribute__((noinline)) inline void activate(const Activation a, float* y, long rows, long step,
                                               long columns) {
  with_kind(a.kind, [=](auto kind) {
    for (float* row = y; kind != kNone && row < y + rows * step; row += step) {
      for (long at = 0; at < columns; at += kLanes) {
        const Vec z = load(row + at, columns - at);
        store(row + at, activated<kind>(z, splat(a.first), splat(a.second)).value, columns - at);
      }
    }
  });
}

inline bool is_clamp(const Activation& a) { return a.kind == kRelu || a.kind == kClamp; }

// For tiles that the result does not fill.
__attribute__((noinline)) inline void finish_part(const FrozenTile& t, const Vec* sums, long vectors,
                                                  long rows, long columns) {
  for (long r = 0; r < rows; ++r) {
    for (long at = 0; at < columns; at += kLanes) {
      Vec sum = sums[r * vectors + at / kLanes];
      if (t.addend) sum += load(t.addend + r * t.step + at, columns - at);
      store(t.result + r * t.step + at, sum, columns - at);
    }
  }
  if (t.activation) activate(*t.activation, t.result, rows, t.step, columns);
}

template <int R, int V>
__attribute__((noinline)) void multiply_frozen(const FrozenTile& t, long rows, long columns) {
  Vec sums[R][V];
  UNROLL for (int v = 0; v < V; ++v) {
    const long lanes = v < V - 1 ? kLanes : columns - v * kLanes;
    const Vec start = t.bias ? load(t.bias + v * kLanes, lanes) : Vec{};
    UNROLL for (int r = 0; r < R; ++r) sums[r][v] = start;
  }
  const long step = t.step, pace = t.pace;
  for (const float* soon : {t.addend, static_cast<const float*>(t.result)}) {
    for (long r = 0; soon && r < R; ++r) {
      UNROLL for (int at = 0; at < V * kLanes; at += 16) __builtin_prefetch(soon + r * step + at);
    }
  }
  const float* right = t.right;
  const char* ahead = reinterpret_cast<const char*>(t.ahead);
  for (long segment = 0; segment < t.segments; ++segment) {
    const float* left[R];
    UNROLL for (int r = 0; r < R; ++r) left[r] = t.left[segment * kRows + r];
    long at = t.first;
    const long end = at + t.terms;
    while (at + t.kTerms <= end) {
      UNROLL for (int i = 0; i < t.kFetches; ++i) {
        __builtin_prefetch(ahead, 0, 2), ahead += pace;
        asm("" : "+r"(ahead));  // GCC would keep each multiple of the pace, and spill them.
      }
      add_terms<FrozenTile::kTerms>(sums, left, at, 1, right, kColumns);
    }
    while (at < end) add_terms<1>(sums, left, at, 1, right, kColumns);
  }
  if (rows < R || columns < V * kLanes) {
    Vec spilled[R * V];
    UNROLL for (int i = 0; i < R * V; ++i) spilled[i] = sums[i / V][i % V];
    return finish_part(t, spilled, V, rows, columns);
  }
  if (const float* addend = t.addend) {
    UNROLL for (int i = 0; i < R * V; ++i) sums[i / V][i % V] += load(addend + i / V * step + i % V * kLanes);
  }
  const Activation* a = t.activation;
  if (a && is_clamp(*a)) {
    const Vec low = splat(a->first), high = splat(a->second);
    UNROLL for (int i = 0; i < R * V; ++i) sums[i / V][i % V] = at_most(at_least(sums[i / V][i % V], low), high);
    a = nullptr;
  }
  float* result = t.result;
  UNROLL for (int i = 0; i < R * V; ++i) store(result + i / V * step + i % V * kLanes, sums[i / V][i % V]);
  if (a) activate(*a, result, R, step, columns);
}

// Up to kRows rows and kColumns columns. Few heights keep the build short.
template <int V = kVectors>
INLINE void multiply(const FrozenTile& t, long rows, long columns) {
  if constexpr (V > 1) {
    if (columns <= (V - 1) * kLanes) return multiply<V - 1>(t, rows, columns);
  }
  if constexpr (V == kVectors) {
    if (rows == 1) return multiply_frozen<1, V>(t, rows, columns);
    if (rows <= kRows - 2) return multiply_frozen<kRows - 2, V>(t, rows, columns);
  }
  if (rows < kRows) return multiply_frozen<kRows - 1, V>(t, rows, columns);
  multiply_frozen<kRows, V>(t, rows, columns);
}

// The height of the next tile, such that none at the end is much shorter than the others.
inline long next_height(long rows_left) {
  const long tiles = divide_up(rows_left, kRows);
  return tiles >= kRows ? kRows : unsigned(rows_left + tiles - 1) / unsigned(tiles);
}
