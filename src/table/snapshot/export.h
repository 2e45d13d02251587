// One version of an export, mapped: what a Snapshot reads until its next refresh.
#pragma once

#include "stepwell/snapshot.h"
#include "table/snapshot/delta_map.h"

namespace stepwell::table {

/// What it serves never changes, and any number of threads may read it.
struct Export {
  /// The snapshot's version. Holding the result keeps its files mapped.
  static std::shared_ptr<const Export> of(const Snapshot& snapshot);

  /// Writes the address of each key's row, or that of `zeros`. It takes at most kBurstKeys.
  void locate(Table::Keys keys, const std::byte** rows) const;
  static constexpr std::size_t kBurstKeys = 2048;

  std::filesystem::path folder;  // Absolute.
  ExportManifest manifest;
  std::vector<SegmentChain> shards;
  std::vector<std::byte> zeros;  // Stands in for the row of a key that has none.
  std::size_t deltas = 0;        // Of the shard that has the most.
  std::vector<DeltaMap> maps;    // By shard, if there is any delta.
  bool fits_in_memory = false;
};

}  // namespace stepwell::table
