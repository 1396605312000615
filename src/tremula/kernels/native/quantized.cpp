// Products with weights that stay bytes, or parts of bytes, in memory.
#include "threads.h"

namespace {
constexpr double kWeightsPerThread = 1 << 17;

template <class Body>
void split(long count, long grain, double weights, Body body) {
  const long threads = threads_for(weights, kWeightsPerThread);
  in_parallel(threads, [&](long part) { body(share(count, part, threads, grain)); });
}

// A row of weights is `blocks` blocks of `size` numbers, a multiple of 16, lowest bits first.
// Each block has a scale, and a zero point that is packed in the same way.
struct Blocks {
  const uint8_t *numbers, *zeros;
  const float* scales;
  long bits, blocks, size;

  template <int kBits>
  INLINE Vec unpack(const uint8_t* from) {
#if defined(__AVX2__) && TREMULA_LANES == 8  // GCC would move the bytes one by one.
    if (kBits == 8) {
      using Longs = long long __attribute__((vector_size(16)));
      using Bytes = char __attribute__((vector_size(16)));
      long long bytes;
      std::memcpy(&bytes, from, 8);
      return __builtin_convertvector(__builtin_ia32_pmovzxbd256(Bytes(Longs{bytes})), Vec);
    }
#endif
    constexpr long kBytes = kLanes * kBits / 8;
    Bits x{};
    UNROLL for (int at = 0; at < kBytes; at += 4) {
      uint32_t word = 0;
      std::memcpy(&word, from + at, least(kBytes, 4));
      x = lane_numbers() * kBits >= 8 * at ? Bits{} + word : x;
    }
    x = x >> Bits(lane_numbers() * kBits & 31) & ((1 << kBits) - 1);
    return __builtin_convertvector(Ints(x), Vec);
  }

  // Calls use(position, which vector of 16 numbers, weights) along a row.
  template <int kBits, class Use>
  inline __attribute__((always_inline)) void walk(long row, Use use) const {
    const uint8_t* from = numbers + row * blocks * size * kBits / 8;
    const long zero_row = row * divide_up(blocks * kBits, 8);
    for (long block = 0, at = 0; block < blocks; ++block) {
      const unsigned long bit = block * kBits;
      const int zero =
          zeros ? zeros[zero_row + bit / 8] >> bit % 8 & ((1 << kBits) - 1) : 1 << (kBits - 1);
      const Vec offset = splat(zero), scale = splat(scales[row * blocks + block]);
      for (const long end = at + size; at < end; at += 16) {
        UNROLL for (int i = 0; i < 16 / kLanes; ++i, from += kLanes * kBits / 8) {
          use(at + i * kLanes, i, (unpack<kBits>(from) - offset) * scale);
        }
      }
    }
  }

  template <class Use>
  inline __attribute__((always_inline)) void each(long row, Use use) const {
    bits == 4 ? walk<4>(row, use) : bits == 8 ? walk<8>(row, use) : walk<2>(row, use);
  }
};

template <class Byte>
void add_rows(long depth, long width, const int32_t* x, const Byte* w, long step, int32_t* sums) {
  long k = 0;
  for (; k + 4 <= depth; k += 4, w += 4 * step) {
    const int32_t a = x[k], b = x[k + 1], c = x[k + 2], d = x[k + 3];
#pragma omp simd
    for (long n = 0; n < width; ++n) {
      sums[n] += a * w[n] + b * w[step + n] + c * w[2 * step + n] + d * w[3 * step + n];
    }
  }
  for (; k < depth; ++k, w += step) {
    for (long n = 0; n < width; ++n) sums[n] += x[k] * w[n];
  }
}
}  // namespace

KERNEL widen_blocks(long rows, long bits, long blocks, long size, const uint8_t* numbers,
                    const float* scales, const uint8_t* zeros, float* result) {
  const Blocks weights{numbers, zeros, scales, bits, blocks, size};
  split(rows, 1, 1.0 * rows * blocks * size, [&](Range part) {
    for (long row = part.begin; row < part.end; ++row) {
      float* to = result + row * blocks * size;
      weights.each(row, [&](long at, int, Vec weight) { store(to + at, weight); });
    }
  });
}

// result[count, rows] = x[count, blocks * size] times the transposed weights, for a small count.
KERNEL times_blocks(long rows, long bits, long blocks, long size, const uint8_t* numbers,
                    const float* scales, const uint8_t* zeros, long count, const float* x,
                    float* result) {
  const Blocks weights{numbers, zeros, scales, bits, blocks, size};
  split(rows, 16, 1.0 * count * rows * blocks * size, [&](Range part) {
    for (long row = part.begin; row < part.end; ++row) {
      for (long i = 0; i < count; ++i) {
        const float* from = x + i * blocks * size;
        Vec sums[16 / kLanes] = {}, total{};
        weights.each(row, [&](long at, int j, Vec weight) { sums[j] += load(from + at) * weight; });
        UNROLL for (Vec each : sums) total += each;
        result[i * rows + row] = sum(total);
      }
    }
  });
}

// result[count, columns] += x[count, depth] times the bytes [depth, columns], for a small count.
KERNEL times_bytes(long count, long depth, long columns, const int32_t* x, const uint8_t* bytes,
                   long is_signed, int32_t* result) {
  split(columns, 64, 1.0 * count * depth * columns, [&](Range part) {
    for (long n = part.begin; n < part.end; n += 4096) {
      const long width = least(part.end - n, 4096);
      for (long i = 0; i < count; ++i) {
        auto add = [&](auto* w) {
          add_rows(depth, width, x + i * depth, w + n, columns, result + i * columns + n);
        };
        is_signed ? add(reinterpret_cast<const int8_t*>(bytes)) : add(bytes);
      }
    }
  });
}
