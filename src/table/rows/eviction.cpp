// Removing keys, and choosing which to remove.
#include "table/rows/eviction.h"

#include <algorithm>

#include "base/describe.h"
#include "table/index/key_groups.h"

namespace stepwell::table {
namespace {

/// Pending keys are limited to this many times `max_rows`.
constexpr std::int64_t kPendingPerRow = 2;

/// The store's share of `max_rows`, or 0 for no limit. The shares of all shards add up to it.
std::int64_t share_of(std::optional<std::int64_t> max_rows, const Store& store) {
  return max_rows ? (*max_rows + store.shard.index) / store.shard.count : 0;
}

/// Lists the key for the next delta. If the list grows too long or memory runs out, it is dropped,
/// and the next save is a full one.
void log_erased(Store& store, std::uint64_t key) {
  Changes& changes = store.changes;
  if (changes.needs_full_save) return;
  constexpr std::int64_t kAlwaysKept = 1 << 16;
  try {
    changes.erased.push_back(key);
    changes.needs_full_save = std::ssize(changes.erased) > kAlwaysKept + store.rows.size() / 2;
  } catch (const std::bad_alloc&) {
    changes.needs_full_save = true;
  }
  if (changes.needs_full_save) changes.erased = std::vector<std::uint64_t>();
}

/// Frees a key's row and updates the counters. The caller removes the entry from the index.
void release(Store& store, Entry entry) {
  if (entry.has_row()) {
    store.rows.give_back(entry.slot());
  } else {
    --store.pending;
  }
  log_erased(store, entry.key());
}

void erase_key(Store& store, std::uint64_t key) {
  const Entry entry = store.index.find(key);
  if (entry.slot() == kVacant) return;
  release(store, entry);
  store.index.erase(entry);
}

}  // namespace

std::int64_t erase_keys(Store& store, Table::Keys keys) {
  const std::int64_t before = store.rows.size();
  for (const std::uint64_t key : keys) erase_key(store, key);
  store.next_generation();
  return before - store.rows.size();
}

std::int64_t evict_unseen(Store& store, std::uint32_t unseen) {
  const std::int64_t before = store.rows.size();
  store.index.erase_if(
      [unseen, now = store.epoch](Entry entry) { return now - entry.seen() >= unseen; },
      [&](Entry entry) { release(store, entry); });
  ++store.epoch;
  store.next_generation();
  store.evicted += before - store.rows.size();
  return before - store.rows.size();
}

Evictor::Evictor(Store& store, const Batch& batch, const WouldAdmit& would_admit)
    : store_(store), batch_(&batch), limit_(share_of(store.options.max_rows, store)) {
  if (limit_ == 0) return;
  holds_ = store.holds->alive();
  std::int64_t held = 0;
  for (const auto& hold : holds_) held += std::ssize(hold->keys);
  if (batch.size + std::min(held, store.rows.size()) > limit_) check_fit(would_admit);
  reserve_candidates(batch.size);
}

void Evictor::check_fit(const WouldAdmit& would_admit) {
  std::vector<KeyGroups> tasks = group_tasks(*batch_);
  for (KeyGroups& groups : tasks) groups.count_occurrences(*batch_);
  const std::int64_t held = protect_held(true);
  std::int64_t needed = held;
  for_each_group(tasks, [&](const KeyGroups& groups, std::uint32_t group) {
    const std::uint64_t key = groups.keys()[group];
    const Entry entry = store_.index.find(key);
    needed += entry.has_row() ? !(entry.flags() & kProtected)
                              : would_admit(key, entry, groups.occurrences()[group]);
  });
  protect_held(false);
  if (needed <= limit_) return;
  const std::string waiting = base::join("; ", held,
                                         " of them wait for a step, so raise max_rows, "
                                         "step more often, or freeze a table that is not to train");
  throw InvalidArgument(base::join("Table: this call needs ", needed, " rows at once, but ",
                                   store_.shard.count > 1 ? "a shard's share of " : "",
                                   "max_rows is ", limit_, held > 0 ? waiting : ""));
}

Evictor::Evictor(Store& store, std::optional<std::int64_t> max_rows)
    : store_(store), limit_(share_of(max_rows, store)) {
  if (limit_ > 0) reserve_candidates(0);
}

/// An eviction scans the whole index, so a growing table frees a sixteenth of its rows at once.
std::int64_t Evictor::size_after_eviction(std::int64_t limit) const {
  return batch_ ? limit - limit / 16 : limit;
}

void Evictor::reserve_candidates(std::int64_t added_keys) {
  const auto victims = [&](std::int64_t held, std::int64_t limit) {
    return held + added_keys > limit ? held + added_keys - size_after_eviction(limit) : 0;
  };
  const std::int64_t most_victims = std::max(victims(store_.rows.size(), limit_),
                                             victims(store_.pending, kPendingPerRow * limit_));
  candidates_.reserve(2 * static_cast<std::size_t>(most_victims));
}

std::uint64_t Evictor::protect(bool on) {
  std::uint64_t hash = 0;
  if (!batch_) return hash;
  store_.index.find_each(batch_->keys.get(), 0, batch_->size, [&](std::uint32_t, Entry entry) {
    if (((entry.flags() & kProtected) != 0) == on) return;
    entry.flags() ^= kProtected;
    hash += hash_of(entry.key());
  });
  return hash;
}

std::int64_t Evictor::protect_held(bool on) {
  std::int64_t changed = 0;
  for (const auto& hold : holds_) {
    const auto size = static_cast<std::uint32_t>(hold->keys.size());
    store_.index.find_each(hold->keys.data(), 0, size, [&](std::uint32_t, Entry entry) {
      if (!entry.has_row() || ((entry.flags() & kProtected) != 0) == on) return;
      entry.flags() ^= kProtected;
      ++changed;
    });
  }
  return changed;
}

void Evictor::make_room() {
  const std::int64_t rows = store_.rows.size(), most_pending = kPendingPerRow * limit_;
  if (limit_ == 0 || (rows <= limit_ && store_.pending <= most_pending)) return;
  // Ties are broken by a hash that changes with the call, so that no key always loses.
  const std::uint64_t salt = protect(true);
  if (rows > limit_) {
    protect_held(true);
    evict_least(true, rows - size_after_eviction(limit_), salt);
    protect_held(false);
  }
  protect(false);
  store_.evicted += rows - store_.rows.size();
  if (store_.pending > most_pending) {
    evict_least(false, store_.pending - size_after_eviction(most_pending), salt);
  }
}

/// Selects in one scan. Whenever the candidates reach twice `count`, the better half is dropped.
void Evictor::evict_least(bool rows, std::int64_t count, std::uint64_t salt) {
  const auto goes_before = [salt](const Candidate& a, const Candidate& b) {
    return a.worth != b.worth ? a.worth < b.worth : hash_of(a.key + salt) < hash_of(b.key + salt);
  };
  std::optional<Candidate> first_spared;
  const auto keep_the_least = [&] {
    if (std::ssize(candidates_) <= count) return;
    std::ranges::nth_element(candidates_, candidates_.begin() + count, goes_before);
    first_spared = candidates_[static_cast<std::size_t>(count)];
    candidates_.resize(static_cast<std::size_t>(count));
  };

  candidates_.clear();
  store_.index.for_each([&](Entry entry) {
    if (entry.has_row() != rows || (entry.flags() & kProtected)) return;
    constexpr std::uint32_t kOldest = UINT32_MAX / kRounds;
    const std::uint32_t staleness = std::min(store_.epoch - entry.seen(), kOldest) * kRounds +
                                    (store_.rounds[rows] - entry.round()) % kRounds;
    const Candidate candidate{std::uint64_t{~staleness} << 32 | entry.count(), entry.key()};
    if (first_spared && !goes_before(candidate, *first_spared)) return;
    candidates_.push_back(candidate);
    if (std::ssize(candidates_) == 2 * count) keep_the_least();
  });
  keep_the_least();
  for (const Candidate& victim : candidates_) erase_key(store_, victim.key);
  // A lowered limit may take only a few keys. Counting that as a round could make stamps wrap.
  if (batch_) store_.rounds[rows] = (store_.rounds[rows] + 1) % kRounds;
  store_.next_generation();
}

}  // namespace stepwell::table
