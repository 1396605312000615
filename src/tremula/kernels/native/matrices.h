// Matrix products, from tiles.
//
// A block of the right operand is packed into panels, and stays in the second-level cache while
// the left operand passes by, kRows rows at a time.
#pragma once
#include "threads.h"
#include "tile.h"

constexpr long kDepth = 640;                 // Terms summed before the result is stored.
constexpr long kBlock = kLanes * 12 * 1024;  // Floats in a packed block.

// A view with any strides.
struct Matrix {
  const float* data;
  long row_step, column_step;

  const float* at(long row, long column) const {
    return data + row * row_step + column * column_step;
  }
  Matrix from(long row, long column) const { return {at(row, column), row_step, column_step}; }
  Matrix transposed() const { return {data, column_step, row_step}; }
};

// Where a product goes. Its columns are adjacent, and so are the addend's.
struct Result {
  float* data;
  long row_step;
  const float* addend = nullptr;
  long addend_step = 0;

  Result from(long row, long column) const {
    const float* moved = addend ? addend + row * addend_step + column : nullptr;
    return {data + row * row_step + column, row_step, moved, addend_step};
  }
  Result accumulating() const { return {data, row_step, data, row_step}; }
};

inline long packed_size(long depth, long columns) { return depth * round_up(columns, kColumns); }

// Panels of kColumns columns, each with `panel_rows` rows, of which this fills the first `depth`.
// The last panel is padded with zeros.
inline void pack(Matrix m, long depth, long columns, float* panels, long panel_rows) {
  const long padded = round_up(columns, kColumns);
  auto place = [&](long k, long n) {
    return panels + n / kColumns * kColumns * panel_rows + k * kColumns + n % kColumns;
  };
  if (m.column_step == 1) {
    for (long k = 0; k < depth; ++k) {
      for (long n = 0; n < padded; n += kColumns) {
        __builtin_prefetch(m.at(k + 4, n));
        float* to = place(k, n);
        UNROLL for (long at = 0; at < kColumns; at += kLanes) {
          store(to + at, load(m.at(k, n + at), columns - n - at));
        }
      }
    }
    return;
  }
  for (long n = 0; n < padded; n += kLanes) {
    long k = 0;
    for (; m.row_step == 1 && n + kLanes <= columns && k + kLanes <= depth; k += kLanes) {
      Vec square[kLanes];
      UNROLL for (long i = 0; i < kLanes; ++i) {
        __builtin_prefetch(m.at(k, n + i + kLanes));
        square[i] = load(m.at(k, n + i));
      }
      transpose(square);
      float* to = place(k, n);
      UNROLL for (long i = 0; i < kLanes; ++i) store(to + i * kColumns, square[i]);
    }
    for (; k < depth; ++k) {
      for (long i = 0; i < kLanes; ++i) place(k, n)[i] = n + i < columns ? *m.at(k, n + i) : 0;
    }
  }
}

inline void pack(Matrix m, long depth, long columns, float* panels) {
  pack(m, depth, columns, panels, depth);
}

// Brings part of a matrix into the cache, a few lines at each step of the work that comes before.
class Lookahead {
 public:
  Lookahead() = default;

  Lookahead(Matrix m, long rows, long columns, long steps, long most_lines = 32) : next_(m.data) {
    const bool by_rows = m.column_step == 1;
    if ((!by_rows && m.row_step != 1) || rows <= 0 || columns <= 0) return;
    gap_ = by_rows ? m.row_step : m.column_step, runs_ = by_rows ? rows : columns;
    lines_ = divide_up(by_rows ? columns : rows, 16);
    quota_ = least(divide_up(runs_ * lines_, most(steps, 1)), most_lines);
  }

  void step() {
    for (long left = quota_; left > 0 && runs_ > 0; --left) {
      __builtin_prefetch(next_ + 16 * line_, 0, 2);
      if (++line_ == lines_) line_ = 0, next_ += gap_, --runs_;
    }
  }

 private:
  const float* next_ = nullptr;
  long gap_ = 0, runs_ = 0, lines_ = 0, line_ = 0, quota_ = 0;
};

inline long count_tiles(long rows, long columns) {
  return divide_up(rows, kRows) * divide_up(columns, kColumns);
}

