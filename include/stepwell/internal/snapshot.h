// What the Python layer needs of exports beside the public API: pooled lookups, reading one whole,
// and exports that several shards write.
#pragma once

#include <string>
#include <vector>

#include "stepwell/internal/shards.h"
#include "stepwell/snapshot.h"

namespace stepwell::detail {

/// The type that exports call `name`. Throws if they have none.
DType export_dtype(const std::string& name);

/// The forward pass over snapshots, one for each of the pass's tables. It pools as over tables.
void embed(std::span<const Snapshot* const> snapshots, const ForwardPass& forward_pass,
           std::span<float> out);

/// The name of the type of the rows that the snapshot has now.
std::string dtype_name(const Snapshot& snapshot);

/// For a frozen module: writes the place of each id among the ascending `keys`. An id that is not
/// there, or is `padding`, gets the number of keys.
void find_sorted(std::span<const std::int64_t> keys, std::span<const std::int64_t> ids,
                 std::optional<std::int64_t> padding, std::int64_t* places);

struct ExportSummary {
  std::int64_t shards = 0;
  std::int64_t deltas = 0;  ///< Of the shard that has the most.
  std::int64_t bytes = 0;
};

/// Reads all of the snapshot's files, and throws if one is damaged.
ExportSummary inspect(const Snapshot& snapshot, const Progress& progress = {});

/// Coordinates one export of a sharded table, and keeps the folder locked meanwhile. One process
/// makes it; each shard then calls export_shard(); and commit() switches to all new files at once.
class ExportWriter {
 public:
  explicit ExportWriter(const std::filesystem::path& folder, const Progress& progress = {});
  ExportWriter(ExportWriter&&) noexcept;
  /// Without a commit, it removes the new files.
  ~ExportWriter();

  /// Takes what export_shard() returned, in the order of the shards. It calls `progress` once, at
  /// the last moment at which the export can be abandoned.
  void commit(std::span<const std::string> reports, const Progress& progress = {});

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// Writes this shard's file, and returns a report on it for ExportWriter::commit().
std::string export_shard(const Table& table, const std::filesystem::path& folder,
                         const ExportOptions& options);

}  // namespace stepwell::detail
