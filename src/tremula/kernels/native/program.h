// The programs that elementwise.cpp runs, as elementwise/assembly.py writes them.
//
// A program is a nest of loops with one list of instructions inside. The innermost loop runs along
// a row. The interpreter takes a tile at a time, which is some whole rows or a part of one, and
// runs each instruction over all of it. A register holds a tile's values, row after row, or, if it
// is narrow, one value for each row.
#pragma once
#include "simd.h"

// Python reads these names.
enum class Code : long {
  constant, load, store, spread, turn,
  row_sum, row_dot, row_largest, accumulate, accumulate_products,
  add, subtract, multiply, divide, maximum, minimum, clamp, abs, sqrt, rsqrt,
  less, at_most, equal, if_true, if_less, if_at_most, round_bfloat16, round_half,
  exp, expm1, log, log1p, tanh, sigmoid, normal_cdf, gelu_slope,
  int_multiply_add, int_and, int_to_float, uniform,
  multiply_add, add_products, scale, scale_add, scale_multiply, scale_multiply_add, standardise,
  project, dropout_mask, descend, average, average_square, adam, adam_with_decay, gelu,
  gelu_backward,
};

// An int64 is read modulo 2^32. An index has no memory: it is the offset itself.
enum class Type : long { float32, bfloat16, float16, boolean, int32, int64, index };

struct Instruction {
  Code code;
  long narrow, result, sources[7];
  long detail;  // A constant's bits; or the operand to load, store or compute into; or -1.
};

// In a program, its strides follow it.
struct Access {
  long pointer;
  Type type;
  long offset;
  long divisor;  // Of a total, which is what `accumulate` adds to. Zero for the others.
  const long* strides() const { return &divisor + 1; }
};

// Its loops' sizes follow it, then the accesses, then the instructions.
struct Program {
  long rank, operands, length;
  long scalars;  // The first instructions give the same value everywhere, and run once.
  long registers, whole_rows;

  const long* sizes() const { return &whole_rows + 1; }
  const Access& access(long i) const {
    return *reinterpret_cast<const Access*>(sizes() + rank + i * (sizeof(Access) / 8 + rank));
  }
  const Instruction* code() const {
    return reinterpret_cast<const Instruction*>(&access(operands));
  }
};

// Where a register's values are. A `step` of 0 repeats a vector along its row, and 1 does not.
// Rows are padded to whole vectors.
struct Value {
  float* at;
  long step, row_step;
  float* row(long number) const { return at + number * row_step; }
};

struct Tile {
  long row, rows, column, columns;
};