// result = left x panels + addend, on this thread. The panels should fit the cache.
// `each_tile` is called before each tile.
template <class Hook>
__attribute__((noinline)) void multiply_packed(long rows, long columns, long depth, Matrix left,
                                               const float* panels, Result result, Hook each_tile) {
  const float* pointers[kRows];
  Tile t{pointers, left.column_step, panels, kColumns, depth, 1, nullptr, result.row_step};
  t.addend_step = result.addend_step;
  Lookahead next_rows;
  if (left.column_step == 1) {
    next_rows = {left.from(kRows, 0), rows - kRows, depth, count_tiles(rows - kRows, columns)};
  }
  for (long row = 0; row < rows; row += kRows) {
    const long height = least(rows - row, kRows);
    for (long r = 0; r < height; ++r) pointers[r] = left.at(row + r, 0);
    for (long column = 0; column < columns; column += kColumns) {
      next_rows.step(), each_tile();
      Result part = result.from(row, column);
      t.right = panels + column * depth, t.result = part.data, t.addend = part.addend;
      multiply(t, height, least(columns - column, kColumns));
    }
  }
}

inline void multiply_packed(
    long rows, long columns, long depth, Matrix left, const float* panels, Result result) {
  multiply_packed(rows, columns, depth, left, panels, result, [] {});
}

// The size of each of the fewest equal pieces that are no larger than about `limit`.
inline long piece(long size, long limit, long grain) {
  return round_up(divide_up(size, most(divide_up(size, limit), 1)), grain);
}

// A transposed left operand would use a few numbers of each cache line that it fetches. So
// it goes through a buffer, a strip of whole lines at a time.
template <class Hook>
void multiply_strips(long rows, long columns, long depth, Matrix left, const float* panels,
                     Result result, Hook each_tile) {
  constexpr long kStrip = 8 * kRows;
  static thread_local Scratch scratch;
  const long tile_size = round_up(kRows * depth + 2, 32) + 16;
  float* strip = scratch.floats(kStrip / kRows * tile_size);
  for (long row = 0; row < rows; row += kStrip) {
    const long height = least(rows - row, kStrip);
    for (long k = 0; k < depth; ++k) {
      const float* from = left.at(row, k);
      float* to = strip + k * kRows;
      UNROLL for (long at = 0; at < kStrip; at += 16) __builtin_prefetch(left.at(row + at, k + 8));
      long r = 0;
      // Eight numbers move faster than six. The next term overwrites the two that are spare.
      for (; r < height && row + r + 8 <= rows; r += kRows, to += tile_size) {
        std::memcpy(to, from + r, 32);
      }
      for (long i = 0; r + i < height; ++i) to[i / kRows * tile_size + i % kRows] = from[r + i];
    }
    Lookahead next(left.from(row + kStrip, 0), least(rows - row - kStrip, kStrip), depth,
                   count_tiles(height, columns));
    for (long r = 0; r < height; r += kRows) {
      multiply_packed(least(height - r, kRows), columns, depth, {strip + r / kRows * tile_size, 1, kRows},
                      panels, result.from(row + r, 0), [&] { next.step(), each_tile(); });
    }
  }
}

// A right operand that lies in memory. Another kind may compute its numbers as it packs them.
struct Stored {
  Matrix matrix;

  Stored from(long row, long column) const { return {matrix.from(row, column)}; }

  void pack(Range rows, Range columns, float* panels) const {
    ::pack(matrix.from(rows.begin, columns.begin), rows.size(), columns.size(), panels);
  }

  Lookahead lookahead(Range rows, Range columns, long steps) const {
    return {matrix.from(rows.begin, columns.begin), rows.size(), columns.size(), steps};
  }
};

