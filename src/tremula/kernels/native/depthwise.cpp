// Depthwise convolutions, with the normalisations on both sides of them.
#include "windows.h"

namespace {

// For each vector of channels, a vector for each tap.
const float* packed(const Geometry& g, const float* weight) {
  static thread_local Scratch scratch;
  const long taps = g.taps(), padded = round_up(g.channels, kLanes);
  float* result = scratch.floats(padded * taps);
  for (long c = 0; c < padded; ++c) {
    float* to = result + c / kLanes * kLanes * taps + c % kLanes;
    for (long tap = 0; tap < taps; ++tap) {
      to[tap * kLanes] = c < g.channels ? weight[c * taps + tap] : 0;
    }
  }
  return result;
}

// A stride of 0 stands for any.
template <long kStride>
OUTLINED void convolve(const Geometry& g, const float* weights, const float* bias, const Block b,
                       const Place to, const Tap* taps, long count, long span, Ahead& ahead) {
  const long step = (kStride ? kStride : g.across.stride) * kLanes, pixels = b.rows.size();
  for (long c = 0; c < b.channels.size(); c += kLanes) {
    const long channel = b.channels.begin + c, lanes = b.channels.end - channel;
    const float* factors = weights + channel * g.taps();
    const Vec start = bias ? load(bias + channel, lanes) : Vec{};
    auto tile = [&](long pixel, auto size) LAMBDA {
      constexpr long kSize = size;
      ahead.tick();
      Vec sums[kSize];
      UNROLL for (long j = 0; j < kSize; ++j) sums[j] = start;
      const long offset = c * span + pixel * step;
      for (const Tap* tap = taps; tap < taps + count; ++tap) {
        const Vec factor = load(factors + tap->number * kLanes);
        const float* from = tap->pixels + offset;
        asm("" : "+r"(from));  // Constant offsets from one pointer.
        UNROLL for (long j = 0; j < kSize; ++j) sums[j] += factor * load(from + j * step);
      }
      store_tile(sums, to.at(pixel, c), to.row_step, pixels - pixel, lanes);
    };
    long pixel = 0;
    for (; kStride && pixel + kTile < pixels; pixel += 2 * kTile) {
      tile(pixel, std::integral_constant<long, 2 * kTile>{});
    }
    for (; pixel < pixels; pixel += kTile) tile(pixel, std::integral_constant<long, kTile>{});
  }
}

// Otherwise the compiler loads a vector once for each use.
INLINE Vec in_register(Vec x) {
#if defined(__AVX2__) && (TREMULA_LANES == 8 || defined(__AVX512F__))
  asm("" : "+v"(x));
#endif
  return x;
}

// Both gradients, from one read of each of the result's.
template <long kStride>
OUTLINED void convolve_back(const float* weights, float* weight_sums, long all_taps, long channels,
                            long pixels, const Place values, const Tap* taps, long count, long span,
                            Ahead& ahead) {
  const long step = kStride ? kStride * kLanes : values.row_step;
  for (long c = 0; c < channels; c += kLanes) {
    const float* factors = weights + c * all_taps;
    float* products = weight_sums + c * all_taps;
    for (long pixel = 0; pixel < pixels; pixel += kTile) {
      ahead.tick();
      Vec sums[kTile] = {};
      float* x = values.at(pixel, c);
      const long offset = c * span + pixel * kLanes;
      for (const Tap* tap = taps; tap < taps + count; ++tap) {
        const long at = tap->number * kLanes;
        const Vec factor = load(factors + at);
        const float* from = tap->pixels + offset;
        asm("" : "+r"(from));
        Vec halves[2];
        UNROLL for (long j = 0; j < kTile; ++j) {
          const Vec gradient = in_register(load(from + j * kLanes));
          sums[j] += factor * gradient;
          const Vec product = gradient * load(x + j * step);
          halves[j % 2] = j == 0 ? product + load(products + at)
                                 : j == 1 ? product : product + halves[j % 2];
        }
        store(products + at, halves[0] + halves[1]);
      }
      store_tile(sums, x, step, pixels - pixel, kLanes);
    }
  }
}

}  // namespace

// Also gives the result's moments, unless `result_sets` is zero.
KERNEL depthwise(const Geometry* geometry, const float* x, const float* table, long sets, long kind,
                 double first, double second, const float* weight, const float* bias, float* result,
                 double* moments, long result_sets) {
  const Geometry& g = *geometry;
  const Input in{x, g.channels, table, period_of(g.input_rows(), sets), {kind, first, second}};
  const float* weights = packed(g, weight);
  auto* run = g.across.stride == 1 ? convolve<1> : g.across.stride == 2 ? convolve<2> : convolve<0>;
  slide(g, in, 0, result, moments, result_sets,
        [&](Block b, long, const Tap* taps, long count, long span, Ahead& ahead) {
    run(g, weights, bias, b, Place::in(result, g.channels, b), taps, count, span, ahead);
  });
}

// `input_gradient` and `input_sums` are as `pull_back` leaves them.
KERNEL depthwise_backward(const Geometry* geometry, const float* gradient, const float* operand,
                          const float* gradient_table, long gradient_sets, long clamp, double low,
                          double high, const float* x, const float* table, long sets, long kind,
                          double first, double second, long scaled, const float* weight,
                          float* input_gradient, double* input_sums, float* weight_gradient) {
  static thread_local Scratch scratch;
  const Geometry& g = *geometry;
  const Input in{x, g.channels, table, period_of(g.input_rows(), sets), {kind, first, second}};
  const Gradient from{gradient, operand, g.channels, gradient_table,
                      period_of(g.output_rows(), gradient_sets), {clamp, low, high}};
  const float* weights = packed(g, weight);
  const long taps = g.taps(), size = round_up(g.channels, 16) * taps;
  // Each part sums one run apart from the rest, so that rounding errors do not pile up.
  const long parts = cuts_of_input(g).parts, stride = g.across.stride;
  float *partial = scratch.floats(2 * parts * size), *recent = partial + parts * size;
  in_parallel(parts, [&](long part) {
    for (float* sums : {partial, recent}) std::memset(sums + part * size, 0, 4 * size);
  });
  auto* run = stride == 1 ? convolve_back<1> : stride == 2 ? convolve_back<2> : convolve_back<0>;
  auto line = [&](long part, Range channels, long pixels, Place values, const Tap* live, long count,
                  long span, long, Ahead& ahead) {
    run(weights + channels.begin * taps, recent + part * size + channels.begin * taps, taps,
        channels.size(), pixels, values, live, count, span, ahead);
  };
  auto done = [&](long part, Range channels) {
    const long end = part * size + round_up(channels.end, kLanes) * taps;
    for (long at = part * size + channels.begin * taps; at < end; at += kLanes) {
      store(partial + at, load(partial + at) + load(recent + at));
      store(recent + at, Vec{});
    }
  };
  slide_back(g, from, nullptr, in, scaled, input_gradient, input_sums, sets, line, done);
  add_parts(partial, parts, size, [&](long i, Vec total) {
    const long channel = i / taps * kLanes;
    for (long c = channel; c < least(channel + kLanes, g.channels); ++c) {
      weight_gradient[c * taps + i % taps] = total[c - channel];
    }
  });
}
