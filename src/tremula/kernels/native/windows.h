// Slides a window over each channel of a map, for depthwise convolutions and pooling.
//
// Lines of pixels pass through a ring of padded buffers, so each is normalised once and the inner
// loops meet no edges. A buffer holds one vector of channels for the whole line, and then the next.
#pragma once
#include <algorithm>

#include "normalised.h"

struct Axis {
  long inputs, outputs, taps, stride, padding, dilation;
  long reach() const { return (taps - 1) * dilation; }
};

struct Geometry {
  long images, channels;
  Axis down, across;

  long taps() const { return down.taps * across.taps; }
  long input_rows() const { return images * down.inputs * across.inputs; }
  long output_rows() const { return images * down.outputs * across.outputs; }
};

// One position in the window, and the buffered pixel that it meets first.
struct Tap {
  const float* pixels;
  long number;
  float label = number;  // For comparing with vectors.
};

constexpr long kLineFloats = 6144;
constexpr long kTile = 7;  // Pixels in registers. Most networks' maps are a multiple of it wide.

constexpr long divide_down(long a, long b) { return a >= 0 ? a / b : -divide_up(-a, b); }

// The first `pixels` of a tile, and the first `lanes` of each.
template <long kSize>
INLINE void store_tile(const Vec (&tile)[kSize], float* to, long step, long pixels, long lanes) {
  if (pixels >= kSize && lanes >= kLanes) {
    UNROLL for (long j = 0; j < kSize; ++j, to += step) {
      asm("" : "+r"(to));  // One pointer, not one on the stack for each pixel.
      store(to, tile[j]);
    }
    return;
  }
  Vec spilled[kSize];
  UNROLL for (long j = 0; j < kSize; ++j) spilled[j] = tile[j];
  for (long j = 0; j < least(pixels, kSize); ++j) store(to + j * step, spilled[j], lanes);
}

// A piece of one image, for one thread to walk down.
struct Run {
  long image;
  Range lines, columns, channels;
};

// Cuts images into pieces whose lines fit the cache, and shares out those lines.
struct Cuts {
  long images, height, width, channels, parts, tile_width, tile_channels;

  // `growth` is the pixels buffered for each column, and `grain` divides a piece's width.
  Cuts(const Geometry& g, long height, long width, long growth, long grain)
      : images(g.images), height(height), width(width), channels(g.channels) {
    parts = threads_for(1.0 * (g.input_rows() + g.output_rows()) * channels, kFloatsPerThread);
    const long pieces = most(divide_up(channels, 1024), divide_up(parts, most(images * height, 1)));
    tile_channels = round_up(most(divide_up(channels, pieces), 1), 16);
    const long widest = most(kLineFloats / (growth * tile_channels), 4 * g.across.reach() + grain);
    tile_width = round_up(most(divide_up(width, most(divide_up(width, widest), 1)), 1), grain);
  }

  long tiles() const { return divide_up(width, tile_width) * divide_up(channels, tile_channels); }
  Range lines_of(long part) const { return share(images * tiles() * height, part, parts); }

  // All rows of the images that a part touches.
  Range rows_of(long part) const {
    const Range mine = lines_of(part);
    if (!mine.size()) return {0, 0};
    const long each = tiles() * height;
    return {mine.begin / each * height * width, divide_up(mine.end, each) * height * width};
  }

  template <class Body>
  void for_runs(long part, Body body) const {
    const Range mine = lines_of(part);
    for (long at = mine.begin; at < mine.end;) {
      const long line = at % height, count = least(height - line, mine.end - at);
      const long tile = at / height % tiles(), blocks = divide_up(channels, tile_channels);
      const long column = tile / blocks * tile_width, c = tile % blocks * tile_channels;
      body(Run{at / height / tiles(), {line, line + count},
               {column, least(column + tile_width, width)},
               {c, least(c + tile_channels, channels)}});
      at += count;
    }
  }
};

inline Block line_of(const Run& run, long line, Range columns, long height, long width) {
  const long row = (run.image * height + line) * width;
  return {{row + columns.begin, row + columns.end}, run.channels};
}

