// Max pooling of a map that is still to be normalised. The winner in each window is kept as the
// number of its tap.
#include "windows.h"

// As in PyTorch, the first of equals wins, and the last NaN.
KERNEL max_pool(const Geometry* geometry, const float* x, const float* table, long sets, long kind,
                double first, double second, float* result, float* winners) {
  const Geometry& g = *geometry;
  const Input in{x, g.channels, table, period_of(g.input_rows(), sets), {kind, first, second}};
  slide(g, in, -kInfinity, result, nullptr, 0,
        [&](Block b, long column, const Tap* taps, long count, long span, Ahead& ahead) {
    const Place to = Place::in(result, g.channels, b), numbers = Place::in(winners, g.channels, b);
    const Axis across = g.across;
    for (long pixel = 0; pixel < b.rows.size(); ++pixel) {
      // The padding must not win, even against minus infinity.
      const long outside = across.padding - (column + pixel) * across.stride;
      const long skipped = outside > 0 ? divide_up(outside, across.dilation) : 0;
      const Vec start = splat(count ? taps->number + skipped : -1);
      for (long c = 0; c < b.channels.size(); c += kLanes) {
        ahead.tick();
        Vec best = splat(-kInfinity), winner = start;
        const long offset = c * span + pixel * across.stride * kLanes;
        for (const Tap* tap = taps; tap < taps + count; ++tap) {
          const Vec value = load(tap->pixels + offset);
          const Ints wins = (value > best) | (value != value);
          best = wins ? value : best, winner = wins ? splat(tap->label) : winner;
        }
        store(to.at(pixel, c), best, b.channels.size() - c);
        store(numbers.at(pixel, c), winner, b.channels.size() - c);
      }
    }
  });
}

// `input_gradient` and `input_sums` are as `pull_back` leaves them.
KERNEL max_pool_backward(const Geometry* geometry, const float* gradient, const float* winners,
                         const float* x, const float* table, long sets, long kind, double first,
                         double second, long scaled, float* input_gradient, double* input_sums) {
  const Geometry& g = *geometry;
  const Input in{x, g.channels, table, period_of(g.input_rows(), sets), {kind, first, second}};
  const Gradient from{gradient, nullptr, g.channels, nullptr, 1, {}};
  auto line = [](long, Range channels, long pixels, Place values, const Tap* taps, long count,
                 long span, long beside, Ahead& ahead) {
    for (long c = 0; c < channels.size(); c += kLanes) {
      for (long pixel = 0; pixel < pixels; pixel += kTile) {
        ahead.tick();
        Vec sums[kTile] = {};
        for (const Tap* tap = taps; tap < taps + count; ++tap) {
          const float* at = tap->pixels + c * span + pixel * kLanes;
          UNROLL for (long j = 0; j < kTile; ++j) {
            sums[j] += load(at + beside + j * kLanes) == tap->label ? load(at + j * kLanes) : Vec{};
          }
        }
        store_tile(sums, values.at(pixel, c), values.row_step, pixels - pixel, kLanes);
      }
    }
  };
  slide_back(g, from, winners, in, scaled, input_gradient, input_sums, sets, line,
             [](long, Range) {});
}
