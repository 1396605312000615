// Layers that treat each channel alone. They work on rows, which are counted through all images.
#pragma once
#include "frozen_windows.h"

constexpr long kPixels = 4;

// V vectors of channels, for kPixels pixels, which share the loads of the weights.
template <bool Pools, int V>
INLINE void channels_tile(long channels, long taps, const float* const* windows, long channel,
                          const float* weights, long count, long place, const Finish& f) {
  const long lanes = V > 1 ? kLanes : channels - channel;
  Vec sums[kPixels][V];
  UNROLL for (int v = 0; v < V; ++v) {
    const Vec start = Pools ? splat(-kInfinity) : f.shift(channel + v * kLanes, lanes);
    UNROLL for (int r = 0; r < kPixels; ++r) sums[r][v] = start;
  }
  for (long tap = 0; tap < taps; ++tap) {
    UNROLL for (int v = 0; v < V; ++v) {
      const long at = channel + v * kLanes;
      const Vec factor = Pools ? Vec{} : load(weights + tap * channels + at, lanes);
      UNROLL for (int r = 0; r < kPixels; ++r) {
        const Vec x = load(windows[tap * kPixels + r] + at, lanes);
        sums[r][v] = !Pools ? sums[r][v] + factor * x : x != x ? x : at_least(sums[r][v], x);
      }
    }
  }
  UNROLL for (int r = 0; r < kPixels; ++r) {
    UNROLL for (int v = 0; v < V; ++v) {
      if (r < count) f.write(place + r * channels + channel + v * kLanes, sums[r][v], lanes);
    }
  }
}

// A depthwise convolution, whose weights' axes are taps and channels, or max pooling.
template <bool Pools>
void by_channels(const Operands& o, Range rows) {
  static thread_local Scratch scratch;
  const Convolution& c = o.c;
  const long channels = c.groups, taps = c.down.taps * c.across.taps, end = rows.end * c.across.out_size;
  const float** windows = pointers(taps * kPixels);
  float* padding = scratch.floats(channels);
  for (long i = 0; i < channels; ++i) padding[i] = Pools ? -kInfinity : 0;
  const Finish f(o);
  Position p(rows.begin * c.across.out_size, c.down.out_size, c.across.out_size);
  for (long pixel = rows.begin * c.across.out_size; pixel < end; pixel += kPixels) {
    const long count = least(end - pixel, kPixels), place = pixel * channels;
    find_windows<kPixels>(c, p, count, o.x, padding, windows);
    long channel = 0;
    for (; channel + 2 * kLanes <= channels; channel += 2 * kLanes) {
      channels_tile<Pools, 2>(channels, taps, windows, channel, o.weights, count, place, f);
    }
    for (; channel < channels; channel += kLanes) {
      channels_tile<Pools, 1>(channels, taps, windows, channel, o.weights, count, place, f);
    }
    if (f.is_partial) activate(o.activation, o.y + place, count, channels, channels);
  }
}

inline bool can_slide(const Convolution& c) {
  const Axis& a = c.across;
  return c.groups >= kLanes && c.down.taps == 3 && a.taps == 3 && a.dilation == 1 && a.stride <= 2 &&
         a.padding <= 1;
}

