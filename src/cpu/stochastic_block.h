// Blocks in Order::even_odd: the formats that round stochastically, and those that meet them in a
// loop. That order suits 16-bit data, where elements 2n and 2n + 1 lie in one 32-bit lane:
//
// - A shift or a mask separates the two, and no element has to move to another lane.
// - One random draw serves that lane of both vectors.
// - A segment is one vector of Shorts, in which 8-bit codes take half as many instructions.
#pragma once

#include "base/bytes.h"
#include "cpu/block.h"
#include "cpu/shorts.h"

namespace stepwell::cpu::STEPWELL_ISA {

/// The random bits of one segment of the block that starts at `first`. Formats that round to
/// nearest ignore them, and the compiler then drops this work.
STEPWELL_INLINE Words noise_at(Draws draws, std::int64_t first, int segment) {
  if (draws.pairs) [[unlikely]] {
    const std::uint32_t* const own = draws.pairs + ((draws.first + first) >> 1);
    const auto pairs = base::read_as<Words::Raw>(own + std::ptrdiff_t{segment} * Words::kLanes);
    return format::pair_noise(draws.key, 0, Words::of(pairs));
  }
  const Words pairs = Words::lane_numbers() + segment * Words::kLanes;
  return format::pair_noise(draws.key, draws.first + first, pairs);
}

/// The floats of a segment of 16-bit numbers.
template <class Format>
STEPWELL_INLINE Segment<float> decode_pairs(Words pairs) {
  if constexpr (std::is_base_of_v<format::Nearest<format::Bf16>, Format>) {
    return {from_bits(pairs << 16), from_bits(pairs & 0xffff0000u)};
  } else {
#ifdef __F16C__
    Segment<float> values;
    widen_fp16_pairs(pairs, values.left, values.right);
    return values;
#else
    return {Format::decode(pairs & 0xffffu, Words(0)), Format::decode(pairs >> 16, Words(0))};
#endif
  }
}

/// A block of 16-bit numbers.
template <class Format>
  requires(sizeof(typename Format::Stored) == 2 && std::is_void_v<typename Format::Extra>)
class Block<Format, float, Order::even_odd> {
 public:
  STEPWELL_INLINE Block(Stream stream, std::int64_t first) : halves_(stream.main + first * 2) {}

  STEPWELL_INLINE Segment<float> get(int segment) const {
    return decode_pairs<Format>(Words::of(base::read_as<Words::Raw>(address(segment))));
  }

  STEPWELL_INLINE void put(int segment, Segment<float> values, Words draws) {
    const Words for_even = format::share_of_pair<Format>(draws, false);
    const Words for_odd = format::share_of_pair<Format>(draws, true);
#ifdef __F16C__
    if constexpr (std::is_same_v<Format, format::Stochastic<format::Fp16>>) {
      return store_fp16_pairs(format::Fp16::on_grid(values.left, for_even),
                              format::Fp16::on_grid(values.right, for_odd), address(segment));
    }
#endif
    const auto even = Format::encode(values.left, for_even);
    const auto odd = Format::encode(values.right, for_odd);
    base::write_as(address(segment), (even.main | odd.main << 16).raw);
  }

 private:
  STEPWELL_INLINE std::byte* address(int segment) const {
    return halves_ + std::ptrdiff_t{segment} * kVectorBytes;
  }

  std::byte* halves_;
};

/// An 8-bit block. Its codes depend on its largest value, so only finish() can write them.
template <format::Scaled Format>
class Block<Format, float, Order::even_odd> {
 public:
  STEPWELL_INLINE Block(Stream stream, std::int64_t first)
      : codes_(stream.main + first),
        scale_(stream.extra + static_cast<std::uint64_t>(first) / kBlock * sizeof(Scale)),
        stored_floor_(Format::floor_of(old_top())) {}

  STEPWELL_INLINE Segment<float> get(int segment) const {
    const Shorts codes = load_bytes<typename Format::Stored>(address(segment));
    const Shorts halves = Format::decode(codes, stored_floor_);
    return decode_pairs<format::Nearest<format::Bf16>>(Words::of(halves.raw));
  }

