// The data behind a Table: its index, its rows and its counters. Callers hold the store's lock, and
// each function here either completes or throws having changed nothing.
#pragma once

#include <atomic>
#include <utility>

#include "stepwell/table.h"
#include "table/index/batch.h"
#include "table/index/sharding.h"
#include "table/rows/holds.h"
#include "table/rows/row_store.h"
#include "table/rows/table_mutex.h"

namespace stepwell::table {

class Evictor;

/// What the next delta needs to know, beside which entries are marked kChanged. Checkpoints are
/// named by the checksum of their manifest.
struct Changes {
  std::optional<std::uint32_t> base;  // The checkpoint last saved or loaded.
  std::vector<std::uint64_t> erased;  // Keys removed since then.
  bool needs_full_save = true;        // Set when a delta could not express the changes.
  /// Checkpoints that were `base` once and may still be in their folders. Asked for a delta to one
  /// of them, the table saves in full. Any other checkpoint is another table's, and is refused.
  std::vector<std::uint32_t> earlier;
  /// A shard's report on the part that it wrote last.
  std::string unconfirmed;
};

struct Store {
  Store(std::int64_t row_dim, const TableOptions& table_options, Shard own_shard = {});

  static Store& of(const Table& table) { return *table.store_; }
  static Table wrap(std::unique_ptr<Store> store) { return Table(std::move(store)); }

  /// From within a progress callback of this table, the second throws Error. See TableMutex.
  TableMutex::ReadLock lock_to_read(const io::Poll& poll = {}) const {
    return mutex_.lock_to_read(poll);
  }
  TableMutex::WriteLock lock_to_write(const io::Poll& poll = {}) {
    return mutex_.lock_to_write(poll);
  }

  /// A caller that has the lock keeps this for as long as it may run a progress callback.
  io::HeldLock allow_callbacks() const { return io::HeldLock(mutex_.id()); }

  /// Fills in the slots of these places, and changes nothing.
  void look_up(Batch& batch, Task places) const;

  /// Allocates for the worst case, in which all keys are new, so that upsert() cannot fail.
  void reserve(const Batch& batch, bool with_rows);

  /// Adds the batch's missing keys to the index, and fills in the slots. It
  /// works on the tasks in parallel, and calls for each:
  ///
  ///   touch(place, entry, existed)  once for each place, in no fixed order. It must set kChanged
  ///   wants_row(entry)              then, for the keys that have no row
  ///   fill(entry)                   for each new row
  ///   finish(task)                  last
  template <class Touch, class WantsRow, class Fill, class Finish>
  void upsert(Batch& batch, Touch touch, WantsRow wants_row, Fill fill, Finish finish);

  /// Fills in the slots that a pull would, but changes nothing. In place of a new row's slot there
  /// is kPending, and a key that would get no row has kVacant.
  void preview_pull(Batch& batch) const;

  /// Each change comes in two halves, so that shards can agree in between. The first checks it
  /// against `max_rows` and allocates. The second makes it, and cannot fail if nothing else has
  /// changed the table meanwhile.
  Evictor plan_pull(const Batch& batch);
  void pull(Batch& batch, Evictor& evictor);
  Evictor plan_assign(const Batch& batch);
  void assign(Batch& batch, const float* weights, Evictor& evictor);
  Evictor plan_configure(const TableChanges& settings);
  void configure(const TableChanges& settings, Evictor& evictor);
  RowStore::Layout plan_reset(const std::optional<Rule>& rule) const;
  void reset_state(const std::optional<Rule>& rule, RowStore::Layout planned);

  /// Whether the rows have the state for `rule` already, so that set_rule() would only store it.
  bool is_ready_for(const Rule& rule) const;
  /// Throws unless the rows' state suits `rule`. The message continues "the table ...".
  void check_rule(const Rule& rule) const;
  void set_rule(const Rule& rule);

  /// Gives every row a factor for its learning rate, if rows have none yet.
  void add_factors();

  /// Declares the slots in all earlier batches stale.
  void next_generation();

