// The operands of an update, as every back end sees them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "formats/registry.h"
#include "stepwell/rules.h"

namespace stepwell::format {

/// Where a loop starts in the one or two arrays of a format.
struct Stream {
  std::byte* main = nullptr;
  std::byte* extra = nullptr;
};

/// The position is also the buffer's number in random draws.
enum Operand : std::uint8_t {
  kGrad,
  kWeight,
  kFirstMoment,
  kOperands = kFirstMoment + kMaxMoments
};

struct Streams {
  Stream of[kOperands];
};

/// One step of a path through strided memory.
struct Axis {
  std::int64_t size;  // At least 2, so there are fewer than 64 axes.
  std::int64_t stride;
};

/// Formats whose update is one loop. Block8<false> stands for both kinds of 8-bit moment.
template <class W, class G, class M>
struct Fused {
  using Weight = W;
  using Grad = G;
  using Moment = M;
};

STEPWELL_INLINE Id family_of(Id id) { return id == kId<Block8<true>> ? kId<Block8<false>> : id; }

/// Whether the loop of `Formats` serves the first `operands` of these formats.
template <class Formats>
bool fuses(const Id* formats, std::size_t operands) {
  for (std::size_t i = kFirstMoment; i < operands; ++i) {
    if (family_of(formats[i]) != kId<typename Formats::Moment>) return false;
  }
  return formats[kWeight] == kId<typename Formats::Weight> &&
         formats[kGrad] == kId<typename Formats::Grad>;
}

template <class Rule, class Family, std::size_t kIndex>
consteval auto find_moment_format() {
  if constexpr (kIndex >= Rule::kState.size()) {
    return std::type_identity<void>{};
  } else if constexpr (Scaled<Family>) {
    return std::type_identity<Block8<Rule::kState[kIndex].values == detail::Range::non_negative>>{};
  } else {
    return std::type_identity<Family>{};
  }
}

/// The format of one of a rule's moments in a fused loop, or void where it has no such moment.
template <class Rule, class Family, std::size_t kIndex>
using MomentFormat = typename decltype(find_moment_format<Rule, Family, kIndex>())::type;

}  // namespace stepwell::format
