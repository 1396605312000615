// Sums of a table's rows, and the gradient of a table as a few distinct rows.
#include <utility>

#include "threads.h"

namespace {

constexpr long kAhead = 12;  // Rows lie anywhere in memory, so they are asked for early.
constexpr double kFloatsPerThread = 1 << 15;

struct Table {
  const float* data;
  long row_step, width;

  const float* row(long i) const { return data + i * row_step; }
  // Inlined early, or the compiler drops it as a call without effects.
  __attribute__((always_inline)) void prefetch(long i) const {
    for (long at = 0; at < least(width, 128); at += 16) __builtin_prefetch(row(i) + at);
  }
};

// Sums scale(j) * table[row(j)] over `terms`, in order, and calls finish(column, sums, count) for
// each vector. `row` is valid below `limit`.
template <class Row, class Scale, class Finish>
INLINE void sum_rows(Table table, Range terms, long limit, Row row, Scale scale, Finish finish) {
  constexpr long kSums = 8;
  long at = 0;
  for (; at + kSums * kLanes <= table.width; at += kSums * kLanes) {
    Vec sums[kSums] = {};
    for (long j = terms.begin; j < terms.end; ++j) {
      if (at == 0 && j + kAhead < limit) table.prefetch(row(j + kAhead));
      const float* from = table.row(row(j)) + at;
      UNROLL for (long v = 0; v < kSums; ++v) sums[v] += scale(j) * load(from + v * kLanes);
    }
    UNROLL for (long v = 0; v < kSums; ++v) finish(at + v * kLanes, sums[v], kLanes);
  }
  for (; at < table.width; at += kLanes) {
    Vec sum{};
    for (long j = terms.begin; j < terms.end; ++j) {
      if (at == 0 && j + kAhead < limit) table.prefetch(row(j + kAhead));
      sum += scale(j) * load(table.row(row(j)) + at, table.width - at);
    }
    finish(at, sum, table.width - at);
  }
}

inline auto storing(float* to) {
  return [to](long at, Vec sums, long count) { store(to + at, sums, count); };
}

struct Lookup {
  long row, position;
};

// A stable radix sort by row. Returns whichever array holds the result.
Lookup* sorted(Lookup* from, Lookup* spare, long count, long rows) {
  constexpr long kBits = 10, kMask = (1 << kBits) - 1;
  for (long shift = 0; (rows - 1) >> shift > 0; shift += kBits, std::swap(from, spare)) {
    long places[kMask + 1] = {};
    for (long j = 0; j < count; ++j) ++places[from[j].row >> shift & kMask];
    for (long digit = 0, total = 0; digit <= kMask; ++digit) {
      total += std::exchange(places[digit], total);
    }
    for (long j = 0; j < count; ++j) spare[places[from[j].row >> shift & kMask]++] = from[j];
  }
  return from;
}

// Lookup j adds scales[j] * source[origins[j]] to row indices[j], unless that is `height`, which is
// beyond the table. `scales` may be null. `work` has 5 * count + 1 places.
class Gradient {
 public:
  Gradient(long count, const long* indices, const long* origins, const float* scales, Table source,
           long height, long* work)
      : origins_(origins), scales_(scales), source_(source), starts_(work + 4 * count) {
    lookups_ = reinterpret_cast<Lookup*>(work);
    for (long j = 0; j < count; ++j) {
      const long row = indices[j] < 0 ? indices[j] + height : indices[j];
      if (row >= 0 && row < height) lookups_[kept_++] = {row, j};
    }
    lookups_ = sorted(lookups_, lookups_ + count, kept_, height);
    for (long j = 0; j < kept_; ++j) {
      if (!j || lookups_[j].row != lookups_[j - 1].row) starts_[distinct_++] = j;
    }
    starts_[distinct_] = kept_;
  }

  long distinct() const { return distinct_; }
  long row(long i) const { return lookups_[starts_[i]].row; }

  // Sums each distinct row i, and gives the result to finisher(i), as in `sum_rows`.
  template <class Finisher>
  void sum(Finisher finisher) const {
    const long threads = threads_for(1.0 * kept_ * source_.width, kFloatsPerThread);
    in_parallel(threads, [&](long part) {
      // Equal shares of the lookups, since a few rows often have most of them.
      const Range own = share(kept_, part, threads);
      long first = 0;
      for (long end = distinct_; first < end;) {
        const long middle = (first + end) / 2;
        starts_[middle] < own.begin ? first = middle + 1 : end = middle;
      }
      auto origin = [&](long j) { return origins_[lookups_[j].position]; };
      auto scale = [&](long j) { return scales_ ? scales_[lookups_[j].position] : 1.f; };
      for (long i = first; starts_[i] < own.end; ++i) {
        sum_rows(source_, {starts_[i], starts_[i + 1]}, kept_, origin, scale, finisher(i));
      }
    });
  }

 private:
  const long* origins_;
  const float* scales_;
  Table source_;
  long* starts_;
  Lookup* lookups_;
  long kept_ = 0, distinct_ = 0;
};

}  // namespace

// result[b] = scale * the sum of the table's rows indices[b][...]
KERNEL sum_bags(long bags, long size, const long* indices, const float* table, long row_step,
                long width, double scale, float* result) {
  const long threads = threads_for(1.0 * bags * size * width, kFloatsPerThread);
  in_parallel(threads, [&](long part) {
    const Range own = share(bags, part, threads);
    for (long b = own.begin; b < own.end; ++b) {
      sum_rows({table, row_step, width}, {b * size, (b + 1) * size}, own.end * size,
               [&](long j) { return indices[j]; }, [&](long) { return float(scale); },
               storing(result + b * width));
    }
  });
}

// Fills `size` distinct rows of a Gradient and their sums, the last with rows that no lookup met.
KERNEL summed_rows(long count, const long* indices, const long* origins, const float* scales,
                   const float* source, long row_step, long width, long height, long* work,
                   long size, long* rows, float* sums) {
  const Gradient gradient(count, indices, origins, scales, {source, row_step, width}, height, work);
  const long distinct = gradient.distinct();
  for (long i = 0; i < distinct; ++i) rows[i] = gradient.row(i);
  for (long row = 0, met = 0, filled = distinct; filled < size; ++row) {
    if (met < distinct && rows[met] == row) {
      ++met;
    } else {
      rows[filled++] = row;
    }
  }
  gradient.sum([&](long i) { return storing(sums + i * width); });
  for (long at = distinct * width; at < size * width; ++at) sums[at] = 0;
}

// table += factor * a Gradient
KERNEL add_rows(long count, const long* indices, const long* origins, const float* scales,
                const float* source, long row_step, long width, long height, long* work,
                const float* factor, float* table) {
  const Gradient gradient(count, indices, origins, scales, {source, row_step, width}, height, work);
  gradient.sum([&](long i) {
    if (i + kAhead < gradient.distinct()) {
      Table{table, width, width}.prefetch(gradient.row(i + kAhead));
    }
    return [to = table + gradient.row(i) * width, by = *factor](long at, Vec sums, long count) {
      store(to + at, load(to + at, count) + by * sums, count);
    };
  });
}