  const std::int64_t dim;
  const Shard shard;
  TableOptions options;
  Index index;
  RowStore rows;
  std::int64_t pending = 0;
  std::int64_t dropped_gradients = 0;
  std::int64_t evicted = 0;
  std::uint32_t epoch = 0;  // Calls of evict() so far. A key's age is this minus its `seen`.
  /// Rounds of eviction under `max_rows` so far, modulo kRounds: [0] of pending keys and [1] of
  /// rows. A key is stamped with the current round when it is seen, so keys grow stale even in a
  /// table whose user never calls evict().
  std::array<std::uint32_t, 2> rounds{};
  /// Calls so far that have updated bfloat16 rows. Each rounds with draws of its own.
  std::uint64_t updates = 0;
  std::uint64_t generation = 0;
  Changes changes;
  const std::shared_ptr<Holds> holds = std::make_shared<Holds>();
  /// Optimizers' steps that have checked the rule and have yet to end. They hold no lock between
  /// their phases, and rely on the rows' state staying as they found it.
  std::atomic<int> steps = 0;

 private:
  /// Whether a pull that has these occurrences of a key without a row gives it one.
  bool admits(std::uint64_t key, Entry entry, std::uint32_t occurrences) const;

  /// Gives rows to those of the task's keys that want one. Returns how many it gave.
  template <class WantsRow, class Fill>
  std::int64_t admit(Batch& batch, Task task, WantsRow wants_row, Fill fill);

  mutable TableMutex mutex_;
};

template <class Touch, class WantsRow, class Fill, class Finish>
void Store::upsert(Batch& batch, Touch touch, WantsRow wants_row, Fill fill, Finish finish) {
  std::atomic<std::int64_t> now_pending = pending;
  batch.for_each_task(dim, 0, [&](std::size_t, Task task) {
    Slot* const slots = batch.slots.get();
    const std::uint64_t* const keys = batch.keys.get();
    Slot least = kFirstRow;
    index.find_each(keys, task.begin, task.end, [=, &least](std::uint32_t place, Entry entry) {
      const Slot slot = slots[place] = entry.slot();
      if (slot < kFirstRow) [[unlikely]] {
        least = std::min(least, slot);
        if (slot != kVacant) touch(place, entry, true);
        return;
      }
      touch(place, entry, true);
    });

    // Keys are added in their order, so that the index does not depend on the number of threads.
    std::int64_t added = 0;
    for (std::uint32_t place = task.begin; least == kVacant && place < task.end; ++place) {
      if (slots[place] != kVacant) continue;
      const std::int64_t before = added;
      const Entry entry = index.find_or_add(keys[place], added);
      touch(place, entry, added == before);
    }
    if (least < kFirstRow) now_pending += added - admit(batch, task, wants_row, fill);
    finish(task);
  });
  pending = now_pending;
  batch.generation = generation;
}

template <class WantsRow, class Fill>
std::int64_t Store::admit(Batch& batch, Task task, WantsRow wants_row, Fill fill) {
  // Taking slots needs a lock, so it is done for many keys at once. Entries no longer move.
  constexpr std::uint32_t kBurst = 256;
  constexpr Slot kWanted = UINT32_MAX;
  std::int64_t admitted = 0;
  for (std::uint32_t place = task.begin; place < task.end;) {
    std::pair<std::uint32_t, Entry> found[kBurst];
    Entry wanted[kBurst];
    std::size_t found_count = 0, wanted_count = 0;
    for (; place < task.end && found_count < kBurst; ++place) {
      if (batch.slots[place] >= kFirstRow) continue;
      const Entry entry = index.find(batch.keys[place]);
      found[found_count++] = {place, entry};
      if (entry.has_row() || !wants_row(entry)) continue;
      entry.slot() = kWanted;
      wanted[wanted_count++] = entry;
    }
    Slot taken[kBurst];
    if (wanted_count > 0) rows.take({taken, wanted_count});
    for (std::size_t i = 0; i < wanted_count; ++i) {
      wanted[i].slot() = taken[i];
      fill(wanted[i]);
    }
    for (const auto& [own, entry] : std::span(found, found_count)) batch.slots[own] = entry.slot();
    admitted += static_cast<std::int64_t>(wanted_count);
  }
  return admitted;
}

}  // namespace stepwell::table
