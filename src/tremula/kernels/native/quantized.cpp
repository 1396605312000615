// Products with weights that stay bytes, or parts of bytes, in memory.
#include <type_traits>

#include "matrices.h"

namespace {
constexpr double kWeightsPerThread = 1 << 17;
constexpr long kFewRows = 4;  // For more, it pays to widen the weights into panels.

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

  long depth() const { return blocks * size; }
  long zero_bytes() const { return divide_up(blocks * bits, 8); }
  const uint8_t* at(long row, long k) const { return numbers + (row * depth() + k) * bits / 8; }
  float scale(long row, long block) const { return scales[row * blocks + block]; }

  float zero(long row, long block) const {
    const unsigned long bit = block * bits;
    return zeros ? zeros[row * zero_bytes() + bit / 8] >> bit % 8 & ((1 << bits) - 1) : 1 << (bits - 1);
  }

  // Calls body(bits), where `bits` is a type that converts to a constant.
  template <class Body>
  void with_bits(Body body) const {
    if (bits == 4) return body(std::integral_constant<int, 4>{});
    bits == 8 ? body(std::integral_constant<int, 8>{}) : body(std::integral_constant<int, 2>{});
  }
};

INLINE Vec to_floats(Bits x) { return __builtin_convertvector(Ints(x), Vec); }

// The first `count` words of 32 bits, and zeros.
INLINE Vec load_words(const uint8_t* from, long count) {
  return load(reinterpret_cast<const float*>(from), count);
}

// kLanes adjacent numbers.
template <int kBits>
INLINE Vec unpack(const uint8_t* from) {
  constexpr long kBytes = kLanes * kBits / 8;
  Bits x{};
  UNROLL for (int at = 0; at < kBytes; at += 4) {
    uint32_t word = 0;
    std::memcpy(&word, from + at, least(kBytes, 4));
    x = lane_numbers() * kBits >= 8 * at ? Bits{} + word : x;
  }
  return to_floats(x >> Bits(lane_numbers() * kBits & 31) & ((1 << kBits) - 1));
}

// The weights, or their transpose, as the right operand of a product. They are widened as they are
// packed. Along a row of weights, ranges hold whole multiples of 16.
struct Widened {
  const Blocks& w;
  bool is_transposed;
  long row = 0, column = 0;

  Widened from(long down, long across) const { return {w, is_transposed, row + down, column + across}; }
  Lookahead lookahead(Range, Range, long) const { return {}; }

  void pack(Range rows, Range columns, float* panels) const {
    rows = {row + rows.begin, row + rows.end}, columns = {column + columns.begin, column + columns.end};
    w.with_bits([&](auto bits) {
      is_transposed ? pack_across<bits>(columns, rows, panels) : pack_along<bits>(rows, columns, panels);
    });
  }

  static float* place(float* panels, long depth, long term, long column) {
    return panels + (column / kColumns * depth + term) * kColumns + column % kColumns;
  }

  template <int kBits>
  void pack_along(Range rows, Range ks, float* panels) const {
    for (long n = rows.begin; n < rows.end; ++n) {
      const uint8_t* from = w.at(n, ks.begin);
      for (long k = ks.begin, block = k / w.size; k < ks.end; ++block) {
        const float zero = w.zero(n, block), scale = w.scale(n, block);
        for (const long end = least((block + 1) * w.size, ks.end); k < end; k += kLanes) {
          store(place(panels, rows.size(), n - rows.begin, k - ks.begin), (unpack<kBits>(from) - zero) * scale);
          from += kLanes * kBits / 8;
        }
      }
    }
  }

  // Words are transposed before they are taken apart, which is a fraction of the work.
  template <int kBits>
  void pack_across(Range rows, Range ks, float* panels) const {
    constexpr int kInWord = 32 / kBits;
    for (long n = rows.begin; n < rows.end; n += kLanes) {
      const long last = least(n + kLanes, rows.end) - 1;
      float* to = place(panels, ks.size(), 0, n - rows.begin);
      Vec square[kLanes], zero{}, scale{};
      for (long k = ks.begin, block = k / w.size, end = k; k < ks.end;) {
        const long words = least((ks.end - k) / kInWord, kLanes);
        for (long i = 0; i < kLanes; ++i) {
          __builtin_prefetch(w.at(n + i + 2 * kLanes, k));
          square[i] = load_words(w.at(least(n + i, last), k), words);
        }
        transpose(square);
        for (long word = 0; word < words; ++word, k += kInWord) {
          if (k == end) {
            UNROLL for (int i = 0; i < kLanes; ++i) scale[i] = w.scale(least(n + i, last), block);
            zero = splat(1 << (kBits - 1));
            for (int i = 0; w.zeros && i < kLanes; ++i) zero[i] = w.zero(least(n + i, last), block);
            end = ++block * w.size;
          }
          UNROLL for (int j = 0; j < kInWord; ++j, to += kColumns) {
            store(to, (to_floats(Bits(square[word]) >> j * kBits & ((1 << kBits) - 1)) - zero) * scale);
          }
        }
      }
    }
  }
};

