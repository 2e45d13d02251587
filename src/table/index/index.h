// A table's hash index, from a key to its slot, count and age.
//
// It uses linear probing over buckets of one cache line. The keys are split by hash into 256
// partitions. Each grows by itself, which spreads out the pauses for growth, and a parallel call
// gives each partition to one thread, so no key needs a lock.
#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "formats/random.h"
#include "table/index/plane.h"

namespace stepwell::table {

using cpu::kFirstRow;

/// The two slots below kFirstRow read as zeros and mark entries without a row. Since the slot says
/// whether an entry is in use, every 64-bit value can be a key.
inline constexpr Slot kVacant = 0;
inline constexpr Slot kPending = 1;  // Counted, but not admitted.

inline constexpr unsigned kPartitionBits = 8;
inline constexpr std::size_t kPartitions = std::size_t{1} << kPartitionBits;

inline std::uint64_t hash_of(std::uint64_t key) { return format::mix(key); }
inline std::size_t partition_of(std::uint64_t hash) { return hash >> (64 - kPartitionBits); }

/// Three entries in one cache line. Those in use come first.
struct alignas(64) Bucket {
  static constexpr unsigned kEntries = 3;

  std::uint64_t keys[kEntries];
  Slot slots[kEntries];
  std::uint32_t counts[kEntries];
  std::uint32_t seen[kEntries];  // The table's epoch at the last pull.
  std::uint8_t flags[kEntries];

  /// The key's entry, or else the first vacant one, or else kEntries: the search must go on.
  unsigned search(std::uint64_t key) const {
    const unsigned past_first = keys[0] != key;
    const unsigned i = past_first << (keys[1] != key);
    if (keys[i] == key && slots[i] != kVacant) [[likely]]
      return i;
    return size();
  }

  unsigned size() const {
    return 0u + (slots[0] != kVacant) + (slots[1] != kVacant) + (slots[2] != kVacant);
  }
};

/// The low bits of an entry's flags.
inline constexpr std::uint8_t kChanged = 1;    // The key has changed since the last save.
inline constexpr std::uint8_t kProtected = 2;  // The running eviction must spare the key.

/// The other six bits hold the round of eviction in which the key was last seen, modulo kRounds
/// (see Store::rounds). Each round evicts the stalest sixteenth, so no key falls that far behind.
inline constexpr std::uint32_t kRounds = 64;

/// A reference to one entry of a bucket. It is valid until its partition gains or loses a key.
struct Entry {
  Bucket* bucket;
  unsigned i;

  std::uint64_t& key() const { return bucket->keys[i]; }
  Slot& slot() const { return bucket->slots[i]; }
  std::uint32_t& count() const { return bucket->counts[i]; }
  std::uint32_t& seen() const { return bucket->seen[i]; }
  std::uint8_t& flags() const { return bucket->flags[i]; }
  std::uint32_t round() const { return flags() >> 2; }
  void set_round(std::uint32_t round) const {
    flags() = static_cast<std::uint8_t>((flags() & 3u) | round << 2);
  }
  /// Marks the key as changed, and as seen in this epoch and round.
  void stamp(std::uint32_t epoch, std::uint32_t round) const {
    seen() = epoch;
    flags() = static_cast<std::uint8_t>(kChanged | round << 2);
  }
  bool has_row() const { return slot() >= kFirstRow; }
};

/// The memory of all partitions, in pages of one size. Partitions thus share huge pages, and the
/// pages that one frees when it grows are reused by the next.
class PagePool {
 public:
  static constexpr std::uint32_t kBuckets = 64;

  /// Pages are aligned to their size.
  static bool ends_a_page(const Bucket* bucket) {
    return reinterpret_cast<std::uintptr_t>(bucket + 1) % (kBuckets * sizeof(Bucket)) == 0;
  }

  /// Allocates, so that take() cannot fail while at most `pages` are in use, and the lists that it
  /// returns from now on have at most `listed` in all.
  void reserve(std::uint64_t pages, std::uint64_t listed);

  /// take() returns a list of zeroed pages, which lasts as long as the pool. Both are thread-safe.
  Bucket** take(std::size_t count);
  void give_back(std::span<Bucket* const> pages);

