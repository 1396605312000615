// The instructions that compute.
#pragma once
#include <utility>

#include "conversions.h"
#include "functions.h"
#include "random.h"

// Within 2 units in the last place.
INLINE Vec logarithm(Vec x) {
  const Ints tiny = x < 0x1p-126f;
  const Bits bits = Bits(tiny ? x * 0x1p23f : x) - 0x3F3504F3u;  // Counted from sqrt(1/2).
  const Vec exponent = __builtin_convertvector((Ints(bits) >> 23) + (tiny & -23), Vec);
  const Vec f = Vec((bits & 0x7FFFFF) + 0x3F3504F3u) - 1.f, s = f / (f + 2.f), square = s * s;
  // log(1 + f) = 2 atanh(s)
  const Vec rest = square * polynomial(square, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9);
  const Vec result = exponent * 0.693147181f + (f - s * (f - rest));
  const Vec special = x == 0 ? splat(-kInfinity) : x < 0 ? splat(__builtin_nanf("")) : x;
  return (x > 0) & (x < kInfinity) ? result : special;
}

INLINE Vec log_one_plus(Vec x) {
  const Vec rounded = x + 1.f, lost = (x - (rounded - 1.f)) / rounded;
  return logarithm(rounded) + (lost == lost ? lost : Vec{});
}

INLINE Vec exp_minus_one(Vec x) {
  const Vec series = polynomial(x, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040);
  return abs(x) < 0.35f ? x + x * x * series : exp(x) - 1.f;
}

INLINE Vec normal_cdf(Vec x) { return erf(x * 0.707106781f) * 0.5f + 0.5f; }

// The tail is formula 26.2.17 of Abramowitz and Stegun, which shares the density's exponential.
INLINE Vec gelu_slope(Vec x) {
  const Vec density = exp(x * x * -0.5f) * 0.398942280f, t = 1.f / (abs(x) * 0.2316419f + 1.f);
  const Vec tail = density * t * polynomial(t, 0.319381530f, -0.356563782f, 1.781477937f,
                                            -1.821255978f, 1.330274429f);
  return x * density + (x < 0 ? tail : 1.f - tail);
}

INLINE Vec truth(Ints condition) { return Vec(condition & Ints(splat(1.f))); }

// What an instruction works on.
struct Job {
  Value result;
  long rows, columns;
  const Value* values;
  const long* sources;
  // The memory of the next tile, for each tensor. Instructions take turns to fetch it as they
  // compute, or the processor would wait for memory and for arithmetic in turn.
  const float* const* ahead;
  const float* const* last_ahead;
  bool has_slow;  // Then the quick ones leave it to the slow ones.
  bool is_narrow;
};

// Reads one source along a row. One that is the same all along it stays in a register.
template <bool kSame>
struct Cursor {
  const float* at;
  long step;
  Vec same;
  Cursor(const Value& value, long row) : at(value.row(row)), step(value.step * kLanes) {
    if (kSame) same = load(at);
  }
  Vec operator[](long i) const { return kSame ? same : load(at + i * step); }
  void advance() { at += kSame ? 0 : 2 * step; }
};

template <int kFetches, class Function, class... Cursors>
INLINE void map_row(float* to, long count, const float** ahead, Function function, Cursors... x) {
  long i = 0;
  for (; i + kLanes < count; i += 2 * kLanes, (x.advance(), ...)) {
    const Vec first = function(x[0]...), second = function(x[1]...);
    store(to + i, first), store(to + i + kLanes, second);
    UNROLL for (int k = 0; k < kFetches; ++k) {
      UNROLL for (int at = 0; at < 2 * kLanes; at += 16) __builtin_prefetch(ahead[k] + i + at);
    }
  }
  if (i < count) store(to + i, function(x[0]...));
  UNROLL for (int k = 0; k < kFetches; ++k) ahead[k] += count;
}

// The first kVarying sources may vary along a row.
template <int kFetches, int kVarying, class Function, int... kSource>
static __attribute__((noinline)) void map(Job& job, Function function,
                                          std::integer_sequence<int, kSource...>) {
  const Value to = job.result, from[] = {job.values[job.sources[kSource]]...};
  const long rows = job.rows, columns = job.columns;
  const float* ahead[kFetches];
  const bool fetches = !job.is_narrow && (kFetches > 1 || !job.has_slow);
  job.has_slow |= fetches && kFetches > 1;
  UNROLL for (auto& each : ahead) {
    each = fetches && job.ahead < job.last_ahead ? *job.ahead++ : to.at;
  }
  for (long row = 0; row < rows; ++row) {
    map_row<kFetches>(to.row(row), columns, ahead, function,
                      Cursor<kSource >= kVarying>(from[kSource], row)...);
  }
}

template <int kFetches, int kVarying, class Function, class... Vecs>
INLINE void map(Job& job, Function function, Vec (*)(Vecs...)) {
  map<kFetches, kVarying>(job, function, std::make_integer_sequence<int, sizeof...(Vecs)>());
}