// R rows of x times the transposed weights, which are read once and never widened in memory.
//
// Each lane takes one word of a row of weights, so x is put in that order. A number is masked but
// not shifted, as its factor was scaled to suit, and a word's zero point and scale come in once.
template <int kBits, int R>
void multiply_few(const Blocks w, Range rows, const float* x, float* result, long result_step) {
  constexpr int kInWord = 32 / kBits, kHalf = kInWord / 2, kTogether = 16;
  struct Chunk {
    Vec factors[R][kInWord], totals[R];
    Ints blocks;  // Of each lane, from `first`.
    long first;
  };
  static thread_local Scratch scratch;
  const long words = w.depth() / kInWord, count = divide_up(words, kLanes);
  const long zero_step = w.zero_bytes() * 8 / kBits, chunk_floats = count * sizeof(Chunk) / 4;
  float* memory = scratch.floats(chunk_floats + kTogether * zero_step + kLanes);
  Chunk* chunks = static_cast<Chunk*>(std::memset(memory, 0, 4 * (chunk_floats + kTogether * zero_step + kLanes)));
  float* zeros = memory + chunk_floats;
  for (long word = 0, block = 0; word < words; ++word) {
    Chunk& chunk = chunks[word / kLanes];
    const long lane = word % kLanes;
    block += word * kInWord == (block + 1) * w.size;
    if (!lane) chunk.first = block;
    chunk.blocks[lane] = block - chunk.first;
    for (int r = 0; r < R; ++r) {
      const float* from = x + r * w.depth() + word * kInWord;
      float total = 0;
      UNROLL for (int j = 0; j < kInWord; ++j) {
        total += from[j], chunk.factors[r][j][lane] = from[j] * (1.f / (1 << j % kHalf * kBits));
      }
      chunk.totals[r][lane] = total;
    }
  }
  for (long row = rows.begin; row < rows.end; ++row) {
    const long nth = (row - rows.begin) % kTogether;
    if (w.zeros && !nth) {
      const long numbers = least(rows.end - row, kTogether) * zero_step;
      long at = 0;
      for (; at + kLanes <= numbers; at += kLanes) {
        store(zeros + at, unpack<kBits>(w.zeros + row * w.zero_bytes() + at * kBits / 8));
      }
      for (; at < numbers; ++at) zeros[at] = w.zero(row, at);
    }
    const uint8_t* from = w.numbers + 4 * row * words;
    const float* scales = w.scales + row * w.blocks;
    Vec sums[R] = {};
    long left = words;
    for (const Chunk* c = chunks; left > 0; ++c, from += 4 * kLanes, left -= kLanes) {
      __builtin_prefetch(from + 4096), __builtin_prefetch(scales + c->first + 256);
      const Bits low = Bits(load_words(from, left)), high = low >> 16;
      const Vec scale = __builtin_shuffle(load(scales + c->first, w.blocks - c->first), c->blocks);
      const Vec zero = w.zeros ? __builtin_shuffle(load(zeros + nth * zero_step + c->first), c->blocks)
                               : splat(1 << (kBits - 1));
      Vec lows[R], highs[R];
      UNROLL for (int j = 0; j < kHalf; ++j) {
        const uint32_t mask = ((1 << kBits) - 1) << j * kBits;
        const Vec a = to_floats(low & mask), b = to_floats(high & mask);
        UNROLL for (int r = 0; r < R; ++r) {
          lows[r] = j ? lows[r] + a * c->factors[r][j] : a * c->factors[r][0] - zero * c->totals[r];
          highs[r] = j ? highs[r] + b * c->factors[r][kHalf + j] : b * c->factors[r][kHalf];
        }
      }
      UNROLL for (int r = 0; r < R; ++r) sums[r] += (lows[r] + highs[r]) * scale;
    }
    UNROLL for (int r = 0; r < R; ++r) result[r * result_step + row] = sum(sums[r]);
  }
}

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

// result = x times the transposed weights, or if `backward` times the weights. x has `count` rows.
KERNEL times_blocks(long rows, long bits, long blocks, long size, const uint8_t* numbers,
                    const float* scales, const uint8_t* zeros, long backward, long count,
                    const float* x, float* result) {
  const Blocks w{numbers, zeros, scales, bits, blocks, size};
  if (!count) return;
  if (backward || count > kFewRows) {
    const long depth = backward ? rows : w.depth(), columns = backward ? w.depth() : rows;
    return multiply_in_parallel(count, columns, depth, {x, depth, 1}, Widened{w, !backward}, {result, columns});
  }
  split(rows, 16, 1.0 * count * rows * w.depth(), [&](Range part) {
    w.with_bits([&](auto bits) {
      for (long i = 0; i < count; i += 2) {
        auto multiply = i + 1 < count ? multiply_few<bits, 2> : multiply_few<bits, 1>;
        multiply(w, part, x + i * w.depth(), result + i * rows, rows);
      }
    });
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
