// What the two passes of a recurrent layer share: each step is a product of a few rows with the
// same packed weights, and some arithmetic on the gates.
#pragma once
#include <sched.h>

#include "functions.h"
#include "matrices.h"

enum Cell { kLstm, kGru, kTanh, kRelu };
constexpr long kGates[] = {4, 3, 1, 1};

// A ratio of polynomials, with a relative error below 4e-7. It needs half the work of `tanh`.
INLINE Vec quick_tanh(Vec x) {
  const Vec square = x * x, one = splat(1.f);
  const Vec above =
      polynomial(square, 1.f, 0.134095564f, 3.52952513e-3f, 2.11715287e-5f, 1.41466199e-8f);
  const Vec below =
      polynomial(square, 1.f, 0.467428803f, 2.60059368e-2f, 3.34127923e-4f, 8.09771166e-7f);
  return copy_sign(square > 74.f ? one : at_most(abs(x) * above / below, one), x);
}

// Sequences are [lanes, steps, batch, width]. A row is one sample of one lane.
struct Layer {
  long cell, lanes, steps, batch, units, reverse;
  const long* lengths;  // Of each row, or null.

  long rows() const { return lanes * batch; }
  long gates() const { return kGates[cell]; }
  long padded() const { return round_up(units, kColumns); }
  long time(long step) const { return reverse ? steps - 1 - step : step; }
  long at(long step, long row) const {
    return (row / batch * steps + time(step)) * batch + row % batch;
  }
  bool live(long step, long row) const { return !lengths || lengths[row] > time(step); }
};

// A thread's rows, and its units, which start at a panel.
struct Part {
  Range rows, units;
};

// Rows in working memory, of which a step has `step_size` floats.
struct Rows {
  float* data;
  long row_size, step_size;

  float* at(long step, long row) const { return data + step * step_size + row * row_size; }
};

// OpenMP's barrier makes a system call, which can take longer than a step.
class alignas(64) Meeting {
 public:
  // Arrives, and returns when there have been `total` arrivals since the start.
  void wait_for(long total) {
    __atomic_add_fetch(&arrivals_, 1, __ATOMIC_RELEASE);
    for (long tries = 0; __atomic_load_n(&arrivals_, __ATOMIC_ACQUIRE) < total; ++tries) {
      if (tries > 1000) sched_yield();  // The others may be waiting for this core.
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
  }

 private:
  long arrivals_ = 0;
};

// Threads share the rows, and need not meet. Or they share the units too, so that each reads fewer
// weights, and they meet after every step.
struct Team {
  long row_parts = 1, unit_parts = 1;

  explicit Team(const Layer& layer) {
    const double depth = layer.gates() * layer.units, rows = layer.rows();
    const long threads = threads_for(layer.steps * (rows + 2) * depth * layer.units, 1 << 19);
    double lowest = __builtin_inf();
    for (long across = 1; across <= least(threads, layer.padded() / kColumns); ++across) {
      const long down = most(least(threads / across, layer.rows()), 1);
      const double height = divide_up(layer.rows(), down);
      const double weights = depth * round_up(divide_up(layer.units, across), kColumns);
      // In multiplications: reading the weights, meeting, and fetching what the others wrote.
      const double cost = weights * (height + (weights > kBlock ? 3 : 1)) +
                          (across > 1 ? 3e4 + 1e3 * threads + 24 * height * depth : 0);
      if (cost < lowest) lowest = cost, row_parts = down, unit_parts = across;
    }
  }

  long size() const { return row_parts * unit_parts; }

  // Calls body(part, step) for steps 0 to `steps` - 1.
  template <class Body>
  void run(const Layer& layer, long steps, Body body) const {
    auto part_of = [&](long i) {
      return Part{share(layer.rows(), i / unit_parts, row_parts),
                  share(layer.units, i % unit_parts, unit_parts, kColumns)};
    };
    if (unit_parts == 1) {
      return in_parallel(row_parts, [&](long i) {
        for (long step = 0; step < steps; ++step) body(part_of(i), step);
      });
    }
    Meeting meeting;
#pragma omp parallel
    {
      const long first = omp_get_thread_num(), threads = least(omp_get_num_threads(), size());
      for (long step = 0; step < steps && first < threads; ++step) {
        for (long i = first; i < size(); i += threads) body(part_of(i), step);
        meeting.wait_for((step + 1) * threads);
      }
    }
  }
};

// One or two rows have too few sums to keep the multipliers busy, so each sum is split.
template <int R>
inline void multiply_thin(const Tile& t) {
  constexpr long kChains = 8 / (R * kVectors) > 0 ? 8 / (R * kVectors) : 1;
  Vec sums[kChains][R][kVectors] = {};
  auto add = [&](long chain, long k) __attribute__((always_inline)) {
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[chain][r][v] += t.left[r][k] * load(t.right + k * kColumns + v * kLanes);
      }
    }
  };
  long k = 0;
  for (; k + kChains <= t.depth; k += kChains) {
    UNROLL for (long chain = 0; chain < kChains; ++chain) add(chain, k + chain);
  }
  for (; k < t.depth; ++k) add(0, k);
  UNROLL for (int r = 0; r < R; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      Vec total = t.addend ? load(t.addend + r * t.addend_step + v * kLanes) : Vec{};
      UNROLL for (long chain = 0; chain < kChains; ++chain) total += sums[chain][r][v];
      store(t.result + r * t.result_step + v * kLanes, total);
    }
  }
}

constexpr long kRowBlock = 72;  // Rows whose state stays in the cache while the weights pass.

// Asks for the memory that the gates will need, a little before each tile.
class Prefetcher {
 public:
  void add(const float* start, long count) {
    if (start && count > 0) spans_[size_++] = {start, start + count}, lines_ += count / 16 + 1;
  }
  void spread_over(long tiles) { lines_ = divide_up(lines_, most(tiles, 1)); }
  void advance() {
    for (long left = lines_; left > 0 && next_ < size_;) {
      const float *at = spans_[next_].begin, *end = spans_[next_].end;
      for (; left > 0 && at < end; --left, at += 16) __builtin_prefetch(at, 0, 2);
      spans_[next_].begin = at, next_ += at >= end;
    }
  }

 private:
  struct {
    const float *begin, *end;
  } spans_[12 * kRowBlock];
  long size_ = 0, next_ = 0, lines_ = 0;
};

// result = left x one panel + addend, in tiles of nearly equal height.
inline void multiply_panel(long rows, long depth, const float* left, long left_step,
                           const float* panel, Result result, Prefetcher& ahead) {
  const float* pointers[kRows];
  Tile t{pointers, 1, panel, kColumns, depth, 1, nullptr, result.row_step};
  t.addend_step = result.addend_step;
  for (long row = 0, tiles = divide_up(rows, kRows); tiles > 0; --tiles) {
    const long height = (unsigned(rows - row) + unsigned(tiles) - 1) / unsigned(tiles);
    for (long r = 0; r < height; ++r) pointers[r] = left + (row + r) * left_step;
    const Result to = result.from(row, 0);
    t.result = to.data, t.addend = to.addend;
    ahead.advance();
    if (height > 2) {
      multiply(t, height, kColumns);
    } else {
      height == 2 ? multiply_thin<2>(t) : multiply_thin<1>(t);
    }
    row += height;
  }
}

// Odd steps take the weights backwards, and so start with those that are still in the cache.
inline long in_turn(long i, long count, long step) { return step % 2 ? count - 1 - i : i; }