// result = left x right + addend, on this thread, for any sizes.
template <class Right>
void multiply(long rows, long columns, long depth, Matrix left, Right right, Result result) {
  static thread_local Scratch scratch;
  const long deep = most(piece(depth, kDepth, 16), 16);
  const long wide = piece(columns, kBlock / deep / kColumns * kColumns, kColumns);
  float* panels = scratch.floats(packed_size(least(deep, depth), wide));
  const bool transposed = left.row_step == 1 && left.column_step > 48;
  for (long column = 0; column < columns; column += wide) {
    const long width = least(columns - column, wide);
    Result part = result.from(0, column);
    for (long k = 0; k == 0 || k < depth; k += deep, part = part.accumulating()) {
      const long terms = least(depth - k, deep);
      right.pack({k, k + terms}, {column, column + width}, panels);
      const long next_k = k + deep < depth ? k + deep : 0, next = next_k ? column : column + wide;
      Lookahead ahead = right.lookahead({next_k, least(next_k + deep, depth)},
                                        {next, least(next + wide, columns)}, count_tiles(rows, width));
      auto hook = [&] { ahead.step(); };
      if (transposed) {
        multiply_strips(rows, width, terms, left.from(0, k), panels, part, hook);
      } else {
        multiply_packed(rows, width, terms, left.from(0, k), panels, part, hook);
      }
    }
  }
}

inline void multiply(long rows, long columns, long depth, Matrix left, Matrix right, Result result) {
  multiply(rows, columns, depth, left, Stored{right}, result);
}

// How threads share a product: by rows, by columns, and by terms if the result is small.
struct Grid {
  long rows = 1, columns = 1, terms = 1;

  static Grid of(long m, long n, long k, long threads) {
    Grid best;
    double lowest = __builtin_inf();
    for (long terms = 1; terms <= least(threads, most(k, 1)); ++terms) {
      for (long rows = 1; rows * terms <= threads; ++rows) {
        const long columns = threads / terms / rows;
        const double height = round_up(divide_up(m, rows), kRows), depth = most(divide_up(k, terms), 1);
        const double width = round_up(divide_up(n, columns), kColumns);
        // In multiplications. Packing, reading and adding up partial results cost this many each.
        const double cost = depth * (height * width + 24 * width + 8 * height) +
                            (terms > 1 ? 64 * height * width : 0);
        if (cost < lowest) lowest = cost, best = {rows, columns, terms};
      }
    }
    return best;
  }
};

constexpr double kMultiplicationsPerThread = 1 << 18;

// Calls work(part, layer, result) on each thread of a grid, and adds up the layers' results.
template <class Work>
void in_layers(const Grid& grid, long rows, long columns, Result result, Work work) {
  static thread_local Scratch scratch;
  const long parts = grid.rows * grid.columns, threads = parts * grid.terms;
  float* partial = scratch.floats((grid.terms - 1) * rows * columns);
  in_parallel(threads, [&](long thread) {
    const long layer = thread / parts;
    const Result own = layer ? Result{partial + (layer - 1) * rows * columns, columns} : result;
    work(thread % parts, layer, own);
  });
  if (grid.terms == 1) return;
  in_parallel(threads, [&](long thread) {
    const Range m = share(rows, thread, threads);
    for (long row = m.begin; row < m.end; ++row) {
      for (long layer = 0; layer < grid.terms - 1; ++layer) {
        const float* from = partial + (layer * rows + row) * columns;
        float* to = result.from(row, 0).data;
        for (long n = 0; n < columns; n += kLanes) {
          store(to + n, load(to + n, columns - n) + load(from + n, columns - n), columns - n);
        }
      }
    }
  });
}

// As `multiply`, on all threads.
template <class Right>
void multiply_in_parallel(
    long rows, long columns, long depth, Matrix left, Right right, Result result) {
  const long threads = threads_for(1.0 * rows * columns * depth, kMultiplicationsPerThread);
  const Grid grid = Grid::of(rows, columns, depth, threads);
  in_layers(grid, rows, columns, result, [&](long part, long layer, Result to) {
    const Range m = share(rows, part % grid.rows, grid.rows, kRows);
    const Range n = share(columns, part / grid.rows, grid.columns, kColumns);
    const Range k = share(depth, layer, grid.terms, 16);
    multiply(m.size(), n.size(), k.size(), left.from(m.begin, k.begin),
             right.from(k.begin, n.begin), to.from(m.begin, n.begin));
  });
}

inline void multiply_in_parallel(
    long rows, long columns, long depth, Matrix left, Matrix right, Result result) {
  multiply_in_parallel(rows, columns, depth, left, Stored{right}, result);
}
