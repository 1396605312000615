// Batch, group and instance normalisation, in the passes that no neighbouring layer takes over.
#include <cmath>
#include <initializer_list>

#include "normalised.h"

namespace {

constexpr long kBlockFloats = 2048, kWidest = 512;

// Calls body(block, sums, buffers, ahead) for all blocks, with `streams` fetched ahead of it.
// `buffers` are three places for a block each.
template <class Body>
void for_blocks(long rows, long channels, double* result, long sets,
                std::initializer_list<const float*> streams, Body body) {
  const long parts = least(threads_for(1.0 * rows * channels, kFloatsPerThread), most(rows, 1));
  const long width = most(least(channels, kWidest), 1), padded = round_up(width, kLanes);
  const long height = most(kBlockFloats / width / 16 * 16, 8);
  Totals totals(result, sets, rows, channels, parts);
  in_parallel(parts, [&](long part) {
    static thread_local Scratch scratch;
    const Range mine = share(rows, part, parts);
    const Sums sums = totals.open(part, mine);
    const long size = height * padded + 16;
    float* memory = scratch.floats(3 * size);
    const Place buffers[] = {{memory, padded}, {memory + size, padded}, {memory + 2 * size, padded}};
    Ahead ahead;
    for (long row = mine.begin; row < mine.end; row += height) {
      ahead.restart();
      for (const float* stream : streams) {
        ahead.add(stream, channels, {{row + height, row + 2 * height}, {0, channels}});
      }
      for (long c = 0; c < channels; c += width) {
        const Block block{{row, least(row + height, mine.end)}, {c, least(c + width, channels)}};
        body(block, sums, buffers, ahead);
      }
    }
  });
  totals.close();
}

double inverse_deviation(float variance, double eps) { return 1 / std::sqrt(variance + eps); }

}  // namespace

KERNEL moments(long rows, long channels, const float* x, double* totals, long sets) {
  for_blocks(rows, channels, totals, sets, {x}, [&](Block b, Sums sums, auto*, Ahead& ahead) {
    add_moments(Place::in(x, channels, b), b, sums, ahead);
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
          const double centred = totals ? totals[2 * set * channels + c] - 1.0 * count * from[c] : 0;
          operand_sum[c] += from[kScale * channels + c] * total[c] + tilt * centred + offset * count;
        }
      }
    }
  });
}

// Stores an input, and adds up each of its `images`, if that is not zero.
KERNEL activate(long rows, long channels, const float* x, const float* table, long sets, long kind,
                double first, double second, const float* residual, float* result, double* totals,
                long images) {
  const Input in{x, channels, table, period_of(rows, sets), {kind, float(first), float(second)},
                 residual};
  for_blocks(rows, channels, totals, images, {x, residual, result},
             [&](Block b, Sums sums, auto*, Ahead& ahead) {
    read(in, b, Place::in(result, channels, b), ahead);
    add_moments(Place::in(result, channels, b), b, sums, ahead);
  });
}

// The incoming gradient is `gradient + other`, plus a row of `spread` in all of an image's pixels.
// `other`, `spread` and `result` may be null.
KERNEL activate_backward(long rows, long channels, const float* gradient, const float* other,
                         const float* spread, long images, const float* x, const float* table,
                         long sets, long kind, double first, double second, const float* residual,
                         long scaled, float* result, double* totals) {
  const Input in{x, channels, table, period_of(rows, sets), {kind, float(first), float(second)},
                 kind == kNone ? nullptr : residual};
  for_blocks(rows, channels, totals, sets, {x, in.residual, gradient, other, result},
             [&](Block b, Sums sums, const Place* buffers, Ahead& ahead) {
    if (in.has_slopes()) read<true>(in, b, buffers[0], ahead, buffers[1]);
    Place whole = Place::in(gradient, channels, b);
    if (other || spread) {
      const Place more = Place::in(other, channels, b), to = buffers[2];
      const long period = spread ? period_of(rows, images) : rows;
      sweep(b, period, ahead, [=](long image, Range some, long c, long count) LAMBDA {
        const long at = image * channels + b.channels.begin + c;
        const Vec even = spread ? load(spread + at, count) : Vec{};
        for (long r = some.begin; r < some.end; ++r) {
          const Vec g = load(whole.at(r, c), count) + even;
          store(to.at(r, c), more.data ? g + load(more.at(r, c), count) : g);
        }
      });
      whole = to;
    }
    pull_back(in, b, whole, buffers[1], Place::in(result, channels, b), scaled, sums, ahead);
  });
}

// Stores a gradient.
KERNEL operand_gradient(long rows, long channels, const float* gradient, const float* operand,
                        const float* table, long sets, long kind, double first, double second,
                        float* result) {
  const Gradient g{gradient, operand, channels, table, period_of(rows, sets),
                   {kind, float(first), float(second)}};
  for_blocks(rows, channels, nullptr, 0, {gradient, operand, result},
             [&](Block b, Sums, auto*, Ahead& ahead) {
    read(g, b, Place::in(result, channels, b), ahead);
  });
}
