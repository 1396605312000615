// An interpreter of element-wise programs, in the manner of numexpr: each instruction runs over a
// tile that stays in the cache, so the tensors are read and written once. See program.h.
#include "instructions.h"
#include "operands.h"
#include "threads.h"

namespace {

constexpr long kTile = 512;
constexpr long kLongRow = 192;     // Worth a tile of its own, in which broadcasting needs no copy.
constexpr long kSquareSide = 32;   // Of the tiles in which an operand is transposed.
constexpr double kWorkPerThread = 60e3;  // Instructions, times elements.

// Cuts the loops into tiles.
struct Tiling {
  long rows = 1, columns, tile_rows, tile_columns, across;

  Tiling(const Program& program, const Operand* operands) {
    const long rank = program.rank;
    columns = program.sizes()[rank - 1];
    for (long axis = 0; axis + 1 < rank; ++axis) rows *= program.sizes()[axis];
    bool transposed = false;
    for (long i = 0; i < program.operands && rank > 1 && !program.whole_rows; ++i) {
      const Operand& x = operands[i];
      transposed |= x.type != Type::index && x.stride > 1 && x.strides[rank - 2] == 1;
    }
    if (transposed) {
      tile_columns = least(columns, kSquareSide);
    } else if (program.whole_rows || columns < 2 * kTile) {
      tile_columns = columns;
    } else {
      tile_columns = round_up(divide_up(columns, columns / kTile), 2 * kStride);
    }
    tile_rows = transposed                ? round_up(kSquareSide * kSquareSide / tile_columns, kLanes)
                : tile_columns < kLongRow ? kTile / tile_columns
                                          : 1;
    if (tile_rows > kStride) tile_rows = tile_rows / kStride * kStride;
    across = divide_up(columns, tile_columns);
  }

  long count() const { return divide_up(rows, tile_rows) * across; }

  Tile operator[](long number) const {
    const long row = number / across * tile_rows, column = number % across * tile_columns;
    return {row, least(tile_rows, rows - row), column, least(tile_columns, columns - column)};
  }
};

void accumulate(const Operand& x, const Tile& tile, Value value, double* totals) {
  const long step = value.step != 0;
  x.each(tile, [&](Rows rows, long position) {
    using Floats = float __attribute__((vector_size(2 * kLanes), aligned(4), may_alias));
    using Doubles = double __attribute__((vector_size(4 * kLanes), aligned(8), may_alias));
    const float* from = value.at + position * step;
    double* to = totals + rows.offset;
    for (long row = 0; row < rows.count; ++row, to += rows.row_stride, from += rows.columns * step) {
      if (rows.stride == 0) {
        *to += reduce_row(Code::row_sum, rows.columns, from, step, from, step);
        continue;
      }
      long i = 0;
      for (; rows.stride == 1 && i + kLanes / 2 <= rows.columns; i += kLanes / 2) {
        const Floats terms = *reinterpret_cast<const Floats*>(from + i * step);
#ifdef TREMULA_AVX2_CONVERSIONS
        *reinterpret_cast<Doubles*>(to + i) += __builtin_ia32_cvtps2pd256(terms);
#else
        *reinterpret_cast<Doubles*>(to + i) += __builtin_convertvector(terms, Doubles);
#endif
      }
      for (; i < rows.columns; ++i) to[i * rows.stride] += from[i * step];
    }
  });
}

// One thread's registers.
class Machine {
 public:
  // Operand i's totals start at `totals + starts[i]`.
  Machine(const Program& program, const Operand* operands, const Tiling& tiling, Value* values,
          double* totals, const long* starts)
      : operands_(operands), values_(values), totals_(totals), starts_(starts),
        pitch_(round_up(tiling.tile_rows * tiling.tile_columns, kStride) + 2 * kStride) {
    static thread_local Scratch scratch;
    registers_ = scratch.floats(program.registers * pitch_);
    std::memset(registers_, 0, program.registers * pitch_ * sizeof(float));
    for (long i = 0; i < program.registers; ++i) values_[i] = {registers_, 0};
    for (long i = 0; i < program.scalars; ++i) run(program.code()[i], {0, 1, 0, 1});
  }

