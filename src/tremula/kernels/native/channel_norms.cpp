// Batch, group and instance normalisation, in the passes that no neighbouring layer takes over.
#include <cmath>

#include "normalised.h"

namespace {

constexpr long kRowsInFloats = 64;

struct Terms {
  Vec first, second;
};

// A result too large for the cache goes straight to memory, which then need not be read first.
struct Output {
  float* data;
  bool streamed;

  Output(float* data, long rows, long channels) : data(data) {
    const bool aligned = long(data) % sizeof(Vec) == 0 && channels % kLanes == 0;
    streamed = aligned && rows * channels > most(2 << 20, omp_get_max_threads() << 18);
  }
  LAMBDA void put(long at, Vec x, long count) const {
    count >= kLanes && streamed ? stream(data + at, x) : store(data + at, x, count);
  }
};

enum Summing { kTerms, kMoments };

// Calls body(set, at, channel, count) for each vector, where `at` is its offset. These passes
// keep to the order of memory, which the processor fetches ahead by itself.
//
// The body gives two terms to add up for each set, if any, or for moments a vector of `x`.
template <Summing kSumming, class Body>
OUTLINED void for_vectors(const long rows, const long channels, long period, const float* x,
                          double* result, long sets, const Body body) {
  const long parts = least(threads_for(1.0 * rows * channels, kFloatsPerThread), most(rows, 1));
  Totals totals(result, sets, rows, channels, parts);
  in_parallel(parts, [&](long part) {
    const Body own = body;  // Then no store can change what it holds.
    const long width = channels, whole = width / kLanes * kLanes;
    const Range mine = share(rows, part, parts);
    const Sums sums = totals.open(part, mine);
    float* running = zeroed_scratch(2 * round_up(width, kLanes));
    for (long begin = mine.begin, end; begin < mine.end; begin = end) {
      const long set = begin / period;
      const float* pivots = kSumming == kMoments ? x + begin * width : nullptr;
      end = least(least(begin + kRowsInFloats, mine.end), (set + 1) * period);
      auto visit = [&](long row, long c, long count) LAMBDA {
        Terms terms = own(set, row * width + c, c, count);
        if constexpr (kSumming == kMoments) {
          const Vec difference = terms.first - load(pivots + c, count);
          terms = {difference, difference * difference};
        }
        if (sums.data) {
          store(running + 2 * c, load(running + 2 * c) + terms.first);
          store(running + 2 * c + kLanes, load(running + 2 * c + kLanes) + terms.second);
        }
      };
      for (long row = begin; row < end; ++row) {
        for (long c = 0; c < whole; c += kLanes) visit(row, c, kLanes);
        if (whole < width) visit(row, whole, width - whole);
      }
      for (long c = 0; c < width && sums.data; c += kLanes) {
        const Vec first = load(running + 2 * c), second = load(running + 2 * c + kLanes);
        store(running + 2 * c, Vec{}), store(running + 2 * c + kLanes, Vec{});
        if constexpr (kSumming == kMoments) {
          sums.add_moments(set, c, end - begin, load(pivots + c, width - c), first, second);
        } else {
          sums.add(set, 0, c, first), sums.add(set, 1, c, second);
        }
      }
    }
    finish_streams();
  });
  totals.close();
}

double inverse_deviation(float variance, double eps) { return 1 / std::sqrt(variance + eps); }

}  // namespace

KERNEL moments(long rows, long channels, const float* x, double* totals, long sets) {
  for_vectors<kMoments>(rows, channels, period_of(rows, sets), x, totals, sets,
                        [=](long, long at, long, long count) LAMBDA {
    return Terms{load(x + at, count)};
  });
}

// Fills the table, and first each group's mean and variance unless `totals` is null.
KERNEL tabulate(long sets, long channels, long groups, long count, const double* totals,
                float* mean, float* variance, const float* weight, const float* bias, double eps,
                float* table) {
  const long size = channels / most(groups, 1);
  const long parts = threads_for(8.0 * sets * channels, kFloatsPerThread);
  const double share_of_one = 1.0 / (count * size);
  in_parallel(parts, [&](long part) {
    const Range mine = share(sets * groups, part, parts);
    for (long i = mine.begin; i < mine.end; ++i) {
      const long set = i / groups, begin = i % groups * size;
      if (totals) {
        double total = 0, squares = 0;
        for (long c = begin; c < begin + size; ++c) {
          total += totals[2 * set * channels + c], squares += totals[(2 * set + 1) * channels + c];
        }
        const double average = total * share_of_one;
        const double spread = squares * share_of_one - average * average;
        mean[i] = average, variance[i] = spread < 0 ? 0 : spread;
      }
      const float centre = mean[i], inverse = inverse_deviation(variance[i], eps);
      float* lines = table + 3 * set * channels;
      for (long c = begin; c < begin + size; ++c) {
        lines[kCentre * channels + c] = centre;
        lines[kScale * channels + c] = weight ? inverse * weight[c] : inverse;
        lines[kShift * channels + c] = bias ? bias[c] : 0;
      }
    }
  });
}

