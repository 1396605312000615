// 1x1 convolutions, a strip of rows at a time, with the normalisations on both sides of them.
#include "matrices.h"
#include "normalised.h"

namespace {

// An odd number of cache lines, so that a column spreads over all of the cache's sets.
long buffer_step(long channels) { return round_up(channels, 16) | 16; }

long strip_height(long inputs, long outputs) {
  return inputs * outputs > 40000 || inputs + outputs <= 128 ? 96 : 48;
}

// Whole tiles of V vectors, one below the other. These sums are so short that the set-up of a
// general `Tile` would take a third of the time.
template <int V, bool kTransposed>
OUTLINED void multiply_panel(long tiles, long depth, const float* left, long step,
                             const float* right, long right_step, Result result, Ahead& ahead) {
  for (; tiles > 0; --tiles, left += kRows * (kTransposed ? 1 : step)) {
    ahead.tick();
    Vec sums[kRows][V] = {};
    const float *upper = left, *lower = left + kRows / 2 * (kTransposed ? 1 : step), *from = right;
#pragma GCC unroll 4
    for (long k = depth; k > 0; --k, from += right_step) {
      asm("" : "+r"(upper), "+r"(lower));  // Two pointers and a step, not a pointer for each row.
      Vec factors[V];
      UNROLL for (int v = 0; v < V; ++v) factors[v] = load(from + v * kLanes);
      UNROLL for (int r = 0; r < kRows; ++r) {
        const float* half = r < kRows / 2 ? upper : lower;
        const Vec x = splat(kTransposed ? upper[r] : half[r % (kRows / 2) * step]);
        UNROLL for (int v = 0; v < V; ++v) sums[r][v] += x * factors[v];
      }
      kTransposed ? upper += step : (++upper, ++lower);
    }
    if (result.addend) {
      UNROLL for (int r = 0; r < kRows; ++r, result.addend += result.addend_step) {
        UNROLL for (int v = 0; v < V; ++v) sums[r][v] += load(result.addend + v * kLanes);
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r, result.data += result.row_step) {
      asm("" : "+r"(result.data));
      UNROLL for (int v = 0; v < V; ++v) store(result.data + v * kLanes, sums[r][v]);
    }
  }
}

// result = left x right + addend. Each panel of kColumns columns of `right` stays in the
// first-level cache while the left operand passes by. `next_panel` leads from one to the next.
OUTLINED void multiply_strip(long rows, long columns, long depth, Matrix left, const float* right,
                             long right_step, long next_panel, Result result, Ahead& ahead) {
  constexpr int kHalf = kVectors / 2;
  const bool transposed = left.row_step == 1;
  const long step = transposed ? left.column_step : left.row_step;
  const float* pointers[kRows];
  Tile t{pointers, left.column_step, right, right_step, depth, 1, nullptr, result.row_step};
  t.addend_step = result.addend_step;
  for (long column = 0; column < columns; column += kColumns, t.right += next_panel) {
    const long width = least(columns - column, kColumns);
    const long tiles = width == kColumns || width == kColumns / 2 ? rows / kRows : 0;
    auto* whole = transposed ? multiply_panel<kVectors, true> : multiply_panel<kVectors, false>;
    auto* half = transposed ? multiply_panel<kHalf, true> : multiply_panel<kHalf, false>;
    (width == kColumns ? whole : half)(tiles, depth, left.data, step, t.right, right_step,
                                       result.from(0, column), ahead);
    for (long row = tiles * kRows; row < rows; row += kRows) {
      UNROLL for (long r = 0; r < kRows; ++r) pointers[r] = left.at(row + r, 0);
      const Result part = result.from(row, column);
      t.result = part.data, t.addend = part.addend;
      ahead.tick();
      multiply(t, least(rows - row, kRows), width);
    }
  }
}

const float* packed(Matrix m, long depth, long columns, long parts) {
  static thread_local Scratch scratch;
  float* panels = scratch.floats(packed_size(depth, columns));
  parts = least(parts, threads_for(1.0 * depth * columns, kFloatsPerThread));
  in_parallel(parts, [&](long part) {
    const Range n = share(columns, part, parts, kColumns);
    if (n.size()) pack(m.from(0, n.begin), depth, n.size(), panels + n.begin * depth);
  });
  return panels;
}

long parts_for(long rows, long inputs, long outputs) {
  const double work = 1.0 * rows * (inputs + 16) * (outputs + 16);
  return least(threads_for(work, kMultiplicationsPerThread), most(rows / (2 * kRows), 1));
}

}  // namespace

// Also gives the result's moments, unless `result_sets` is zero.
KERNEL pointwise(long rows, long inputs, long outputs, const float* x, const float* table,
                 long sets, long kind, double first, double second, const float* weight,
                 const float* bias, float* result, double* moments, long result_sets) {
  const Input in{x, inputs, table, period_of(rows, sets), {kind, first, second}};
  const long parts = parts_for(rows, inputs, outputs), height = strip_height(inputs, outputs);
  const float* panels = packed({weight, 1, inputs}, inputs, outputs, parts);
  Totals totals(moments, result_sets, rows, outputs, parts);
  in_parallel(parts, [&](long part) {
    const Range mine = share(rows, part, parts, kRows);
    const Sums sums = totals.open(part, mine);
    const Place buffer{zeroed_scratch(height * buffer_step(inputs)), buffer_step(inputs)};
    Ahead ahead;
    for (long row = mine.begin; row < mine.end; row += height) {
      const Range strip{row, least(row + height, mine.end)}, next{strip.end, strip.end + height};
      ahead.restart();
      ahead.add(x, inputs, {next, {0, inputs}});
      ahead.add(result, outputs, {next, {0, outputs}});
      read(in, {strip, {0, inputs}}, buffer, ahead);
      const Place to{result + row * outputs, outputs};
      multiply_strip(strip.size(), outputs, inputs, {buffer.data, buffer.row_step, 1}, panels,
                     kColumns, kColumns * inputs, {to.data, outputs, bias, 0}, ahead);
      add_moments(to, {strip, {0, outputs}}, sums, ahead);
    }
  });
  totals.close();
}

// `input_gradient` and `input_sums` are as `pull_back` leaves them. Either gradient may be null.
KERNEL pointwise_backward(long rows, long inputs, long outputs, const float* gradient,
                          const float* operand, const float* gradient_table, long gradient_sets,
                          long clamp, double low, double high, const float* x, const float* table,
                          long sets, long kind, double first, double second, long scaled,
                          const float* weight, float* input_gradient, double* input_sums,
                          float* weight_gradient) {
  static thread_local Scratch scratch;
  const Input in{x, inputs, table, period_of(rows, sets), {kind, first, second}};
  const Gradient g{gradient, operand, outputs, gradient_table, period_of(rows, gradient_sets),
                   {clamp, low, high}};
  const long parts = parts_for(rows, inputs, outputs), height = strip_height(inputs, outputs);
  const float* panels = input_gradient ? packed({weight, inputs, 1}, outputs, inputs, parts) : x;
  // The weight's gradient is summed with its longer side along the vectors.
  const bool transposed = outputs > inputs;
  const long narrow = least(inputs, outputs), wide = round_up(most(inputs, outputs), kLanes);
  const long size = weight_gradient ? narrow * wide : 0;
  float* partial = scratch.floats(parts * size);
  Totals totals(input_sums, sets, rows, inputs, parts);
  in_parallel(parts, [&](long part) {
    const Range mine = share(rows, part, parts, kRows);
    const Sums sums = totals.open(part, mine);
    const long x_step = buffer_step(inputs), g_step = buffer_step(outputs);
    float* memory = zeroed_scratch(height * (2 * x_step + g_step));
    const Place values{memory, x_step}, slopes{memory + height * x_step, x_step};
    const Place gradients{memory + 2 * height * x_step, g_step};
    const Place left = transposed ? values : gradients, right = transposed ? gradients : values;
    std::memset(partial + part * size, 0, 4 * size);
    Ahead ahead;
    for (long row = mine.begin; row < mine.end; row += height) {
      const Range strip{row, least(row + height, mine.end)}, next{strip.end, strip.end + height};
      const Block block{strip, {0, inputs}};
      ahead.restart();
      ahead.add(gradient, outputs, {next, {0, outputs}});
      ahead.add(operand, outputs, {next, {0, outputs}});
      ahead.add(x, inputs, {next, {0, inputs}});
      ahead.add(input_gradient, inputs, {next, {0, inputs}});
      read(g, {strip, {0, outputs}}, gradients, ahead);
      read<true>(in, block, values, ahead, slopes);
      if (weight_gradient) {
        multiply_strip(narrow, wide, strip.size(), {left.data, 1, left.row_step}, right.data,
                       right.row_step, kColumns, Result{partial + part * size, wide}.accumulating(),
                       ahead);
      }
      if (input_gradient) {
        const Place to = Place::in(input_gradient, inputs, block), raw = table ? values : to;
        multiply_strip(strip.size(), inputs, outputs, {gradients.data, g_step, 1}, panels, kColumns,
                       kColumns * outputs, {raw.data, raw.row_step}, ahead);
        pull_back(in, block, raw, slopes, to, scaled, sums, ahead);
      }
    }
  });
  totals.close();
  add_parts(partial, parts, size, [&](long i, Vec total) {
    const long row = i * kLanes / wide, column = i * kLanes % wide;
    if (!transposed) return store(weight_gradient + row * inputs + column, total, inputs - column);
    for (long n = column; n < least(column + kLanes, outputs); ++n) {
      weight_gradient[n * inputs + row] = total[n - column];
    }
  });
}
