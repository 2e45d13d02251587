// Conversions between float and the two 16-bit floats. Each type has widen(), which is exact;
// nearest(), which rounds ties to even; and stochastic(), which rounds by 32 random bits.
// F is a lane of float. U is a lane of uint32 that holds the 16 bits in its low half.
#pragma once

#include "lane/lane.h"

namespace stepwell::format {

using namespace lane;

inline constexpr std::uint32_t kSignBit = 0x80000000u;

/// bfloat16: the high half of a float.
struct Bf16 {
  static constexpr std::uint32_t kDroppedBits = 16;

  template <class U>
  STEPWELL_INLINE static auto widen(U bits) {
    return from_bits(bits << 16);
  }

  /// Adds `bias` to the magnitude, so that cutting off the low bits then rounds it. Every NaN
  /// becomes the same one, since the carry could run through its payload into the sign.
  template <class F, class U>
  STEPWELL_INLINE static U biased(F x, U bias) {
    return if_equal(x, x, to_bits(x) + bias, U(0x7fc00000u));
  }

  template <class F>
  STEPWELL_INLINE static auto nearest(F x) {
    return biased(x, (to_bits(x) >> 16 & 1u) + 0x7fffu) >> 16;
  }

  template <class F, class U>
  STEPWELL_INLINE static U stochastic(F x, U draw) {
    return biased(x, draw >> (32 - kDroppedBits)) >> 16;
  }
};

/// IEEE half precision. It uses the conversion instructions of a lane type that has them.
struct Fp16 {
  static constexpr std::uint32_t kDroppedBits = 13;
  static constexpr std::uint32_t kRebias = (127u - 15u) << 23;
  static constexpr float kSmallestNormal = 0x1p-14f;

  template <class U>
  STEPWELL_INLINE static auto widen(U bits) {
    if constexpr (requires { widen_fp16_in_hardware(bits); }) {
      return widen_fp16_in_hardware(bits);
    } else {
      const U magnitude = bits & 0x7fffu;
      const U normal = (magnitude << kDroppedBits) + kRebias;
      // The last bit of the float 0.5 is worth 2^-24, as is that of an fp16 subnormal.
      const U subnormal = to_bits(from_bits(magnitude | to_bits(0.5f)) - 0.5f);
      const U finite = if_less(magnitude, U(0x0400u), subnormal, normal);
      return from_bits(if_less(magnitude, U(0x7c00u), finite, normal + kRebias) |
                       (bits << 16 & kSignBit));
    }
  }

  template <class F>
  STEPWELL_INLINE static auto nearest(F x) {
    if constexpr (requires { round_fp16_in_hardware(x); }) {
      return round_fp16_in_hardware(x);
    } else {
      using U = decltype(to_bits(x));
      const U bits = to_bits(x) & ~kSignBit;
      const F magnitude = from_bits(bits);
      const U normal = (bits - kRebias + 0xfffu + (bits >> kDroppedBits & 1u)) >> kDroppedBits;
      const U subnormal = to_bits(magnitude + 0.5f) - to_bits(0.5f);
      const U number =
          if_less(magnitude, F(kSmallestNormal), subnormal, smaller(normal, U(0x7c00u)));
      return if_equal(x, x, number, U(0x7e00u)) | (to_bits(x) >> 16 & 0x8000u);
    }
  }

  /// Rounds stochastically, to a float that an fp16 holds exactly unless it overflows. A subnormal
  /// result is first shifted up by the smallest normal number. The fp16 values there have the same
  /// spacing as subnormals, so one way of rounding serves both.
  template <class F, class U>
  STEPWELL_INLINE static F on_grid(F x, U draw) {
    const F magnitude = from_bits(to_bits(x) & ~kSignBit);
    const F lift = if_less(magnitude, F(kSmallestNormal), F(kSmallestNormal), F(0));
    // Every NaN becomes the same one, since the carry could run through its payload.
    const U lifted = smaller(to_bits(magnitude + lift), U(0x7fc00000u));
    const U dithered = lifted + (draw >> (32 - kDroppedBits));
    const F rounded = from_bits(dithered >> kDroppedBits << kDroppedBits) - lift;
    return from_bits(to_bits(rounded) | (to_bits(x) & kSignBit));
  }

  template <class F, class U>
  STEPWELL_INLINE static U stochastic(F x, U draw) {
    return nearest(on_grid(x, draw));
  }
};

}  // namespace stepwell::format