// From the sums of `pull_back`: the gradient's table, and the gradients of the weight, of the bias
// and of a bias that was added to the operand. `totals` is null if the statistics are fixed.
KERNEL tabulate_backward(long sets, long channels, long groups, long count, const double* sums,
                         const double* totals, const float* table, const float* variance,
                         const float* weight, double eps, float* gradient_table,
                         float* weight_gradient, float* bias_gradient, float* operand_sum) {
  const long size = channels / most(groups, 1);
  const long parts = threads_for(16.0 * sets * channels, kFloatsPerThread);
  const double share_of_one = 1.0 / (count * size);
  in_parallel(parts, [&](long part) {
    const Range mine = share(groups, part, parts);
    for (long c = mine.begin * size; c < mine.end * size; ++c) {
      weight_gradient[c] = bias_gradient[c] = operand_sum[c] = 0;
    }
    for (long set = 0; set < sets; ++set) {
      const double *total = sums + 2 * set * channels, *product = total + channels;
      const float* from = table + 3 * set * channels;
      float* to = gradient_table + 5 * set * channels;
      for (long group = mine.begin; group < mine.end; ++group) {
        const double inverse = inverse_deviation(variance[set * groups + group], eps);
        double tilt = 0, offset = 0;
        if (totals) {
          for (long c = group * size; c < (group + 1) * size; ++c) {
            const double factor = weight ? weight[c] : 1;
            tilt -= factor * product[c], offset -= factor * total[c];
          }
          tilt *= inverse * inverse * inverse * share_of_one, offset *= inverse * share_of_one;
        }
        for (long c = group * size; c < (group + 1) * size; ++c) {
          UNROLL for (long i = 0; i < 3; ++i) to[i * channels + c] = from[i * channels + c];
          to[kTilt * channels + c] = tilt, to[kOffset * channels + c] = offset;
          weight_gradient[c] += product[c] * inverse, bias_gradient[c] += total[c];
          operand_sum[c] += from[kScale * channels + c] * total[c] + offset * count;
          if (!totals) continue;
          operand_sum[c] += tilt * (totals[2 * set * channels + c] - 1.0 * count * from[c]);
        }
      }
    }
  });
}

// Stores an input, with a residual added before the activation. Unless `totals` is null, the first
// of them adds up each set.
KERNEL activate(long rows, long channels, const float* x, const float* table, long sets, long kind,
                double first, double second, const float* residual, float* result, double* totals) {
  const Input in{x, channels, table, period_of(rows, sets), {kind, first, second}};
  const Vec low = splat(in.activation.first), high = splat(in.activation.second);
  const Output to(result, rows, channels);
  with_kind(kind, [&](auto known) {
    auto body = [=](long set, long at, long c, long count) LAMBDA {
      Vec z = (load(x + at, count) - in.line(set, kCentre, c, count)) *
                  in.line(set, kScale, c, count) + in.line(set, kShift, c, count);
      if (residual) z += load(residual + at, count);
      const Vec value = activated<known>(z, low, high).value;
      to.put(at, value, count);
      return Terms{value};
    };
    for_vectors<kTerms>(rows, channels, in.period, x, totals, totals ? sets : 0, body);
  });
}

// As `pull_back`. The incoming gradient is `gradient + other`, plus a row of `spread` in all rows
// of each set. `other`, `spread` and `result` may be null.
KERNEL activate_backward(long rows, long channels, const float* gradient, const float* other,
                         const float* spread, const float* x, const float* table, long sets,
                         long kind, double first, double second, const float* residual, long scaled,
                         float* result, double* totals) {
  const Input in{x, channels, table, period_of(rows, sets), {kind, first, second}};
  const Vec low = splat(in.activation.first), high = splat(in.activation.second);
  const Output to(result, rows, channels);
  with_kind(kind, [&](auto known) {
    auto body = [=](long set, long at, long c, long count) LAMBDA {
      const Vec centred = load(x + at, count) - in.line(set, kCentre, c, count);
      const Vec scale = in.line(set, kScale, c, count);
      Vec z = centred * scale + in.line(set, kShift, c, count), g = load(gradient + at, count);
      if (residual) z += load(residual + at, count);
      if (other) g += load(other + at, count);
      if (spread) g += load(spread + set * channels + c, count);
      g = through(activated<known>(z, low, high).slope, g);
      if (result) to.put(at, scaled ? g * scale : g, count);
      return Terms{g, g * centred};
    };
    for_vectors<kTerms>(rows, channels, in.period, x, totals, sets, body);
  });
}

// Stores a gradient.
KERNEL operand_gradient(long rows, long channels, const float* gradient, const float* operand,
                        const float* table, long sets, long kind, double first, double second,
                        float* result) {
  const Activation clamp{kind, first, second};
  const Gradient g{gradient, operand, channels, table, period_of(rows, sets), clamp};
  const Vec low = splat(g.clamp.first), high = splat(g.clamp.second);
  const Output to(result, rows, channels);
  auto body = [=](long set, long at, long c, long count) LAMBDA {
    Vec lines[5];
    g.load_lines(lines, set, c, count);
    const Vec x = load(gradient + at, count), y = load(operand + at, count);
    to.put(at, finished<true>(x, y, lines, low, high), count);
    return Terms{};
  };
  for_vectors<kTerms>(rows, channels, g.period, operand, nullptr, 0, body);
}
