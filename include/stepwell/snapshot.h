// Serving lookups from a table's export, without loading it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "stepwell/table.h"

namespace stepwell {

namespace table {
struct Export;
}

/// A read-only view of a folder that Table::export_to() has written.
///
///     Snapshot served("export");
///     served.lookup(keys, rows);   // From any number of threads.
///     served.refresh();            // Moves on to the newest export.
///
/// Memory: the rows and their index are mapped, not read. So opening takes no time, processes share
/// the pages, and an export may be larger than RAM. The mapped files may be removed or renamed, but
/// nothing may write to them: as with any mapping, reading one that was cut short raises SIGBUS.
///
/// Thread safety: any thread may call any method at any time. Each call sees one version of the
/// export, and no lookup waits for a refresh. A forked child may go on using the snapshot.
///
/// Errors: each 4 KiB of a file is compared with its checksum when it is first used. A call that
/// needs a damaged part throws InvalidArgument, and leaves its output unspecified.
class Snapshot {
 public:
  using Keys = Table::Keys;

  explicit Snapshot(const std::filesystem::path& folder);

  /// A copy starts on the same version and shares its memory, but refreshes by itself.
  Snapshot(const Snapshot& other);
  Snapshot& operator=(const Snapshot&) = delete;

  /// Copies out `dim` floats for each key. Keys without a row read as zeros.
  void lookup(Keys keys, std::span<float> rows) const;

  /// Writes, for each key, whether it has a row.
  void contains(Keys keys, std::span<bool> out) const;

  /// The keys that have a row, in no particular order. It reads the whole export.
  std::vector<std::uint64_t> keys() const;

  /// Starts a pass over all rows, at most `batch` at a time. The pass stays on the version that it
  /// starts on, and may outlive the snapshot.
  TableItems items(std::int64_t batch = 65536) const;

  /// Moves to the export that the folder holds now, and returns whether that is another one. It
  /// first reads and checks all files that are new. If one is missing or damaged, or `dim` has
  /// changed, it throws and the old version stays in use.
  bool refresh(const Progress& progress = {});

  std::int64_t dim() const { return dim_; }
  std::int64_t size() const;  ///< The number of rows.

 private:
  friend struct table::Export;

  std::shared_ptr<const table::Export> version_;  // Read it through Export::of().
  std::int64_t dim_;
};

}  // namespace stepwell
