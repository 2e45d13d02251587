// The format of 8-bit moments: a one-byte code for each element, and a scale for each block.
//
// Every value lies on one fixed grid: the floats with three mantissa bits, eight between one power
// of two and the next. A grid point is numbered by the top bits of its float. A block's scale is
// its largest magnitude, and its window is the run of grid points that ends there. A code is a
// position in that window, or 0 for zero.
//
// Because the grid does not depend on the scale, coding needs only integer arithmetic, a value that
// has not changed is not rounded again when the scale moves, and stochastic rounding has no bias.
//
// One huge, infinite or NaN element would lift the window above all the others, and stop them for
// thousands of steps or for good. So a step cuts such an element down; see Block8::top_of().
#pragma once

#include <type_traits>

#include "formats/half.h"

namespace stepwell::format {

/// The number of elements that share a scale. Every loop works on blocks of this size.
inline constexpr std::int64_t kBlock = 64;

/// The largest grid point of some elements, and the largest finite one of the others.
template <class H>
struct PeaksOf {
  static constexpr std::uint32_t kInfinity = 0x7f8;

  H top = 0, second = 0;

  STEPWELL_INLINE void add(PeaksOf other) {
    const H lower = smaller(top, other.top);
    const H if_finite = zero_unless_any(saturating_sub(H(kInfinity), lower), H(0xffff), lower);
    second = larger(larger(second, other.second), if_finite);
    top = larger(top, other.top);
  }
};
using Peaks = PeaksOf<std::uint32_t>;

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

  static constexpr bool kIsSigned = !kNonNegative;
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

  /// Whether top_of() needs more than the largest grid point. In a usual step it does not.
  STEPWELL_INLINE static bool may_cut(std::uint32_t top, std::uint32_t old_top, bool has_cut) {
    return kNonNegative ? top > smaller(old_top + kHeadroom, kHuge) : has_cut || top > kHuge;
  }

  /// Where a block's window ends after a step: at its largest element, unless that stands far above
  /// all the others. It then ends kHeadroom above the second largest, and the element is cut to
  /// that.
  ///
  /// - A non-negative moment is cut if it is huge, or has also leapt above the block's old top.
  ///   So an element that is large for good still gets its place within a few steps.
  /// - A signed moment decays fast, so an element that stands alone is nothing unusual. It is cut
  ///   if it is huge, or else its quotient with a moment that has been cut would explode.
  ///
  /// `has_cut` starts as false, and passes through the block's moments, non-negative ones first.
  STEPWELL_INLINE static std::uint32_t top_of(Peaks peaks, std::uint32_t old_top, bool& has_cut) {
    const std::uint32_t top = peaks.top, second = peaks.second;
    if (!may_cut(top, old_top, has_cut)) return top;
    const bool stands_out = second != 0 && (kNonNegative || top > second + kHeadroom * 3 / 2);
    if (!stands_out && (kNonNegative || !has_cut)) return top;
    const std::uint32_t ceiling = larger(second + kHeadroom, kHarmless);
    if (kNonNegative && ceiling < top) has_cut = true;
    return smaller(top, ceiling);
  }

  template <class H>
  STEPWELL_INLINE static H cut_to(H dithered, H top) {
    return (dithered & 0x8000u) | smaller(dithered & 0x7fffu, top << kSpareBits);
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

  // In grid points. A non-negative moment is a square, so its powers of two count double.
  static constexpr std::uint32_t kOne = 127 * 8, kDoubling = kNonNegative ? 16 : 8;
  static constexpr std::uint32_t kHeadroom = 8 * kDoubling;  // Half a window.
  static constexpr std::uint32_t kHuge = kOne + 10 * kDoubling;
  /// The window below this reaches down to the usual eps, so no cut need go lower.
  static constexpr std::uint32_t kHarmless = kOne - 10 * kDoubling;
};

/// Whether a format keeps a scale for each block.
template <class Format>
concept Scaled = requires { typename Format::Scale; };

}  // namespace stepwell::format
