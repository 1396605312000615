// What both passes of attention share: the problem, its mask, and how threads divide it.
#pragma once
#include <cfloat>
#include <vector>

#include "matrices.h"
#include "random.h"

constexpr long kQueries = 16 * kRows;  // In a block, at most.
constexpr long kKeys = 256;            // In a chunk, which serves a whole block from the cache.

struct Head {
  long lane, batch, number;
};

// A tensor of [lanes, batch, heads, rows, columns], whose columns are adjacent.
template <class T>
struct Heads {
  T* data;
  long lane_step, batch_step, head_step, row_step;

  T* row(Head h, long i) const {
    return data + h.lane * lane_step + h.batch * batch_step + h.number * head_step + i * row_step;
  }
};

// attention.py has the same fields.
struct Problem {
  long lanes, batch, heads, key_heads, queries, keys, depth, value_depth;
  long causal, safe;  // If safe, a query that sees no key gives zeros, and otherwise NaN.
  double scale;
  Heads<const float> query, key, value;
  // A score is `visible ? product + bias : fill`. Either may be null.
  Heads<const float> bias;
  Heads<const uint8_t> visible;
  double fill;
  // Dropout, if there is a seed for each lane. It keeps the draws on one side of the threshold.
  const long* seeds;
  long keeps_below;
  double threshold, boost;

  // Adds the mask to `scores`, which holds the columns `keys` of a row.
  void mask(Head h, long row, Range keys, float* scores) const {
    if (bias.data) {
      const float* from = bias.row(h, row) + keys.begin;
#pragma omp simd
      for (long j = 0; j < keys.size(); ++j) scores[j] += from[j];
    }
    hide(h, row, keys, fill, scores);
  }

  void hide(Head h, long row, Range keys, float with, float* scores) const {
    if (!visible.data) return;
    const uint8_t* from = visible.row(h, row) + keys.begin;
#pragma omp simd
    for (long j = 0; j < keys.size(); ++j) {
      const float score = scores[j];
      scores[j] = from[j] ? score : with;
    }
  }
};

inline Range overlap(Range a, Range b) {
  const long begin = most(a.begin, b.begin);
  return {begin, most(least(a.end, b.end), begin)};
}

inline Range hull(Range a, Range b) {
  if (!a.size() || !b.size()) return a.size() ? a : b;
  return {least(a.begin, b.begin), most(a.end, b.end)};
}

inline Range whole_vectors(Range r) {
  return r.size() ? Range{r.begin / kLanes * kLanes, round_up(r.end, kLanes)} : r;
}

// The keys from the first to the last that a query can see.
struct Span {
  Range keys;
  bool masked;  // Whether the mask is anything but zero in between.
};

// The span of every query. Rows of the mask that are broadcast are read once.
class Spans {
 public:
  explicit Spans(const Problem& p) : p_(p) {
    if (!p.bias.data && !p.visible.data) return;
    const long lanes = p.bias.lane_step || p.visible.lane_step ? p.lanes : 1;
    const long batch = p.bias.batch_step || p.visible.batch_step ? p.batch : 1;
    const long heads = p.bias.head_step || p.visible.head_step ? p.heads : 1;
    const long rows = p.bias.row_step || p.visible.row_step || p.causal ? p.queries : 1;
    const long count = lanes * batch * heads * rows;
    spans_.resize(count);
    table_ = {spans_.data(), lanes > 1 ? batch * heads * rows : 0, batch > 1 ? heads * rows : 0,
              heads > 1 ? rows : 0, rows > 1};
    const long threads = threads_for(1.0 * count * p.keys, 1 << 15);
    in_parallel(threads, [&](long part) {
      static thread_local Scratch scratch;
      float* row = scratch.floats(round_up(p.keys, kLanes));
      const Range own = share(count, part, threads);
      for (long i = own.begin; i < own.end; ++i) {
        const long head = i / rows;
        spans_[i] = find({head / heads / batch, head / heads % batch, head % heads}, i % rows, row);
      }
    });
  }

  Span of(Head h, long row) const { return table_.data ? *table_.row(h, row) : unmasked(row); }

 private:
  // A key whose mask is this far below the row's highest has no weight, for any usable scores.
  static constexpr float kHidden = 1e8f;

  Span unmasked(long row) const { return {{0, p_.causal ? least(row + 1, p_.keys) : p_.keys}}; }

