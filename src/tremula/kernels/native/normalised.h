// Maps, and gradients, whose normalisation is left to the kernel that reads them.
#pragma once
#include "activations.h"
#include "maps.h"

OUTLINED void copy(const Place from, const Block b, const Place to, Ahead& ahead) {
  sweep(b, b.rows.end + 1, ahead, [=](long, Range rows, long c, long count) LAMBDA {
    for (long r = rows.begin; r < rows.end; ++r) {
      store(to.at(r, c), load(from.at(r, c), count), count);
    }
  });
}

// The lines of a set's table. A gradient's table has all five, and a map's the first three.
enum Line : long { kCentre, kScale, kShift, kTilt, kOffset };

// activation((data - centre) * scale + shift), or the data alone if there is no table.
struct Input {
  const float* data;
  long channels;
  const float* table = nullptr;
  long period = 1;
  Activation activation;

  bool has_slopes() const { return activation.kind != kNone; }
  LAMBDA Vec line(long set, Line which, long channel, long count) const {
    return load(table + (3 * set + which) * channels + channel, count);
  }
};

inline long period_of(long rows, long sets) { return most(rows / most(sets, 1), 1); }

template <Kind kind, bool kSlopes>
OUTLINED void read_as(const Input in, const Block b, const Place to, const Place slopes,
                      Ahead& ahead) {
  const Place from = Place::in(in.data, in.channels, b);
  const Vec first = splat(in.activation.first), second = splat(in.activation.second);
  sweep(b, in.period, ahead, [=](long set, Range rows, long c, long count) LAMBDA {
    const long channel = b.channels.begin + c;
    const Vec centre = in.line(set, kCentre, channel, count);
    const Vec scale = in.line(set, kScale, channel, count);
    const Vec shift = in.line(set, kShift, channel, count);
    for (long r = rows.begin; r < rows.end; ++r) {
      const Vec z = (load(from.at(r, c), count) - centre) * scale + shift;
      const Activated result = activated<kind>(z, first, second);
      if constexpr (kSlopes) {  // Both are buffers of one form, with room for whole vectors.
        store(to.at(r, c), result.value);
        store(slopes.data + (to.at(r, c) - to.data), result.slope);
      } else {
        store(to.at(r, c), result.value, count);
      }
    }
  });
}

// Computes a block of the input, and for the backward pass the activation's slopes, if it has any.
template <bool kSlopes = false>
inline void read(const Input& in, Block b, Place to, Ahead& ahead, Place slopes = {}) {
  if (!in.table) return copy(Place::in(in.data, in.channels, b), b, to, ahead);
  with_kind(in.activation.kind, [&](auto kind) {
    read_as<kind, kSlopes && kind != kNone>(in, b, to, slopes, ahead);
  });
}

// Takes a block of an input's gradient back through the activation, and adds up what the
// normalisation's own gradient needs: the result, and its product with (data - centre).
// If `scaled`, what is stored is the gradient of the data, for statistics that are fixed.
template <bool kSlopes>
OUTLINED void pull_back_as(const Input in, const Block b, const Place gradient, const Place slopes,
                           const Place to, bool scaled, const Sums sums, Ahead& ahead) {
  const Place from = Place::in(in.data, in.channels, b);
  sweep(b, in.period, ahead, [=](long set, Range rows, long c, long count) LAMBDA {
    const long channel = b.channels.begin + c;
    const Vec centre = in.line(set, kCentre, channel, count);
    const Vec scale = scaled ? in.line(set, kScale, channel, count) : splat(1.f);
    Vec total{}, product{};
    for (long r = rows.begin; r < rows.end; ++r) {
      Vec g = load(gradient.at(r, c), count);
      if constexpr (kSlopes) g = through(load(slopes.at(r, c)), g);
      total += g, product += g * (load(from.at(r, c), count) - centre);
      store(to.at(r, c), g * scale, count);
    }
    sums.add(set, 0, channel, total);
    sums.add(set, 1, channel, product);
  });
}

inline void pull_back(const Input& in, Block b, Place gradient, Place slopes, Place to, bool scaled,
                      Sums sums, Ahead& ahead) {
  if (in.table) {
    auto* run = in.has_slopes() ? pull_back_as<true> : pull_back_as<false>;
    run(in, b, gradient, slopes, to, scaled, sums, ahead);
  } else if (gradient.data != to.data) {
    copy(gradient, b, to, ahead);
  }
}

// The gradient of a normalisation's operand: scale * data + tilt * (operand - centre) + offset, or
// the data alone if there is no table. The data may still have to go back through a clamp.
struct Gradient {
  const float *data, *operand;
  long channels;
  const float* table;
  long period;
  Activation clamp;

  LAMBDA void load_lines(Vec (&lines)[5], long set, long channel, long count) const {
    UNROLL for (int i = 0; i < 5; ++i) {
      lines[i] = load(table + (5 * set + i) * channels + channel, count);
    }
  }
};

template <bool kClamped>
INLINE Vec finished(Vec gradient, Vec operand, const Vec (&lines)[5], Vec low, Vec high) {
  const Vec centred = operand - lines[kCentre];
  if constexpr (kClamped) {
    const Vec z = centred * lines[kScale] + lines[kShift];
    gradient = (z <= low) | (z >= high) ? Vec{} : gradient;
  }
  return gradient * lines[kScale] + (centred * lines[kTilt] + lines[kOffset]);
}

template <bool kClamped>
OUTLINED void read_as(const Gradient g, const Block b, const Place to, Ahead& ahead) {
  const Place from = Place::in(g.data, g.channels, b);
  const float* operand = Place::in(g.operand, g.channels, b).data;
  const Vec low = splat(g.clamp.first), high = splat(g.clamp.second);
  sweep(b, g.period, ahead, [=](long set, Range rows, long c, long count) LAMBDA {
    Vec lines[5];
    g.load_lines(lines, set, b.channels.begin + c, count);
    for (long r = rows.begin; r < rows.end; ++r) {
      const long at = r * g.channels + c;
      const Vec x = load(from.data + at, count), y = load(operand + at, count);
      store(to.at(r, c), finished<kClamped>(x, y, lines, low, high), count);
    }
  });
}

inline void read(const Gradient& g, Block b, Place to, Ahead& ahead) {
  if (!g.table) return copy(Place::in(g.data, g.channels, b), b, to, ahead);
  (g.clamp.kind == kNone ? read_as<false>(g, b, to, ahead) : read_as<true>(g, b, to, ahead));
}
