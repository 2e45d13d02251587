// Chooses the kernel that updates a job.
#pragma once

#include <algorithm>

#include "cuda/kernels.h"

namespace stepwell::cuda {

/// The kernel that updates a job, and how many of that kernel's tiles the job has.
struct Assignment {
  std::size_t kernel;
  std::int64_t tiles;
};

template <class Shape>
Assignment assign_to(const Job& job, const Sparse* sparse) {
  return {Singles::kId<Update<Shape>>, Update<Shape>::tiles(job, sparse)};
}

inline Assignment assign(const Job& job, const Sparse* sparse) {
  if (job.formats[kWeight] == format::kId<format::F64>) {
    return assign_to<GeneralShape<double>>(job, sparse);
  }
  if (sparse || job.paths.offset) return assign_to<GeneralShape<float>>(job, sparse);
  Assignment found = assign_to<ContiguousShape>(job, nullptr);
  const auto operands =
      static_cast<std::size_t>(std::ranges::find(job.formats, kAbsent) - job.formats);
  rule::All::for_each([&]<class Rule>() {
    if (job.rule != rule::All::kId<Rule>) return;
    fused::All::for_each([&]<class Formats>() {
      if constexpr (fused::kHasKernel<Rule, Formats>) {
        if (!format::fuses<Formats>(job.formats, operands)) return;
        found = {kFusedId<Rule, Formats>, Update<FusedShape<Rule, Formats>>::tiles(job, nullptr)};
      }
    });
  });
  return found;
}

}  // namespace stepwell::cuda
