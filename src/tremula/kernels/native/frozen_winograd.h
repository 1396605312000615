// 3x3 convolutions by Winograd's method, with weights that were transformed beforehand.
//
// A scheme says how a line of kPatch results comes from products at some points. `weights_of` says
// which of the transformed weights a point takes.
#pragma once
#include "frozen_windows.h"
#include "winograd.h"

// F(4, 3): a quarter of the multiplications, and four times the weights.
struct LargePatches {
  static constexpr int kPatch = 4, kStride = 1;
  using Pixels = FromPixels;
  using Taps = FromTaps;
  using Results = ToPatch;
  static constexpr int weights_of(int point) { return point; }
};

// F(2, 3): 4/9 of the multiplications, and 16/9 of the weights.
struct SmallPatches {
  static constexpr int kPatch = 2, kStride = 1;
  struct Pixels {
    static constexpr int kFrom = 4, kTo = 4;
    INLINE void apply(const Vec* d, Vec* v) {
      v[0] = d[0] - d[2], v[1] = d[1] + d[2], v[2] = d[2] - d[1], v[3] = d[3] - d[1];
    }
  };
  struct Taps {
    static constexpr int kFrom = 3, kTo = 4;
    INLINE void apply(const Vec* g, Vec* u) {
      u[0] = g[0], u[1] = 0.5f * (g[0] + g[2] + g[1]), u[2] = 0.5f * (g[0] + g[2] - g[1]), u[3] = g[2];
    }
  };
  struct Results {
    static constexpr int kFrom = 4, kTo = 2;
    INLINE void apply(const Vec* m, Vec* y) { y[0] = m[0] + m[1] + m[2], y[1] = m[1] - m[2] + m[3]; }
  };
  static constexpr int weights_of(int point) { return point; }
};

// For a stride of 2: F(2, 2) of the outer taps, and the middle one as it is. That is 25/36 of the
// multiplications, and 16/9 of the weights.
struct StridedPatches {
  static constexpr int kPatch = 2, kStride = 2;
  struct Pixels {
    static constexpr int kFrom = 5, kTo = 5;
    INLINE void apply(const Vec* d, Vec* v) {
      v[0] = d[0] - d[2], v[1] = d[2], v[2] = d[4] - d[2], v[3] = d[1], v[4] = d[3];
    }
  };
  struct Taps {
    static constexpr int kFrom = 3, kTo = 4;
    INLINE void apply(const Vec* g, Vec* u) { u[0] = g[0], u[1] = g[0] + g[2], u[2] = g[2], u[3] = g[1]; }
  };
  struct Results {
    static constexpr int kFrom = 5, kTo = 2;
    INLINE void apply(const Vec* m, Vec* y) { y[0] = m[0] + m[1] + m[3], y[1] = m[1] + m[2] + m[4]; }
  };
  static constexpr int weights_of(int point) { return point < 3 ? point : 3; }
};

template <class Scheme>
class Winograd {
 public:
  // For each kWide filters, the panels of each point in turn: the order in which they are read.
  // The weights' axes are filters, taps and channels.
  static void pack_weights(long filters, long channels, const float* weights, float* u) {
    static thread_local Scratch scratch;
    float* taps = scratch.floats(9 * channels * kColumns);
    const long size = channels * kColumns, step = channels * kWide;
    for (long filter = 0; filter < filters; filter += kColumns) {
      pack(Matrix{weights + filter * 9 * channels, 1, 9 * channels}, 9 * channels,
           least(filters - filter, kColumns), taps);
      float* to = u + filter / kWide * kStored * step + filter % kWide * channels;
      for (long at = 0; at < size; at += kLanes) {
        transform<typename Scheme::Taps>([=](int tap) { return load(taps + tap * size + at); },
                                         [=](int point, Vec x) { store(to + point * step + at, x); });
      }
    }
  }

