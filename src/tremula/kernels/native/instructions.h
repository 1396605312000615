// The instructions that compute.
#pragma once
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

INLINE Vec truth(Ints condition) { return Vec(condition & Ints(splat(1.f))); }

template <class Function, class... Values>
INLINE void map(float* to, long count, Function function, Values... values) {
  for (const float* end = to + count; to < end; to += kStride, ((values.at += values.step), ...)) {
    const Vec first = function(load(values.at)...), second = function(load(values.at + kLanes)...);
    store(to, first);
    store(to + kLanes, second);
  }
}

#define LAMBDA(result, ...) [](__VA_ARGS__) __attribute__((always_inline)) { return result; }
#define ONE(name, result) \
  case Code::name: return map(to, count, LAMBDA(result, Vec a), *v[0])
#define TWO(name, result) \
  case Code::name: return map(to, count, LAMBDA(result, Vec a, Vec b), *v[0], *v[1])
#define THREE(name, result) \
  case Code::name: return map(to, count, LAMBDA(result, Vec a, Vec b, Vec c), *v[0], *v[1], *v[2])
#define FOUR(name, result)                                                               \
  case Code::name: return map(to, count, LAMBDA(result, Vec a, Vec b, Vec c, Vec d), *v[0], \
                              *v[1], *v[2], *v[3])

// `to` may be where a source is.
INLINE void compute(Code code, float* to, long count, const Value* const* v) {
  switch (code) {
    TWO(add, a + b);
    TWO(subtract, a - b);
    TWO(multiply, a * b);
    TWO(divide, a / b);
    THREE(multiply_add, a * b + c);
    FOUR(add_products, a * b + c * d);
    TWO(maximum, b == b ? at_least(a, b) : b);
    TWO(minimum, b == b ? at_most(a, b) : b);
    THREE(clamp, at_most(at_least(a, b), c));
    ONE(abs, abs(a));
    TWO(less, truth(a < b));
    TWO(at_most, truth(a <= b));
    TWO(equal, truth(a == b));
    THREE(if_true, a != 0 ? b : c);
    FOUR(if_less, a < b ? c : d);
    FOUR(if_at_most, a <= b ? c : d);
    ONE(round_bfloat16, round_bfloat16(a));
    ONE(round_half, from_half(to_half(a)));
    ONE(sqrt, sqrt(a));
    ONE(exp, exp(a));
    ONE(expm1, exp_minus_one(a));
    ONE(log, logarithm(a));
    ONE(log1p, log_one_plus(a));
    ONE(tanh, tanh(a));
    ONE(sigmoid, sigmoid(a));
    ONE(normal_cdf, erf(a * 0.707106781f) * 0.5f + 0.5f);
    ONE(normal_pdf, exp(a * a * -0.5f) * 0.398942280f);
    THREE(int_multiply_add, Vec(Bits(a) * Bits(b) + Bits(c)));
    TWO(int_and, Vec(Bits(a) & Bits(b)));
    ONE(int_to_float, __builtin_convertvector(Ints(a), Vec));
    ONE(uniform, __builtin_convertvector(Ints(mix(Bits(a)) >> 8), Vec) * 0x1p-24f);
    default: __builtin_trap();
  }
}

// Combines `count` values, which `term(i)` gives a vector at a time, from the i-th.
template <class Term, class Combine>
INLINE float reduce(long count, float neutral, Term term, Combine combine) {
  Vec parts[4] = {splat(neutral), splat(neutral), splat(neutral), splat(neutral)};
  long i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    UNROLL for (long j = 0; j < 4; ++j) parts[j] = combine(parts[j], term(i + j * kLanes, kLanes));
  }
  for (; i + kLanes <= count; i += kLanes) parts[0] = combine(parts[0], term(i, kLanes));
  if (const int rest = count - i) {
    parts[1] = combine(parts[1], lane_numbers() < rest ? term(i, rest) : splat(neutral));
  }
  return fold(combine(combine(parts[0], parts[1]), combine(parts[2], parts[3])), combine);
}

// `b` is for row_dot. Each pointer advances by its `step`, which is 1 or 0.
static float reduce_row(Code code, long count, const float* a, long a_step, const float* b,
                        long b_step) {
  auto first = [=](long i, long lanes) { return load(a + i * a_step, lanes); };
  auto product = [=](long i, long lanes) { return first(i, lanes) * load(b + i * b_step, lanes); };
  if (code == Code::row_sum) return reduce(count, 0, first, LAMBDA(x + y, Vec x, Vec y));
  if (code == Code::row_dot) return reduce(count, 0, product, LAMBDA(x + y, Vec x, Vec y));
  return reduce(count, -kInfinity, first, LAMBDA(at_least(x, y), Vec x, Vec y));
}
