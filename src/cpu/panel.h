// A panel is a contiguous copy of some of a job's elements. It lets tensors of any layout, and the
// scattered rows of a sparse gradient, go through the loops for contiguous tensors.
#pragma once

#include <array>
#include <cstdlib>
#include <memory>

#include "cpu/job.h"
#include "cpu/strided.h"

namespace stepwell::cpu {

/// One thread's panel. For a lazy job, positions count only the elements of the gradient's rows.
class Panel {
 public:
  /// Prepares for at most `count` elements of `job`, which must outlive their update. Returns false
  /// if the job needs no panel, cannot use one, or if there is no memory for it.
  bool take(const Job& job, std::int64_t count);

  /// Where the panel that starts at `begin` should end. That need not be at the end of a block.
  std::int64_t end_after(std::int64_t begin) const;

  /// Copies [begin, end) in, unless it lies within one long run, and returns a contiguous job that
  /// starts at `begin`.
  Job& open(std::int64_t begin, std::int64_t end);

  /// What to prefetch in step with the elements of the open panel.
  const Streams& ahead() const { return ahead_; }

  /// Copies back all that the job writes.
  void close() const;

 private:
  /// One array that is copied.
  struct Part {
    Strided tensor;       // Without a walk under a lazy job.
    std::byte** in_view;  // The contiguous job's pointer to the copy.
    std::byte** in_ahead;
    bool is_written;
    std::byte* copy = nullptr;
  };

  void add_parts();
  std::int64_t long_run() const;
  std::int64_t best_length() const;

  /// Calls visit(row's number in the gradient, element in the tensor, element in the panel, count).
  template <class Visit>
  void for_each_row(Visit visit) const;
  template <bool kGathers>
  void copy_rows(const Part& part) const;
  void list_pairs() const;

  std::span<const Part> parts() const { return std::span(parts_).first(part_count_); }

  struct Free {
    void operator()(std::byte* memory) const { std::free(memory); }
  };

  const Job* job_ = nullptr;
  Job view_;
  Streams ahead_;
  std::array<Part, 2 * kOperands + 1> parts_;
  std::size_t part_count_ = 0;
  std::int64_t length_ = 0, begin_ = 0, end_ = 0;
  /// All parts have runs of this many adjacent elements. It is 0 if those are short.
  std::int64_t run_ = 0;
  bool is_in_place_ = false;
  std::uint32_t* pairs_ = nullptr;  // See Draws. Null if the job needs none.
  std::unique_ptr<std::byte, Free> memory_;
  std::int64_t capacity_ = 0;
};

/// Under a lazy job without walks, prefetches the weight and state of a row some way after the
/// gradient's row number `index`.
void prefetch_after_row(const Job& job, std::size_t index);

}  // namespace stepwell::cpu
