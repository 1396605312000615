// Attention, a block of queries at a time, so that scores never leave the cache.
#include "attention_products.h"
#include "powers.h"

namespace {

// Fills the rest of the vectors at both ends of `keys`.
INLINE void pad(Rows m, long r, Range keys, float with) {
  const Range whole = whole_vectors(keys);
  float *first = m.at(r, whole.begin), *last = m.at(r, whole.end - kLanes);
  if (whole.begin < keys.begin) {
    store(first, lane_numbers() < int32_t(keys.begin % kLanes) ? splat(with) : load(first));
  }
  if (keys.end < whole.end) {
    store(last, lane_numbers() < int32_t(keys.end % kLanes) ? load(last) : splat(with));
  }
}

// Zeroes the vectors of `outer` that `inner` does not touch.
INLINE void clear_around(Rows m, long r, Range inner, Range outer) {
  outer = whole_vectors(outer);
  inner = inner.size() ? whole_vectors(inner) : Range{outer.end, outer.end};
  for (long j = outer.begin; j < inner.begin; j += kLanes) store(m.at(r, j), Vec{});
  for (long j = inner.end; j < outer.end; j += kLanes) store(m.at(r, j), Vec{});
}

// A weight is `exp(score - top) * inverse`. Their logarithm would lose the second to a huge first.
struct Statistics {
  float top, inverse;
};

template <bool kDrops>
INLINE float exponentiate(float* scores, Range keys, float top, const Dropout dropout) {
  Vec sums{};
  in_runs(0, keys.size(), [&](long first, auto count) {
    Vec powers[count.value];
    UNROLL for (int i = 0; i < count.value; ++i) {
      powers[i] = load(scores + first + i * kLanes) - top;
    }
    exp_of_negative(powers);
    UNROLL for (int i = 0; i < count.value; ++i) {
      const long at = first + i * kLanes;
      sums += powers[i];
      store(scores + at, kDrops ? powers[i] * dropout.kept(keys.begin + at, splat(1)) : powers[i]);
    }
  });
  return sum(sums);
}

// Masks a row of scores, and returns the largest.
INLINE float mask_row(const Problem& p, const Block& b, long r, Rows scores) {
  const Range keys = b.spans[r].keys, whole = whole_vectors(keys);
  if (!keys.size()) return 0;
  if (b.spans[r].masked) p.mask(b.head, b.first + r, keys, scores.at(r, keys.begin));
  pad(scores, r, keys, -kInfinity);
  Vec tops = load(scores.at(r, whole.begin)), others = tops;
  for (long j = whole.end - kLanes; j > whole.begin; j -= 2 * kLanes) {
    tops = at_least(tops, load(scores.at(r, j)));
    others = at_least(others, load(scores.at(r, j - kLanes)));
  }
  const float top = largest(at_least(tops, others));
  return p.safe && top == -kInfinity ? 0 : top;
}

// Turns a block's scores into weights, which still lack their row's `inverse`.
void softmax(const Problem& p, const Block& b, Rows scores, Statistics* statistics) {
  for (long strip = 0; strip < b.strips; ++strip) {
    // A strip at a time, so that no row waits for its own largest score.
    const long begin = strip * kRows, end = begin + b.height(strip);
    for (long r = begin; r < end; ++r) statistics[r].top = mask_row(p, b, r, scores);
    for (long r = begin; r < end; ++r) {
      const Range keys = whole_vectors(b.spans[r].keys);
      const Dropout dropout(p, b.head, b.first + r);
      float *row = scores.at(r, keys.begin), top = statistics[r].top;
      const float total = p.seeds ? exponentiate<true>(row, keys, top, dropout)
                                  : exponentiate<false>(row, keys, top, dropout);
      statistics[r].inverse = p.safe && total == 0 ? 0 : 1 / total;
      clear_around(scores, r, keys, b.strip_keys[strip]);
    }
  }
}

struct Forward {
  float *keys, *values;
  Rows queries, scores, sums;

