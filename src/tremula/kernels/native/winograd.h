// Winograd's F(4x4, 3x3) (Lavin and Gray, 2016): a 4x4 patch of a 3x3 convolution from 36 products
// instead of 144. Each of the 36 is a matrix product over channels.
//
// The polynomials are evaluated at 0, +-5/8, +-3/2 and infinity, which round better than the
// usual +-1 and +-2 (Barabasz et al., 2020).
#pragma once
#include "convolution.h"

constexpr long kPoints = 36, kPatch = 4;
constexpr float kA = 0.625f, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;
constexpr float kAt0 = 1 / (kA2 * kB2);
constexpr float kAtA = 1 / (2 * kA2 * (kA2 - kB2)), kAtB = 1 / (2 * kB2 * (kB2 - kA2));

// Each of these transforms a line of kFrom vectors into one of kTo.
struct FromPixels {
  static constexpr int kFrom = 6, kTo = 6;
  INLINE void apply(const Vec* d, Vec* v) {
    Vec even_a = d[4] - kB2 * d[2], odd_a = d[3] - kB2 * d[1];
    Vec even_b = d[4] - kA2 * d[2], odd_b = d[3] - kA2 * d[1];
    v[0] = even_a - kA2 * (d[2] - kB2 * d[0]);
    v[1] = even_a + kA * odd_a, v[2] = even_a - kA * odd_a;
    v[3] = even_b + kB * odd_b, v[4] = even_b - kB * odd_b;
    v[5] = d[5] - kB2 * d[3] - kA2 * odd_a;
  }
};

struct FromTaps {
  static constexpr int kFrom = 3, kTo = 6;
  INLINE void apply(const Vec* g, Vec* u) {
    Vec even_a = kAtA * (g[0] + kA2 * g[2]), even_b = kAtB * (g[0] + kB2 * g[2]);
    u[0] = kAt0 * g[0];
    u[1] = even_a + kAtA * kA * g[1], u[2] = even_a - kAtA * kA * g[1];
    u[3] = even_b + kAtB * kB * g[1], u[4] = even_b - kAtB * kB * g[1];
    u[5] = g[2];
  }
};

struct ToPatch {
  static constexpr int kFrom = 6, kTo = 4;
  INLINE void apply(const Vec* m, Vec* y) {
    Vec even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    y[0] = m[0] + even_a + even_b;
    y[1] = kA * odd_a + kB * odd_b;
    y[2] = kA2 * even_a + kB2 * even_b;
    y[3] = m[5] + kA2 * kA * odd_a + kB2 * kB * odd_b;
  }
};

// The transposes of ToPatch and FromTaps, for the weights' gradient.
struct FromPatch {
  static constexpr int kFrom = 4, kTo = 6;
  INLINE void apply(const Vec* y, Vec* m) {
    Vec even_a = y[0] + kA2 * y[2], odd_a = y[1] + kA2 * y[3];
    Vec even_b = y[0] + kB2 * y[2], odd_b = y[1] + kB2 * y[3];
    m[0] = y[0];
    m[1] = even_a + kA * odd_a, m[2] = even_a - kA * odd_a;
    m[3] = even_b + kB * odd_b, m[4] = even_b - kB * odd_b;
    m[5] = y[3];
  }
};

struct ToTaps {
  static constexpr int kFrom = 6, kTo = 3;
  INLINE void apply(const Vec* u, Vec* g) {
    Vec even_a = u[1] + u[2], even_b = u[3] + u[4];
    g[0] = kAt0 * u[0] + kAtA * even_a + kAtB * even_b;
    g[1] = kAtA * kA * (u[1] - u[2]) + kAtB * kB * (u[3] - u[4]);
    g[2] = u[5] + kAtA * kA2 * even_a + kAtB * kB2 * even_b;
  }
};

// Along both axes of a square, whose vectors are numbered row by row.
template <class Line, class Read, class Write>
INLINE void transform(Read read, Write write) {
  Vec half[Line::kTo][Line::kFrom], from[Line::kFrom], to[Line::kTo];
#pragma GCC unroll 1
  for (int j = 0; j < Line::kFrom; ++j) {
    UNROLL for (int i = 0; i < Line::kFrom; ++i) from[i] = read(i * Line::kFrom + j);
    Line::apply(from, to);
    UNROLL for (int i = 0; i < Line::kTo; ++i) half[i][j] = to[i];
  }
#pragma GCC unroll 1
  for (int i = 0; i < Line::kTo; ++i) {
    Line::apply(half[i], to);
    UNROLL for (int j = 0; j < Line::kTo; ++j) write(i * Line::kTo + j, to[j]);
  }
}

// Where the patches lie, if each has `Size` results a side, and `Line` transforms the pixels that it
// reads. A dilated convolution is several plain ones, on interleaved pixels.
template <class Line, long Size, long Stride = 1>
struct PatchesOf {
  static constexpr long kSide = Line::kFrom;
  const Convolution& c;

