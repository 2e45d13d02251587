// A block of bf16 weights with split masters. Both halves are read and written as Shorts, in which
// their checks and their checksum take half as many instructions.
#pragma once

#include "cpu/block.h"
#include "cpu/shorts.h"

namespace stepwell::cpu::STEPWELL_ISA {

/// Split::checksum_term() of each pair of lanes, added up two by two.
STEPWELL_INLINE Words checksum_terms(Shorts weights, Shorts remainders) {
  return add_products(weights, remainders | 1u);
}

STEPWELL_INLINE std::uint32_t sum_of_lanes(Words x) {
  Words all[] = {x};
  return sum_in_halves(all);
}

STEPWELL_INLINE Shorts load_shorts(const std::byte* array, std::int64_t index) {
  return Shorts::of(base::read_as<Shorts::Raw>(array + 2 * index));
}

template <Order order>
class Block<format::Split, float, order> {
 public:
  STEPWELL_INLINE Block(Stream stream, std::int64_t first) : stream_(stream), first_(first) {}

  STEPWELL_INLINE Segment<float> get(int segment) const {
    const Shorts main = load_shorts(stream_.main, index_of(segment));
    const Shorts low = format::Split::usable(main, load_shorts(stream_.extra, index_of(segment)));
    const Shorts high = main - (low >> 15);  // A negative remainder borrows.
    if constexpr (order == Order::memory) {
      return {from_bits(join_halves<0>(high, low)), from_bits(join_halves<1>(high, low))};
    } else {
      const Words highs = Words::of(high.raw), lows = Words::of(low.raw);
      return {from_bits(highs << 16 | (lows & 0xffffu)),
              from_bits((highs & 0xffff0000u) | lows >> 16)};
    }
  }

  STEPWELL_INLINE void put(int segment, Segment<float> values, Words /*draws*/) {
    const auto left = format::Split::encode(values.left, Words(0));
    const auto right = format::Split::encode(values.right, Words(0));
    const Shorts main = narrow(left.main, right.main);
    const Shorts extra = narrow(left.extra, right.extra);
    base::write_as(stream_.main + 2 * index_of(segment), main.raw);
    base::write_as(stream_.extra + 2 * index_of(segment), extra.raw);
    checksum_ = checksum_ + checksum_terms(main, extra);
  }

  /// The terms of what has been put.
  STEPWELL_INLINE Words checksum() const { return checksum_; }

 private:
  STEPWELL_INLINE std::int64_t index_of(int segment) const {
    return first_ + std::int64_t{segment} * Shorts::kLanes;
  }

  STEPWELL_INLINE static Shorts narrow(Words left, Words right) {
    if constexpr (order == Order::memory) return narrow_both(left & 0xffffu, right & 0xffffu);
    return Shorts::of(((left & 0xffffu) | right << 16).raw);
  }

  Stream stream_;
  std::int64_t first_;
  Words checksum_ = Words(0);
};

}  // namespace stepwell::cpu::STEPWELL_ISA
