// Chooses the kernel that updates a job.
#pragma once

#include <algorithm>

#include "cuda/kernels.h"

namespace stepwell::cuda {

/// The kernel that updates a job, and how many of that kernel's tiles the job has.
struct Assignment {
  std::size_t kernel;
  std::int64_t tiles;
  std::int64_t longest_run;
};

template <class Shape>
Assignment assign_to(std::size_t kernel, const Job& job, const Sparse* sparse = nullptr) {
  return {kernel, Update<Shape>::tiles(job, sparse), Update<Shape>::kLongestRun};
}

/// For a job that has no kernel of its own.
template <class T>
Assignment assign_shared(const Job& job, const Sparse* sparse) {
  return sparse || job.paths.offset
             ? assign_to<GeneralShape<T>>(Singles::kId<Update<GeneralShape<T>>>, job, sparse)
             : assign_to<ContiguousShape<T>>(Singles::kId<Update<ContiguousShape<T>>>, job);
}

inline Assignment assign(const Job& job, const Sparse* sparse) {
  if (job.formats[kWeight] == format::kId<format::F64>) return assign_shared<double>(job, sparse);
  Assignment found = assign_shared<float>(job, sparse);
  if (sparse || job.paths.offset) return found;
  const auto operands =
      static_cast<std::size_t>(std::ranges::find(job.formats, kAbsent) - job.formats);
  rule::All::for_each([&]<class Rule>() {
    if (job.rule != rule::All::kId<Rule>) return;
    fused::All::for_each([&]<class Formats>() {
      if constexpr (fused::kHasKernel<Rule, Formats>) {
        if (!format::fuses<Formats>(job.formats, operands)) return;
        found = assign_to<FusedShape<Rule, Formats>>(kFusedId<Rule, Formats>, job);
      }
    });
  });
  return found;
}

}  // namespace stepwell::cuda