#define INSTRUCTION(fetches, name, varying, result, ...)                                  \
  case Code::name: {                                                                      \
    auto function = [](__VA_ARGS__) __attribute__((always_inline)) { return Vec(result); }; \
    return map<fetches, varying>(job, function, (Vec(*)(__VA_ARGS__)) nullptr);           \
  }
#define QUICK(...) INSTRUCTION(1, __VA_ARGS__)
#define SLOW(...) INSTRUCTION(4, __VA_ARGS__)

// The result may be where a source is. elementwise/patterns.py spells those after `uniform` too.
INLINE void compute(Code code, Job& job) {
  switch (code) {
    QUICK(add, 2, x + y, Vec x, Vec y)
    QUICK(subtract, 2, x - y, Vec x, Vec y)
    QUICK(multiply, 2, x * y, Vec x, Vec y)
    SLOW(divide, 2, x / y, Vec x, Vec y)
    QUICK(maximum, 2, y == y ? at_least(x, y) : y, Vec x, Vec y)
    QUICK(minimum, 2, y == y ? at_most(x, y) : y, Vec x, Vec y)
    QUICK(clamp, 1, at_most(at_least(x, A), B), Vec x, Vec A, Vec B)
    QUICK(abs, 1, abs(x), Vec x)
    SLOW(sqrt, 1, sqrt(x), Vec x)
    SLOW(rsqrt, 1, 1.f / sqrt(x), Vec x)
    QUICK(less, 2, truth(x < y), Vec x, Vec y)
    QUICK(at_most, 2, truth(x <= y), Vec x, Vec y)
    QUICK(equal, 2, truth(x == y), Vec x, Vec y)
    QUICK(if_true, 3, x != 0 ? y : z, Vec x, Vec y, Vec z)
    QUICK(if_less, 4, w < x ? y : z, Vec w, Vec x, Vec y, Vec z)
    QUICK(if_at_most, 4, w <= x ? y : z, Vec w, Vec x, Vec y, Vec z)
    QUICK(round_bfloat16, 1, round_bfloat16(x), Vec x)
    QUICK(round_half, 1, from_half(to_half(x)), Vec x)
    SLOW(exp, 1, exp(x), Vec x)
    SLOW(expm1, 1, exp_minus_one(x), Vec x)
    SLOW(log, 1, logarithm(x), Vec x)
    SLOW(log1p, 1, log_one_plus(x), Vec x)
    SLOW(tanh, 1, tanh(x), Vec x)
    SLOW(sigmoid, 1, sigmoid(x), Vec x)
    SLOW(normal_cdf, 1, normal_cdf(x), Vec x)
    SLOW(gelu_slope, 1, gelu_slope(x), Vec x)
    QUICK(int_multiply_add, 3, Bits(x) * Bits(y) + Bits(z), Vec x, Vec y, Vec z)
    QUICK(int_and, 2, Bits(x) & Bits(y), Vec x, Vec y)
    QUICK(int_to_float, 1, __builtin_convertvector(Ints(x), Vec), Vec x)
    SLOW(uniform, 3,
         __builtin_convertvector(Ints(mix(Bits(x) * Bits(y) + Bits(z)) >> 8), Vec) * 0x1p-24f,
         Vec x, Vec y, Vec z)
    QUICK(multiply_add, 3, x * y + z, Vec x, Vec y, Vec z)
    QUICK(add_products, 4, w * x + y * z, Vec w, Vec x, Vec y, Vec z)
    QUICK(scale, 1, x * A, Vec x, Vec A)
    QUICK(scale_add, 2, x * A + y, Vec x, Vec y, Vec A)
    QUICK(scale_multiply, 2, x * A * y, Vec x, Vec y, Vec A)
    QUICK(scale_multiply_add, 3, x * A * y + z, Vec x, Vec y, Vec z, Vec A)
    QUICK(standardise, 1, (x - A) * B, Vec x, Vec A, Vec B)
    QUICK(project, 2, (x + (y * A + B)) * C, Vec x, Vec y, Vec A, Vec B, Vec C)
    QUICK(dropout_mask, 1, x < A ? 1.f / B : 0.f / B, Vec x, Vec A, Vec B)
    QUICK(descend, 2, x + y * A * B, Vec x, Vec y, Vec A, Vec B)
    QUICK(average, 2, x * A + y * B * C, Vec x, Vec y, Vec A, Vec B, Vec C)
    QUICK(average_square, 2, x * A + (y * B) * (y * B) * C, Vec x, Vec y, Vec A, Vec B, Vec C)
    SLOW(adam, 3, x + y / (sqrt(z) * A + B) * C, Vec x, Vec y, Vec z, Vec A, Vec B, Vec C)
    SLOW(adam_with_decay, 3, x + (y / (sqrt(z) * A + B) + x * D) * C,
         Vec x, Vec y, Vec z, Vec A, Vec B, Vec C, Vec D)
    SLOW(gelu, 1, x * normal_cdf(x), Vec x)
    SLOW(gelu_backward, 2, y * gelu_slope(x), Vec x, Vec y)
    default: __builtin_trap();
  }
}
