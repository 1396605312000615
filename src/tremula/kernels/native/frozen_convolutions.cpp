// Convolutions whose weights are packed beforehand. Each adds a bias and a residual, and clamps,
// while its result is still in the cache.
#include "winograd.h"

namespace {

constexpr long kWide = 64;  // Filters are padded to this, which suits vectors of any width.
thread_local Scratch first_scratch, second_scratch, pointer_scratch;

struct Finish {
  float* y;
  const float *bias, *addend;  // The addend is laid out as y is, or is null.
  float low, high;

  void write(float* to, Vec sum, long lanes) const {
    if (addend) sum += load(addend + (to - y), lanes);
    store(to, at_most(at_least(sum, splat(low)), splat(high)), lanes);
  }

  void fetch(const float* to, long count) const {
    for (long at = 0; addend && at < count; at += 16) __builtin_prefetch(addend + (to - y) + at);
  }
};

const float** pointers(long count) {
  return reinterpret_cast<const float**>(pointer_scratch.floats(2 * count));
}

// For each tap in turn, what `Step` pixels read there. Only the first `count` need be set.
template <long Step>
INLINE void find_windows(const Convolution& c, Position& p, long count, const float* x,
                         const float* outside, const float** found) {
  const Axis down = c.down, across = c.across;
  const long top = p.row * down.stride - down.padding, left = p.column * across.stride - across.padding;
  const long right = left + (Step - 1) * across.stride + (across.taps - 1) * across.dilation;
  if (p.column + Step <= across.out_size && left >= 0 && right < across.size) {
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
  for (long r = 0; r < count; ++r, p.advance()) {
    const float** to = found + r;
    for (long i = 0; i < down.taps; ++i) {
      for (long j = 0; j < across.taps; ++j, to += Step) {
        const float* at = c.pixel(x, p.image, p.row * down.stride - down.padding + i * down.dilation,
                                  p.column * across.stride - across.padding + j * across.dilation);
        *to = at ? at : outside;
      }
    }
  }
}

void by_windows(const Convolution& c, Range pixels, Range filters, const float* x,
                const float* panels, const Finish f) {
  const long depth = c.filter_size(), taps = c.down.taps * c.across.taps;
  const long wide = piece(filters.size(), most(kBlock / 2 / depth, kColumns), kColumns);
  const bool finishes = f.addend || f.low > -kInfinity || f.high < kInfinity;
  const float *padding = zeros(c.channels), **rows = pointers(taps * kRows);
  Tile t{rows, 1, nullptr, kColumns, c.channels, taps, nullptr, c.filters};
  for (long first = filters.begin; first < filters.end; first += wide) {
    const long end = least(first + wide, filters.end);
    const long next = end < filters.end ? end : filters.begin;
    const long coming = next == first ? 0 : least(filters.end - next, wide) * depth;
    Lookahead ahead({panels + next * depth, 0, 1}, 1, coming,
                    count_tiles(pixels.size(), end - first), kBlock);
    Position p(pixels.begin, c.down.out_size, c.across.out_size);
    for (long pixel = pixels.begin; pixel < pixels.end; pixel += kRows) {
      const long height = least(pixels.end - pixel, kRows);
      find_windows<kRows>(c, p, height, x, padding, rows);
      for (long filter = first; filter < end; filter += kColumns) {
        const long width = least(end - filter, kColumns);
        t.right = panels + filter * depth, t.addend = f.bias + filter;
        t.result = f.y + pixel * c.filters + filter;
        ahead.step();
        for (long r = 0; f.addend && r < height; ++r) f.fetch(t.result + r * c.filters, width);
        multiply(t, height, width);
        for (long r = 0; finishes && r < height; ++r) {
          float* to = t.result + r * c.filters;
          if (width == kColumns) {
            UNROLL for (long at = 0; at < width; at += kLanes) f.write(to + at, load(to + at), kLanes);
          } else {
            for (long at = 0; at < width; at += kLanes) {
              f.write(to + at, load(to + at, width - at), width - at);
            }
          }
        }
      }
    }
  }
}

void by_winograd(const Convolution& c, Range own, Range filters, const float* x, const float* u,
                 const Finish f) {
  const Patches patches{c};
  const long tall = piece(own.size(), c.channels <= 64 ? 24 : 48, kRows);
  const long row_step = round_up(c.channels, 16) + 16, size = c.channels * kWide;
  const Planes v(first_scratch, tall * row_step), m(second_scratch, tall * kWide);
  const float* padding = zeros(c.channels);
  float* outputs[kPatch * kPatch];
  for (long patch = own.begin; patch < own.end; patch += tall) {
    const long height = least(own.end - patch, tall);
    transform_patches(c, {patch, patch + height}, x, padding, v, row_step);
    for (long filter = filters.begin; filter < filters.end; filter += kWide) {
      const long width = least(filters.end - filter, kWide);
      for (long point = 0; point < kPoints; ++point) {
        const float* block = u + filter * kPoints * c.channels + point * size;
        Lookahead ahead({block + size, 0, 1}, 1, size, count_tiles(height, width), kBlock);
        multiply_packed(height, round_up(width, kLanes), c.channels, {v[point], row_step, 1}, block,
                        {m[point], kWide}, [&] { ahead.step(); });
      }
      Position p = patches.at(patch);
      for (long r = 0; r < height; ++r, p.advance()) {
        patches.outputs<float>(p, f.y + filter, nullptr, outputs);
        for (float* to : outputs) f.fetch(to, to ? width : 0);
        for (long at = 0; at < width; at += kLanes) {
          const float* from = m.data + r * kWide + at;
          const Vec shift = load(f.bias + filter + at, width - at);
          transform<ToPatch>([&](int point) { return load(from + point * m.step); },
                             [&](int i, Vec sum) {
                               if (outputs[i]) f.write(outputs[i] + at, sum + shift, width - at);
                             });
        }
      }
    }
  }
}

constexpr long kPixels = 4;

// V vectors of channels, for kPixels pixels, which share the loads of the weights.
template <int V, bool Whole>
INLINE void depthwise_tile(long channels, long taps, const float* const* windows, long channel,
                           const float* weights, long count, float* to, const Finish& f) {
  const long lanes = Whole ? kLanes : channels - channel;
  Vec sums[kPixels][V];
  UNROLL for (int v = 0; v < V; ++v) {
    const Vec shift = load(f.bias + channel + v * kLanes, lanes);
    UNROLL for (int r = 0; r < kPixels; ++r) sums[r][v] = shift;
  }
  for (long tap = 0; tap < taps; ++tap) {
    UNROLL for (int v = 0; v < V; ++v) {
      const long at = channel + v * kLanes;
      const Vec factor = load(weights + tap * channels + at, lanes);
      UNROLL for (int r = 0; r < kPixels; ++r) {
        sums[r][v] += factor * load(windows[tap * kPixels + r] + at, lanes);
      }
    }
  }
  UNROLL for (int r = 0; r < kPixels; ++r) {
    UNROLL for (int v = 0; v < V; ++v) {
      if (r < count) f.write(to + r * channels + channel + v * kLanes, sums[r][v], lanes);
    }
  }
}

void by_channels(const Convolution& c, Range pixels, const float* x, const float* weights,
                 const Finish f) {
  const long channels = c.groups, taps = c.down.taps * c.across.taps;
  const float *padding = zeros(channels), **windows = pointers(taps * kPixels);
  for (long i = 0; i < taps * kPixels; ++i) windows[i] = padding;
  Position p(pixels.begin, c.down.out_size, c.across.out_size);
  for (long pixel = pixels.begin; pixel < pixels.end; pixel += kPixels) {
    const long count = least(pixels.end - pixel, kPixels);
    find_windows<kPixels>(c, p, count, x, padding, windows);
    float* to = f.y + pixel * channels;
    long channel = 0;
    for (; channel + 2 * kLanes <= channels; channel += 2 * kLanes) {
      depthwise_tile<2, true>(channels, taps, windows, channel, weights, count, to, f);
    }
    for (; channel < channels; channel += kLanes) {
      depthwise_tile<1, false>(channels, taps, windows, channel, weights, count, to, f);
    }
  }
}

// Shares rows of the result, and its filters, among the threads.
template <class Work>
void in_shares(long rows, long filters, long grain, double multiplications, Work work) {
  const Grid grid = Grid::of(rows, filters, 1, threads_for(multiplications, kMultiplicationsPerThread));
  in_parallel(grid.rows * grid.columns, [&](long part) {
    const Range own = share(rows, part % grid.rows, grid.rows);
    const Range columns = share(filters, part / grid.rows, grid.columns, grain);
    if (own.size() && columns.size()) work(own, columns);
  });
}

}  // namespace

KERNEL pack_windows(long filters, long depth, const float* weights, float* panels) {
  pack(Matrix{weights, 1, depth}, depth, filters, panels);
}

// For each kWide filters, the panels of each point in turn: the order in which they are read.
KERNEL pack_winograd(const Convolution* geometry, const float* weights, float* u) {
  const Convolution& c = *geometry;
  for (long filter = 0; filter < c.filters; filter += kWide) {
    transform_weights(c, weights + filter * c.filter_step, least(c.filters - filter, kWide),
                      {u + filter * kPoints * c.channels, c.channels * kWide});
  }
}

KERNEL windows(const Convolution* geometry, const float* x, const float* packed, const float* bias,
               const float* addend, double low, double high, float* y) {
  const Convolution& c = *geometry;
  in_shares(c.out_pixels(), c.filters, kColumns, c.multiplications(), [&](Range own, Range filters) {
    // A run of pixels stays in the cache while all the filters pass by.
    const long run = piece(own.size(), most(kBlock / most(c.channels, c.filters), 192), kRows);
    for (long first = own.begin; first < own.end; first += run) {
      by_windows(c, {first, least(first + run, own.end)}, filters, x, packed,
                 {y, bias, addend, float(low), float(high)});
    }
  });
}

KERNEL winograd(const Convolution* geometry, const float* x, const float* packed, const float* bias,
                const float* addend, double low, double high, float* y) {
  const Convolution& c = *geometry;
  in_shares(Patches{c}.count(), c.filters, kWide, c.multiplications() / 4, [&](Range own, Range filters) {
    by_winograd(c, own, filters, x, packed, {y, bias, addend, float(low), float(high)});
  });
}

// The weights' axes are taps and channels.
KERNEL depthwise(const Convolution* geometry, const float* x, const float* packed, const float* bias,
                 const float* addend, double low, double high, float* y) {
  const Convolution& c = *geometry;
  const long threads = threads_for(4 * c.multiplications(), kMultiplicationsPerThread);
  in_parallel(threads, [&](long part) {
    by_channels(c, share(c.out_pixels(), part, threads), x, packed,
                {y, bias, addend, float(low), float(high)});
  });
}
