// Loads and stores of one block, two vectors at a time. No address need be aligned. The formats
// that round stochastically are in cpu/stochastic_block.h.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd.h"
#include "formats/random.h"

namespace stepwell::cpu::STEPWELL_ISA {

inline constexpr int kCacheLine = 64;

template <class T>
using BitsOf = decltype(to_bits(Simd<T>{}));

template <class Stored, class Bits>
STEPWELL_INLINE Bits load(const std::byte* array, std::int64_t index) {
  const std::byte* from = array + index * std::int64_t{sizeof(Stored)};
  if constexpr (sizeof(Stored) >= 4) {
    Bits bits;
    __builtin_memcpy(&bits.raw, from, sizeof bits.raw);
    return bits;
  } else {
    Narrow<Stored> packed;
    __builtin_memcpy(&packed, from, sizeof packed);
    return widen<Stored>(packed);
  }
}

template <class Stored, class Bits>
STEPWELL_INLINE void store(Bits bits, std::byte* array, std::int64_t index) {
  std::byte* to = array + index * std::int64_t{sizeof(Stored)};
  if constexpr (sizeof(Stored) >= 4) {
    __builtin_memcpy(to, &bits.raw, sizeof bits.raw);
  } else {
    const Narrow<Stored> packed = narrow<Stored>(bits);
    __builtin_memcpy(to, &packed, sizeof packed);
  }
}

/// It computes with integers, as the address may lie outside any array, where a pointer may not.
template <int kBytes, int kCount>
STEPWELL_INLINE void prefetch_array(const std::byte* array, std::int64_t first) {
  const auto address = reinterpret_cast<std::uintptr_t>(array) + std::uintptr_t(first * kBytes);
#pragma GCC unroll 8
  for (int offset = 0; offset < kCount * kBytes; offset += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + offset));
  }
}

template <class Format, int kCount = kBlock>
STEPWELL_INLINE void prefetch_block(Stream stream, std::int64_t first) {
  prefetch_array<format::kSizesOf<Format>.main, kCount>(stream.main, first);
  prefetch_array<format::kSizesOf<Format>.extra, kCount>(stream.extra, first);
}

/// The formats in which weights that compute in float are trained, and those of their gradients.
using TrainedFloats = TypeList<format::Stochastic<format::Bf16>, format::Split, format::F32,
                               format::Stochastic<format::Fp16>, format::Tracked<format::Fp16>>;
using FloatGradients =
    TypeList<format::Nearest<format::Bf16>, format::F32, format::Nearest<format::Fp16>>;

/// Calls `visit.template operator()<Format>()` for the one that has this id, or else for the last.
template <class First, class... Rest, class Visit>
STEPWELL_INLINE void with_format(TypeList<First, Rest...>, [[maybe_unused]] format::Id id,
                                 const Visit& visit) {
  if constexpr (sizeof...(Rest) > 0) {
    if (id != format::kId<First>) return with_format(TypeList<Rest...>{}, id, visit);
  }
  visit.template operator()<First>();
}

/// A run of adjacent elements that fills two vectors.
template <class T>
struct Segment {
  static constexpr int kSize = 2 * Simd<T>::kLanes;

  Simd<T> left, right;
};

/// The number of segments in a block.
template <class T>
inline constexpr int kSegments = kBlock / Segment<T>::kSize;

/// How a segment's elements are divided between its vectors. Rules treat all elements alike, so
/// either will do, provided that all the blocks in one loop have the same.
enum class Order : std::uint8_t {
  memory,   // The first half is on the left, and the second on the right.
  even_odd  // The even elements are on the left, and the odd ones on the right.
};

/// The order in which a format is written.
template <class Format>
inline constexpr Order kOrder = format::Randomized<Format> ? Order::even_odd : Order::memory;

/// The block that starts at element `first`. To write it, call put() for each of its segments, and
/// for 8 bits then find_top() and finish(). `draws` has a random draw for each pair of the
/// segment's elements.
template <class Format, class T, Order order = kOrder<Format>>
class Block {
  static_assert(order == Order::memory && !format::Randomized<Format>);

 public:
  STEPWELL_INLINE Block(Stream stream, std::int64_t first) : stream_(stream), first_(first) {}

  STEPWELL_INLINE Segment<T> get(int segment) const {
    return {get_vector(2 * segment), get_vector(2 * segment + 1)};
  }

  STEPWELL_INLINE void put(int segment, Segment<T> values, Words /*draws*/) {
    put_vector(2 * segment, values.left);
    put_vector(2 * segment + 1, values.right);
  }

 private:
  using Bits = BitsOf<T>;
  using Extra = typename Format::Extra;

  STEPWELL_INLINE Simd<T> get_vector(int vector) const {
    const std::int64_t index = first_ + std::int64_t{vector} * Bits::kLanes;
    Bits extra(0);
    if constexpr (!std::is_void_v<Extra>) extra = load<Extra, Bits>(stream_.extra, index);
    return Format::decode(load<typename Format::Stored, Bits>(stream_.main, index), extra);
  }

  STEPWELL_INLINE void put_vector(int vector, Simd<T> values) {
    const std::int64_t index = first_ + std::int64_t{vector} * Bits::kLanes;
    const auto encoded = Format::encode(values, Bits(0));
    store<typename Format::Stored>(encoded.main, stream_.main, index);
    if constexpr (!std::is_void_v<Extra>) store<Extra>(encoded.extra, stream_.extra, index);
  }

  Stream stream_;
  std::int64_t first_;
};

}  // namespace stepwell::cpu::STEPWELL_ISA