  __attribute__((noinline)) void run(const Instruction& instruction, Tile tile) {
    const Value* sources[4];
    UNROLL for (long i = 0; i < 4; ++i) sources[i] = values_ + instruction.sources[i];
    const Value a = *sources[0];
    const Operand* operand = operands_ + instruction.detail;
    const long columns = tile.columns;
    float *own = registers_ + instruction.result * pitch_, *to = own;
    if (instruction.narrow) tile.columns = 1;
    switch (instruction.code) {
      case Code::constant: {
        const Vec x = Vec(Bits{} + uint32_t(instruction.detail));
        return repeat(instruction.result, x);
      }
      case Code::load:
        if (operand->stride == 0 && tile.rows == 1) {
          load_tile(*operand, {tile.row, 1, 0, 1}, own);
          return repeat(instruction.result, first_of(own));
        }
        if (!(to = operand->in_place(tile))) load_tile(*operand, tile, to = own);
        break;
      case Code::store:
        if (operand->in_place(tile) != a.at) store_tile(*operand, tile, a);
        return;
      case Code::accumulate:
        return accumulate(*operand, tile, a, totals_ + starts_[instruction.detail]);
      case Code::spread:
        if (tile.rows == 1) return repeat(instruction.result, first_of(a.at));
        for (long row = 0; row < tile.rows; ++row) {
          const Vec x = first_of(a.at + (a.step ? row : 0));
          for (long i = 0; i < columns; i += kLanes) store(own + row * columns + i, x);
        }
        break;
      case Code::row_sum:
      case Code::row_dot:
      case Code::row_largest: {
        const long a_step = a.step != 0, b_step = sources[1]->step != 0;
        const bool dot = instruction.code == Code::row_dot;
        for (long row = 0; row < tile.rows; ++row) {
          const float* b = dot ? sources[1]->at + row * columns * b_step : nullptr;
          own[row] =
              reduce_row(instruction.code, columns, a.at + row * columns * a_step, a_step, b, b_step);
        }
        if (tile.rows == 1) return repeat(instruction.result, first_of(own));
        break;
      }
      default:
        if (instruction.detail >= 0 && !(to = operand->in_place(tile))) to = own;
        compute(instruction.code, to, tile.size(), sources);
    }
    values_[instruction.result] = {to, kStride};
  }

 private:
  static Vec first_of(const float* values) {
    uint32_t bits;
    std::memcpy(&bits, values, sizeof bits);
    return Vec(Bits{} + bits);
  }

  // At the register's end, where the result of an instruction that reads it cannot reach.
  void repeat(long result, Vec x) {
    float* to = registers_ + (result + 1) * pitch_ - kStride;
    store(to, x), store(to + kLanes, x);
    values_[result] = {to, 0};
  }

  const Operand* operands_;
  Value* values_;
  double* totals_;
  const long* starts_;
  long pitch_;
  float* registers_;
};

// Adds up the threads' totals, which are `pitch` apart.
void store_totals(const Operand& x, long divisor, const double* totals, long parts, long pitch) {
  const long size = x.extent(), stride = 1;
  Operand flat = x;
  flat.rank = 1, flat.sizes = &size, flat.strides = &stride, flat.stride = 1, flat.adjoining = true;
  for (long first = 0; first < size; first += kTile) {
    const long count = least(kTile, size - first);
    double sums[kTile] = {};
    float values[kTile + kLanes] = {};
    for (long part = 0; part < parts; ++part) {
      for (long i = 0; i < count; ++i) sums[i] += totals[part * pitch + first + i];
    }
    for (long i = 0; i < count; ++i) values[i] = sums[i] / divisor;
    store_tile(flat, {0, 1, first, count}, {values, kStride});
  }
}

}  // namespace

// `addresses` holds those of the inputs, and then those of the outputs.
KERNEL run_pass(const void* words, const void* addresses) {
  const Program& program = *static_cast<const Program*>(words);
  Operand operands[program.operands];
  long starts[program.operands], pitch = 0;
  for (long i = 0; i < program.operands; ++i) {
    operands[i] = Operand(program, program.access(i), static_cast<char* const*>(addresses));
    starts[i] = pitch;
    if (program.access(i).divisor) pitch += round_up(operands[i].extent(), 8);
  }
  const Tiling tiling(program, operands);
  const long size = tiling.rows * tiling.columns;
  long parts = threads_for(1.0 * size * (program.length - program.scalars), kWorkPerThread);
  parts = least(parts, least(tiling.count(), most(size / (4 * pitch + 1), 1)));
  static thread_local Scratch scratch;
  double* const totals = reinterpret_cast<double*>(scratch.floats(2 * parts * pitch));
  const Operand* const shared = operands;
  const long* const shared_starts = starts;
  in_parallel(parts, [&](long part) {
    std::memset(totals + part * pitch, 0, pitch * sizeof(double));
    Value values[program.registers];
    Machine machine(program, shared, tiling, values, totals + part * pitch, shared_starts);
    const Instruction* const code = program.code();
    const Range range = share(tiling.count(), part, parts);
    for (long number = range.begin; number < range.end; ++number) {
      const Tile tile = tiling[number];
      for (long i = program.scalars; i < program.length; ++i) machine.run(code[i], tile);
    }
  });
  for (long i = 0; i < program.operands; ++i) {
    if (const long divisor = program.access(i).divisor) {
      store_totals(operands[i], divisor, totals + starts[i], parts, pitch);
    }
  }
}
