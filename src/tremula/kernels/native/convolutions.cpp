// Convolutions as matrix products whose rows are the windows, which are never written out whole.
#include "convolution.h"

namespace {

// The pixels of a result along one axis, and the taps that reach them: `count` of them, of which
// the t-th reads the source at `first + t * gap` from the window's start.
struct Sweep {
  long positions, source_step, result_first, result_step;
  long count, first, gap, first_weight, weight_gap;
};

Sweep forward_sweep(const Axis& a) {
  return {a.out_size, a.stride, 0, 1, a.taps, -a.padding, a.dilation, 0, a.weight_step};
}

// Of the input's pixels, those that are `phase` past a multiple of the stride share their taps.
Sweep backward_sweep(const Axis& a, long phase) {
  Sweep s{divide_up(a.size - phase, a.stride), 1, phase, a.stride};
  for (long tap = 0; tap < a.taps; ++tap) {
    const long offset = phase + a.padding - tap * a.dilation;
    if (offset % a.stride) continue;
    if (s.count == 0) s.first = offset / a.stride, s.first_weight = tap * a.weight_step;
    if (s.count == 1) {
      s.gap = offset / a.stride - s.first, s.weight_gap = tap * a.weight_step - s.first_weight;
    }
    ++s.count;
  }
  return s;
}

// One group's part of the convolution `c`, for some pixels and filters, on this thread.
void correlate(const Convolution& c, const Sweep& down, const Sweep& across, Range pixels,
               Range filters, const float* x, const float* weights, const float* bias, float* y) {
  constexpr long kMostTerms = 640, kMostTaps = 64;
  static thread_local Scratch scratch;
  const long taps = down.count * across.count, deep = piece(c.channels, kMostTerms, 1);
  const long together = most(piece(taps, least(kMostTerms / deep, kMostTaps), 1), 1);
  const long widest = most(kBlock / (deep * together) / kColumns, 1) * kColumns;
  const long wide = piece(filters.size(), widest, kColumns);
  float* panels = scratch.floats(packed_size(deep * together, wide));
  const float *padding = zeros(deep), *windows[kMostTaps * kRows];
  long places[kRows], rows[kMostTaps], columns[kMostTaps];
  Tile t{windows, 1};
  t.result_step = 0, t.places = places;
  for (long filter = filters.begin; filter < filters.end; filter += wide) {
    const long width = least(filters.end - filter, wide);
    for (long tap = 0; tap == 0 || tap < taps; tap += together) {
      for (long channel = 0; channel < c.channels; channel += deep) {
        t.segments = least(taps - tap, together), t.depth = least(c.channels - channel, deep);
        const long terms = t.segments * t.depth;
        for (long s = 0; s < t.segments; ++s) {
          const long i = (tap + s) / across.count, j = (tap + s) % across.count;
          rows[s] = down.first + i * down.gap, columns[s] = across.first + j * across.gap;
          const float* w = weights + down.first_weight + i * down.weight_gap + across.first_weight;
          const Matrix matrix{w + j * across.weight_gap, c.channel_step, c.filter_step};
          pack(matrix.from(channel, filter), t.depth, width, panels + s * t.depth * kColumns, terms);
        }
        Position p(pixels.begin, down.positions, across.positions);
        for (long pixel = pixels.begin; pixel < pixels.end; pixel += kRows) {
          const long height = least(pixels.end - pixel, kRows);
          for (long r = 0; r < height; ++r, p.advance()) {
            const long top = p.row * down.source_step, left = p.column * across.source_step;
            for (long s = 0; s < t.segments; ++s) {
              const float* at = c.pixel(x + channel, p.image, top + rows[s], left + columns[s]);
              windows[s * kRows + r] = at ? at : padding;
            }
            const long row = p.image * c.down.out_size + down.result_first + p.row * down.result_step;
            const long column = across.result_first + p.column * across.result_step;
            places[r] = (row * c.across.out_size + column) * c.out_step();
          }
          for (long n = 0; n < width; n += kColumns) {
            t.right = panels + n * terms, t.result = y + filter + n;
            t.addend = tap || channel ? t.result : bias ? bias + filter + n : nullptr;
            multiply(t, height, least(width - n, kColumns));
          }
        }
      }
    }
  }
}

void correlate_in_parallel(const Convolution& c, const Sweep& down, const Sweep& across,
                           long group_step, const float* x, const float* weights,
                           const float* bias, float* y) {
  const long pixels = c.batch * down.positions * across.positions;
  const long terms = most(down.count * across.count * c.channels, 8);
  if (pixels <= 0) return;
  const long threads = threads_for(1.0 * pixels * c.out_step() * terms, kMultiplicationsPerThread);
  const Grid grid = Grid::of(pixels, c.filters, 1, threads);
  in_parallel(grid.rows * grid.columns, [&](long part) {
    const Range own = share(pixels, part % grid.rows, grid.rows, kRows);
    const Range filters = share(c.filters, part / grid.rows, grid.columns, kColumns);
    for (long g = 0; g < c.groups; ++g) {
      correlate(c, down, across, own, filters, x + g * c.channels, weights + g * group_step,
                bias ? bias + g * c.filters : nullptr, y + g * c.filters);
    }
  });
}

// Packs the windows of some pixels, as rows that have a column for each tap and channel.
struct Windows {
  const Convolution& c;
  const float* x;
  long first_pixel = 0, first_column = 0;

  Windows from(long pixel, long column) const { return {c, x, pixel, column}; }
  Lookahead lookahead(Range, Range, long) const { return {}; }

