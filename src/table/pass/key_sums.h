// Summing one table's gradients by key.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "table/index/key_groups.h"
#include "table/pass/pass.h"

namespace stepwell::table {

/// The gradients of one table from one or more forward passes. It borrows them, and sums them a
/// task at a time, in a buffer that stays in the cache.
class KeySums {
 public:
  /// What one thread needs to work on any task of these tables.
  struct Workspace {
    explicit Workspace(std::span<const KeySums> tables);

    KeyGroups groups;
    Scratch<float> memory;
    float* sums;  // The first cache line in `memory`.
  };

  /// The sums of the groups [first, first + count), a row each.
  struct Window {
    std::uint32_t first;
    std::uint32_t count;
    const float* sums;
  };

  KeySums() = default;
  /// For table number `table` of each source. A frozen table has no gradients.
  KeySums(std::span<const detail::PassGradient> sources, std::size_t table);

  /// Unless the only source's own batch will do, merge() must make one with the keys of all
  /// sources. `threads` is the most to use, or 0 for the default.
  bool needs_merging(bool split) const {
    return used_.size() > 1 || (split && !batch().is_split());
  }
  void merge(bool split, int threads);

  /// A key whose slot is below kFirstRow had no row in its forward pass.
  const Batch& batch() const {
    static const Batch none(0);
    return merged_ ? *merged_ : used_.empty() ? none : pass_of(*used_[0]);
  }
  std::size_t size() const { return size_; }
  std::int64_t dim() const { return dim_; }
  /// Occurrences without a row that batch() lacks.
  std::int64_t dropped() const { return dropped_; }
  Share share() const { return {work_of(size_, dim_), batch().is_split()}; }

  /// Calls visit(window) for all groups in the workspace, in order.
  template <class Visit>
  void for_each_window(const Workspace& workspace, Visit visit) const {
    for_windows(workspace, true, 1, workspace.groups.end(), visit);
  }

  /// The same without summing: each row is one occurrence's gradient, and a window counts places.
  template <class Visit>
  void for_each_window_of_places(const Workspace& workspace, Visit visit) const {
    for_windows(workspace, false, workspace.groups.task().begin, workspace.groups.task().end,
                visit);
  }

 private:
  /// A task whose sums need more than this is read once for each window.
  static constexpr std::int64_t kWindowFloats = 1 << 18;

  const TablePass& pass_of(const detail::PassGradient& source) const {
    return *source.forward_pass->tables[table_];
  }
  std::uint32_t most_in_a_window() const {
    return static_cast<std::uint32_t>(kWindowFloats / dim_);
  }

  template <class Visit>
  void for_windows(const Workspace& workspace, bool by_group, std::uint32_t first,
                   std::uint32_t end, Visit visit) const {
    for (std::uint32_t count = 0; first < end; first += count) {
      count = std::min(most_in_a_window(), end - first);
      sum(workspace, by_group, first, count);
      visit(Window{first, count, workspace.sums});
    }
  }

  void sum(const Workspace& workspace, bool by_group, std::uint32_t first,
           std::uint32_t count) const;

  std::vector<const detail::PassGradient*> used_;  // The sources that have keys for the table.
  std::size_t table_ = 0;
  std::size_t size_ = 0;
  std::int64_t dim_ = 1;
  std::int64_t dropped_ = 0;
  std::unique_ptr<Batch> merged_;
};

}  // namespace stepwell::table
