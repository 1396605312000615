// The parts of a language model that PyTorch is slow at for one token.
#include "functions.h"
#include "matrices.h"

namespace {
constexpr double kFloatsPerThread = 1 << 14;

// Turns the first `pairs` pairs of a head, and copies the rest.
struct Rotation {
  const float *cos, *sin;
  long pairs, interleaved, width;

  void operator()(const float* from, float* to) const {
    std::memcpy(to, from, 4 * width);
    for (long i = 0; i < pairs; ++i) {
      const long a = interleaved ? 2 * i : i, b = a + (interleaved ? 1 : pairs);
      to[a] = from[a] * cos[i] - from[b] * sin[i], to[b] = from[b] * cos[i] + from[a] * sin[i];
    }
  }
};

// `scores` has room for a vector more than `length`.
void attend(const float* query, const float* keys, const float* values, long length, long width,
            float scale, float* scores, float* result) {
  for (long t = 0; t < length; ++t) {
    Vec total{};
    for (long at = 0; at < width; at += kLanes) {
      total += load(query + at, width - at) * load(keys + t * width + at, width - at);
    }
    scores[t] = scale * sum(total);
  }
  store(scores + length, splat(-kInfinity));
  Vec highest = splat(-kInfinity), weight{};
  for (long t = 0; t < length; t += kLanes) highest = at_least(highest, load(scores + t));
  const float top = largest(highest);
  for (long t = 0; t < length; t += kLanes) {
    const Vec share = exp(load(scores + t) - top);
    store(scores + t, share), weight += share;
  }
  constexpr int kTogether = 4;
  for (long first = 0; first < width; first += kTogether * kLanes) {
    Vec sums[kTogether] = {};
    const long left = width - first;
    for (long t = 0; t < length; ++t) {
      UNROLL for (int i = 0; i < kTogether; ++i) {
        sums[i] += scores[t] * load(values + t * width + first + i * kLanes, left - i * kLanes);
      }
    }
    UNROLL for (int i = 0; i < kTogether; ++i) {
      store(result + first + i * kLanes, sums[i] / sum(weight), left - i * kLanes);
    }
  }
}

// result += some numbers of x, times as many rows of the weights.
template <int Count>
INLINE void add_rows(const float* x, const float* weights, long columns, float* result) {
  Vec factors[Count];
  UNROLL for (int i = 0; i < Count; ++i) factors[i] = splat(x[i]);
  for (long at = 0, left = columns; left > 0; at += kLanes, left -= kLanes) {
    Vec total{};
    UNROLL for (int i = 0; i < Count; ++i) {
      __builtin_prefetch(weights + i * columns + at + (columns > 2048 ? 256 : Count * columns));
      total += factors[i] * load(weights + i * columns + at, left);
    }
    store(result + at, load(result + at, left) + total, left);
  }
}
}  // namespace

// One row of x times the weights. Threads share the terms, so that each reads one run of memory.
KERNEL row_product(long depth, long columns, const float* x, const float* weights, float* result) {
  const Grid grid{1, 1, threads_for(1.0 * depth * columns, 4 * kFloatsPerThread)};
  in_layers(grid, 1, columns, {result, columns}, [&](long, long layer, Result to) {
    const Range own = share(depth, layer, grid.terms, 8);
    std::memset(to.data, 0, 4 * columns);
    long k = own.begin;
    for (; k + 8 <= own.end; k += 8) add_rows<8>(x + k, weights + k * columns, columns, to.data);
    for (; k < own.end; ++k) add_rows<1>(x + k, weights + k * columns, columns, to.data);
  });
}

// Attention for one new token of each sample, with a cache that grows by that token.
// A sample of `token` has the heads of its queries, then `groups` keys, then as many values. The
// caches are [batch, groups, cached, width], and the longer ones are written.
KERNEL decode(long batch, long heads, long groups, long cached, long width, double scale,
              const float* token, const float* past_keys, const float* past_values, long pairs,
              long interleaved, const float* cos, const float* sin, float* result, float* keys,
              float* values) {
  const Rotation rotate{cos, sin, pairs, interleaved, width};
  const long tasks = batch * groups, old = cached * width, each = heads / groups;
  const long threads = least(threads_for(1.0 * batch * heads * old, kFloatsPerThread), tasks);
  in_parallel(threads, [&](long thread) {
    static thread_local Scratch scratch;
    float *query = scratch.floats(width + cached + 1 + kLanes), *scores = query + width;
    const Range own = share(tasks, thread, threads);
    for (long task = own.begin; task < own.end; ++task) {
      const long group = task % groups;
      const float* sample = token + task / groups * (heads + 2 * groups) * width;
      float *key = keys + task * (old + width), *value = values + task * (old + width);
      std::memcpy(key, past_keys + task * old, 4 * old);
      rotate(sample + (heads + group) * width, key + old);
      std::memcpy(value, past_values + task * old, 4 * old);
      std::memcpy(value + old, sample + (heads + groups + group) * width, 4 * width);
      for (long i = 0; i < each; ++i) {
        rotate(sample + (group * each + i) * width, query);
        attend(query, key, value, cached + 1, width, scale, scores, result + (task * each + i) * width);
      }
    }
  });
}

// totals = x + skip, and the result is each of its rows over its root mean square, times the gains.
KERNEL skip_rms_norm(long rows, long width, double epsilon, const float* x, const float* skip,
                     const float* gains, float* result, float* totals) {
  const long threads = threads_for(1.0 * rows * width, kFloatsPerThread);
  in_parallel(threads, [&](long thread) {
    const Range own = share(rows, thread, threads);
    for (long row = own.begin * width; row < own.end * width; row += width) {
      Vec squares{};
      for (long at = row, left = width; left > 0; at += kLanes, left -= kLanes) {
        const Vec total = load(x + at, left) + load(skip + at, left);
        store(totals + at, total, left), squares += total * total;
      }
      const float factor = 1 / __builtin_sqrtf(sum(squares) / width + epsilon);
      for (long at = 0, left = width; left > 0; at += kLanes, left -= kLanes) {
        store(result + row + at, load(totals + row + at, left) * factor * load(gains + at, left), left);
      }
    }
  });
}