  STEPWELL_INLINE void put(int segment, Segment<float> values, Words draws) {
    const Words even = Format::dither(values.left, format::share_of_pair<Format>(draws, false));
    const Words odd = Format::dither(values.right, format::share_of_pair<Format>(draws, true));
    dithered_[segment] = interleave_high_halves(even, odd);
  }

  /// After the last put(). Returns whether cut() may have anything to do.
  STEPWELL_INLINE bool find_top() {
    top_ = Shorts(0);
#pragma GCC unroll 8
    for (const Shorts dithered : dithered_) top_ = larger(top_, Format::grid_point(dithered));
    top_ = spread_largest(top_);
    return Format::may_cut(top_.raw[0], old_top(), false);
  }

  /// See Block8::top_of().
  STEPWELL_INLINE void cut(bool& has_cut) {
    top_ = Shorts(static_cast<std::uint16_t>(Format::top_of(peaks(), old_top(), has_cut)));
#pragma GCC unroll 8
    for (Shorts& dithered : dithered_) dithered = Format::cut_to(dithered, top_);
  }

  STEPWELL_INLINE void finish() {
    base::write_as(scale_, Scale{top_.raw[0]} << Format::kDroppedBits);
    const Shorts floor = Format::floor_of(top_);
#pragma GCC unroll 4
    for (int s = 0; s < kSegments<float>; s += 2) {
      store_bytes(Format::encode(dithered_[s], floor), Format::encode(dithered_[s + 1], floor),
                  address(s));
    }
  }

 private:
  using Scale = typename Format::Scale;

  STEPWELL_INLINE Scale old_top() const {
    return base::read_as<Scale>(scale_) >> Format::kDroppedBits;
  }

  /// Every block's first step needs these.
  STEPWELL_INLINE format::Peaks peaks() const {
    format::PeaksOf<Shorts> all;
#pragma GCC unroll 8
    for (const Shorts dithered : dithered_) all.add({Format::grid_point(dithered)});
    for (unsigned distance = Shorts::kLanes / 2; distance > 0; distance /= 2) {
      all.add({swap_lanes(all.top, distance), swap_lanes(all.second, distance)});
    }
    return {all.top.raw[0], all.second.raw[0]};
  }

  STEPWELL_INLINE std::byte* address(int segment) const {
    return codes_ + std::ptrdiff_t{segment} * Shorts::kLanes;
  }

  std::byte* codes_;
  std::byte* scale_;
  Shorts stored_floor_;
  Shorts top_;
  Shorts dithered_[kSegments<float>];
};

/// A block with fp32 in it, on its way to or from a format above. Its elements do change lanes.
template <class Format>
  requires(std::is_same_v<Format, format::F32> ||
           std::is_same_v<typename Format::Extra, std::uint32_t>)
class Block<Format, float, Order::even_odd> {
 public:
  STEPWELL_INLINE Block(Stream stream, std::int64_t first) : in_memory_order_(stream, first) {}

  STEPWELL_INLINE Segment<float> get(int segment) const {
    const auto [low, high] = in_memory_order_.get(segment);
#if defined(__AVX2__) && !defined(__AVX512F__)  // GCC would take twice as many instructions.
    const auto in_order = [](__m256 x) __attribute__((always_inline)) {
      return Floats::of(_mm256_permute4x64_pd(_mm256_castps_pd(x), 0xd8));
    };
    return {in_order(_mm256_shuffle_ps(low.raw, high.raw, 0x88)),
            in_order(_mm256_shuffle_ps(low.raw, high.raw, 0xdd))};
#else
    const Words evens = Words::lane_numbers() * 2;
    return {shuffle(low, high, evens), shuffle(low, high, evens + 1)};
#endif
  }

  STEPWELL_INLINE void put(int segment, Segment<float> values, Words draws) {
    const auto [even, odd] = values;
    const Words lanes = Words::lane_numbers();
    const Words in_turn = (lanes >> 1) + (lanes & 1) * Words::kLanes;
    in_memory_order_.put(
        segment, {shuffle(even, odd, in_turn), shuffle(even, odd, in_turn + Words::kLanes / 2)},
        draws);
  }

 private:
  Block<Format, float> in_memory_order_;
};

}  // namespace stepwell::cpu::STEPWELL_ISA
