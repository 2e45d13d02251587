// The list of kernels. A kernel's position in it is its id.
#pragma once

#include "cuda/average.h"
#include "cuda/convert.h"
#include "cuda/matrix_kernels.h"
#include "cuda/norm.h"
#include "cuda/prepare.h"
#include "cuda/rows.h"
#include "cuda/update.h"

namespace stepwell::cuda {

namespace fused {
using namespace format;
/// The combinations with a kernel of their own for each rule. The rest take a general one.
using All =
    TypeList<Fused<F32, F32, F32>, Fused<Split, Nearest<Bf16>, F32>,
             Fused<Tracked<Fp16>, Nearest<Fp16>, F32>, Fused<Mastered<Bf16>, Nearest<Bf16>, F32>,
             Fused<Mastered<Fp16>, Nearest<Fp16>, F32>,
             Fused<Stochastic<Bf16>, Nearest<Bf16>, Stochastic<Bf16>>,
             Fused<Stochastic<Bf16>, Nearest<Bf16>, Block8<false>>>;

/// Whether a job can have this rule with these formats. Only then is a kernel compiled, as each
/// takes nvcc seconds.
template <class Rule, class Formats>
inline constexpr bool kOccurs = [] {
  using W = typename Formats::Weight;
  if (std::is_same_v<W, Mastered<Bf16>> || std::is_same_v<W, Mastered<Fp16>>) {
    // Only the merged operators store weights so.
    return std::is_same_v<Rule, rule::Momentum> || std::is_same_v<Rule, rule::Adam>;
  }
  return rule::kAllCompact<Rule> || std::is_same_v<typename Formats::Moment, F32>;
}();
}  // namespace fused

using Singles =
    TypeList<ListRows, SumRows, Norm, Total, Prepare, Convert, Average, MatrixSquares, MatrixScale,
             MatrixDiagonals, Update<GeneralShape<float>>, Update<GeneralShape<double>>>;

template <class Rule, class Formats>
inline constexpr std::size_t kFusedId =
    Singles::kSize + rule::All::kId<Rule> * fused::All::kSize + fused::All::kId<Formats>;

inline constexpr std::size_t kKernels = Singles::kSize + rule::All::kSize * fused::All::kSize;

/// Calls visit.template operator()<Kernel>(id) for each.
template <class Visit>
void for_each_kernel(Visit visit) {
  Singles::for_each(
      [&]<class Kernel>() { visit.template operator()<Kernel>(Singles::kId<Kernel>); });
  rule::All::for_each([&]<class Rule>() {
    fused::All::for_each([&]<class Formats>() {
      if constexpr (fused::kOccurs<Rule, Formats>) {
        visit.template operator()<Update<FusedShape<Rule, Formats>>>(kFusedId<Rule, Formats>);
      }
    });
  });
}

}  // namespace stepwell::cuda
