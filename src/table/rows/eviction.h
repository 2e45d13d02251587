// The three ways in which keys leave a table: by name, by age, and to make room under `max_rows`.
// Callers hold the table's write lock.
#pragma once

#include <functional>
#include <vector>

#include "table/rows/store.h"

namespace stepwell::table {

/// Removes these keys. Returns how many of them had a row.
std::int64_t erase_keys(Store& store, Table::Keys keys);

/// Adds 1 to every key's age, and removes the keys that are then older than `unseen`. Returns how
/// many of them had a row.
std::int64_t evict_unseen(Store& store, std::uint32_t unseen);

/// Brings a table back within `max_rows` after a call that has added keys or lowered the limit.
///
/// Construct it before the call changes anything: the constructors do all that can fail. Keys go in
/// this order: the oldest by evict()'s age; then those last seen the most rounds of eviction ago;
/// then the least counted.
class Evictor {
 public:
  /// Whether the call gives a row to a key that has none.
  using WouldAdmit = std::function<bool(std::uint64_t key, Entry, std::uint32_t occurrences)>;

  /// For a call that adds the keys of `batch`, which must outlive the evictor. Throws
  /// InvalidArgument if the call's own rows and the held ones would not fit.
  Evictor(Store& store, const Batch& batch, const WouldAdmit& would_admit);

  /// For a change of `max_rows` to this value.
  Evictor(Store& store, std::optional<std::int64_t> max_rows);

  /// Evicts if the table is over its limit. It spares the call's rows and the held ones, and
  /// cannot fail.
  void make_room();

 private:
  struct Candidate {
    std::uint64_t worth;  // The least goes first.
    std::uint64_t key;
  };

  void check_fit(const WouldAdmit& would_admit);
  std::int64_t size_after_eviction(std::int64_t limit) const;
  void reserve_candidates(std::int64_t added_keys);

  /// Sets or clears kProtected on the call's keys. Returns a hash of those that it changed.
  std::uint64_t protect(bool on);

  /// The same for the held keys that have a row. Returns how many it changed.
  std::int64_t protect_held(bool on);

  /// Removes the `count` least worthy keys among those with a row, or among the pending ones.
  void evict_least(bool rows, std::int64_t count, std::uint64_t salt);

  Store& store_;
  const Batch* batch_ = nullptr;  // Null for a change of the limit.
  std::int64_t limit_;            // The shard's share of `max_rows`, or 0 for no limit.
  std::vector<std::shared_ptr<const Hold>> holds_;
  std::vector<Candidate> candidates_;
};

}  // namespace stepwell::table
