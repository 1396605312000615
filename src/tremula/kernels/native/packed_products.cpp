// Products whose right operand is packed beforehand.
#include "frozen_windows.h"

KERNEL pack_right(long columns, long depth, const float* right, long right_row, long right_column,
                  float* panels) {
  pack(Matrix{right, right_row, right_column}, depth, columns, panels);
}

// result = activation(left x right + bias + addend). The depth must not be zero.
KERNEL packed_product(long rows, long columns, long depth, const float* left,
                      const float* panels, const float* bias, const float* addend, long kind,
                      double first, double second, float* result) {
  const Convolution c{1, 1, depth, columns, depth, 0, 0, {1, 1, 1, 1, 0, 1}, {rows, rows, 1, 1, 0, 1}};
  by_windows({c, left, panels, bias, addend, result, {kind, first, second}});
}
