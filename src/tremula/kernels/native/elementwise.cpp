// An interpreter of element-wise programs, in the manner of numexpr: each instruction runs over a
// tile that stays in the cache, so the tensors are read and written once. See program.h.
#include "instructions.h"
#include "reductions.h"
#include "threads.h"

namespace {

constexpr long kTile = 512;
constexpr long kTileOfRows = 1536;  // Larger, since the instructions on narrow values cost as much.
constexpr long kTransposedRows = 16;  // A cache line of the transposed operand.
constexpr double kWorkPerThread = 60e3;  // Instructions, times elements.

// Cuts the loops into tiles.
struct Tiling {
  long rows = 1, columns, tile_rows, tile_columns, pitch, across;

  Tiling(const Program& program, const Operand* operands) {
    const long rank = program.rank;
    columns = program.sizes()[rank - 1];
    for (long axis = 0; axis + 1 < rank; ++axis) rows *= program.sizes()[axis];
    bool transposed = false;
    for (long i = 0; i < program.operands && rank > 1 && !program.whole_rows; ++i) {
      const Operand& x = operands[i];
      transposed |= x.type != Type::index && x.stride > 1 && x.strides[rank - 2] == 1;
    }
    const long size = program.whole_rows ? kTileOfRows : kTile;
    const long wanted = transposed ? 4 * size / kTransposedRows : size;
    const long pieces = program.whole_rows ? 1 : most((columns + wanted / 2) / wanted, 1);
    tile_columns = least(columns, round_up(divide_up(columns, pieces), 4 * kLanes));
    pitch = round_up(tile_columns, kLanes);
    tile_rows = most((size + pitch / 2) / pitch, 1);
    if (transposed) tile_rows = round_up(tile_rows, kTransposedRows);
    across = divide_up(columns, tile_columns);
  }

  long count() const { return divide_up(rows, tile_rows) * across; }

  Tile at(long row, long column) const {
    return {row, least(tile_rows, rows - row), column, least(tile_columns, columns - column)};
  }

  Tile operator[](long number) const {
    return at(number / across * tile_rows, number % across * tile_columns);
  }

  Tile after(const Tile& tile) const {
    const long column = tile.column + tile_columns;
    return column < columns ? at(tile.row, column) : at(tile.row + tile_rows, 0);
  }
};

// One thread's registers.
class Machine {
 public:
  // Operand i's totals start at `totals + starts[i]`.
  Machine(const Program& program, const Operand* operands, const Tiling& tiling, Value* values,
          double* totals, const long* starts)
      : operands_(operands), values_(values), totals_(totals), starts_(starts),
        pitch_(tiling.pitch), wide_(round_up(tiling.tile_rows * pitch_ + kLanes, 16)),
        size_(wide_ + round_up((tiling.tile_rows + 1) * kLanes, 16)) {
    static thread_local Scratch scratch;
    registers_ = scratch.floats(program.registers * size_);
    run(program.code(), program.code() + program.scalars, {0, 1, 0, 1}, nullptr, 0);
  }

  __attribute__((noinline)) void run(const Instruction* first, const Instruction* last,
                                     const Tile& tile, const float* const* ahead, long fetches) {
    Job job{{}, 0, 0, values_, nullptr, ahead, ahead + fetches, has_slow_, false};
    for (; first < last; ++first) run(*first, tile, job);
    has_slow_ = job.has_slow;
  }