  std::uint64_t pages() const { return used_; }
  std::uint64_t bytes() const { return pages() * plane_.view().bytes + listed_ * sizeof(Bucket*); }

 private:
  struct FreePage {
    FreePage* next;
  };

  Plane plane_{kBuckets * sizeof(Bucket)};
  Slot used_ = 0;
  FreePage* free_ = nullptr;
  // Lists are never reused. As partitions grow geometrically, all old ones take 1% of the pages.
  std::vector<Mapping> list_memory_;
  std::span<Bucket*> unlisted_;
  std::uint64_t listed_ = 0;
  std::mutex mutex_;
};

/// A hash table for the keys with one value of partition_of(). It holds only what a search reads,
/// so that the partitions of many tables stay in the cache. Index changes it.
class Partition {
 public:
  /// The bucket at which the search for a key starts, and the one at which it goes on.
  std::uint32_t home(std::uint64_t hash) const {
    const std::uint32_t spread = static_cast<std::uint32_t>(hash >> 24) * multiplier_;
    return static_cast<std::uint32_t>(std::uint64_t{spread} * buckets_ >> 32);
  }
  std::uint32_t next(std::uint32_t b) const { return b + 1 == buckets_ ? 0 : b + 1; }
  Bucket& at(std::uint32_t b) const {
    return pages_[b / PagePool::kBuckets][b % PagePool::kBuckets];
  }

  /// The key's entry, or the vacant one that it would take.
  Entry find(std::uint64_t key, std::uint64_t hash) const {
    for (std::uint32_t b = home(hash);; b = next(b)) {
      if (const unsigned i = at(b).search(key); i < Bucket::kEntries) return {&at(b), i};
    }
  }

  /// `visit` must not add or erase keys. How full a bucket is cannot be predicted, so a page's
  /// entries are first listed without a branch.
  template <class Visit>
  void for_each(Visit visit) const {
    for (Bucket* const page : std::span(pages_, page_count())) {
      std::uint8_t places[PagePool::kBuckets * Bucket::kEntries];
      unsigned count = 0;
      for (unsigned b = 0; b < PagePool::kBuckets; ++b) {
        for (unsigned i = 0; i < Bucket::kEntries; ++i) {
          places[count + i] = static_cast<std::uint8_t>(4 * b + i);
        }
        count += page[b].size();
      }
      for (const unsigned place : std::span(places, count))
        visit(Entry{page + place / 4, place % 4});
    }
  }

 private:
  friend class Index;

  std::size_t page_count() const { return buckets_ / PagePool::kBuckets; }

  Bucket** pages_ = nullptr;
  std::uint32_t buckets_ = 1;
  std::uint32_t multiplier_ = 1;
};

/// All partitions, and their memory. Threads may add keys at the same time, each to other
/// partitions.
class Index {
 public:
  Index();

  const Partition& of(std::uint64_t hash) const { return partitions[partition_of(hash)]; }
  Entry find(std::uint64_t key) const { return of(hash_of(key)).find(key, hash_of(key)); }

  /// Calls visit(i, entry) for each of keys[begin] to keys[end - 1], in no fixed order. The entry
  /// of a missing key is vacant. `visit` must not add or erase keys.
  template <class Visit>
  void find_each(const std::uint64_t* keys, std::uint32_t begin, std::uint32_t end,
                 Visit visit) const;

  template <class Visit>
  void for_each(Visit visit) const {
    for (const Partition& partition : partitions) partition.for_each(visit);
  }

  /// Allocates, so that find_or_add() cannot fail for this many keys. It takes constant time.
  void reserve(std::uint64_t keys);

  /// A key that is missing is added as pending, with a count of 0. `added` counts those.
  Entry find_or_add(std::uint64_t key, std::int64_t& added) {
    const std::uint64_t hash = hash_of(key);
    const std::size_t p = partition_of(hash);
    Entry entry = partitions[p].find(key, hash);
    if (entry.slot() != kVacant) return entry;
    if (sizes_[p] >= limits_[p]) {
      grow(p);
      entry = partitions[p].find(key, hash);
    }
    ++sizes_[p];
    ++added;
    entry.key() = key;
    entry.slot() = kPending;
    return entry;
  }

