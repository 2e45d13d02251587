// Splitting a batch, by a counting sort.
#include "table/index/batch.h"

#include <array>
#include <bit>
#include <utility>
#include <vector>

#include "base/describe.h"

namespace stepwell::table {
namespace {

/// The sums of a task's gradients, and the rows that they update, should stay in the cache.
constexpr std::int64_t kWorkPerTask = 1 << 15;
constexpr std::int64_t kFewestTasks = 8;

}  // namespace

void Batch::check_size(std::size_t count) {
  if (count > kMaxKeys) {
    throw InvalidArgument(
        base::join("Table: a call takes at most ", kMaxKeys, " keys, got ", count));
  }
}

Batch::Batch(std::size_t count) : size(static_cast<std::uint32_t>(count)) {
  check_size(count);
  if (count == 0) return;
  keys = scratch<std::uint64_t>(count);
  slots = scratch<Slot>(count);
}

Batch::Batch(std::span<const std::uint64_t> given, std::int64_t dim) : Batch(given.size()) {
  std::ranges::copy(given, keys.get());
  if (is_worth_splitting(work_of(size, dim))) split(dim);
}

void Batch::split(std::int64_t dim, int threads) {
  if (is_split()) return;
  const std::size_t tasks = std::bit_floor(static_cast<std::size_t>(
      std::clamp<std::int64_t>(work_of(size, dim) / kWorkPerTask, kFewestTasks, kPartitions)));
  auto sorted = scratch<std::uint64_t>(size);
  auto starts = scratch<std::uint32_t>(tasks + 1);
  auto by_place = scratch<std::uint32_t>(size), by_position = scratch<std::uint32_t>(size);

  // Each thread takes one stretch of the keys. It copies the visitor and the counts, so that the
  // compiler need not reload them after each store.
  using Counts = std::array<std::uint32_t, kPartitions>;
  threads = cpu::threads_for(work_of(size, 0), threads);
  std::vector<Counts> next(static_cast<std::size_t>(threads));
  const auto for_each_stretch = [&](const auto& visit) {
    cpu::parallel_in_stretches(threads, next.size(), [&](std::size_t stretch) {
      const auto own_visit = visit;
      Counts own = next[stretch];
      const std::size_t end = size * (stretch + 1) / next.size();
      for (std::size_t i = size * stretch / next.size(); i < end; ++i) own_visit(own, i);
      next[stretch] = own;
    });
  };

  const std::uint64_t* const given = keys.get();
  std::uint32_t* const place_at = by_position.get();  // It holds the task at first.
  const int shift = 64 - std::countr_zero(tasks);
  for_each_stretch([=](Counts& counts, std::size_t i) {
    ++counts[place_at[i] = static_cast<std::uint32_t>(hash_of(given[i]) >> shift)];
  });
  std::uint32_t place = 0;
  for (std::size_t t = 0; t < tasks; ++t) {
    starts[t] = place;
    for (Counts& counts : next) place += std::exchange(counts[t], place);
  }
  starts[tasks] = place;
  for_each_stretch([=, key_at = sorted.get(), position_at = by_place.get(), end = size](
                       Counts& next_place, std::size_t i) {
    const std::uint32_t own = place_at[i] = next_place[place_at[i]]++;
    key_at[own] = given[i];
    position_at[own] = static_cast<std::uint32_t>(i);
    // Each task is a stream of writes, and they are too many for the hardware's prefetcher.
    __builtin_prefetch(key_at + std::min(own + 16, end), 1);
    __builtin_prefetch(position_at + std::min(own + 32, end), 1);
  });

  keys = std::move(sorted);
  task_count = tasks;
  task_starts = std::move(starts);
  positions = std::move(by_place);
  places = std::move(by_position);
}

}  // namespace stepwell::table
