// Winograd's convolution. Each thread transforms what it needs for itself, a block at a time, so
// the transformed tensors never reach memory, and no thread waits for another.
#include "winograd.h"

namespace {

constexpr long kFilterFloats = 1 << 20;  // Of the transformed weights that a thread holds.
constexpr long kWide = 64;               // Filters in one round of products.
thread_local Scratch first_scratch, second_scratch, third_scratch;

void write_patch(float* const* pixels, long filters, const float* m, long step, const float* bias) {
  for (long at = 0; at < filters; at += kLanes) {
    const Vec shift = bias ? load(bias + at, filters - at) : Vec{};
    transform<ToPatch>([=](int point) { return load(m + point * step + at); },
                       [=](int i, Vec y) { store(pixels[i] + at, y + shift, filters - at); });
  }
}

// One group's part, for some patches and filters, on this thread.
void convolve(const Convolution& c, Range own, Range filters, const float* x, const float* weights,
              const float* bias, float* y) {
  const Patches patches{c};
  const long held = piece(filters.size(), most(kFilterFloats / kPoints / c.channels, kWide), kColumns);
  const long tall = piece(own.size(), c.channels <= 64 ? 24 : 48, kRows);
  const long row_step = round_up(c.channels, 16) + 16;
  const Planes u(first_scratch, held * c.channels), v(second_scratch, tall * row_step);
  const Planes m(third_scratch, tall * kWide);
  const float* padding = zeros(c.channels);
  float discarded[kWide], *outputs[kPatch * kPatch];
  for (long first = filters.begin; first < filters.end; first += held) {
    const long end = least(first + held, filters.end);
    transform_weights(c, weights + first * c.filter_step, end - first, u);
    for (long patch = own.begin; patch < own.end; patch += tall) {
      const long height = least(own.end - patch, tall);
      transform_patches(patches, {patch, patch + height}, x, padding, v, row_step);
      for (long filter = first; filter < end; filter += kWide) {
        const long width = least(end - filter, kWide);
        for (long point = 0; point < kPoints; ++point) {
          multiply_packed(height, round_up(width, kLanes), c.channels, {v[point], row_step, 1},
                          u[point] + (filter - first) * c.channels, {m[point], kWide});
        }
        Position p = patches.at(patch);
        for (long r = 0; r < height; ++r, p.advance()) {
          patches.outputs(p, y + filter, discarded, outputs);
          write_patch(outputs, width, m.data + r * kWide, m.step, bias ? bias + filter : nullptr);
        }
      }
    }
  }
}

// Adds the gradient of some filters and channels, from some patches, on this thread.
void differentiate(const Convolution& c, Range own, Range filters, Range channels, const float* x,
                   const float* dy, float* dw) {
  constexpr long kStrip = 48;
  const Patches patches{c};
  const long wide = round_up(channels.size(), kColumns);
  const long deep = piece(own.size(), wide <= 64 ? 64 : 128, 1);
  const Planes v(first_scratch, wide * deep), dm(second_scratch, kStrip * deep);
  const Planes du(third_scratch, kStrip * kWide);
  const float *padding = zeros(most(channels.size(), kStrip)), *pixels[kPoints];
  for (long patch = own.begin; patch < own.end; patch += deep) {
    const long depth = least(own.end - patch, deep);
    Position p = patches.at(patch);
    for (long k = 0; k < depth; ++k, p.advance()) {
      patches.inputs(p, x + channels.begin, padding, pixels);
      scatter<FromPixels>(pixels, channels.size(), kPatch * c.pixel_step, v, [=](long at) {
        return (at / kColumns * depth + k) * kColumns + at % kColumns;
      });
    }
    for (long filter = filters.begin; filter < filters.end; filter += kStrip) {
      const long height = least(filters.end - filter, kStrip);
      p = patches.at(patch);
      for (long k = 0; k < depth; ++k, p.advance()) {
        patches.outputs(p, dy + filter, padding, pixels);
        scatter<FromPatch>(pixels, height, kPatch * c.out_step(), dm,
                            [=](long at) { return k * kStrip + at; });
      }
      for (long channel = 0; channel < channels.size(); channel += kWide) {
        const long width = least(channels.size() - channel, kWide);
        for (long point = 0; point < kPoints; ++point) {
          multiply_packed(height, round_up(width, kLanes), depth, {dm[point], 1, kStrip},
                          v[point] + channel * depth, {du[point], kWide});
        }
        const long step = du.step, tap_step = c.channels;
        const bool adds = patch > own.begin;
        for (long r = 0; r < height; ++r) {
          for (long at = 0; at < width; at += kLanes) {
            const float* from = du.data + r * kWide + at;
            float* to = dw + (filter + r) * 9 * tap_step + channels.begin + channel + at;
            transform<ToTaps>([=](int point) { return load(from + point * step); },
                              [=](int tap, Vec g) {
                                if (adds) g += load(to + tap * tap_step, width - at);
                                store(to + tap * tap_step, g, width - at);
                              });
          }
        }
      }
    }
  }
}

}  // namespace

// The input's gradient is a convolution too, by the weights transposed and turned round. They
// start `first_weight` floats on.
KERNEL forward(const Convolution* geometry, const float* x, const float* weights,
               long first_weight, const float* bias, float* y) {
  const Convolution& c = *geometry;
  const long patches = Patches{c}.count();
  const long threads = threads_for(c.multiplications() / 4, kMultiplicationsPerThread);
  const Grid grid = Grid::of(patches, c.filters, 1, threads);
  const long group_step = most(c.filters * c.filter_step, c.channels * c.channel_step);
  in_parallel(grid.rows * grid.columns, [&](long part) {
    const Range own = share(patches, part % grid.rows, grid.rows);
    const Range filters = share(c.filters, part / grid.rows, grid.columns, kColumns);
    for (long g = 0; g < c.groups && own.size() && filters.size(); ++g) {
      convolve(c, own, filters, x + g * c.channels, weights + first_weight + g * group_step,
               bias ? bias + g * c.filters : nullptr, y + g * c.filters);
    }
  });
}

// The result's axes are filters, taps and channels.
KERNEL weight_gradient(const Convolution* geometry, const float* x, const float* dy, float* dw) {
  constexpr long kMostChannels = 256;
  const Convolution& c = *geometry;
  const long patches = Patches{c}.count(), size = c.filters * c.filter_size();
  const long threads = threads_for(c.multiplications() / 4, kMultiplicationsPerThread);
  const Grid grid = Grid::of(c.filters, c.channels, patches, threads);
  for (long g = 0; g < c.groups; ++g) {
    const Result whole{dw + g * size, c.filter_size()};
    in_layers(grid, c.filters, c.filter_size(), whole, [&](long part, long layer, Result result) {
      const Range filters = share(c.filters, part % grid.rows, grid.rows, kLanes);
      const Range channels = share(c.channels, part / grid.rows, grid.columns, kColumns);
      const long wide = piece(channels.size(), kMostChannels, kColumns);
      for (long first = channels.begin; first < channels.end; first += wide) {
        differentiate(c, share(patches, layer, grid.terms), filters,
                      {first, least(first + wide, channels.end)}, x + g * c.channels,
                      dy + g * c.filters, result.data);
      }
    });
  }
}
