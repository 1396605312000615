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
  void prefetch(long i) const {
    for (long at = 0; at < least(width, 128); at += 16) __builtin_prefetch(row(i) + at);
  }
};

// to = the sum of scale(j) * table[row(j)] over `terms`, in order. `row` is valid below `limit`.
template <class Row, class Scale>
INLINE void sum_rows(Table table, Range terms, long limit, Row row, Scale scale, float* to) {
  constexpr long kSums = 8;
  long at = 0;
  for (; at + kSums * kLanes <= table.width; at += kSums * kLanes) {
    Vec sums[kSums] = {};
    for (long j = terms.begin; j < terms.end; ++j) {
      if (at == 0 && j + kAhead < limit) table.prefetch(row(j + kAhead));
      const float* from = table.row(row(j)) + at;
      UNROLL for (long v = 0; v < kSums; ++v) sums[v] += scale(j) * load(from + v * kLanes);
    }
    UNROLL for (long v = 0; v < kSums; ++v) store(to + at + v * kLanes, sums[v]);
  }
  for (; at < table.width; at += kLanes) {
    Vec sum{};
    for (long j = terms.begin; j < terms.end; ++j) {
      if (at == 0 && j + kAhead < limit) table.prefetch(row(j + kAhead));
      sum += scale(j) * load(table.row(row(j)) + at, table.width - at);
    }
    store(to + at, sum, table.width - at);
  }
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
               result + b * width);
    }
  });
}

// Lookup j adds scales[j] * source[origins[j]] to row indices[j], unless that is `height`, which is
// beyond the table. Fills `size` distinct rows and their sums, the last of them with rows that no
// lookup met. `scales` may be null. `work` has 5 * count + 1 places.
KERNEL summed_rows(long count, const long* indices, const long* origins, const float* scales,
                   const float* source, long row_step, long width, long height, long size,
                   long* work, long* rows, float* sums) {
  Lookup* lookups = reinterpret_cast<Lookup*>(work);
  long kept = 0, distinct = 0, *starts = work + 4 * count;
  for (long j = 0; j < count; ++j) {
    const long row = indices[j] < 0 ? indices[j] + height : indices[j];
    if (row >= 0 && row < height) lookups[kept++] = {row, j};
  }
  lookups = sorted(lookups, lookups + count, kept, height);
  for (long j = 0; j < kept; ++j) {
    if (j && lookups[j].row == lookups[j - 1].row) continue;
    rows[distinct] = lookups[j].row, starts[distinct++] = j;
  }
  starts[distinct] = kept;
  for (long row = 0, met = 0, filled = distinct; filled < size; ++row) {
    if (met < distinct && rows[met] == row) {
      ++met;
    } else {
      rows[filled++] = row;
    }
  }
  const long threads = threads_for(1.0 * count * width, kFloatsPerThread);
  in_parallel(threads, [&](long part) {
    // Equal shares of the lookups, since a few rows often have most of them.
    const Range own = share(kept, part, threads), unmet = share(size - distinct, part, threads);
    long first = 0;
    for (long end = distinct; first < end;) {
      const long middle = (first + end) / 2;
      starts[middle] < own.begin ? first = middle + 1 : end = middle;
    }
    for (long i = first; starts[i] < own.end; ++i) {
      sum_rows({source, row_step, width}, {starts[i], starts[i + 1]}, kept,
               [&](long j) { return origins[lookups[j].position]; },
               [&](long j) { return scales ? scales[lookups[j].position] : 1.f; },
               sums + i * width);
    }
    std::memset(sums + (distinct + unmet.begin) * width, 0, 4 * unmet.size() * width);
  });
}
