// The operations that rules and formats may use, besides the arithmetic operators.
//
// A lane is the type that such code is a template over: one number, or a SIMD vector of them. This
// file has the operations for one number. cpu/simd.h has the same names for vectors, where
// argument-dependent lookup finds them. Each is exact or correctly rounded, which is why every lane
// type gives the same bits.
#pragma once

#include <bit>
#include <cmath>
#include <concepts>
#include <cstdint>

#include "base/inline.h"

namespace stepwell::lane {

template <class T>
concept Number = std::floating_point<T> || std::unsigned_integral<T>;

/// Reinterpret a float as its bits, and back.
STEPWELL_INLINE std::uint32_t to_bits(float x) { return __builtin_bit_cast(std::uint32_t, x); }
STEPWELL_INLINE std::uint64_t to_bits(double x) { return __builtin_bit_cast(std::uint64_t, x); }
STEPWELL_INLINE float from_bits(std::uint32_t x) { return __builtin_bit_cast(float, x); }
STEPWELL_INLINE double from_bits(std::uint64_t x) { return __builtin_bit_cast(double, x); }

/// The square root.
template <std::floating_point T>
STEPWELL_INLINE T root(T x) {
  return std::sqrt(x);
}

/// if_less and if_equal stand in for `if`, since the elements of a vector cannot branch apart.
template <Number T, Number U>
STEPWELL_INLINE U if_less(T a, T b, U yes, U no) {
  return a < b ? yes : no;
}

template <Number T, Number U>
STEPWELL_INLINE U if_equal(T a, T b, U yes, U no) {
  return a == b ? yes : no;
}

/// `x` where `bits` has any bit of `mask`, and zero elsewhere. The mask's top bit must be clear.
template <std::unsigned_integral T>
STEPWELL_INLINE T zero_unless_any(T bits, T mask, T x) {
  return (bits & mask) != 0 ? x : 0;
}

/// smaller and larger return `b` if either argument is NaN, as x86's instructions do.
template <Number T>
STEPWELL_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <Number T>
STEPWELL_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

/// a - b, or zero if that would be negative.
template <std::unsigned_integral T>
STEPWELL_INLINE T saturating_sub(T a, T b) {
  return larger(a, b) - b;
}

/// Turns a subnormal number into zero. Arithmetic on subnormals is slow on many processors, and a
/// decaying moment would otherwise stay among them for many steps.
template <class L>
STEPWELL_INLINE L flush_subnormal(L x) {
  const auto exponent_mask = to_bits(L(INFINITY));
  return from_bits(zero_unless_any(to_bits(x), exponent_mask, to_bits(x)));
}

#ifdef __CUDA_ARCH__
/// A GPU's own conversions. As with its arithmetic, every NaN comes out as the same one.
STEPWELL_INLINE float widen_fp16_in_hardware(std::uint32_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(static_cast<std::uint16_t>(bits)));
  return x;
}

STEPWELL_INLINE std::uint32_t round_fp16_in_hardware(float x) {
  std::uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif

}  // namespace stepwell::lane