  static long along(const Axis& a) { return a.dilation * divide_up(a.out_size, Size * a.dilation); }
  static long start(const Axis& a, long index) {
    return a.dilation == 1 ? Size * index : index / a.dilation * Size * a.dilation + index % a.dilation;
  }

  long count() const { return c.batch * along(c.down) * along(c.across); }
  Position at(long index) const { return {index, along(c.down), along(c.across)}; }

  // The square of pixels that a patch reads.
  void inputs(const Position& p, const float* x, const float* outside, const float** found) const {
    const long top = start(c.down, p.row) * Stride - c.down.padding;
    const long left = start(c.across, p.column) * Stride - c.across.padding;
    for (long i = 0; i < kSide; ++i) {
      UNROLL for (long j = 0; j < kSide; ++j) {
        const float* at = c.pixel(x, p.image, top + i * c.down.dilation, left + j * c.across.dilation);
        *found++ = at ? at : outside;
      }
    }
  }

  // The patch's own pixels. `y` is a pointer to the result, or an offset in it.
  template <class Place>
  void outputs(const Position& p, Place y, Place outside, Place* found) const {
    const long top = start(c.down, p.row), left = start(c.across, p.column);
    for (long i = 0; i < Size; ++i) {
      UNROLL for (long j = 0; j < Size; ++j) {
        const long row = top + i * c.down.dilation, column = left + j * c.across.dilation;
        const long pixel = (p.image * c.down.out_size + row) * c.across.out_size + column;
        const bool inside = row < c.down.out_size && column < c.across.out_size;
        *found++ = inside ? y + pixel * c.out_step() : outside;
      }
    }
  }
};

using Patches = PatchesOf<FromPixels, kPatch>;

// A matrix for each point. They lie an odd number of cache lines apart, so that they do not share
// the cache's sets.
struct Planes {
  float* data;
  long step;

  Planes(float* data, long step) : data(data), step(step) {}
  Planes(Scratch& scratch, long size, long points = kPoints) : step(round_up(size, 32) + 16) {
    data = scratch.floats(points * step);
  }
  float* operator[](long point) const { return data + point * step; }
};

// Transforms `channels` channels of a square of pixels. `place` gives a channel's place in a plane.
// The next square is likely to lie `ahead` floats further on.
template <class Line, class Place>
INLINE void scatter(const float* const* pixels, long channels, long ahead, const Planes& planes,
                    Place place) {
  const long step = planes.step;
  for (long channel = 0; channel < channels; channel += kLanes) {
    float* to = planes.data + place(channel);
    if (channel % 16 == 0) {  // The processor cannot follow this many streams by itself.
      UNROLL for (int i = 0; i < Line::kFrom * Line::kFrom; ++i) {
        __builtin_prefetch(channel + 32 < channels ? pixels[i] + channel + 32
                                                   : pixels[i] + ahead + channel + 32 - channels);
      }
    }
    auto write = [=](int point, Vec x) { store(to + point * step, x); };
    if (channel + kLanes <= channels) {
      transform<Line>([=](int i) { return load(pixels[i] + channel); }, write);
    } else {
      transform<Line>([=](int i) { return load(pixels[i] + channel, channels - channel); }, write);
    }
  }
}

// Into packed panels.
inline void transform_weights(const Convolution& c, const float* weights, long filters,
                              const Planes& u) {
  static thread_local Scratch scratch;
  constexpr long kAtOnce = 32;
  float* taps = scratch.floats(9 * kAtOnce * kColumns);
  const long step = u.step;
  for (long filter = 0; filter < filters; filter += kColumns) {
    for (long channel = 0; channel < c.channels; channel += kAtOnce) {
      const long depth = least(c.channels - channel, kAtOnce);
      for (long tap = 0; tap < 9; ++tap) {
        const float* w = weights + tap / 3 * c.down.weight_step + tap % 3 * c.across.weight_step;
        pack(Matrix{w, c.channel_step, c.filter_step}.from(channel, filter), depth,
             least(filters - filter, kColumns), taps + tap * kAtOnce * kColumns);
      }
      for (long at = 0; at < depth * kColumns; at += kLanes) {
        float* to = u.data + filter * c.channels + channel * kColumns + at;
        transform<FromTaps>([=](int tap) { return load(taps + tap * kAtOnce * kColumns + at); },
                            [=](int point, Vec x) { store(to + point * step, x); });
      }
    }
  }
}

// Into a row of each plane for each patch.
template <class Line, long Size, long Stride>
INLINE void transform_patches(PatchesOf<Line, Size, Stride> patches, Range own, const float* x,
                              const float* padding, const Planes& v, long row_step) {
  const Convolution& c = patches.c;
  const float* inputs[Line::kFrom * Line::kFrom];
  Position p = patches.at(own.begin);
  for (long r = 0; r < own.size(); ++r, p.advance()) {
    patches.inputs(p, x, padding, inputs);
    scatter<Line>(inputs, c.channels, Size * Stride * c.pixel_step, v,
                  [=](long at) { return r * row_step + at; });
  }
}
