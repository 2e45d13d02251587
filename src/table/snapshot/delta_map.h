// Which of a chain's segments to ask first for a key.
#pragma once

#include "table/index/plane.h"
#include "table/snapshot/chain.h"

namespace stepwell::table {

/// A summary of all the deltas of a chain, so that a lookup reads one word in place of a filter for
/// each delta. It is in this process's memory, 8 bytes for each key that the deltas list.
///
/// A segment's *depth* is its place in the chain. A *cell* has, for each of up to four keys with
/// that home, 10 bits of the hash and the depth of the newest delta that lists it. Cells are filled
/// a page at a time when first needed, so opening an export reads no index. Threads that fill the
/// same page write the same values, so there is no lock for a fork to inherit.
class DeltaMap {
 public:
  using Cell = std::uint64_t;

  /// The cells that tell nothing: one that is not filled yet, and one with too many keys.
  static constexpr Cell kUnfilled = 0, kCrowded = 1;

  explicit DeltaMap(const SegmentChain& chain);

  const Cell* cell_of(std::uint64_t hash) const { return cells() + home_of(hash, size_); }
  static Cell read(const Cell* cell) { return __atomic_load_n(cell, __ATOMIC_RELAXED); }

  /// No deeper segment lists the hash, and this one nearly always does, unless it is the base. For
  /// a cell that tells nothing it is 0.
  STEPWELL_INLINE static std::uint32_t depth_in(Cell cell, std::uint64_t hash) {
    // Adding kTag to the difference of two tags sets the spare bit unless they are equal. At most
    // one entry in use matches, and the last product moves its depth to the top.
    const Cell matches = ~((cell ^ kEach * (hash & kTag)) + kEach * kTag) & kEach * kSpare;
    return static_cast<std::uint32_t>((cell & matches * 2 * kMaxDepth) * kEach >> 59);
  }

  /// The same for any hash. `chain` is the constructor's. Throws if a delta's index is damaged.
  std::uint32_t deepest(const SegmentChain& chain, std::uint64_t hash) const;

  /// Fills all cells, so that no lookup has to.
  void fill(const SegmentChain& chain) const;

 private:
  /// An entry has 16 bits: from the top, a depth, a spare zero, and a tag from the hash. An unused
  /// one is kTag, with a depth of 0.
  static constexpr Cell kEach = 0x0001'0001'0001'0001, kMaxDepth = 31, kSpare = 0x400, kTag = 0x3ff;
  static constexpr std::uint32_t kCellsPerPage = 512;

  Cell* cells() const { return reinterpret_cast<Cell*>(memory_.get()); }
  void fill_page(const SegmentChain& chain, std::uint32_t first) const;

  /// The cell with one more key. Deltas must come from new to old.
  static Cell with_key(Cell cell, std::uint64_t hash, std::size_t depth);

  std::uint32_t size_;
  Mapping memory_;
};

}  // namespace stepwell::table