// A 3x3 depthwise convolution whose weights stay in registers, and which reads each number once for
// each row of results.
template <int Stride>
void by_sliding(const Operands& o, Range rows) {
  const Convolution& c = o.c;
  const long channels = c.groups, width = c.across.out_size, skipped = c.across.padding;
  const long inside = least((c.across.size + skipped - 3 + Stride) / Stride, width);
  const float* padding = zeros(channels);
  const Finish f(o);
  for (long row = rows.begin; row < rows.end; ++row) {
    const long top = row % c.down.out_size * c.down.stride - c.down.padding;
    const float* lines[3];
    long steps[3];
    UNROLL for (int i = 0; i < 3; ++i) {
      const float* line = c.pixel(o.x, row / c.down.out_size, top + i * c.down.dilation, 0);
      lines[i] = line ? line : padding, steps[i] = line ? channels : 0;
    }
    for (long next = 0; next < channels; next += kLanes) {
      const long channel = least(next, channels - kLanes);  // The last vector may overlap.
      const Vec shift = f.shift(channel, kLanes);
      Vec w[3][3];
      UNROLL for (int i = 0; i < 9; ++i) w[i / 3][i % 3] = load(o.weights + i * channels + channel);
      const float* from[3] = {lines[0] + channel, lines[1] + channel, lines[2] + channel};
      // Adds the next column to the windows whose first, second and third it is.
      auto add = [&](Vec* first, Vec* second, Vec* third) __attribute__((always_inline)) {
        UNROLL for (int i = 0; i < 3; ++i) {
          const Vec x = load(from[i]);
          from[i] += steps[i];
          if (first) *first += w[i][0] * x;
          if (second) *second += w[i][1] * x;
          if (third) *third += w[i][2] * x;
        }
      };
      long place = row * width * channels + channel;
      Vec now = shift, later = shift;
      if (!skipped) add(&now, nullptr, nullptr);
      if (Stride == 1) add(&later, &now, nullptr);
      for (long column = 0; column < inside; ++column, place += channels) {
        Vec last = shift;
        if (Stride == 2) add(nullptr, &now, nullptr);
        add(&last, Stride == 1 ? &later : nullptr, &now);
        f.write(place, now, kLanes);
        now = Stride == 1 ? later : last, later = last;
      }
      if (inside < width) {  // The last window ends in the padding.
        if (Stride == 2) add(nullptr, &now, nullptr);
        f.write(place, now, kLanes);
      }
    }
    if (f.is_partial) activate(o.activation, o.y + row * width * channels, width, channels, channels);
  }
}

inline void depthwise(const Operands& o, Range rows) {
  if (!can_slide(o.c)) return by_channels<false>(o, rows);
  o.c.across.stride == 1 ? by_sliding<1>(o, rows) : by_sliding<2>(o, rows);
}

// The mean of all of an image's pixels.
inline void average(const Operands& o, Range images) {
  const long channels = o.c.groups, height = o.c.down.size, width = o.c.across.size;
  for (long image = images.begin; image < images.end; ++image) {
    float* to = o.y + image * channels;
    std::memset(to, 0, 4 * channels);
    for (long row = image * height; row < (image + 1) * height; ++row) {
      for (long at = 0; at < channels; at += kLanes) {
        Vec sum{};
        for (long i = 0; i < width; ++i) sum += load(o.x + (row * width + i) * channels + at, channels - at);
        store(to + at, load(to + at, channels - at) + sum * (1.f / (height * width)), channels - at);
      }
    }
  }
}

// Copies an image of few channels, with these last, and with zeros at the ends of each row. They
// lie in planes of their own if `planar`.
inline void pad_rows(const Operands& o, Range rows, bool planar) {
  const Convolution& c = o.c;
  const long channels = c.groups, height = c.down.size, width = c.across.size;
  const long margin = c.across.padding * channels, size = width * channels;
  for (long row = rows.begin; row < rows.end; ++row) {
    float* to = o.y + row * (size + 2 * margin) + margin;
    std::memset(to - margin, 0, 4 * margin), std::memset(to + size, 0, 4 * margin);
    if (!planar) std::memcpy(to, o.x + row * size, 4 * size);
    for (long channel = 0; planar && channel < channels; ++channel) {
      const float* from = o.x + ((row / height * channels + channel) * height + row % height) * width;
      for (long at = 0; at < width; at += 16) __builtin_prefetch(from + 2 * width + at);
#pragma GCC unroll 4
      for (long column = 0; column < width; ++column) to[column * channels + channel] = from[column];
    }
  }
}
