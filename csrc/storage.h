// The types that parameters are stored in, and their conversions to and from the arithmetic type.
// The CPU conversions have no branches, so that loops over them vectorise.
#pragma once

#include "dual.h"

namespace diffadam {

struct Float16 {
  unsigned short bits;
};
struct BFloat16 {
  unsigned short bits;
};

template <class S>
struct Arithmetic {
  using type = float;
};
template <>
struct Arithmetic<double> {
  using type = double;
};

template <class To, class From>
DIFFADAM_INLINE To reinterpret(From from) {
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

DIFFADAM_INLINE float widen(float x) { return x; }
DIFFADAM_INLINE double widen(double x) { return x; }
DIFFADAM_INLINE void narrow(float x, float& to) { to = x; }
DIFFADAM_INLINE void narrow(double x, double& to) { to = x; }

DIFFADAM_INLINE float widen(BFloat16 x) { return reinterpret<float>(unsigned(x.bits) << 16); }

DIFFADAM_INLINE void narrow(float x, BFloat16& to) {
  const unsigned bits = reinterpret<unsigned>(x);
  const unsigned nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  to.bits = choose(x == x, nearest_even, 0x7fc0u);
}

DIFFADAM_INLINE float widen(Float16 x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
#else
  const int magnitude = x.bits & 0x7fff;
  const int rebias = choose(magnitude >= 0x7c00, 255 - 31, 127 - 15) << 23;
  const int subnormal = reinterpret<int>(float(magnitude) * (1.0f / (1 << 24)));
  const unsigned bits = choose(magnitude < 0x400, subnormal, (magnitude << 13) + rebias);
  return reinterpret<float>(bits | (unsigned(x.bits & 0x8000) << 16));
#endif
}

DIFFADAM_INLINE void narrow(float x, Float16& to) {
#ifdef __CUDA_ARCH__
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(x));
#else
  const unsigned bits = reinterpret<unsigned>(x);
  const int magnitude = bits & 0x7fffffff;
  // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
  const int subnormal = reinterpret<int>(reinterpret<float>(magnitude) + 0.5f) - (126 << 23);
  const int normal = (magnitude - ((127 - 15) << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const int finite = choose(magnitude < ((127 - 14) << 23), subnormal, normal);
  const int infinite = choose(magnitude > 0x7f800000, 0x7e00, 0x7c00);
  to.bits = choose(magnitude < ((127 + 16) << 23), finite, infinite) | ((bits >> 16) & 0x8000);
#endif
}

}  // namespace diffadam