  Span find(Head h, long row, float* mask) const {
    const Range all = unmasked(row).keys;
    const long padded = round_up(all.end, kLanes);
    store(mask + padded - kLanes, splat(-kInfinity));
    std::memset(mask, 0, 4 * all.end);
    p_.mask(h, row, all, mask);
    Vec tops = splat(-kInfinity);
    for (long j = 0; j < padded; j += kLanes) tops = at_least(tops, load(mask + j));
    float limit = largest(tops) - kHidden;
    if (p_.safe && limit < -FLT_MAX) limit = -FLT_MAX;
    if (limit > FLT_MAX) limit = -kInfinity;  // All weights will be NaN.
    Range keys = all;
    auto hidden = [&](long j, long count) {
      int below = 0;
#pragma omp simd reduction(+ : below)
      for (long i = 0; i < count; ++i) below += mask[j + i] < limit;
      return below == count;
    };
    for (long stride : {64, 8, 1}) {
      while (keys.size() >= stride && hidden(keys.begin, stride)) keys.begin += stride;
      while (keys.size() >= stride && hidden(keys.end - stride, stride)) keys.end -= stride;
    }
    int nonzero = 0;
#pragma omp simd reduction(| : nonzero)
    for (long j = keys.begin; j < keys.end; ++j) nonzero |= mask[j] != 0;
    // A fill of zero changes the scores too.
    return {keys, nonzero || (p_.visible.data && p_.fill == 0)};
  }

  const Problem& p_;
  std::vector<Span> spans_;
  Heads<const Span> table_{};
};

// Some queries of one head, in strips of kRows.
struct Block {
  Head head, key_head;
  long group;  // Counts the key heads of all samples.
  long first, rows, strips;
  Span spans[kQueries];
  Range strip_keys[kQueries / kRows], keys;

  long height(long strip) const { return least(rows - strip * kRows, kRows); }
};

// All blocks, in an order that keeps a key head's together, cut into a run for each thread.
class Blocks {
 public:
  Blocks(const Problem& p, double products_per_score) : p_(p), spans_(p) {
    height_ = piece(p.queries, kQueries, kRows), per_head_ = divide_up(p.queries, height_);
    per_group = p.heads / p.key_heads * per_head_;
    const long count = p.lanes * p.batch * p.heads * per_head_;
    const double work = products_per_score * count * height_ * p.keys;
    threads = least(threads_for(work, kMultiplicationsPerThread), count);
    starts_.assign(threads + 1, count);
    starts_[0] = 0;
    if (threads == 1) return;
    // The middle query stands for its block, which also costs as much as some keys to set up.
    std::vector<long> before(count + 1);
    for (long i = 0; i < count; ++i) {
      const long first = i % per_head_ * height_, rows = least(p.queries - first, height_);
      before[i + 1] = before[i] + rows * (16 + spans_.of(head(i), first + rows / 2).keys.size());
    }
    for (long part = 1, i = 0; part < threads; ++part) {
      while (i < count && (before[i] + before[i + 1]) * threads < 2 * before[count] * part) ++i;
      starts_[part] = i;
    }
  }

  Range of_thread(long part) const { return {starts_[part], starts_[part + 1]}; }

  Head key_head(long group) const {
    return {group / p_.key_heads / p_.batch, group / p_.key_heads % p_.batch, group % p_.key_heads};
  }

  void describe(long index, Block& b) const {
    b.head = head(index), b.group = index / per_group, b.key_head = key_head(b.group);
    b.first = index % per_head_ * height_, b.rows = least(p_.queries - b.first, height_);
    b.strips = divide_up(b.rows, kRows), b.keys = {};
    for (long strip = 0; strip < b.strips; ++strip) {
      Range keys{};
      for (long r = strip * kRows; r < strip * kRows + b.height(strip); ++r) {
        b.spans[r] = spans_.of(b.head, b.first + r);
        keys = hull(keys, b.spans[r].keys);
      }
      b.strip_keys[strip] = keys, b.keys = hull(b.keys, keys);
    }
  }

  long threads, per_group;

 private:
  Head head(long index) const {
    const long i = index / per_head_;
    return {i / p_.heads / p_.batch, i / p_.heads % p_.batch, i % p_.heads};
  }

  const Problem& p_;
  Spans spans_;
  long height_, per_head_;
  std::vector<long> starts_;
};

// Which of one query's weights dropout keeps.
class Dropout {
 public:
  Dropout(const Problem& p, Head h, long row)
      : stream_(p.seeds ? p.seeds[h.lane] : 0),
        first_(((h.batch * p.heads + h.number) * p.queries + row) * p.keys),
        threshold_(grid_threshold(p.threshold)),
        flip_(p.keeps_below ? 0 : -1) {}

  // `factor` for the keys from `key` on that are kept, and zero for the others.
  Vec kept(long key, Vec factor) const {
    return Vec(Ints(factor) & ((stream_.grid(first_ + key) < threshold_) ^ flip_));
  }

 private:
  Stream stream_;
  long first_;
  int32_t threshold_, flip_;
};
