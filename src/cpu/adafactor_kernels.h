// Adafactor's loops for one instruction set. Arrays of bytes hold numbers of the weight's
// arithmetic, and sums are added in an order that depends on the count alone.
#pragma once

#include "cpu/kernels.h"
#include "rules/adafactor.h"

namespace stepwell::cpu {

/// Adjacent elements of one row of a gradient. They need not fill a block.
struct GradientRun {
  const std::byte* values;
  std::int64_t count;
  double factor;
};

struct RunScales {
  double of_row;
  const std::byte* of_columns;
  double largest;
};

/// Whole blocks.
struct MoveArgs {
  GradientRun grad;
  format::Id grad_format;
  RunScales scales;
  Stream weights;
  std::byte* momenta;  // May be null.
  const rule::Move<double>* scalars;
  Draws draws;
};

/// Indexed by the id of the gradient's format, and for `move` of the weight's.
struct AdafactorKernels {
  struct ForGradient {
    /// Adds each square to its column's sum, and returns the sum of all.
    double (*add_squares)(const GradientRun& grad, std::byte* column_sums);
    /// Adds each square, times `weight`, to its column's sum.
    void (*add_weighted)(const GradientRun& grad, double weight, std::byte* column_sums);
    /// The sum of each of these numbers times its squared scale.
    double (*add_up_scaled)(const GradientRun& sums, const RunScales& scales);
    /// Takes the squares into a vector's moments.
    void (*blend)(const GradientRun& grad, const rule::Blend<double>& blend, std::byte* moments);
    void (*scales)(const std::byte* moments, std::int64_t count, std::byte* scales);
    /// The sum of the squared directions.
    double (*measure)(const GradientRun& grad, const RunScales& scales);
    /// Each element's scale, as the product of its row's and its column's.
    void (*products)(const RunScales& scales, std::int64_t count, std::byte* products);
  } gradient[format::All::kSize];

  /// Returns the sum of the terms of a split master's checksum.
  std::uint32_t (*move[format::All::kSize])(const MoveArgs& args);
};

namespace baseline {
extern const AdafactorKernels kAdafactorKernels;
}
namespace avx2 {
extern const AdafactorKernels kAdafactorKernels;
}
namespace avx512 {
extern const AdafactorKernels kAdafactorKernels;
}

}  // namespace stepwell::cpu