  static void run(const Operands& o) {
    const Convolution& c = o.c;
    const long patches = Patches{c}.count(), groups = divide_up(c.filters, kWide);
    const long threads = threads_for(c.multiplications() / 4, kMultiplicationsPerThread);
    // A short run stays in the cache, but each run reads all the weights.
    const long limit = kStored * c.channels * c.filters > kCachedWeights ? 9 * kRows : 5 * kRows;
    const long runs = count_runs(patches, limit, groups, threads);
    Turns(runs * groups, threads).run([&, held = -1L, v = Planes(nullptr, 0)](long task, long) mutable {
      const Range own = share(patches, task / groups, runs);
      if (held != task / groups) held = task / groups, v = transformed(o, own);
      const long filter = task % groups * kWide;
      const Planes m = products(o, own.size(), v, filter, (task + 1) % groups * kWide);
      write(o, own, m, filter);
    });
  }

 private:
  static constexpr long kCachedWeights = 1 << 21;
  static constexpr int kSide = Scheme::Pixels::kTo, kSize = Scheme::kPatch;
  static constexpr int kStored = Scheme::Taps::kTo * Scheme::Taps::kTo;
  using Patches = PatchesOf<typename Scheme::Pixels, kSize, Scheme::kStride>;

  static long row_step(const Convolution& c) { return round_up(c.channels, 16) + 16; }

  static Planes transformed(const Operands& o, Range own) {
    static thread_local Scratch scratch;
    const Planes v(scratch, own.size() * row_step(o.c), kSide * kSide);
    transform_patches(Patches{o.c}, own, o.x, zeros(o.c.channels), v, row_step(o.c));
    return v;
  }

  static Planes products(const Operands& o, long patches, const Planes& v, long filter, long next) {
    static thread_local Scratch scratch;
    const Convolution& c = o.c;
    const Planes m(scratch, patches * kWide, kSide * kSide);
    const long width = round_up(least(c.filters - filter, kWide), kLanes), size = c.channels * kWide;
    const long portion = divide_up(size, count_tiles(patches, width)), step = row_step(c);
    auto weights = [&](int point) {
      const int stored = Scheme::weights_of(point / kSide) * Scheme::Taps::kTo + Scheme::weights_of(point % kSide);
      return o.weights + filter * kStored * c.channels + stored * size;
    };
    const float* rows[kRows];
    FrozenTile t;
    t.left = rows, t.terms = c.channels, t.step = kWide;
    t.fetch(nullptr, portion);
    for (int point = 0; point < kSide * kSide; ++point) {
      const float* block = weights(point);
      t.ahead = point + 1 < kSide * kSide ? weights(point + 1) : o.weights + next * kStored * c.channels;
      for (long row = 0, height; row < patches; row += height) {
        height = next_height(patches - row);
        UNROLL for (long r = 0; r < kRows; ++r) rows[r] = v[point] + (row + least(r, height - 1)) * step;
        for (long column = 0; column < width; column += kColumns, t.ahead += portion) {
          t.right = block + column * c.channels, t.result = m[point] + row * kWide + column;
          multiply(t, height, least(width - column, kColumns));
        }
      }
    }
    return m;
  }

  static void write(const Operands& o, Range own, const Planes m, long filter) {
    const Convolution& c = o.c;
    const long width = least(c.filters - filter, kWide);
    const Finish f(o);
    long places[kSize * kSize];
    const Patches patches{c};
    Position p = patches.at(own.begin);
    for (long r = 0; r < own.size(); ++r, p.advance()) {
      patches.outputs(p, filter, -1L, places);
      for (long i = 0; i < kSize * kSize; ++i) {
        for (long at = 0; f.addend && places[i] >= 0 && at < width; at += 16) {
          __builtin_prefetch(f.addend + places[i] + at);
        }
      }
      for (long at = 0; at < width; at += kLanes) {
        const float* from = m.data + r * kWide + at;
        const Vec shift = f.shift(filter + at, width - at);
        transform<typename Scheme::Results>(
            [&](int point) { return load(from + point * m.step); },
            [&](int i, Vec sum) {
              if (places[i] >= 0) f.write(places[i] + at, sum + shift, width - at);
            });
      }
      for (long i = 0; f.is_partial && i < kSize * kSize; ++i) {
        if (places[i] >= 0) activate(o.activation, o.y + places[i], 1, width, width);
      }
    }
  }
};
