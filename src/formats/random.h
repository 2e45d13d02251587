// The random bits of stochastic rounding. They depend only on the seed, tensor, step, element and
// buffer, and so not on threads or devices. They are made in stages, so that the costly ones run
// least often:
//
//   draw_key()       for each tensor
//   pair_noise()     for each pair of elements, 2n and 2n + 1
//   draw()           for each buffer of a pair
//   share_of_pair()  for each element
//
// The rows of a table do not pair their elements: they call element_noise(), and then draw().
#pragma once

#include "lane/lane.h"

namespace stepwell::format {

/// The finalizer of SplitMix64.
STEPWELL_INLINE std::uint64_t mix(std::uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
  x = (x ^ x >> 27) * 0x94d049bb133111ebu;
  return x ^ x >> 31;
}

/// The random key of one tensor in one step.
STEPWELL_INLINE std::uint32_t draw_key(std::uint64_t seed, std::uint64_t tensor,
                                       std::uint64_t step) {
  constexpr std::uint64_t kGolden = 0x9e3779b97f4a7c15u;
  return static_cast<std::uint32_t>(mix(mix(mix(seed + kGolden) + tensor) + step) >> 32);
}

/// The random bits that all buffers share, for elements `first + lane_numbers` of a tensor.
///
/// For a given element this is a bijection of the key, so the result is exactly as uniform, and as
/// independent of other steps, as the key. That is why such a cheap hash is enough.
template <class U>
STEPWELL_INLINE U element_noise(std::uint32_t key, std::int64_t first, U lane_numbers) {
  constexpr std::uint32_t kGolden = 0x9e3779b1u;
  const U x = lane_numbers * kGolden + (static_cast<std::uint32_t>(first) * kGolden + key);
  return x ^ x >> 15;
}

/// As element_noise(), for the pairs `pair_numbers` counted from element `first`, which is even.
template <class U>
STEPWELL_INLINE U pair_noise(std::uint32_t key, std::int64_t first, U pair_numbers) {
  return element_noise(key, first >> 1, pair_numbers);
}

/// The draw for one buffer, such as the weight or a moment. Buffers 0 to 7 take successive outputs
/// of a multiplicative generator.
template <class U>
STEPWELL_INLINE U draw(U noise, int buffer) {
  constexpr std::uint32_t kMultiplier = 0x93d765ddu;
  constexpr std::uint32_t kSquare = kMultiplier * kMultiplier, kFourth = kSquare * kSquare;
  // kMultiplier to the power of buffer + 1. nvcc does not fold a loop that computes it.
  return noise * (kMultiplier * (buffer & 1 ? kMultiplier : 1) * (buffer & 2 ? kSquare : 1) *
                  (buffer & 4 ? kFourth : 1));
}

/// Whether a format rounds stochastically. It reads only the highest kDroppedBits of a draw.
template <class Format>
concept Randomized = requires { Format::kDroppedBits; };

/// One element's share of its pair's draw: the high bits for the odd element, and the low bits for
/// the even one. Each share is uniform, so rounding has no bias. Shares of more than 16 bits
/// overlap, but only in the bits that matter least to the odd element.
template <Randomized Format, class U>
STEPWELL_INLINE U share_of_pair(U draw, bool is_odd) {
  // A product's very lowest bits are correlated between elements, so no share is below 16 bits.
  constexpr std::uint32_t kBits = Format::kDroppedBits < 16 ? 16 : Format::kDroppedBits;
  return is_odd ? draw : draw << (32 - kBits);
}

}  // namespace stepwell::format