// The last few lines of a map that were asked for, between margins of `filler`.
class Ring {
 public:
  const long span;  // Pixels in a line.

  Ring(long lines, long span, long channels, float filler)
      : span(span), size_(span * channels), filler_(filler), held_(most(lines, 1)) {}

  long floats() const { return size_ * held_.size(); }
  void place(float* memory) { data_ = memory; }

  // Lines will start at column `first`. Returns the columns that lie in the map.
  Range start(long first, long width) {
    const long begin = least(most(first, 0), width);
    const Range columns{begin, most(least(first + span, width), begin)};
    const Range inside{columns.begin - first, columns.end - first};
    if (inside.begin != inside_.begin || inside.end != inside_.end) {
      for (long at = 0; at < floats(); at += span * kLanes) {
        auto fill = [&](long from, long to) {
          for (long i = most(from, 0); i < least(to, span); ++i) {
            store(data_ + at + i * kLanes, splat(filler_));
          }
        };
        fill(0, inside.begin), fill(inside.end, span);
      }
    }
    inside_ = inside;
    std::fill(held_.begin(), held_.end(), -1);
    return columns;
  }

  template <class Read>
  const float* line(long number, Read read) {
    const long slot = number % long(held_.size());
    if (held_[slot] != number && inside_.size()) {
      read(Place{data_ + slot * size_ + inside_.begin * kLanes, kLanes, span});
    }
    held_[slot] = number;
    return data_ + slot * size_;
  }

 private:
  long size_;
  float filler_, *data_ = nullptr;
  Range inside_{0, -1};
  std::vector<long> held_;
};

// Calls line(block, column, taps, count, span, ahead) for each piece of a line of the result,
// which is block `block` and starts at `column`. Pixel j of it has channel c of each tap at
// `pixels + c * span + j * stride * kLanes`.
template <class Line>
void slide(const Geometry& g, const Input& in, float filler, float* result, double* moments,
           long sets, Line line) {
  const Axis &down = g.down, &across = g.across;
  const Cuts cuts(g, down.outputs, across.outputs, across.stride, kTile);
  Totals totals(moments, sets, g.output_rows(), g.channels, cuts.parts);
  in_parallel(cuts.parts, [&](long part) {
    const Sums sums = totals.open(part, cuts.rows_of(part));
    const long span = (cuts.tile_width - 1) * across.stride + across.reach() + 1;
    Ring ring(least(down.reach() + 1, down.inputs), span, cuts.tile_channels, filler);
    ring.place(zeroed_scratch(ring.floats()));
    std::vector<Tap> taps(g.taps());
    Ahead ahead;
    cuts.for_runs(part, [&](const Run& run) {
      const long first = run.columns.begin * across.stride - across.padding;
      const Range columns = ring.start(first, across.inputs);
      auto source = [&](long i) { return line_of(run, i, columns, down.inputs, across.inputs); };
      auto target = [&](long i) {
        return line_of(run, i, run.columns, down.outputs, across.outputs);
      };
      for (long o = run.lines.begin; o < run.lines.end; ++o) {
        const long top = o * down.stride - down.padding;
        ahead.restart();
        for (long i = 1; i <= down.stride; ++i) {
          ahead.add(in.data, g.channels, source(top + down.reach() + i));
        }
        ahead.add(result, g.channels, target(o + 1));
        long count = 0;
        for (long k = 0, i = top; k < down.taps; ++k, i += down.dilation) {
          if (i < 0 || i >= down.inputs) continue;
          const float* pixels = ring.line(i, [&](Place to) { read(in, source(i), to, ahead); });
          for (long j = 0; j < across.taps; ++j) {
            taps[count++] = {pixels + j * across.dilation * kLanes, k * across.taps + j};
          }
        }
        line(target(o), run.columns.begin, taps.data(), count, span, ahead);
        add_moments(Place::in(result, g.channels, target(o)), target(o), sums, ahead);
      }
    });
  });
  totals.close();
}

