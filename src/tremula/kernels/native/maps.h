// Walking over feature maps with their channels last: a row for each pixel of each image.
//
// Kernels work on one block of such a matrix at a time, in several short passes while the block is
// in the cache. Rows fall into equal sets, each of which has statistics of its own.
#pragma once
#include <vector>

#include "threads.h"

#define LAMBDA __attribute__((always_inline))
#define OUTLINED __attribute__((noinline)) inline

constexpr double kFloatsPerThread = 1 << 14;

// An aligned store that bypasses the cache. Call `finish_streams` before another thread reads it.
INLINE void stream(float* to, Vec x) {
#if defined(__AVX512F__) && TREMULA_LANES == 16 && !defined(__clang__)
  __builtin_ia32_movntps512(to, x);
#elif defined(TREMULA_MASKED_MOVES) && !defined(__clang__)
  __builtin_ia32_movntps256(to, x);
#else
  store(to, x);
#endif
}

INLINE void finish_streams() {
#ifdef __AVX2__
  __builtin_ia32_sfence();
#endif
}

struct Block {
  Range rows, channels;
};

// Where a block lies. Rows and channels count from its corner, and channels by whole vectors.
struct Place {
  float* data = nullptr;
  long row_step = 0, channel_step = 1;

  static Place in(const float* matrix, long channels, Block b) {
    if (!matrix) return {};
    return {const_cast<float*>(matrix) + b.rows.begin * channels + b.channels.begin, channels};
  }
  float* at(long row, long channel) const { return data + row * row_step + channel * channel_step; }
};

// Fetches the next blocks from memory, a little at each tick of the work on this one. Otherwise
// the processor would wait for memory and compute by turns.
class Ahead {
 public:
  // The next round will have about as many ticks as the last.
  void restart() {
    expected_ = ticks_ ? ticks_ : 1 << 20;
    ticks_ = lines_ = count_ = next_ = 0, at_ = end_ = 0;
  }

  void add(const float* matrix, long channels, Block b) {
    if (!matrix) return;
    const bool whole = b.channels.size() == channels;
    const long bytes = 4 * b.channels.size() * (whole ? b.rows.size() : 1);
    for (long r = 0; r < (whole ? 1 : b.rows.size()) && count_ < kSpans; ++r) {
      const long begin = long(matrix) + 4 * ((b.rows.begin + r) * channels + b.channels.begin);
      spans_[count_++] = {begin, begin + bytes};
      lines_ += divide_up(bytes, 64);
    }
    pace_ = 64 * (lines_ / expected_ + 1);
  }

  LAMBDA void tick() {
    ++ticks_;
    if (at_ >= end_) {
      if (next_ == count_) return;
      at_ = spans_[next_].begin, end_ = spans_[next_++].end;
    }
    long at = at_;
    for (const long end = least(at + pace_, end_); at < end; at += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    }
    at_ = at;
  }

 private:
  static constexpr long kSpans = 256;
  long at_ = 0, end_ = 0, pace_ = 0, ticks_ = 0, expected_ = 1, lines_ = 0, count_ = 0, next_ = 0;
  Range spans_[kSpans];
};

// Calls body(set, rows, channel, count) for a few rows of each vector of a block, in about the
// order of memory. A set has `period` rows. `rows` and `channel` count from the block's corner.
template <class Body>
INLINE void sweep(Block b, long period, Ahead& ahead, Body body) {
  const long width = b.channels.size(), height = width <= 384 ? 16 : 8;
  for (long set = b.rows.begin / period, row = 0; row < b.rows.size(); ++set) {
    const long stop = least(b.rows.end, (set + 1) * period) - b.rows.begin;
    while (row < stop) {
      const Range rows{row, stop - row < 2 * height ? stop : row + height};
      long channel = 0;
      for (; channel + kLanes <= width; channel += kLanes) {
        ahead.tick();
        body(set, rows, channel, kLanes);
      }
      if (channel < width) body(set, rows, channel, width - channel);
      row = rows.end;
    }
  }
}

// Half as many lanes as a Vec, and so the same size.
using Doubles = double __attribute__((vector_size(4 * kLanes), aligned(8), may_alias));

struct Widened {
  Doubles halves[2];

  LAMBDA explicit Widened(Vec x) {
    UNROLL for (int i = 0; i < kLanes; ++i) halves[i / (kLanes / 2)][i % (kLanes / 2)] = x[i];
  }
};

// One thread's two sums for each set and channel. Floats hold only the sums of a few rows.
struct Sums {
  double* data = nullptr;
  long padded = 0, period = 1;

