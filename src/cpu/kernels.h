// The loops of one instruction set. Each covers whole blocks of contiguous memory; tails, strides
// and threads are the callers' business.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/operands.h"
#include "rules/registry.h"

namespace stepwell::cpu {

using format::kBlock;
using format::Operand;
using format::Stream;
using format::Streams;
using enum format::Operand;

/// The scalars of one tensor's step.
struct Scalars {
  double coefficients[rule::kMaxCoefficients];
  double grad_factor;
  double decay;  // See plan::Schedule.
};

/// Where a loop starts among a tensor's random draws: the tensor's key, and the first element.
struct Draws {
  std::uint32_t key;
  std::int64_t first;
  /// Null, unless the elements were gathered from all over the tensor. Then it has the number in
  /// the tensor of each pair of them, and `first` counts the gathered elements.
  const std::uint32_t* pairs = nullptr;
};

/// How far the update prefetches in each stream, in elements.
inline constexpr std::int64_t kUpdateLookahead = 512;

struct UpdateArgs {
  Streams at;
  Streams ahead;  // Prefetched in step with `at`. It may point anywhere.
  std::int64_t count;
  const Scalars* scalars;
  double grad_factor;  // On top of that in `scalars`.
  Draws draws;
  Stream average;             // Null for none.
  const format::Id* formats;  // Of kOperands operands.
};

/// Returns the sum of the terms of a split master's checksum, and 0 for other formats.
using UpdateLoop = std::uint32_t (*)(const UpdateArgs&);

/// A loop that decodes, applies one rule and encodes again, and the formats that it can do so for.
struct FusedUpdate {
  UpdateLoop loop;
  std::uint16_t formats[kOperands];  // For each operand, a bit for each format's id.
};

/// The loops of one instruction set, indexed by the ids of rules and formats.
struct Kernels {
  /// Each rule's first is for fp32 throughout. Those that a rule does not need take no formats.
  FusedUpdate update[rule::All::kSize][7];

  /// Between a format and plain values. Decoding prefetches the next `count` elements.
  /// `has_cut` is null, or has the flag of Block8::top_of() for each block.
  void (*decode[format::All::kSize])(Stream from, std::int64_t count, std::byte* values);
  void (*encode[format::All::kSize])(std::byte* values, std::int64_t count, Stream to, Draws draws,
                                     int operand, bool* has_cut);

  /// Moves the average of weights that an update loop could not work on directly.
  void (*average[format::All::kSize])(Stream weight, std::int64_t count, Stream average,
                                      double gain);

  /// Switches whole blocks of weights; see rule::Work.
  void (*switch_weights[format::All::kSize])(rule::Work work, const Streams& at, std::int64_t count,
                                             double beta1);

  /// The sum of the checksum's terms over any elements [begin, end) of a split master.
  std::uint32_t (*checksum)(Stream weight, std::int64_t begin, std::int64_t end);

  /// The sum of (x * factor)^2, in an order that depends on `count` alone.
  double (*sum_squares[format::All::kSize])(Stream from, std::int64_t count, double factor);

  /// The loop that works on these formats directly, or null if there is none.
  UpdateLoop fused_update(rule::Id rule, const format::Id* formats, std::size_t operands) const {
    for (const FusedUpdate& fused : update[rule]) {
      std::size_t taken = 0;
      while (taken < operands && (fused.formats[taken] >> formats[taken] & 1) != 0) ++taken;
      if (taken == operands) return fused.loop;
    }
    return nullptr;
  }
};

// kernels.cpp is compiled once for each of these.
namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

}  // namespace stepwell::cpu
