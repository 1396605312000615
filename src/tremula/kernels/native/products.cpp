#include "matrices.h"

// result = left x right + addend, for each of `count` matrices. The addend may be null.
KERNEL product(long count, long rows, long columns, long depth,
               const float* left, long left_next, long left_row, long left_column,
               const float* right, long right_next, long right_row, long right_column,
               float* result, const float* addend, long addend_row) {
  auto each = [&](Range matrices) {
    for (long i = matrices.begin; i < matrices.end; ++i) {
      multiply_in_parallel(rows, columns, depth, {left + i * left_next, left_row, left_column},
                           Matrix{right + i * right_next, right_row, right_column},
                           {result + i * rows * columns, columns, addend, addend_row});
    }
  };
  const long threads = threads_for(1.0 * count * rows * columns * depth, kMultiplicationsPerThread);
  // Whole matrices for each thread, and all threads for each of those that are left over.
  const long whole = count >= 8 * threads ? count : count / threads * threads;
  if (whole) in_parallel(threads, [&](long part) { each(share(whole, part, threads)); });
  each({whole, count});
}

// Packs a right operand once for many products: a layer of panels for each block of terms.
KERNEL pack_right(long columns, long depth, const float* right, long right_row, long right_column,
                  float* panels, long padded_columns) {
  const long deep = most(piece(depth, kDepth, 16), 16);
  std::memset(panels, 0, 4 * depth * padded_columns);
  for (long k = 0; k < depth; k += deep) {
    pack(Matrix{right, right_row, right_column}.from(k, 0), least(depth - k, deep), columns,
         panels + k * padded_columns);
  }
}

KERNEL packed_product(long rows, long columns, long depth, const float* left, long left_row,
                      const float* panels, long padded_columns,
                      float* result, const float* addend, long addend_row) {
  const long deep = most(piece(depth, kDepth, 16), 16);
  const long wide = most(kBlock / 2 / deep / kColumns, 1) * kColumns;  // The next fits as well.
  const long threads = threads_for(1.0 * rows * columns * depth, kMultiplicationsPerThread);
  const Grid grid = Grid::of(rows, columns, 1, threads);
  in_parallel(grid.rows * grid.columns, [&](long part) {
    const Range m = share(rows, part % grid.rows, grid.rows, kRows);
    const Range n = share(columns, part / grid.rows, grid.columns, kColumns);
    Result to = Result{result, columns, addend, addend_row}.from(m.begin, 0);
    for (long k = 0; k == 0 || k < depth; k += deep, to = to.accumulating()) {
      const long terms = least(depth - k, deep);
      for (long column = n.begin; column < n.end; column += wide) {
        const long width = least(n.end - column, wide);
        const float* block = panels + k * padded_columns + column * terms;
        const long next = least(n.end - column - width, wide) * terms;
        Lookahead ahead({block + wide * terms, 0, 1}, 1, next, count_tiles(m.size(), width));
        multiply_packed(m.size(), width, terms, Matrix{left, left_row, 1}.from(m.begin, k), block,
                        to.from(0, column), [&] { ahead.step(); });
      }
    }
  });
}
