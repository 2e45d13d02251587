// The format of 8-bit moments: a one-byte code for each element, and a scale for each block.
//
// Every value lies on one fixed grid: the floats with three mantissa bits, eight between one power
// of two and the next. A grid point is numbered by the top bits of its float. A block's scale is
// its largest magnitude, and its window is the run of grid points that ends there. A code is a
// position in that window, or 0 for zero.
//
// Because the grid does not depend on the scale, coding needs only integer arithmetic, a value that
// has not changed is not rounded again when the scale moves, and stochastic rounding has no bias.
#pragma once

#include <type_traits>

#include "formats/half.h"

namespace stepwell::format {

/// The number of elements that share a scale. Every loop works on blocks of this size.
inline constexpr std::int64_t kBlock = 64;

/// A signed moment has a sign bit and a window of 127 magnitudes; smaller values become zero.
/// A non-negative moment has a window of 255. Rules divide by it, so a smaller value that is not
/// zero is raised to the lowest magnitude in the window.
///
/// Every value on the grid is a bfloat16. So only dither() needs all the bits of a float, and the
/// other functions can work on vectors of 16-bit lanes, which hold twice as many elements. H is a
/// lane of unsigned integers with at least 16 bits.
template <bool kNonNegative>
struct Block8 {
  using Value = float;
  using Stored = std::conditional_t<kNonNegative, std::uint8_t, std::int8_t>;
  using Scale = std::uint32_t;  // The bits of a float.
  using Extra = void;

  static constexpr std::uint32_t kDroppedBits = 20;
  static constexpr std::uint32_t kLevels = kNonNegative ? 255 : 127;

  /// Adds random bits to the magnitude, so that cutting off the low kDroppedBits rounds it
  /// stochastically. The high half of the result is what the functions below call `dithered`.
  template <class F, class U>
  STEPWELL_INLINE static U dither(F x, U draw) {
    return Bf16::biased(x, draw >> (32 - kDroppedBits));
  }

  /// The number of the grid point that an element's magnitude is rounded to.
  template <class H>
  STEPWELL_INLINE static H grid_point(H dithered) {
    return (dithered & 0x7fffu) >> kSpareBits;
  }

  /// The grid point just below the window that ends at `top`.
  template <class H>
  STEPWELL_INLINE static H floor_of(H top) {
    return saturating_sub(top, H(kLevels));
  }

  /// An element's code, given the floor_of() its block.
  template <class H>
  STEPWELL_INLINE static H encode(H dithered, H floor) {
    const H point = grid_point(dithered), level = saturating_sub(point, floor);
    if constexpr (kNonNegative) {
      return smaller(point, larger(level, H(1)));
    } else {
      return level | (dithered >> 8 & 0x80u);
    }
  }

  /// The bfloat16 that `code` stands for in a block with this floor. A signed code must come with
  /// its sign extended, which puts the sign where a bfloat16 has it.
  template <class H>
  STEPWELL_INLINE static H decode(H code, H floor) {
    const H shifted = code << kSpareBits;
    const H sign_and_level = kNonNegative ? shifted : shifted & (0x8000u | kLevels << kSpareBits);
    return zero_unless_any(code, H(kLevels), sign_and_level + (floor << kSpareBits));
  }

 private:
  /// The low bits of a bfloat16, which are zero at a grid point.
  static constexpr std::uint32_t kSpareBits = kDroppedBits - 16;
};

/// Whether a format keeps a scale for each block.
template <class Format>
concept Scaled = requires { typename Format::Scale; };

}  // namespace stepwell::format
