// A convolution with packed weights, as a product of its windows. A linear layer is one as well.
#pragma once
#include "convolution.h"
#include "frozen_tile.h"
#include "turns.h"

constexpr long kWide = 64;  // Filters are padded to this, which suits vectors of any width.

// y = activation(convolution(x) + bias + addend). The addend is laid out as y is. Either may be null.
struct Operands {
  const Convolution& c;
  const float *x, *weights, *bias, *addend;
  float* y;
  Activation activation;
};

// For kernels that store one vector at a time.
struct Finish {
  float* y;
  const float *bias, *addend;
  Vec low, high;
  bool is_partial;  // The activation is no clamp, and is left to the caller.

  explicit Finish(const Operands& o)
      : y(o.y), bias(o.bias), addend(o.addend),
        low(splat(is_clamp(o.activation) ? o.activation.first : -kInfinity)),
        high(splat(is_clamp(o.activation) ? o.activation.second : kInfinity)),
        is_partial(o.activation.kind != kNone && !is_clamp(o.activation)) {}

  Vec shift(long filter, long lanes) const { return bias ? load(bias + filter, lanes) : Vec{}; }

  __attribute__((always_inline)) void write(long place, Vec sum, long lanes) const {
    if (addend) sum += load(addend + place, lanes);
    store(y + place, at_most(at_least(sum, low), high), lanes);
  }
};

inline const float** pointers(long count) {
  static thread_local Scratch scratch;
  return reinterpret_cast<const float**>(scratch.floats(2 * count));
}

// For each tap in turn, what `Step` pixels read there. Those past `count` read nothing of x.
template <long Step>
INLINE void find_windows(const Convolution& c, Position& p, long count, const float* x,
                         const float* outside, const float** found) {
  const Axis down = c.down, across = c.across;
  const long top = p.row * down.stride - down.padding, left = p.column * across.stride - across.padding;
  const long right = left + (Step - 1) * across.stride + (across.taps - 1) * across.dilation;
  if (count == Step && p.column + Step <= across.out_size && left >= 0 && right < across.size) {
    // Most runs of pixels lie in one row, and clear of its ends.
    for (long i = 0; i < down.taps; ++i) {
      const float* row = c.pixel(x, p.image, top + i * down.dilation, left);
      const long step = row ? c.pixel_step : 0;
      for (long j = 0; j < across.taps; ++j, found += Step) {
        const float* at = (row ? row : outside) + j * across.dilation * step;
        UNROLL for (long r = 0; r < Step; ++r) found[r] = at + r * across.stride * step;
      }
    }
    p.column += Step - 1, p.advance();
    return;
  }
  for (long r = 0; r < Step; ++r) {
    const float** to = found + r;
    for (long i = 0; i < down.taps; ++i) {
      for (long j = 0; j < across.taps; ++j, to += Step) {
        const float* at = c.pixel(x, p.image, p.row * down.stride - down.padding + i * down.dilation,
                                  p.column * across.stride - across.padding + j * across.dilation);
        *to = at && r < count ? at : outside;
      }
    }
    if (r < count) p.advance();
  }
}

inline bool is_pointwise(const Convolution& c) {
  auto plain = [](const Axis& a) { return a.taps == 1 && a.stride == 1 && !a.padding; };
  return plain(c.down) && plain(c.across);
}

// The weights pass by in blocks of whole taps, or of parts of one. `next` is the first filter of
// the work that comes after this.
inline void by_windows(const Operands& o, Range pixels, Range filters, long next) {
  const Convolution& c = o.c;
  const long depth = c.filter_size(), taps = c.down.taps * c.across.taps;
  const long deep = piece(c.channels, kDepth, 1), together = piece(taps, most(kDepth / c.channels, 1), 1);
  const long tiles = divide_up(pixels.size(), kRows), panels = divide_up(filters.size(), kColumns);
  const bool pointwise = is_pointwise(c);
  const float *padding = pointwise ? nullptr : zeros(c.channels), **rows = pointers(taps * kRows);
  FrozenTile t;
  t.step = c.filters;
  for (long done = 0, tap = 0; done < depth;) {
    t.left = rows + tap * kRows;
    t.terms = least(c.channels - t.first, deep), t.segments = least(taps - tap, together);
    const long terms = t.terms * t.segments, portion = divide_up(terms * kColumns, tiles);
    const bool starts = !done, ends = done + terms == depth;
    const bool stays = starts && ends && next == filters.begin;
    const float* coming = o.weights + (ends ? next * depth : filters.begin * depth + (done + terms) * kColumns);
    t.activation = ends && o.activation.kind != kNone ? &o.activation : nullptr;
    // Weights that stay in the cache need no fetching, so the rows that come next are fetched.
    const long rows_portion = pointwise ? kRows * depth / panels : 0;
    t.fetch(coming, stays ? rows_portion : portion);
    Position p(pixels.begin, c.down.out_size, c.across.out_size);
    for (long pixel = pixels.begin, height; pixel < pixels.end; pixel += height, coming += portion) {
      height = next_height(pixels.end - pixel);
      if (pointwise) {
        UNROLL for (long r = 0; r < kRows; ++r) rows[r] = o.x + (pixel + least(r, height - 1)) * c.pixel_step;
      } else {
        find_windows<kRows>(c, p, height, o.x, padding, rows);
      }
      for (long panel = 0, filter = filters.begin; panel < panels; ++panel, filter += kColumns) {
        const long place = pixel * c.filters + filter;
        t.right = o.weights + filter * depth + done * kColumns, t.result = o.y + place;
        t.bias = starts && o.bias ? o.bias + filter : nullptr;
        t.addend = !starts ? t.result : o.addend ? o.addend + place : nullptr;
        t.ahead = stays ? rows[0] + height * depth + panel * rows_portion : coming + panel * kColumns * depth;
        multiply(t, height, least(filters.end - filter, kColumns));
      }
    }
    done += terms, t.first += t.terms;
    if (t.first == c.channels) t.first = 0, tap += t.segments;
  }
}

// Runs of rows that are no longer than `limit`, and as many more as give the threads equal shares.
inline long count_runs(long rows, long limit, long groups, long threads) {
  long runs = divide_up(rows, limit);
  while (runs * groups < 8 * threads && runs * groups % threads && rows > 2 * kRows * runs) ++runs;
  return runs;
}

// On all threads. A run of pixels stays in the cache while the groups of filters pass by.
inline void by_windows(const Operands& o) {
  const Convolution& c = o.c;
  const long threads = threads_for(c.multiplications(), kMultiplicationsPerThread);
  const long pixels = c.out_pixels(), depth = c.filter_size();
  long limit = most(kBlock / 2 / c.channels, 96), wide = round_up(c.filters, kWide);
  if (depth * wide <= kBlock / 3 && pixels >= 48 * threads) {
    limit = least(limit, most(pixels / (8 * threads), 24));
  } else {
    const long even = divide_up(pixels, limit) * c.filters / (8 * threads);
    wide = most(least(kBlock / 6 / least(depth, kDepth), even) / kWide, 1) * kWide;
  }
  const long groups = divide_up(c.filters, wide), runs = count_runs(pixels, limit, groups, threads);
  Turns(runs * groups, threads).run([&](long task, long) {
    const Range own = share(pixels, task / groups, runs, pixels > 96 * runs ? kRows : 1);
    const long first = task % groups * wide;
    by_windows(o, own, {first, least(first + wide, c.filters)}, (task + 1) % groups * wide);
  });
}