inline Cuts cuts_of_input(const Geometry& g) {
  return Cuts(g, g.down.inputs, g.across.inputs, 1, kTile * g.across.stride);
}

// The backward pass, by lines of the input. Those of its pixels that are a stride apart meet the
// same taps, at adjacent pixels of the gradient.
//
// Calls line(part, channels, pixels, values, taps, count, span, beside, ahead) to turn `pixels`
// values of the input into their gradients, in place. The values are followed by zeros, up to a
// whole tile. `extra`, unless null, is a map like the gradient, and lies `beside` it in the ring.
// Calls done(part, channels) after each run.
template <class Line, class Done>
void slide_back(const Geometry& g, const Gradient& gradient, const float* extra, const Input& in,
                bool scaled, float* result, double* input_sums, long sets, Line line, Done done) {
  const Axis &down = g.down, &across = g.across;
  const Cuts cuts = cuts_of_input(g);
  Totals totals(input_sums, sets, g.input_rows(), g.channels, cuts.parts);
  in_parallel(cuts.parts, [&](long part) {
    const Sums sums = totals.open(part, cuts.rows_of(part));
    const long span = (cuts.tile_width + across.reach()) / across.stride + 2;
    const long beside = span * cuts.tile_channels, wide = cuts.tile_width | 1;
    Ring ring(least(down.reach() / down.stride + 1, down.outputs), span,
              cuts.tile_channels * (extra ? 2 : 1), 0);
    float* memory = zeroed_scratch(2 * wide * cuts.tile_channels + ring.floats());
    const Place values{memory, kLanes, wide};
    const Place slopes{values.at(0, cuts.tile_channels), kLanes, wide};
    ring.place(slopes.at(0, cuts.tile_channels));
    std::vector<Tap> taps(g.taps());
    Ahead ahead;
    cuts.for_runs(part, [&](const Run& run) {
      const long left = run.columns.begin + across.padding, width = run.columns.size();
      const long first = divide_down(left - across.reach(), across.stride);
      const Range columns = ring.start(first, across.outputs);
      auto source = [&](long o) { return line_of(run, o, columns, down.outputs, across.outputs); };
      auto target = [&](long i) {
        return line_of(run, i, run.columns, down.inputs, across.inputs);
      };
      for (long c = 0; c < cuts.tile_channels && width < cuts.tile_width; c += kLanes) {
        std::memset(values.at(width, c), 0, 4 * kLanes * (wide - width));
      }
      for (long i = run.lines.begin; i < run.lines.end; ++i) {
        ahead.restart();
        ahead.add(in.data, g.channels, target(i + 1));
        if ((i + 1 + down.padding) % down.stride == 0) {
          for (const float* map : {gradient.data, gradient.operand, extra}) {
            ahead.add(map, g.channels, source((i + 1 + down.padding) / down.stride));
          }
        }
        ahead.add(result, g.channels, target(i + 1));
        read<true>(in, target(i), values, ahead, slopes);
        for (long phase = 0; phase < least(across.stride, width); ++phase) {
          long count = 0;
          for (long k = 0; k < down.taps; ++k) {
            const long top = i + down.padding - k * down.dilation, o = top / down.stride;
            if (top < 0 || top % down.stride || o >= down.outputs) continue;
            const float* pixels = ring.line(o, [&](Place to) {
              read(gradient, source(o), to, ahead);
              to.data += beside;
              if (extra) copy(Place::in(extra, g.channels, source(o)), source(o), to, ahead);
            });
            for (long j = 0; j < across.taps; ++j) {
              const long at = left + phase - j * across.dilation;
              if (at % across.stride) continue;
              taps[count++] = {pixels + (at / across.stride - first) * kLanes, k * across.taps + j};
            }
          }
          line(part, run.channels, divide_up(width - phase, across.stride),
               Place{values.at(phase, 0), kLanes * across.stride, wide}, taps.data(), count, span,
               beside, ahead);
        }
        const Place to = Place::in(result, g.channels, target(i));
        pull_back(in, target(i), values, slopes, to, scaled, sums, ahead);
      }
      done(part, run.channels);
    });
  });
  totals.close();
}
