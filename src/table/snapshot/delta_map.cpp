#include "table/snapshot/delta_map.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "stepwell/context.h"

namespace stepwell::table {
namespace {

/// It follows from the size of the files, and not from what the manifest claims they list.
std::uint32_t cells_for(const SegmentChain& chain) {
  std::uint64_t cells = 1;
  for (const auto& delta : std::span(chain).subspan(1)) cells += kKeysPerHome * delta->info().homes;
  return static_cast<std::uint32_t>(std::min<std::uint64_t>(cells, INT32_MAX));
}

/// Calls visit(hash) for those from `least` to `most` that the segment lists.
void for_each_listed(const MappedSegment& segment, std::uint64_t least, std::uint64_t most,
                     auto visit) {
  const SegmentInfo& info = segment.info();
  for (std::uint64_t b = home_of(least, info.homes); b < info.buckets; ++b) {
    const SegmentBucket& bucket = segment.bucket(b);
    for (unsigned i = 0; i < SegmentBucket::kEntries; ++i) {
      if (bucket.hashes[i] > most && b >= home_of(most, info.homes)) return;
      if (bucket.place(i) == SegmentBucket::kUnused) break;
      if (bucket.hashes[i] >= least && bucket.hashes[i] <= most) visit(bucket.hashes[i]);
    }
  }
}

}  // namespace

DeltaMap::DeltaMap(const SegmentChain& chain) : size_(cells_for(chain)) {
  // Linux aligns a mapping for huge pages only if its size is a multiple of theirs.
  constexpr std::size_t kHugePage = std::size_t{1} << 21;
  const std::size_t bytes = size_ * sizeof(Cell);
  memory_ = map_memory((bytes + kHugePage - 1) / kHugePage * kHugePage);
  prefer_huge_pages(memory_.get(), bytes);
}

DeltaMap::Cell DeltaMap::with_key(Cell cell, std::uint64_t hash, std::size_t depth) {
  if (cell == kCrowded || depth_in(cell, hash) > 0) return cell;
  return depth > kMaxDepth || cell >> 48 != kTag ? kCrowded
                                                 : cell << 16 | depth << 11 | (hash & kTag);
}

void DeltaMap::fill_page(const SegmentChain& chain, std::uint32_t first) const {
  const std::uint32_t count = std::min(kCellsPerPage, size_ - first);
  const auto least_in = [&](std::uint64_t cell) {
    return ((cell << 32) + size_ - 1) / size_ << 32;
  };
  std::array<Cell, kCellsPerPage> page;
  page.fill(kEach * kTag);
  for (std::size_t depth = chain.size() - 1; depth > 0; --depth) {
    for_each_listed(*chain[depth], least_in(first), least_in(first + count) - 1,
                    [&](std::uint64_t hash) {
                      Cell& cell = page[home_of(hash, size_) - first];
                      cell = with_key(cell, hash, depth);
                    });
  }
  for (std::uint32_t i = 0; i < count; ++i) {
    std::atomic_ref(cells()[first + i]).store(page[i], std::memory_order_relaxed);
  }
}

std::uint32_t DeltaMap::deepest(const SegmentChain& chain, std::uint64_t hash) const {
  if (read(cell_of(hash)) == kUnfilled) {
    fill_page(chain, static_cast<std::uint32_t>(home_of(hash, size_)) & -kCellsPerPage);
  }
  const Cell cell = read(cell_of(hash));
  return cell == kCrowded ? static_cast<std::uint32_t>(chain.size() - 1) : depth_in(cell, hash);
}

void DeltaMap::fill(const SegmentChain& chain) const {
  for (std::uint32_t first = 0; first < size_; first += kCellsPerPage) fill_page(chain, first);
}

}  // namespace stepwell::table
