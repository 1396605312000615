// Moves tiles between registers and tensors of any strides.
#pragma once
#include "conversions.h"

// `count` rows of a tile that are evenly spaced in memory.
struct Rows {
  long offset, count, row_stride, columns, stride;
};

struct Operand {
  char* memory;
  Type type;
  long offset, rank;
  const long *sizes, *strides;
  long stride;     // Along a row.
  bool adjoining;  // Whether each row ends where the next begins.

  Operand() = default;
  Operand(const Program& program, const Access& access, char* const* pointers)
      : memory(pointers[access.pointer]), type(access.type), offset(access.offset),
        rank(program.rank), sizes(program.sizes()), strides(access.strides()),
        stride(strides[rank - 1]), adjoining(true) {
    for (long axis = 0; axis + 1 < rank; ++axis) {
      adjoining &= strides[axis] == strides[axis + 1] * sizes[axis + 1];
    }
    if (type == Type::int64) offset *= 2;
  }

  long offset_of(long row, long column) const {
    if (adjoining) return (row * sizes[rank - 1] + column) * stride;
    long result = column * stride;
    for (long axis = rank - 2; axis > 0; row /= sizes[axis--]) {
      result += row % sizes[axis] * strides[axis];
    }
    return result + row * strides[0];
  }

  // One past the last offset.
  long extent() const {
    long result = 1;
    for (long axis = 0; axis < rank; ++axis) result += (sizes[axis] - 1) * strides[axis];
    return result;
  }

  long row_stride() const { return rank > 1 ? strides[rank - 2] : 0; }

  // How many rows, from `row` on and up to `most`, are evenly spaced.
  long run_from(long row, long most) const {
    if (adjoining || rank <= 2 || most == 1) return most;
    return least(most, sizes[rank - 2] - row % sizes[rank - 2]);
  }

  // The tile's memory, if instructions can work on it there. Otherwise `at` is null.
  Value in_place(const Tile& tile) const {
    if (type != Type::float32 || stride != 1 || tile.columns % kLanes) return {};
    if (run_from(tile.row, tile.rows) < tile.rows) return {};
    float* at = reinterpret_cast<float*>(memory) + offset + offset_of(tile.row, tile.column);
    return {at, 1, row_stride()};
  }

  // Calls body(rows, their values) for all of a tile.
  template <class Body>
  void each(const Tile& tile, Value value, Body body) const {
    for (long done = 0, count; done < tile.rows; done += count) {
      const long row = tile.row + done, start = offset_of(row, tile.column);
      count = run_from(row, tile.rows - done);
      const bool narrow = tile.columns == 1 && value.row_step == 1;
      body(narrow ? Rows{start, 1, 0, count, row_stride()}
                  : Rows{start, count, row_stride(), tile.columns, stride},
           Value{value.row(done), value.step, value.row_step});
    }
  }
};

// May write up to a vector past the end.
template <class Kind>
static void gather(const char* memory, long offset, Rows rows, float* to, long pitch) {
  const auto* from = reinterpret_cast<const typename Kind::Element*>(memory) + offset + rows.offset;
  const long columns = rows.columns, whole = columns / kLanes * kLanes;
  for (long row = 0; row < rows.count; ++row, from += rows.row_stride, to += pitch) {
    typename Kind::Packed packed{};
    long i = 0;
    if (rows.stride == 0) {
      for (long lane = 0; lane < kLanes; ++lane) packed[lane] = *from;
      for (const Vec x = Kind::unpack(packed); i < columns; i += kLanes) store(to + i, x);
    } else if (rows.stride == 1) {
      for (; i < whole; i += kLanes) {
        std::memcpy(&packed, from + i, sizeof packed);
        store(to + i, Kind::unpack(packed));
      }
    }
    if constexpr (sizeof *from == sizeof(float)) {
      for (; i < columns; ++i) to[i] = from[i * rows.stride];
    }
    for (; i < columns; i += kLanes) {
      const long count = least(kLanes, columns - i);
      for (long lane = 0; lane < count; ++lane) packed[lane] = from[(i + lane) * rows.stride];
      store(to + i, Kind::unpack(packed));
    }
  }
}

