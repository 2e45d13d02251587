#include "table/index/key_groups.h"

#include <bit>

namespace stepwell::table {
namespace {

constexpr std::uint32_t kMostInNarrowCells = UINT16_MAX - 1;

/// A sparse table makes collisions rare, each of which costs a mispredicted branch.
template <class Cell>
std::size_t cells_for(std::uint32_t keys) {
  return std::bit_floor(32 / sizeof(Cell) * std::size_t{keys} + 1);
}

/// The halves of a 128-bit product, folded. It is as good as hash_of() here, in fewer steps.
std::size_t quick_hash(std::uint64_t key) {
  const auto product = __extension__ static_cast<unsigned __int128>(key) * 0x9e3779b97f4a7c15u;
  return static_cast<std::size_t>(
      static_cast<std::uint64_t>(product ^ product >> 64) * 0xbf58476d1ce4e5b9u >> 32);
}

}  // namespace

KeyGroups::KeyGroups(std::uint32_t capacity)
    : room_(std::size_t{capacity} + 2),
      keys_(scratch<std::uint64_t>(room_)),
      numbers_(scratch<std::uint32_t>(3 * room_)),
      narrow_cells_(scratch<std::uint16_t>(
          cells_for<std::uint16_t>(std::min(capacity, kMostInNarrowCells)))) {
  if (capacity > kMostInNarrowCells) {
    wide_cells_ = scratch<std::uint32_t>(cells_for<std::uint32_t>(capacity));
  }
}

template <bool kOnlyRows, class Cell>
void KeyGroups::group_in(Cell* const cells, const Batch& batch) {
  const std::uint32_t size = task_.size();
  const std::size_t mask = cells_for<Cell>(size) - 1;
  std::fill_n(cells, mask + 1, 0);
  const std::uint64_t* const given = batch.keys.get() + task_.begin;
  const Slot* const given_slots = batch.slots.get() + task_.begin;
  std::uint64_t* const distinct = keys_.get();
  std::uint32_t* const group_at = numbers_.get();
  Slot* const slot_of = slots();

  // A cell holds 0, or 1 more than the first place of a key. Whether a key is new cannot be
  // predicted, so no branch depends on it: a key that meets an empty cell is compared with itself.
  // Nor does the address of a store, which would hold up the loads of the keys that follow.
  std::uint32_t end = 1;
  for (std::uint32_t i = 0; i < size; ++i) {
    if (kOnlyRows && given_slots[i] < kFirstRow) {
      group_at[i] = kNone;
      has_left_out_ = true;
      continue;
    }
    const std::uint64_t key = given[i];
    for (std::size_t cell = quick_hash(key) & mask;; cell = (cell + 1) & mask) {
      const std::uint32_t is_new = cells[cell] == 0,
                          first = (cells[cell] | ((i + 1) & -is_new)) - 1;
      if (given[first] != key) [[unlikely]]
        continue;
      cells[cell] = static_cast<Cell>(first + 1);
      group_at[i] = end;
      group_at[i] = group_at[first];
      slot_of[end] = i;  // For now, the first place of each group.
      end += is_new;
      break;
    }
  }
  end_ = end;
  for (std::uint32_t group = 1; group < end; ++group) {
    distinct[group] = given[slot_of[group]];
    if constexpr (kOnlyRows) slot_of[group] = given_slots[slot_of[group]];
  }
  slot_of[kNone] = kVacant;
}

template <bool kOnlyRows>
void KeyGroups::group(const Batch& batch, Task task) {
  task_ = task;
  has_left_out_ = false;
  if (task.size() > kMostInNarrowCells) return group_in<kOnlyRows>(wide_cells_.get(), batch);
  group_in<kOnlyRows>(narrow_cells_.get(), batch);
}

void KeyGroups::group_all(const Batch& batch, Task task) { group<false>(batch, task); }

void KeyGroups::group_rows(const Batch& batch, Task task) { group<true>(batch, task); }

void KeyGroups::count_occurrences(const Batch& batch) {
  std::fill_n(occurrences(), end_, 0);
  for (std::uint32_t place = task_.begin; place < task_.end; ++place) {
    std::uint32_t& count = occurrences()[group_at(place)];
    count += std::min(batch.occurrences(place), UINT32_MAX - count);
  }
}

void KeyGroups::spread_slots(Batch& batch) const {
  std::transform(groups(), groups() + task_.size(), batch.slots.get() + task_.begin,
                 [by_group = slots()](std::uint32_t group) { return by_group[group]; });
}

std::vector<KeyGroups> group_tasks(const Batch& batch, bool only_rows) {
  std::vector<KeyGroups> tasks;
  tasks.reserve(batch.task_count);
  for (std::size_t t = 0; t < batch.task_count; ++t) tasks.emplace_back(batch.task(t).size());
  batch.for_each_task(0, 0, [&](std::size_t t, Task task) {
    only_rows ? tasks[t].group_rows(batch, task) : tasks[t].group_all(batch, task);
  });
  return tasks;
}

}  // namespace stepwell::table