  Forward(const Problem& p, Arena& a)
      : keys(a.floats(packed_size(p.depth, p.keys))),
        values(a.floats(packed_size(p.keys, p.value_depth))),
        queries(a.rows(kQueries, p.depth)),
        scores(a.rows(kQueries, round_up(p.keys, kColumns))),
        sums(a.rows(kQueries, p.value_depth)) {}
};

// Turns scores into the weights that the values had, and their gradients into the scores' own.
template <bool kDrops>
INLINE void differentiate(float* scores, float* slopes, Range keys, Statistics s, float mean,
                          float boost, const Dropout dropout) {
  in_runs(0, keys.size(), [&](long first, auto count) {
    Vec powers[count.value];
    UNROLL for (int i = 0; i < count.value; ++i) {
      powers[i] = load(scores + first + i * kLanes) - s.top;
    }
    exp_of_negative(powers);
    UNROLL for (int i = 0; i < count.value; ++i) {
      const long at = first + i * kLanes;
      const Vec weight = powers[i] * s.inverse;
      const Vec kept = kDrops ? dropout.kept(keys.begin + at, splat(boost)) : splat(1);
      store(scores + at, weight * kept);
      store(slopes + at, weight * (load(slopes + at) * kept - mean));
    }
  });
}

void softmax_backward(const Problem& p, const Block& b, Range chunk, Rows scores, Rows slopes,
                      const Statistics* statistics, const float* means) {
  const Range all = overlap(b.keys, chunk);
  for (long r = 0; r < b.rows; ++r) {
    const Range keys = overlap(b.spans[r].keys, chunk), whole = whole_vectors(keys);
    clear_around(scores, r, keys, all), clear_around(slopes, r, keys, all);
    if (!keys.size()) continue;
    if (b.spans[r].masked) p.mask(b.head, b.first + r, keys, scores.at(r, keys.begin));
    pad(scores, r, keys, -kInfinity);
    const Dropout dropout(p, b.head, b.first + r);
    float *row = scores.at(r, whole.begin), *slope = slopes.at(r, whole.begin);
    if (p.seeds) {
      differentiate<true>(row, slope, whole, statistics[r], means[r], p.boost, dropout);
    } else {
      differentiate<false>(row, slope, whole, statistics[r], means[r], 1, dropout);
    }
    // A score that was replaced has no gradient. With no weight either, that is so already.
    if (b.spans[r].masked && p.fill != -kInfinity) {
      p.hide(b.head, b.first + r, keys, 0, slopes.at(r, keys.begin));
    }
  }
}

struct Backward {
  float *keys, *values, *key_rows;
  Rows queries, gradients, scores, slopes, of_queries, of_keys, of_values;

  Backward(const Problem& p, Arena& a)
      : keys(a.floats(packed_size(p.depth, p.keys))),
        values(a.floats(packed_size(p.value_depth, p.keys))),
        key_rows(a.floats(packed_size(p.keys, p.depth))),
        queries(a.rows(kQueries, p.depth)),
        gradients(a.rows(kQueries, p.value_depth)),
        scores(a.rows(kQueries, kKeys)),
        slopes(a.rows(kQueries, kKeys)),
        of_queries(a.rows(kQueries, p.depth)),
        of_keys(a.rows(p.keys, p.depth)),
        of_values(a.rows(p.keys, p.value_depth)) {}
};

// attention.py has the same fields. The bias's gradient may be null, and starts as zeros.
struct Gradients {
  Heads<const float> result, of_result;
  Heads<float> of_query, of_key, of_value, of_bias;
};

void block_backward(const Problem& p, const Gradients& g, const Block& b, Backward& m,
                    const Statistics* statistics) {
  copy_in(p.query.row(b.head, b.first), p.query.row_step, b.rows, p.depth, p.scale, m.queries);
  copy_in(g.of_result.row(b.head, b.first), g.of_result.row_step, b.rows, p.value_depth, 1,
          m.gradients);
  float means[kQueries];  // Of the weights' gradients, by weight.
  for (long r = 0; r < b.rows; ++r) {
    const float* result = g.result.row(b.head, b.first + r);
    Vec sums{};
    for (long at = 0; at < p.value_depth; at += kLanes) {
      __builtin_prefetch(result + 8 * g.result.row_step + at);
      sums += load(result + at, p.value_depth - at) * load(m.gradients.at(r, at));
    }
    means[r] = sum(sums);
  }
  in_chunks(b, [&](Range chunk) {
    m.scores.first = m.slopes.first = chunk.begin;
    score(b, chunk, m.queries, m.keys, p.depth, m.scores);
    score(b, chunk, m.gradients, m.values, p.value_depth, m.slopes);
    softmax_backward(p, b, chunk, m.scores, m.slopes, statistics, means);
    scatter(b, chunk, m.scores, m.gradients, p.value_depth, m.of_values);
    scatter(b, chunk, m.slopes, m.queries, p.depth, m.of_keys);
    gather(b, chunk, m.slopes, m.key_rows, p.keys, p.depth, m.of_queries);
    for (long r = 0; g.of_bias.data && r < b.rows; ++r) {
      const Range keys = overlap(b.spans[r].keys, chunk);
      float* to = g.of_bias.row(b.head, b.first + r) + keys.begin;
      std::memcpy(to, m.slopes.at(r, keys.begin), 4 * keys.size());
    }
  });
  for (long r = 0; r < b.rows; ++r) {
    copy_out(m.of_queries.at(r), p.depth, p.scale, g.of_query.row(b.head, b.first + r));
  }
}

void write(Rows from, long rows, long columns, Heads<float> to, Head h) {
  for (long r = 0; r < rows; ++r) {
    for (long at = 0; at < columns; at += 16) __builtin_prefetch(to.row(h, r + 8) + at, 1);
    copy_out(from.at(r), columns, 1, to.row(h, r));
  }
}

INLINE void add(const float* from, long columns, float* to) {
#pragma omp simd
  for (long at = 0; at < columns; ++at) to[at] += from[at];
}

long first_row(const Problem& p, const Block& b) {
  return ((b.head.lane * p.batch + b.head.batch) * p.heads + b.head.number) * p.queries + b.first;
}

}  // namespace