template <class Kind>
static void scatter(char* memory, Rows rows, Value value) {
  const float* from = value.at;
  const long step = value.step;
  auto* to = reinterpret_cast<typename Kind::Element*>(memory) + rows.offset;
  for (long row = 0; row < rows.count; ++row, to += rows.row_stride, from += value.row_step) {
    long i = 0;
    for (; rows.stride == 1 && i + kLanes <= rows.columns; i += kLanes) {
      const auto packed = Kind::pack(load(from + i * step));
      std::memcpy(to + i, &packed, sizeof packed);
    }
    for (; i < rows.columns; i += kLanes) {
      const auto packed = Kind::pack(load(from + i * step));
      const long count = least(kLanes, rows.columns - i);
      for (long lane = 0; lane < count; ++lane) to[(i + lane) * rows.stride] = packed[lane];
    }
  }
}

// to[i][j] = from[j][i], for `rows` of `to`, both of whose sizes are multiples of kLanes.
static void copy_transposed(const float* from, long from_pitch, float* to, long to_pitch, long rows,
                            long columns) {
  for (long column = 0; column < columns; column += kLanes) {
    for (long row = 0; row < rows; row += kLanes) {
      Vec square[kLanes];
      UNROLL for (long i = 0; i < kLanes; ++i) {
        square[i] = load(from + (column + i) * from_pitch + row);
        __builtin_prefetch(from + (column + i + 4 * kLanes) * from_pitch + row);
      }
      transpose(square);
      UNROLL for (long i = 0; i < kLanes; ++i) store(to + (row + i) * to_pitch + column, square[i]);
    }
  }
}

// Takes from `rows` those that can be moved as squares, and counts them.
inline long take_transposed(Rows& rows) {
  if (rows.row_stride != 1 || rows.stride <= 1 || rows.columns % kLanes) return 0;
  const long taken = rows.count / kLanes * kLanes;
  rows.offset += taken, rows.count -= taken;
  return taken;
}

static void load_tile(const Operand& x, const Tile& tile, Value values) {
  x.each(tile, values, [&](Rows rows, Value value) {
    float* to = value.at;
    const long pitch = value.row_step;
    switch (x.type) {
      case Type::bfloat16: return gather<BFloats>(x.memory, x.offset, rows, to, pitch);
      case Type::float16: return gather<HalfFloats>(x.memory, x.offset, rows, to, pitch);
      case Type::boolean: return gather<Truths>(x.memory, x.offset, rows, to, pitch);
      case Type::index:
        for (long row = 0; row < rows.count; ++row, to += pitch) {
          const uint32_t first = x.offset + rows.offset + row * rows.row_stride, gap = rows.stride;
          Bits index = Bits(lane_numbers()) * gap + first;
          for (long i = 0; i < rows.columns; i += kLanes, index += gap * uint32_t(kLanes)) {
            store(to + i, Vec(index));
          }
        }
        return;
      case Type::int64:  // Its low word comes first.
        rows.offset *= 2, rows.row_stride *= 2, rows.stride *= 2;
        [[fallthrough]];
      default:
        const float* from = reinterpret_cast<const float*>(x.memory) + x.offset + rows.offset;
        const long taken = take_transposed(rows);
        if (taken) copy_transposed(from, rows.stride, to, pitch, taken, rows.columns);
        gather<Words>(x.memory, x.offset, rows, value.row(taken), pitch);
    }
  });
}

static void store_tile(const Operand& x, const Tile& tile, Value values) {
  x.each(tile, values, [&](Rows rows, Value value) {
    switch (x.type) {
      case Type::bfloat16: return scatter<BFloats>(x.memory, rows, value);
      case Type::float16: return scatter<HalfFloats>(x.memory, rows, value);
      case Type::boolean: return scatter<Truths>(x.memory, rows, value);
      default:
        float* to = reinterpret_cast<float*>(x.memory) + rows.offset;
        const long taken = value.step ? take_transposed(rows) : 0;
        if (taken) copy_transposed(value.at, value.row_step, to, rows.stride, rows.columns, taken);
        scatter<Words>(x.memory, rows, {value.row(taken), value.step, value.row_step});
    }
  });
}