  void erase(Entry entry);

  /// Erases the entries for which goes(entry) is true, each after a call of release(entry). `goes`
  /// is asked repeatedly, and of vacant entries too, so that a bucket takes only one branch.
  template <class Goes, class Release>
  void erase_if(Goes goes, Release release) {
    const auto is_due = [goes](Entry entry) {
      return unsigned{entry.slot() != kVacant} & unsigned{goes(entry)};
    };
    for (const Partition& partition : partitions) {
      for (Bucket* const page : std::span(partition.pages_, partition.page_count())) {
        for (Bucket* bucket = page; bucket != page + PagePool::kBuckets; ++bucket) {
          if ((is_due({bucket, 0}) | is_due({bucket, 1}) | is_due({bucket, 2})) == 0) continue;
          for (Entry entry{bucket, 0}; entry.i < Bucket::kEntries; ++entry.i) {
            for (; is_due(entry); erase(entry)) release(entry);
          }
        }
      }
    }
  }

  std::uint64_t bytes() const { return pool_.bytes(); }

  std::array<Partition, kPartitions> partitions;

 private:
  using Counts = std::array<std::uint32_t, kPartitions>;

  void grow(std::size_t p);

  Counts sizes_{};
  Counts limits_{};  // The size at which a partition grows.
  /// The current term of each partition's geometric series of page counts.
  std::array<double, kPartitions> next_pages_{};
  PagePool pool_;
};

// Memory takes about a hundred searches' time to answer, so no search may wait for it by itself.
// One loop works out the homes of a burst of keys, and prefetches the addresses of their pages: a
// large index has too many for the cache. The next searches them, prefetching far ahead. The few
// searches that must go on to another bucket do so in further rounds.
template <class Visit>
STEPWELL_INLINE void Index::find_each(const std::uint64_t* keys, std::uint32_t begin,
                                      std::uint32_t end, Visit visit) const {
  constexpr std::uint32_t kBurst = 2048, kAhead = 128;
  Bucket* buckets[kBurst + kAhead];
  Bucket* const* pages[kBurst + kAhead];
  std::uint8_t lines[kBurst + kAhead];
  std::uint32_t unfinished[kBurst];
  for (std::uint32_t size = 0; begin < end; begin += size) {
    size = std::min(kBurst, end - begin);
    const std::uint32_t known = std::min(kBurst + kAhead, end - begin);
    for (std::uint32_t i = 0; i < known; ++i) {
      const std::uint64_t hash = hash_of(keys[begin + i]);
      const std::uint32_t home = of(hash).home(hash);
      pages[i] = of(hash).pages_ + home / PagePool::kBuckets;
      __builtin_prefetch(static_cast<const void*>(pages[i]));
      lines[i] = static_cast<std::uint8_t>(home % PagePool::kBuckets);
    }
    const auto fetch = [&](std::uint32_t i) __attribute__((always_inline)) {
      __builtin_prefetch(buckets[i] = *pages[i] + lines[i]);
    };
    for (std::uint32_t i = 0; i < std::min(known, kAhead); ++i) fetch(i);

    // A search that is unfinished moves to the front of `buckets`.
    std::uint32_t left = 0;
    const auto search = [&](Bucket* bucket, std::uint32_t key) __attribute__((always_inline)) {
      if (const unsigned i = bucket->search(keys[key]); i < Bucket::kEntries) [[likely]] {
        return visit(key, Entry{bucket, i});
      }
      if (PagePool::ends_a_page(bucket)) return visit(key, find(keys[key]));
      __builtin_prefetch(buckets[left] = bucket + 1);
      unfinished[left++] = key;
    };
    for (std::uint32_t i = 0; i < size; ++i) {
      if (i + kAhead < known) fetch(i + kAhead);
      search(buckets[i], begin + i);
    }
    while (const std::uint32_t round = std::exchange(left, 0)) {
      for (std::uint32_t i = 0; i < round; ++i) {
        __builtin_prefetch(buckets[i] + 1);
        search(buckets[i], unfinished[i]);
      }
    }
  }
}

}  // namespace stepwell::table