// No size may be zero.
KERNEL attend(const Problem* problem, const Heads<float>* result, Statistics* statistics) {
  const Problem& p = *problem;
  const Blocks blocks(p, p.depth + p.value_depth);
  in_parallel(blocks.threads, [&](long part) {
    const Forward m = buffers_for<Forward>(p);
    const Range own = blocks.of_thread(part);
    Block b;
    for (long index = own.begin; index < own.end; ++index) {
      blocks.describe(index, b);
      if (index == own.begin || index % blocks.per_group == 0) {
        pack(matrix(p.key, b.key_head).transposed(), p.depth, p.keys, m.keys);
        pack(matrix(p.value, b.key_head), p.keys, p.value_depth, m.values);
      }
      Statistics* found = statistics + first_row(p, b);
      copy_in(p.query.row(b.head, b.first), p.query.row_step, b.rows, p.depth, p.scale, m.queries);
      in_chunks(b, [&](Range chunk) { score(b, chunk, m.queries, m.keys, p.depth, m.scores); });
      softmax(p, b, m.scores, found);
      in_chunks(b, [&](Range chunk) {
        gather(b, chunk, m.scores, m.values, p.keys, p.value_depth, m.sums);
      });
      for (long r = 0; r < b.rows; ++r) {
        const float factor = found[r].inverse * float(p.boost);
        copy_out(m.sums.at(r), p.value_depth, factor, result->row(b.head, b.first + r));
      }
    }
  });
}

KERNEL attend_backward(const Problem* problem, const Gradients* gradients,
                       const Statistics* statistics) {
  const Problem& p = *problem;
  const Gradients& g = *gradients;
  const Blocks blocks(p, 2.5 * (p.depth + p.value_depth));
  // A thread that starts inside a key head leaves its sums here, to be added afterwards.
  static thread_local Scratch scratch;
  const long width = round_up(p.depth, kLanes) + round_up(p.value_depth, kLanes);
  float* spare = scratch.floats((blocks.threads - 1) * p.keys * width);
  auto spare_keys = [&](long part) { return spare + (part - 1) * p.keys * width; };
  const long values_offset = round_up(p.depth, kLanes);
  in_parallel(blocks.threads, [&](long part) {
    Backward m = buffers_for<Backward>(p);
    const Range own = blocks.of_thread(part);
    Block b;
    for (long index = own.begin; index < own.end; ++index) {
      blocks.describe(index, b);
      if (index == own.begin || index % blocks.per_group == 0) {
        pack(matrix(p.key, b.key_head), p.keys, p.depth, m.key_rows);
        pack(matrix(p.key, b.key_head).transposed(), p.depth, p.keys, m.keys);
        pack(matrix(p.value, b.key_head).transposed(), p.value_depth, p.keys, m.values);
        clear(m.of_keys, p.keys), clear(m.of_values, p.keys);
      }
      block_backward(p, g, b, m, statistics + first_row(p, b));
      if (index + 1 < own.end && (index + 1) % blocks.per_group) continue;
      Heads<float> of_key = g.of_key, of_value = g.of_value;
      if (b.group * blocks.per_group < own.begin) {
        of_key = {spare_keys(part), 0, 0, 0, width};
        of_value = {spare_keys(part) + values_offset, 0, 0, 0, width};
      }
      write(m.of_keys, p.keys, p.depth, of_key, b.key_head);
      write(m.of_values, p.keys, p.value_depth, of_value, b.key_head);
    }
  });
  in_parallel(blocks.threads, [&](long adder) {
    const Range keys = share(p.keys, adder, blocks.threads);
    for (long part = 1; part < blocks.threads; ++part) {
      const Range own = blocks.of_thread(part);
      if (!own.size() || own.begin % blocks.per_group == 0) continue;
      const Head h = blocks.key_head(own.begin / blocks.per_group);
      for (long key = keys.begin; key < keys.end; ++key) {
        const float* from = spare_keys(part) + key * width;
        add(from, p.depth, g.of_key.row(h, key));
        add(from + values_offset, p.value_depth, g.of_value.row(h, key));
      }
    }
  });
}
