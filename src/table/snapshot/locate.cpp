// Finding the rows of a burst of keys in an export.
#include <algorithm>

#include "table/index/sharding.h"
#include "table/snapshot/export.h"

namespace stepwell::table {
namespace {

/// A key's row, or null, by asking each segment that may list it, from new to old.
const std::byte* search_chain(const Export& source, std::size_t shard, std::uint64_t hash) {
  const SegmentChain& chain = source.shards[shard];
  std::uint32_t depth = source.deltas > 0 ? source.maps[shard].deepest(chain, hash) : 0;
  for (; depth > 0; --depth) {
    if (!chain[depth]->may_list(hash)) continue;
    if (const auto answer = chain[depth]->find(hash); answer.is_listed) return answer.row;
  }
  return chain[0]->find(hash).row;
}

/// Keys pass through three stages, a few at a time: each prefetches what the next will read. A
/// prefetch that misses the TLB holds up later instructions, so they are issued back to back, where
/// those misses overlap. The few keys that one bucket does not settle are put off to the end.
template <bool kHasDeltas>
void locate_in(const Export& source, Table::Keys keys, const std::byte** rows, auto shard_at) {
  constexpr std::size_t kFew = 16, kAhead = 64;
  const SegmentChain* const chains = source.shards.data();
  const DeltaMap* const maps = source.maps.data();
  std::uint64_t hashes[Export::kBurstKeys];
  constexpr std::size_t kRing = 2 * kAhead;
  const MappedSegment* segments[kRing];
  const SegmentBucket* buckets[kRing];
  std::uint16_t put_off[2 * Export::kBurstKeys];  // Two stages may each name a key.
  std::size_t left = 0;

  const auto hash = [&](std::size_t i)
                        __attribute__((always_inline)) { hashes[i] = export_hash(keys[i]); };
  const auto prefetch_cell = [&](std::size_t i) __attribute__((always_inline)) {
    if constexpr (kHasDeltas) __builtin_prefetch(maps[shard_at(i)].cell_of(hashes[i]));
  };
  const auto choose_bucket = [&](std::size_t i) __attribute__((always_inline)) {
    const SegmentChain& chain = chains[shard_at(i)];
    DeltaMap::Cell cell = 0;
    if constexpr (kHasDeltas) {
      cell = DeltaMap::read(maps[shard_at(i)].cell_of(hashes[i]));
      if (cell <= DeltaMap::kCrowded) [[unlikely]] {
        put_off[left++] = static_cast<std::uint16_t>(i);
        for (const auto& delta : std::span(chain).subspan(1)) delta->prefetch_filter(hashes[i]);
      }
    }
    segments[i % kRing] = chain[DeltaMap::depth_in(cell, hashes[i])].get();
    buckets[i % kRing] = segments[i % kRing]->home(hashes[i]);
  };
  const auto prefetch_bucket = [&](std::size_t i) __attribute__((always_inline)) {
    __builtin_prefetch(buckets[i % kRing]);
  };
  const auto search = [&](std::size_t i) __attribute__((always_inline)) {
    const SegmentBucket* const bucket = buckets[i % kRing];
    rows[i] = segments[i % kRing]->row_at_home(bucket, hashes[i]);
    if (rows[i]) [[likely]]
      return;
    __builtin_prefetch(bucket + (bucket->hashes[SegmentBucket::kEntries - 1] < hashes[i]));
    put_off[left++] = static_cast<std::uint16_t>(i);
  };

  for (std::size_t step = 0; step < keys.size() + 2 * kAhead; step += kFew) {
    const auto run = [&](std::size_t behind, auto stage) __attribute__((always_inline)) {
      const std::size_t first = step - behind;
      if (first >= keys.size()) return;
      if (first + kFew <= keys.size()) [[likely]] {
        for (std::size_t i = 0; i < kFew; ++i) stage(first + i);
      } else {
        for (std::size_t i = first; i < keys.size(); ++i) stage(i);
      }
    };
    run(0, hash);
    run(0, prefetch_cell);
    run(kAhead, choose_bucket);
    run(kAhead, prefetch_bucket);
    run(2 * kAhead, search);
  }
  for (const std::size_t i : std::span(put_off, left)) {
    const std::byte* const row = search_chain(source, shard_at(i), hashes[i]);
    rows[i] = row ? row : source.zeros.data();
  }
}

}  // namespace

void Export::locate(Table::Keys keys, const std::byte** rows) const {
  const auto run = [&](auto shard_at) {
    if (deltas > 0) return locate_in<true>(*this, keys, rows, shard_at);
    locate_in<false>(*this, keys, rows, shard_at);
  };
  if (shards.size() == 1) return run([](std::size_t) { return std::size_t{0}; });
  std::uint16_t owners[kBurstKeys];
  std::ranges::transform(keys, owners, [&](std::uint64_t key) {
    return static_cast<std::uint16_t>(shard_of(key, std::ssize(shards)));
  });
  run([&](std::size_t i) { return std::size_t{owners[i]}; });
}

}  // namespace stepwell::table