 private:
  __attribute__((always_inline)) void run(const Instruction& instruction, Tile tile, Job& job) {
    const Operand* operand = operands_ + instruction.detail;
    const long columns = tile.columns;
    const bool narrow = instruction.narrow;
    auto source = [&](long i) { return values_[instruction.sources[i]]; };
    float* const own = registers_ + instruction.result * size_;
    Value result{own, 1, narrow ? 1 : pitch_};
    // After the others, where the results of an instruction that reads them cannot reach.
    const Value repeating{own + wide_, 0, tile.rows > 1 ? kLanes : 0};
    if (narrow) tile.columns = 1;
    switch (instruction.code) {
      case Code::constant:
        store((result = repeating).at, Vec(Bits{} + uint32_t(instruction.detail)));
        break;
      case Code::load:
        if (const Value memory = operand->in_place(tile); memory.at) {
          result = memory;
          break;
        }
        if (!narrow && operand->stride == 0) result = repeating, tile.columns = 1;
        load_tile(*operand, tile, result);
        break;
      case Code::store:
        if (operand->in_place(tile).at != source(0).at) store_tile(*operand, tile, source(0));
        return;
      case Code::spread:
        result = repeating;
        for (long row = 0; row < tile.rows; ++row) {
          uint32_t bits;
          std::memcpy(&bits, source(0).row(row), sizeof bits);
          store(result.row(row), Vec(Bits{} + bits));
        }
        break;
      case Code::turn:  // Each row becomes minus its second half, then its first.
        for (long row = 0, half = columns / 2; row < tile.rows; ++row) {
          const Value x = source(0);
          for (long i = 0; i < half; i += kLanes) {
            store(result.row(row) + i, -load(x.row(row) + (half + i) * x.step, half - i));
          }
          for (long i = 0; i < half; i += kLanes) {
            store(result.row(row) + half + i, load(x.row(row) + i * x.step, half - i));
          }
        }
        break;
      case Code::row_sum:
        for (long row = 0; row < tile.rows; ++row) {
          own[row] = sum_row<false>(source(0), source(0), row, columns);
        }
        break;
      case Code::row_dot:
        for (long row = 0; row < tile.rows; ++row) {
          own[row] = sum_row<true>(source(0), source(1), row, columns);
        }
        break;
      case Code::row_largest:
        for (long row = 0; row < tile.rows; ++row) {
          own[row] = largest_in_row(source(0), row, columns);
        }
        break;
      case Code::accumulate:
        return accumulate<false>(*operand, tile, source(0), source(0), totals(instruction));
      case Code::accumulate_products:
        return accumulate<true>(*operand, tile, source(0), source(1), totals(instruction));
      default:
        if (instruction.detail >= 0) {
          if (const Value memory = operand->in_place(tile); memory.at) result = memory;
        }
        job.result = result, job.sources = instruction.sources;
        job.rows = narrow ? 1 : tile.rows, job.columns = narrow ? tile.rows : columns;
        job.is_narrow = narrow;
        compute(instruction.code, job);
    }
    values_[instruction.result] = result;
  }

  double* totals(const Instruction& instruction) const {
    return totals_ + starts_[instruction.detail];
  }

  const Operand* operands_;
  Value* values_;
  double* totals_;
  const long* starts_;
  long pitch_, wide_, size_;
  float* registers_;
  bool has_slow_ = false;
};

// Lists where `tile` starts in each tensor that holds it in one piece.
long list_starts(const Program& program, const Operand* operands, Tile tile, const float** to) {
  long count = 0;
  for (const Operand* x = operands; x < operands + program.operands; ++x) {
    if (x->type != Type::float32 || x->stride != 1 || !x->adjoining) continue;
    const float* at = reinterpret_cast<const float*>(x->memory) + x->offset;
    to[count] = at + x->offset_of(tile.row, tile.column);
    long same = 0;
    while (to[same] != to[count]) ++same;
    count += same == count;
  }
  return count;
}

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
    store_tile(flat, {0, 1, first, count}, {values, 1, 0});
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
    const float* ahead[program.operands];
    Tile next = tiling[range.begin];
    for (long number = range.begin; number < range.end; ++number) {
      const Tile tile = next;
      next = tiling.after(tile);
      const long fetches = number + 1 < range.end ? list_starts(program, shared, next, ahead) : 0;
      machine.run(code + program.scalars, code + program.length, tile, ahead, fetches);
    }
  });
  for (long i = 0; i < program.operands; ++i) {
    if (const long divisor = program.access(i).divisor) {
      store_totals(operands[i], divisor, totals + starts[i], parts, pitch);
    }
  }
}
