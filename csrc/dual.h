// Dual numbers, and the few functions that Adam needs on both plain and dual numbers.
#pragma once

#include "launch.h"

namespace diffadam {

#ifdef __CUDACC__
DIFFADAM_INLINE float square_root(float x) { return sqrtf(x); }
DIFFADAM_INLINE double square_root(double x) { return sqrt(x); }
#else
DIFFADAM_INLINE float square_root(float x) { return __builtin_sqrtf(x); }
DIFFADAM_INLINE double square_root(double x) { return __builtin_sqrt(x); }
#endif

template <class T>
DIFFADAM_INLINE T choose(bool condition, T yes, T no) {
  return condition ? yes : no;
}

template <class T>
DIFFADAM_INLINE T reciprocal(T x) {
  return 1 / x;
}

template <class T>
DIFFADAM_INLINE T divide_or_zero(T x, T divisor) {
  return choose(divisor == 0, T(0), x / divisor);
}

template <class T>
struct Dual {
  T value, tangent;

  DIFFADAM_INLINE Dual operator+(T b) const { return {value + b, tangent}; }
  DIFFADAM_INLINE Dual operator*(T b) const { return {value * b, tangent * b}; }
  DIFFADAM_INLINE Dual operator+(Dual b) const { return {value + b.value, tangent + b.tangent}; }
  DIFFADAM_INLINE Dual operator-(Dual b) const { return {value - b.value, tangent - b.tangent}; }
  DIFFADAM_INLINE Dual operator*(Dual b) const {
    return {value * b.value, tangent * b.value + value * b.tangent};
  }
  DIFFADAM_INLINE Dual operator/(Dual b) const { return *this * reciprocal(b); }
};

template <class T>
DIFFADAM_INLINE Dual<T> choose(bool condition, Dual<T> yes, Dual<T> no) {
  return {choose(condition, yes.value, no.value), choose(condition, yes.tangent, no.tangent)};
}

template <class T>
DIFFADAM_INLINE Dual<T> reciprocal(Dual<T> x) {
  const T inverse = 1 / x.value;
  return {inverse, -x.tangent * inverse * inverse};
}

template <class T>
DIFFADAM_INLINE Dual<T> divide_or_zero(Dual<T> x, Dual<T> divisor) {
  const T inverse = divide_or_zero(T(1), divisor.value);
  const T quotient = x.value * inverse;
  return {quotient, (x.tangent - quotient * divisor.tangent) * inverse};
}

template <class T>
DIFFADAM_INLINE Dual<T> square_root(Dual<T> x) {
  const T root = square_root(x.value);
  return {root, x.tangent / 2 * divide_or_zero(T(1), root)};
}

}  // namespace diffadam