  void pack(Range pixels, Range columns, float* panels) const {
    constexpr long kAtOnce = 8;
    pixels = {first_pixel + pixels.begin, first_pixel + pixels.end};
    columns = {first_column + columns.begin, first_column + columns.end};
    static thread_local Scratch scratch;
    const long step = round_up(columns.size(), kLanes) + kLanes;
    float* rows = scratch.floats(kAtOnce * step);
    const Position first_tap(columns.begin / c.channels, c.down.taps, c.across.taps);
    Position p(pixels.begin, c.down.out_size, c.across.out_size);
    for (long done = 0; done < pixels.size(); done += kAtOnce) {
      const long height = least(pixels.size() - done, kAtOnce);
      for (long r = 0; r < height; ++r, p.advance()) {
        Position tap = first_tap;
        for (long n = 0, channel = columns.begin % c.channels; n < columns.size(); tap.advance()) {
          const long count = least(c.channels - channel, columns.size() - n);
          const float* from = c.pixel(
              x + channel, p.image,
              p.row * c.down.stride - c.down.padding + tap.row * c.down.dilation,
              p.column * c.across.stride - c.across.padding + tap.column * c.across.dilation);
          for (long i = 0; i < count; i += kLanes) {
            store(rows + r * step + n + i, from ? load(from + i, count - i) : Vec{});
          }
          n += count, channel = 0;
        }
      }
      ::pack({rows, step, 1}, height, columns.size(), panels + done * kColumns, pixels.size());
    }
  }
};

// Adds some rows of pixels to the transposed gradient of the weights, for an input with so few
// channels that a row of pixels is in the cache whole. It has no padding at the sides, so each
// weight meets evenly spaced numbers, which need no packing.
void differentiate_rows(const Convolution& c, Range rows, Range filters, const float* x,
                        const float* dy, Result dw) {
  static thread_local Scratch scratch;
  const long width = c.across.out_size, together = most(least(256 / width, 16), 1);
  float* panels = scratch.floats(packed_size(together * width, filters.size()));
  const float *padding = zeros(c.across.size * c.pixel_step), *windows[16 * kRows];
  Tile t{windows, c.across.stride * c.pixel_step};
  t.depth = width, t.result_step = dw.row_step;
  for (long row = rows.begin; row == rows.begin || row < rows.end; row += together) {
    t.segments = least(rows.end - row, together);
    const long terms = t.segments * width;
    pack(Matrix{dy, c.filters, 1}.from(row * width, filters.begin), terms, filters.size(), panels);
    const Position first(row, c.down.out_size, 1);
    Position weight(0, c.down.taps, c.channels);
    for (long done = 0; done < c.filter_size(); done += kRows) {
      const long height = least(c.filter_size() - done, kRows);
      for (long r = 0; r < height; ++r, weight.advance()) {
        Position p = first;
        for (long s = 0; s < t.segments; ++s, p.advance()) {
          const long source = p.row * c.down.stride - c.down.padding + weight.row * c.down.dilation;
          const float* at = c.pixel(x + weight.column, p.image, source, 0);
          windows[s * kRows + r] = at ? at : padding;
        }
      }
      for (long n = 0; n < filters.size(); n += kColumns) {
        t.right = panels + n * terms, t.result = dw.from(done, filters.begin + n).data;
        t.addend = row > rows.begin ? t.result : nullptr;
        multiply(t, height, least(filters.size() - n, kColumns));
      }
    }
  }
}

}  // namespace

KERNEL forward(const Convolution* c, const float* x, const float* weights, const float* bias,
               float* y) {
  correlate_in_parallel(*c, forward_sweep(c->down), forward_sweep(c->across),
                        c->filters * c->filter_step, x, weights, bias, y);
}

KERNEL input_gradient(const Convolution* c, const float* dy, const float* weights,
                      const float* bias, float* dx) {
  const Convolution back{c->batch, c->groups, c->filters, c->channels, c->out_step(),
                         c->filter_step, c->channel_step, {c->down.out_size, c->down.size},
                         {c->across.out_size, c->across.size}};
  for (long row = 0; row < least(c->down.stride, c->down.size); ++row) {
    for (long column = 0; column < least(c->across.stride, c->across.size); ++column) {
      correlate_in_parallel(back, backward_sweep(c->down, row), backward_sweep(c->across, column),
                            c->filters * c->filter_step, dy, weights, bias, dx);
    }
  }
}

// The result's axes are filters, taps and channels.
KERNEL weight_gradient(const Convolution* c, const float* x, const float* dy, float* dw) {
  for (long g = 0; g < c->groups; ++g) {
    multiply_in_parallel(c->filters, c->filter_size(), c->out_pixels(),
                         Matrix{dy + g * c->filters, 1, c->out_step()},
                         Windows{*c, x + g * c->channels},
                         Result{dw + g * c->filters * c->filter_size(), c->filter_size()});
  }
}

// For one group, whose rows of taps are joined. The result's axes are taps, channels and filters.
KERNEL narrow_weight_gradient(const Convolution* c, const float* x, const float* dy, float* dw) {
  const long threads = threads_for(c->multiplications(), kMultiplicationsPerThread);
  const long rows = c->batch * c->down.out_size;
  const Grid grid{1, most(threads / rows, 1), least(threads, rows)};
  in_layers(grid, c->filter_size(), c->filters, {dw, c->filters}, [&](long part, long layer, Result to) {
    differentiate_rows(*c, share(rows, layer, grid.terms), share(c->filters, part, grid.columns, kColumns),
                       x, dy, to);
  });
}
