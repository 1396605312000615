// The instructions that reduce. With kProducts, they reduce x * y, and otherwise x.
#pragma once
#include "operands.h"

template <bool kProducts>
INLINE Vec term(const Value& x, const Value& y, long row, long column) {
  const Vec first = load(x.row(row) + column * x.step);
  return kProducts ? first * load(y.row(row) + column * y.step) : first;
}

template <bool kProducts, class Combine>
INLINE float reduce_row(Value x, Value y, long row, long count, float neutral, Combine combine) {
  Vec parts[4] = {splat(neutral), splat(neutral), splat(neutral), splat(neutral)};
  long i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    UNROLL for (long j = 0; j < 4; ++j) {
      parts[j] = combine(parts[j], term<kProducts>(x, y, row, i + j * kLanes));
    }
  }
  for (; i < count; i += kLanes) {
    const Vec each = term<kProducts>(x, y, row, i);
    parts[0] = combine(parts[0], lane_numbers() < int(count - i) ? each : splat(neutral));
  }
  return fold(combine(combine(parts[0], parts[1]), combine(parts[2], parts[3])), combine);
}

template <bool kProducts>
INLINE float sum_row(Value x, Value y, long row, long count) {
  return reduce_row<kProducts>(x, y, row, count, 0, [](Vec a, Vec b) { return a + b; });
}

// May pass over NaN.
INLINE float largest_in_row(Value x, long row, long count) {
  auto larger = [](Vec a, Vec b) { return at_least(a, b); };
  return reduce_row<false>(x, x, row, count, -kInfinity, larger);
}

INLINE void add_to_doubles(double* to, Vec x) {
  using Floats = float __attribute__((vector_size(2 * kLanes)));
  using Doubles = double __attribute__((vector_size(4 * kLanes), aligned(8), may_alias));
  Floats halves[2];
  std::memcpy(halves, &x, sizeof x);
  UNROLL for (long i = 0; i < 2; ++i) {
#ifdef TREMULA_AVX2_CONVERSIONS
    reinterpret_cast<Doubles*>(to)[i] += __builtin_ia32_cvtps2pd256(halves[i]);
#else
    reinterpret_cast<Doubles*>(to)[i] += __builtin_convertvector(halves[i], Doubles);
#endif
  }
}

// Adds a tile to `totals`, which are laid out as `operand` is. Doubles keep long sums accurate.
template <bool kProducts>
static void accumulate(const Operand& operand, Tile tile, Value x, Value y, double* totals) {
  const long stride = operand.stride, row_stride = operand.row_stride(), columns = tile.columns;
  for (long first = 0, count; first < tile.rows; first += count) {
    // The rows that go to the same totals.
    count = stride && !row_stride ? operand.run_from(tile.row + first, tile.rows - first) : 1;
    double* to = totals + operand.offset_of(tile.row + first, tile.column);
    if (!stride) *to += sum_row<kProducts>(x, y, first, columns);
    long i = 0;
    for (; stride == 1 && i + 4 * kLanes <= columns; i += 4 * kLanes) {
      Vec sums[4] = {};
      for (long row = first; row < first + count; ++row) {
        UNROLL for (long j = 0; j < 4; ++j) sums[j] += term<kProducts>(x, y, row, i + j * kLanes);
      }
      UNROLL for (long j = 0; j < 4; ++j) add_to_doubles(to + i + j * kLanes, sums[j]);
    }
    for (; stride && i < columns; i += kLanes) {
      Vec sum{};
      for (long row = first; row < first + count; ++row) sum += term<kProducts>(x, y, row, i);
      for (long lane = 0; lane < least(kLanes, columns - i); ++lane) {
        to[(i + lane) * stride] += sum[lane];
      }
    }
  }
}
