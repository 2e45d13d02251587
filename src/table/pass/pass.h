// What a forward pass over one or more tables records, and spreading its tables over the threads.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/describe.h"
#include "stepwell/internal/embedding.h"
#include "table/rows/store.h"

namespace stepwell::table {

/// The keys that one feature gives a table, and the rows of the output that they are pooled into.
struct Segment {
  std::size_t feature = 0;
  std::uint32_t first_position = 0;  // Among the table's keys.
  std::uint32_t size = 0;            // In keys.
  std::size_t bag_count = 0;
  /// Bag b is the row at `offset + b * stride` floats in the output, and in its gradient.
  std::int64_t offset = 0;
  std::int64_t stride = 0;

  // These count positions from `first_position`. The first two are null if each key is a bag.
  Scratch<std::uint32_t> starts;  // By bag, and then the end.
  Scratch<std::uint32_t> bags;    // By position.
  Scratch<float> scales;          // By position: its weight in its bag. Null means 1 each.
  double largest_scale = 1;

  // For the gradients of the weights. The arrays are by position, and null unless asked for.
  std::uint32_t weight_count = 0;  // With those of the padding, which has no position.
  Scratch<std::uint32_t> origins;  // The number of its weight. Null if there was no padding.
  Scratch<float> shares;           // The scale without the weight.
  Scratch<float> rows;             // The row as it was read.
};

/// One table's share of a pass: the keys of all its features, end to end.
struct TablePass : Batch {
  TablePass(std::size_t count, const detail::Layout::TableShape& shape)
      : Batch(count), dim(shape.dim), name(shape.name), lr_scale(shape.lr_scale) {}

  detail::Layout::TableShape shape() const { return {dim, name, lr_scale}; }
  bool is_frozen() const { return lr_scale == 0; }

  /// A pull needs this first. A lookup does not, since threads may read any partition.
  void split_if_large() {
    if (is_large) split(dim);
  }

  std::int64_t dim;
  std::string name;
  double lr_scale;
  bool is_large = false;     // As Share has it.
  std::int64_t dropped = 0;  // See pass_like().
  std::vector<Segment> segments;
  std::shared_ptr<const Hold> hold;  // From a pull of a table with `max_rows`.
};

struct Pass {
  std::vector<std::shared_ptr<TablePass>> tables;
  std::size_t output_size = 0;  // In floats.

  /// Throws unless an array of `size` floats has the size of the output.
  void check_size(const char* operation, const char* array, std::size_t size) const {
    if (size != output_size) {
      base::Call{operation, nullptr}.refuse({array}, "must have ", output_size, " numbers, got ",
                                            size);
    }
  }
};

/// How the work on one table is run.
struct Share {
  std::int64_t work;  // As work_of() counts it.
  /// Whether the table spreads its own work over the threads. If not, it is a task for one thread.
  bool is_large;
};

/// The share of a table with this many keys, in a call whose tables have `all_work` together.
/// Splitting costs a sort. It pays where a table would keep the other threads waiting, or has too
/// many keys for the cache.
inline Share plan_share(std::size_t keys, std::int64_t dim, std::int64_t all_work) {
  constexpr std::size_t kMostKeysInOneTask = 16384;
  const std::int64_t work = work_of(keys, dim);
  return {work, is_worth_splitting(work) && (4 * work > all_work || keys > kMostKeysInOneTask)};
}

inline Share share_of(const TablePass& table) {
  return {work_of(table.size, table.dim), table.is_large};
}

/// Calls run(t) for each table t, given share(t): first side by side for those that are not large,
/// and then in turn for the others. `threads` is the most to use, or 0 for the default.
template <class ShareOf, class Run>
void for_each_table(std::size_t tables, ShareOf share, int threads, Run run) {
  std::int64_t work = 0;
  int busy = 0;
  bool any_is_large = false;
  for (std::size_t t = 0; t < tables; ++t) {
    const Share own = share(t);
    work += own.is_large ? 0 : own.work;
    busy += !own.is_large && own.work > 0;
    any_is_large |= own.is_large;
  }
  threads = busy > 1 ? cpu::threads_for(work, threads) : 1;
  cpu::parallel_in_stretches(threads, tables, [&](std::size_t t) {
    if (!share(t).is_large) run(t);
  });
  for (std::size_t t = 0; any_is_large && t < tables; ++t) {
    if (share(t).is_large) run(t);
  }
}

template <class Run>
void for_each_table(const Pass& pass, Run run) {
  const auto share = [&](std::size_t t) { return share_of(*pass.tables[t]); };
  for_each_table(pass.tables.size(), share, 0, run);
}

/// Makes a pass, and calls fill(t, table) for each table in parallel, to give it its keys and
/// segments. `keys` has the most keys of each. Which tables are large depends on these numbers and
/// the dims, and not on the threads.
detail::ForwardPass make_pass(std::span<const detail::Layout::TableShape> shapes,
                              std::span<const std::size_t> keys, std::size_t output_size,
                              const std::function<void(std::size_t, TablePass&)>& fill);

/// A segment in which each of `size` keys has its own row, from `offset` floats on.
inline Segment segment_of_rows(std::size_t first_position, std::size_t size, std::size_t offset,
                               std::int64_t dim) {
  return {.first_position = static_cast<std::uint32_t>(first_position),
          .size = static_cast<std::uint32_t>(size),
          .bag_count = size,
          .offset = static_cast<std::int64_t>(offset),
          .stride = dim};
}

}  // namespace stepwell::table
