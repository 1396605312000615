// Attention's products, each of which covers only the keys that its strip of queries can see.
#pragma once
#include "attention.h"

namespace {

// A matrix in scratch memory, whose first column is number `first`.
struct Rows {
  float* data;
  long step, first = 0;

  float* at(long row, long column = 0) const { return data + row * step + (column - first); }
};

// An odd number of cache lines, so that a column spreads over all of the cache's sets.
long step_for(long columns) { return round_up(columns, 16) | 16; }

// Divides one thread's scratch memory.
struct Arena {
  float* next;
  long used = 0;

  float* floats(long count) {
    used += round_up(count, 16);
    return next ? next + used - round_up(count, 16) : nullptr;
  }
  Rows rows(long count, long columns) {
    return {floats(count * step_for(columns)), step_for(columns)};
  }
};

template <class Buffers>
Buffers buffers_for(const Problem& p) {
  static thread_local Scratch scratch;
  Arena measured{nullptr};
  Buffers(p, measured);
  Arena arena{scratch.floats(measured.used)};
  return Buffers(p, arena);
}

// Pads each row with zeros, to whole vectors.
void copy_in(const float* from, long step, long rows, long columns, float factor, Rows to) {
  for (long r = 0; r < rows; ++r, from += step) {
    for (long at = 0; at < columns; at += kLanes) {
      __builtin_prefetch(from + 8 * step + at);
      store(to.at(r, at), load(from + at, columns - at) * factor);
    }
  }
}

INLINE void copy_out(const float* from, long columns, float factor, float* to) {
  for (long at = 0; at < columns; at += kLanes) {
    store(to + at, load(from + at) * factor, columns - at);
  }
}

void clear(Rows m, long rows) { std::memset(m.data, 0, 4 * rows * m.step); }

Matrix matrix(Heads<const float> x, Head h) { return {x.row(h, 0), x.row_step, 1}; }

__attribute__((noinline)) void multiply_any(const Tile& t, long rows, long columns) {
  multiply(t, rows, least(columns, kColumns));
}

// scores = left x panels, where the panels' columns are keys.
void score(const Block& b, Range chunk, Rows left, const float* panels, long depth, Rows scores) {
  const float* pointers[kRows];
  Tile t{pointers, 1, panels, kColumns, depth, 1, nullptr, scores.step};
  for (long strip = 0; strip < b.strips; ++strip) {
    const Range keys = whole_vectors(overlap(b.strip_keys[strip], chunk));
    if (!keys.size()) continue;
    for (long r = 0; r < b.height(strip); ++r) pointers[r] = left.at(strip * kRows + r);
    for (long key = keys.begin / kColumns * kColumns; key < keys.end; key += kColumns) {
      t.right = panels + key * depth, t.result = scores.at(strip * kRows, key);
      multiply_any(t, b.height(strip), keys.end - key);
    }
  }
}

// sums += weights x panels, where the panels' rows are keys. The first chunk starts the sums.
void gather(const Block& b, Range chunk, Rows weights, const float* panels, long panel_rows,
            long width, Rows sums) {
  const float* pointers[kRows];
  Tile t{pointers, 1, panels, kColumns, 0, 1, nullptr, sums.step, nullptr, sums.step};
  const bool starts = chunk.begin <= b.keys.begin;
  width = round_up(width, kLanes);
  for (long strip = 0; strip < b.strips; ++strip) {
    Range keys = overlap(b.strip_keys[strip], chunk);
    if (!keys.size() && !starts) continue;
    if (!keys.size()) keys = {chunk.begin, chunk.begin};
    const long row = strip * kRows;
    for (long r = 0; r < b.height(strip); ++r) pointers[r] = weights.at(row + r, keys.begin);
    t.depth = keys.size();
    for (long column = 0; column < width; column += kColumns) {
      t.right = panels + column * panel_rows + keys.begin * kColumns;
      t.result = sums.at(row, column), t.addend = starts ? nullptr : t.result;
      multiply_any(t, b.height(strip), width - column);
    }
  }
}

// sums += transposed weights x right, where the rows of the sums are keys.
void scatter(const Block& b, Range chunk, Rows weights, Rows right, long width, Rows sums) {
  const float* pointers[kRows];
  Tile t{pointers, weights.step, nullptr, right.step, 0, 1, nullptr, sums.step, nullptr, sums.step};
  const Range keys = overlap(b.keys, chunk);
  width = round_up(width, kLanes);
  for (long key = keys.begin; key < keys.end; key += kRows) {
    const Range own{key, least(key + kRows, keys.end)};
    Range strips{0, b.strips};
    while (strips.size() && !overlap(b.strip_keys[strips.begin], own).size()) ++strips.begin;
    while (strips.size() && !overlap(b.strip_keys[strips.end - 1], own).size()) --strips.end;
    if (!strips.size()) continue;
    const long row = strips.begin * kRows;
    for (long r = 0; r < own.size(); ++r) pointers[r] = weights.at(row, key + r);
    t.depth = least(strips.end * kRows, b.rows) - row;
    for (long column = 0; column < width; column += kColumns) {
      t.right = right.at(row, column), t.addend = t.result = sums.at(key, column);
      multiply_any(t, own.size(), width - column);
    }
  }
}

// Calls body(chunk) for chunks of whole panels that cover a block's keys, and at least once.
template <class Body>
INLINE void in_chunks(const Block& b, Body body) {
  long key = b.keys.begin / kColumns * kColumns;
  const long size = piece(most(b.keys.end - key, 1), kKeys, kColumns);
  do body(Range{key, key + size});
  while ((key += size) < b.keys.end);
}

}  // namespace
