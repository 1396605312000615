// Activations and their slopes.
#pragma once
#include <type_traits>

#include "functions.h"

// In the order of `Kind` in chains/operators.py.
enum Kind : long { kNone, kRelu, kClamp, kLeaky, kSilu, kHardswish, kGelu, kGeluTanh };

struct Activation {
  long kind = kNone;
  float first = 0, second = 0;  // A clamp's bounds, or a leak's slope.

  Activation() = default;
  // No comparison with NaN holds, so it is no bound.
  Activation(long kind, double first, double second)
      : kind(kind), first(kind == kRelu ? 0 : kind == kNone ? __builtin_nan("") : first),
        second(kind == kClamp ? second : __builtin_nan("")) {}
};

struct Activated {
  Vec value, slope;
};

template <Kind kind>
INLINE Activated activated(Vec z, Vec first, Vec second) {
  const Vec zero{}, one = splat(1.f);
  if constexpr (kind == kClamp) {
    return {at_most(at_least(z, first), second), (z <= first) | (z >= second) ? zero : one};
  } else if constexpr (kind == kLeaky) {
    const Vec slope = z > 0.f ? one : first;
    return {z * slope, slope};
  } else if constexpr (kind == kSilu) {
    const Vec gate = sigmoid(z), value = z * gate;
    return {value, gate + value * (1.f - gate)};
  } else if constexpr (kind == kHardswish) {
    const Vec gate = at_most(at_least(z * (1.f / 6) + 0.5f, zero), one);
    return {z * gate, z <= -3.f ? zero : z >= 3.f ? one : z * (1.f / 3) + 0.5f};
  } else if constexpr (kind == kGelu) {
    const Vec gate = 0.5f + 0.5f * erf(z * 0.70710678f);
    return {z * gate, gate + z * 0.39894228f * exp(-0.5f * z * z)};
  } else if constexpr (kind == kGeluTanh) {
    const Vec gate = sigmoid(z * (1.59576912f + 0.07135482f * z * z)), value = z * gate;
    return {value, gate + value * (1.f - gate) * (1.59576912f + 0.21406445f * z * z)};
  } else {
    return {z, one};
  }
}

// A flat activation stops even an infinite gradient.
INLINE Vec through(Vec slope, Vec gradient) { return slope == 0.f ? Vec{} : gradient * slope; }

// Calls body(kind), where `kind` is a type that converts to a constant.
template <class Body>
INLINE void with_kind(long kind, Body body) {
  switch (kind) {
    case kNone: return body(std::integral_constant<Kind, kNone>{});
    case kRelu:
    case kClamp: return body(std::integral_constant<Kind, kClamp>{});
    case kLeaky: return body(std::integral_constant<Kind, kLeaky>{});
    case kSilu: return body(std::integral_constant<Kind, kSilu>{});
    case kHardswish: return body(std::integral_constant<Kind, kHardswish>{});
    case kGelu: return body(std::integral_constant<Kind, kGelu>{});
    case kGeluTanh: return body(std::integral_constant<Kind, kGeluTanh>{});
  }
}
