// The two passes of the CPU over a list of jobs, and how threads share them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "cpu/array.h"
#include "cpu/sparse.h"
#include "plan/job.h"
#include "rules/verdict.h"

namespace stepwell::cpu {

/// A plan's job, with what the CPU has worked out for this one step.
struct Job : plan::Job {
  std::uint32_t scalars;  // Its position in the list of scalars.
  std::uint32_t draw_key;
  const SparseRows* summed;      // The summed rows of a sparse gradient. Null for a dense one.
  std::uint32_t checksum_terms;  // Their sum so far, to which all threads add.
  std::int64_t origin = 0;       // In a panel: the index in the tensor of its first element.
  const std::uint32_t* pairs = nullptr;  // In a panel of sparse rows; see Draws.

  Draws draws_at(std::int64_t element) const { return {draw_key, origin + element, pairs}; }
  bool is_lazy() const { return summed && summed->lazy; }
  bool writes_weight() const { return work != rule::Work::average && work != rule::Work::checksum; }

  /// These move contiguous streams on to `element`, which starts a block. The sums of a sparse
  /// gradient move only under a lazy job, where `element` counts them.
  Streams streams_at(std::int64_t element) const {
    Streams result = streams;
    for (std::size_t i = summed && !summed->lazy ? kWeight : kGrad; element && i < operands; ++i) {
      if (result.of[i].main) result.of[i] = advance(result.of[i], formats[i], element);
    }
    return result;
  }
  Stream average_at(std::int64_t element) const {
    return average ? advance({average}, average_array().format, element) : Stream{};
  }
};

/// Lays jobs end to end on one line, so that work is cut by elements and not by tensors. Each job
/// is padded to whole blocks, and gets one more block, which stands for the cost of starting it.
class WorkLine {
 public:
  /// Afterwards lay_out() allocates nothing for this many jobs.
  void reserve(std::size_t jobs) { starts_.reserve(jobs + 1); }

  template <class Length>
  void lay_out(std::span<const Job> jobs, Length length_of) {
    starts_.resize(jobs.size() + 1);
    for (std::size_t i = 0; i < jobs.size(); ++i) {
      starts_[i + 1] = starts_[i] + round_up(length_of(jobs[i])) + kBlock;
    }
  }

  std::int64_t length() const { return starts_.back(); }

  /// Calls visit(job, begin, end) for each job's share of [from, to), both multiples of a block.
  /// `end` may lie in the job's padding.
  template <class Visit>
  void for_each_piece(std::int64_t from, std::int64_t to, Visit visit) const {
    auto i =
        static_cast<std::size_t>(std::ranges::upper_bound(starts_, from) - starts_.begin()) - 1;
    for (; i + 1 < starts_.size() && starts_[i] < to; ++i) {
      visit(i, std::max(from, starts_[i]) - starts_[i], std::min(to, starts_[i + 1]) - starts_[i]);
    }
  }

 private:
  std::vector<std::int64_t> starts_{0};
};

/// The sum of all squared gradients. Its bits do not depend on the threads or the instruction set.
rule::SquareSum sum_squares(std::span<const Job> jobs, WorkLine& line, int threads);

/// Does each job's work. Rules run on gradients multiplied by `grad_factor`.
void update(std::span<Job> jobs, std::span<const Scalars> scalars, double grad_factor,
            WorkLine& line, int threads);

}  // namespace stepwell::cpu
