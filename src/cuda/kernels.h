// The list of kernels. A kernel's position in it is its id.
//
// A step updates each tensor in one pass, and launches each kernel that it needs once. Common rules
// and formats have a kernel of their own. Other contiguous tensors share one that chooses as it
// runs. The general one is the slowest, and serves sparse gradients and all other strides.
//
// The build fails if a kernel spills registers, and tests/cpp/kernel_ptx.cmake checks the rest. The
// tests run this code on tests/cpp/simulator.cpp, which has no warp shuffles, upload kernel or CUB.
#pragma once

#include "cuda/adafactor_kernels.h"
#include "cuda/average.h"
#include "cuda/convert.h"
#include "cuda/matrix_kernels.h"
#include "cuda/norm.h"
#include "cuda/prepare.h"
#include "cuda/rows.h"
#include "cuda/switch.h"
#include "cuda/update.h"

namespace stepwell::cuda {

namespace fused {
using namespace format;
/// Each of these has a kernel for every rule that can have it.
using ForEveryRule = TypeList<Fused<F32, F32, F32>, Fused<Split, Nearest<Bf16>, F32>,
                              Fused<Stochastic<Bf16>, Nearest<Bf16>, Stochastic<Bf16>>,
                              Fused<Stochastic<Bf16>, Nearest<Bf16>, Block8<false>>>;

/// The merged operators keep their masters so, and their rules are Adam and momentum.
using ForAdamAndMomentum =
    TypeList<Fused<Mastered<Bf16>, Nearest<Bf16>, F32>, Fused<Mastered<Fp16>, Nearest<Fp16>, F32>>;

using ForAdam =
    TypeList<Fused<F32, F32, Stochastic<Bf16>>, Fused<F32, F32, Block8<false>>,
             Fused<Split, Nearest<Bf16>, Stochastic<Bf16>>,
             Fused<Split, Nearest<Bf16>, Block8<false>>, Fused<Split, F32, F32>,
             Fused<Stochastic<Bf16>, Nearest<Bf16>, F32>, Fused<Tracked<Fp16>, Nearest<Fp16>, F32>,
             Fused<Tracked<Bf16>, Nearest<Bf16>, F32>>;

/// The "weight" of Muon's direction is a matrix in scratch memory, which is then the "gradient" of
/// its move. That has neither a master nor random rounding.
using ForMuonDirection =
    TypeList<Fused<Nearest<Bf16>, F32, F32>, Fused<Nearest<Bf16>, Nearest<Bf16>, F32>>;
using ForMuonMove = TypeList<Fused<F32, Nearest<Bf16>, F32>>;

using All = decltype(ForEveryRule{} | ForAdamAndMomentum{} | ForAdam{} | ForMuonDirection{} |
                     ForMuonMove{});

template <class T, class... Listed>
constexpr bool is_in(TypeList<Listed...>) {
  return (std::is_same_v<T, Listed> || ...);
}

/// Whether this rule and these formats have a kernel of their own. One for each of the several
/// hundred pairs would take nvcc minutes, so the others share that of ContiguousShape.
template <class Rule, class Formats>
inline constexpr bool kHasKernel = [] {
  if (is_in<Formats>(ForMuonDirection{})) return std::is_same_v<Rule, rule::MuonDirection>;
  if (is_in<Formats>(ForMuonMove{})) return std::is_same_v<Rule, rule::MuonMove>;
  if (std::is_same_v<Rule, rule::Adam>) return true;
  if (is_in<Formats>(ForAdamAndMomentum{})) return std::is_same_v<Rule, rule::Momentum>;
  if (std::is_same_v<Rule, rule::MuonDirection>)
    return std::is_same_v<Formats, Fused<F32, F32, F32>>;
  using Moment = typename Formats::Moment;
  // A rule without moments needs only one kernel for both kinds of compact state.
  if (Rule::kState.empty() && Scaled<Moment>) return false;
  return is_in<Formats>(ForEveryRule{}) && (rule::kAllCompact<Rule> || std::is_same_v<Moment, F32>);
}();
}  // namespace fused

using Singles = decltype(TypeList<ListRows, SumRows, Norm, Total, Prepare, Convert, Average, Switch,
                                  MatrixSquares, MatrixScale, MatrixDiagonals,
                                  Update<ContiguousShape<float>>, Update<ContiguousShape<double>>,
                                  Update<GeneralShape<float>>, Update<GeneralShape<double>>>{} |
                         FactorKernels{});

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
      if constexpr (fused::kHasKernel<Rule, Formats>) {
        visit.template operator()<Update<FusedShape<Rule, Formats>>>(kFusedId<Rule, Formats>);
      }
    });
  });
}

}  // namespace stepwell::cuda
