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
