// The arithmetic of the running norm, by which a step inside backward clips; see BackwardStep. The
// host and a GPU run this same code, on one array of numbers that can travel between them.
#pragma once

#include <cstddef>

#include "rules/verdict.h"

namespace stepwell::plan {

/// A view of that array. All sums are in units of the scaled gradients.
class RunningNorm {
 public:
  struct Totals {
    std::size_t tensors;
    double squares;  // Of this step's gradients alone, those that are not finite included.
    double first_nonfinite;
    double all_elements, known_elements;  // Only a first step has these.
    bool skips_nonfinite;
    bool is_refused;  // By a peer, or for a bad value that a GPU has found.
  };

  /// A multiple of 16, as an upload needs.
  static std::size_t bytes_for(std::size_t tensors) {
    return (sizeof(Totals) + 3 * tensors * sizeof(double) + 15) / 16 * 16;
  }

  STEPWELL_INLINE explicit RunningNorm(std::byte* memory) : memory_(memory) {}

  STEPWELL_INLINE Totals& totals() const { return *reinterpret_cast<Totals*>(memory_); }

  /// A binary tree of sums, whose root is node 1 and whose leaves are the tensors'. One running
  /// total would keep the rounding error of a spike after the spike had left it.
  STEPWELL_INLINE double& node(std::size_t i) const {
    return reinterpret_cast<double*>(memory_ + sizeof(Totals))[i];
  }
  STEPWELL_INLINE double& latest(std::size_t id) const { return node(totals().tensors + id); }

  /// In a first step, a tensor's number of elements until its sum is known. Otherwise 0.
  STEPWELL_INLINE double& unknown_size(std::size_t id) const {
    return node(2 * totals().tensors + id);
  }

  STEPWELL_INLINE static double plain(const rule::SquareSum& sum) {
    constexpr double kShift = rule::SquareSum::kShift;
    return sum.small / kShift / kShift + sum.medium + sum.large * kShift * kShift;
  }

  /// What the verdict on tensor `id` is to rest on, given its own sum.
  STEPWELL_INLINE rule::SquareSum with(std::size_t id, const rule::SquareSum& own) const {
    const Totals& all = totals();
    if (all.is_refused || own.refused_by_a_peer()) return {-1, 0, 0, own.first_nonfinite};
    if (all.skips_nonfinite && all.first_nonfinite != rule::kNoTensor) {
      return {0, NAN, 0, all.first_nonfinite};
    }
    double others = 0;
    for (std::size_t i = all.tensors + id; i > 1; i /= 2) others += node(i ^ 1);
    const double squares = plain(own), known = all.known_elements + unknown_size(id);
    double total =
        (base::is_finite(squares) || all.skips_nonfinite ? squares : latest(id)) + others;
    if (base::is_finite(total) && known > 0) {
      total = lane::smaller(total * (all.all_elements / known), DBL_MAX);
    }
    return {0, total, 0, own.first_nonfinite};
  }

  STEPWELL_INLINE void record(std::size_t id, const rule::SquareSum& own) const {
    Totals& all = totals();
    if (own.refused_by_a_peer()) {
      all.is_refused = true;
      return;
    }
    const double squares = plain(own);
    all.squares += squares;
    if (!base::is_finite(squares)) {
      all.first_nonfinite = lane::smaller(all.first_nonfinite, static_cast<double>(id));
      return;
    }
    all.known_elements += unknown_size(id);
    unknown_size(id) = 0;
    std::size_t i = all.tensors + id;
    for (node(i) = squares; i > 1; i /= 2) node(i / 2) = node(i) + node(i ^ 1);
  }

 private:
  std::byte* memory_;
};

}  // namespace stepwell::plan