  LAMBDA Doubles* at(long set, long which, long channel) const {
    return reinterpret_cast<Doubles*>(data + (2 * set + which) * padded + channel);
  }
  LAMBDA void add(long set, long which, long channel, Vec x) const {
    const Widened wide(x);
    UNROLL for (int half = 0; half < 2; ++half) at(set, which, channel)[half] += wide.halves[half];
  }

  // From the sums of `count` differences from a nearby pivot, and of their squares. So a large mean
  // does not drown the variance.
  LAMBDA void add_moments(long set, long channel, long count, Vec pivot, Vec total,
                          Vec squares) const {
    const Widened p(pivot), t(total), s(squares);
    UNROLL for (int half = 0; half < 2; ++half) {
      const Doubles whole = t.halves[half] + p.halves[half] * double(count);
      at(set, 0, channel)[half] += whole;
      at(set, 1, channel)[half] += s.halves[half] + p.halves[half] * (t.halves[half] + whole);
    }
  }
};

// All threads' sums, for a result of [sets, 2, channels]. Threads must take rows in order.
class Totals {
 public:
  Totals(double* result, long sets, long rows, long channels, long parts)
      : result_(result), sets_(sets), channels_(channels), touched_(parts, Range{0, 0}) {
    static thread_local Scratch scratch;
    if (!sets) return;
    const long padded = round_up(channels, kLanes);
    float* memory = scratch.floats(4 * (parts + sets) * padded);
    first_ = {reinterpret_cast<double*>(memory), padded, most(rows / sets, 1)};
  }

  // Part p keeps set s in slot p + s, which no other pair has.
  Sums open(long part, Range rows) {
    if (!sets_ || rows.size() <= 0) return {};
    const Range sets{rows.begin / first_.period, divide_up(rows.end, first_.period)};
    const Sums sums{first_.data + 2 * part * first_.padded, first_.padded, first_.period};
    std::memset(sums.at(sets.begin, 0, 0), 0, 16 * sets.size() * sums.padded);
    touched_[part] = sets;
    return sums;
  }

  void close() const {
    const long parts = touched_.size(), padded = first_.padded;
    const long threads = sets_ ? threads_for(4.0 * (parts + sets_) * padded, kFloatsPerThread) : 1;
    in_parallel(threads, [&](long thread) {
      const Range c = share(channels_, thread, threads, 8);
      for (long line = 0; line < 2 * sets_; ++line) {
        std::memset(result_ + line * channels_ + c.begin, 0, 8 * c.size());
      }
      for (long part = 0; part < parts; ++part) {
        for (long line = 2 * touched_[part].begin; line < 2 * touched_[part].end; ++line) {
          const double* from = first_.data + (2 * part + line) * padded;
          double* to = result_ + line * channels_;
#pragma omp simd
          for (long i = c.begin; i < c.end; ++i) to[i] += from[i];
        }
      }
    });
  }

 private:
  double* result_;
  long sets_, channels_;
  Sums first_;
  std::vector<Range> touched_;
};

// Adds up a block's values and their squares.
OUTLINED void add_moments(const Place from, const Block b, const Sums sums, Ahead& ahead) {
  if (!sums.data) return;
  sweep(b, sums.period, ahead, [=](long set, Range rows, long c, long count) LAMBDA {
    const Vec pivot = load(from.at(rows.begin, c), count);
    Vec total{}, squares{};
    for (long r = rows.begin; r < rows.end; ++r) {
      const Vec difference = load(from.at(r, c), count) - pivot;
      total += difference, squares += difference * difference;
    }
    sums.add_moments(set, b.channels.begin + c, rows.size(), pivot, total, squares);
  });
}

// Zeros that belong to this thread until its next call.
inline float* zeroed_scratch(long count) {
  static thread_local Scratch scratch;
  return static_cast<float*>(std::memset(scratch.floats(count), 0, 4 * count));
}

// Calls take(i, sum) with the sum of vector i of each part's `size` floats.
template <class Take>
inline void add_parts(const float* partial, long parts, long size, Take take) {
  const long threads = threads_for(1.0 * parts * size, kFloatsPerThread);
  in_parallel(threads, [&](long thread) {
    const Range mine = share(size / kLanes, thread, threads, 2);
    for (long i = mine.begin; i < mine.end; ++i) {
      Vec total{};
      for (long part = 0; part < parts; ++part) total += load(partial + part * size + i * kLanes);
      take(i, total);
    }
  });
}
