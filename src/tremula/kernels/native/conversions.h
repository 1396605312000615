// Moves vectors between floats and the other types that memory holds.
#pragma once
#include "program.h"

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

// The compiler widens and narrows in many steps, where these processors need one or two.
#if defined(__AVX2__) && TREMULA_LANES == 8
#define TREMULA_AVX2_CONVERSIONS
using Chars16 = char __attribute__((vector_size(16)));
using Shorts8 = short __attribute__((vector_size(16)));
using Ints4 = int __attribute__((vector_size(16)));
using Longs2 = long __attribute__((vector_size(16)));
INLINE Bits widen(Halves x) { return Bits(__builtin_ia32_pmovzxwd256(Shorts8(x))); }
INLINE Bits widen(Bytes x) { return Bits(__builtin_ia32_pmovzxbd256(Chars16(Longs2{long(x), 0}))); }
INLINE Halves to_halves(Bits x) {
  Ints4 parts[2];
  std::memcpy(parts, &x, sizeof x);
  return Halves(__builtin_ia32_packusdw128(parts[0], parts[1]));
}
INLINE Bytes to_bytes(Bits x) {
  return Bytes(Longs2(__builtin_ia32_packuswb128(Shorts8(to_halves(x)), Shorts8{}))[0]);
}
#elif defined(__AVX512F__) && TREMULA_LANES == 16
#define TREMULA_AVX512_CONVERSIONS
using Chars16 = char __attribute__((vector_size(16)));
using Shorts16 = short __attribute__((vector_size(32)));
INLINE Bits widen(Halves x) { return Bits(__builtin_ia32_pmovzxwd512_mask(Shorts16(x), Ints{}, -1)); }
INLINE Bits widen(Bytes x) { return Bits(__builtin_ia32_pmovzxbd512_mask(Chars16(x), Ints{}, -1)); }
INLINE Halves to_halves(Bits x) { return Halves(__builtin_ia32_pmovdw512_mask(Ints(x), Shorts16{}, -1)); }
INLINE Bytes to_bytes(Bits x) { return Bytes(__builtin_ia32_pmovdb512_mask(Ints(x), Chars16{}, -1)); }
#else
INLINE Bits widen(Halves x) { return __builtin_convertvector(x, Bits); }
INLINE Bits widen(Bytes x) { return __builtin_convertvector(x, Bits); }
INLINE Halves to_halves(Bits x) { return __builtin_convertvector(x, Halves); }
INLINE Bytes to_bytes(Bits x) { return __builtin_convertvector(x, Bytes); }
#endif

// To the nearest, and to even on a tie.
INLINE Vec round_bfloat16(Vec x) {
  Bits nearest = (Bits(x) + 0x7FFF + (Bits(x) >> 16 & 1)) & 0xFFFF0000u;
  return Vec(x == x ? nearest : Bits{} + 0x7FC00000u);
}

#ifdef TREMULA_AVX2_CONVERSIONS
INLINE Vec from_half(Halves x) { return __builtin_ia32_vcvtph2ps256(Shorts8(x)); }
INLINE Halves to_half(Vec x) { return Halves(__builtin_ia32_vcvtps2ph256(x, 0)); }
#elif defined(TREMULA_AVX512_CONVERSIONS)
INLINE Vec from_half(Halves x) { return __builtin_ia32_vcvtph2ps512_mask(Shorts16(x), Vec{}, -1, 4); }
INLINE Halves to_half(Vec x) { return Halves(__builtin_ia32_vcvtps2ph512_mask(x, 0, Shorts16{}, -1)); }
#else
INLINE Vec from_half(Halves half) {
  Bits bits = widen(half), size = bits & 0x7FFF;
  Vec small = __builtin_convertvector(Ints(size), Vec) * 0x1p-24f;
  Bits normal = (size << 13) + (size >= 0x7C00 ? Bits{} + (224u << 23) : Bits{} + (112u << 23));
  return Vec((size < 0x400 ? Bits(small) : normal) | (bits & 0x8000) << 16);
}

INLINE Halves to_half(Vec x) {
  Vec size = abs(x);
  Bits small = Bits(size + 0.5f) - 0x3F000000u;  // The sum's last place is 2^-24.
  Bits normal = (Bits(size) - (112u << 23) + 0xFFF + (Bits(size) >> 13 & 1)) >> 13;
  Bits large = x == x ? Bits{} + 0x7C00 : Bits{} + 0x7E00;
  Bits bits = size < 0x1p-14f ? small : size < 0x1p16f ? normal : large;
  return to_halves(bits | (Bits(x) >> 16 & 0x8000));
}
#endif

// Each says what a type's elements are, and converts a vector of them.
struct Words {
  using Element = float;
  using Packed = Vec;
  INLINE Vec unpack(Vec x) { return x; }
  INLINE Vec pack(Vec x) { return x; }
};

struct BFloats {
  using Element = uint16_t;
  using Packed = Halves;
  INLINE Vec unpack(Halves x) { return Vec(widen(x) << 16); }
  INLINE Halves pack(Vec x) { return to_halves(Bits(round_bfloat16(x)) >> 16); }
};

struct HalfFloats {
  using Element = uint16_t;
  using Packed = Halves;
  INLINE Vec unpack(Halves x) { return from_half(x); }
  INLINE Halves pack(Vec x) { return to_half(x); }
};

struct Truths {
  using Element = uint8_t;
  using Packed = Bytes;
  INLINE Vec unpack(Bytes x) { return widen(x) != 0 ? splat(1.f) : Vec{}; }
  INLINE Bytes pack(Vec x) { return to_bytes(Bits(x != 0) & 1); }
};
