// Opening a snapshot, moving it to a newer export, and reading one whole.
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <mutex>
#include <utility>

#include "cpu/isa.h"
#include "cpu/threads.h"
#include "stepwell/internal/snapshot.h"
#include "table/checkpoint/progress.h"
#include "table/snapshot/export.h"

namespace stepwell {
namespace {

using namespace table;
namespace fs = std::filesystem;
using Version = std::shared_ptr<const Export>;

/// Guards the `version_` of all snapshots, and is held only to copy or swap that pointer. There is
/// one for all so that fork() can take it: a child must not inherit it from a thread that is gone.
std::mutex version_mutex;
[[maybe_unused]] const int kVersionForkHandler = pthread_atfork(
    [] { version_mutex.lock(); }, [] { version_mutex.unlock(); }, [] { version_mutex.unlock(); });

/// The machine's RAM, or the container's limit if that is lower.
std::uint64_t usable_memory() {
  auto bytes = static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  for (const char* path :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (std::uint64_t limit = 0; std::ifstream(path) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

std::uint64_t bytes_on_disk(const Export& version) {
  std::uint64_t bytes = 0;
  for (const SegmentChain& chain : version.shards) {
    for (const auto& segment : chain) bytes += store::bytes_with_checksums(segment->layout().end);
  }
  return bytes;
}

/// If an export can stay in memory, a page fault reads a huge page. That warms it quickly, and
/// spares lookups most misses in the TLB. If it cannot, more than one page would only push out the
/// rows that are in use.
void tune_page_faults(Export& version) {
  version.fits_in_memory = bytes_on_disk(version) <= usable_memory() / 2;
  for (const SegmentChain& chain : version.shards) {
    for (const auto& segment : chain) {
      const store::MappedPages& pages = segment->pages();
      version.fits_in_memory ? pages.expect_to_read_all() : pages.expect_random_reads();
    }
  }
}

/// Maps the files of `manifest`, apart from those that `old` has already.
Version open_files(const fs::path& folder, const ExportManifest& manifest, const Export* old) {
  // The loops read whole vectors, so up to one of those past the end of a row.
  constexpr std::size_t kVectorBytes = 64;
  Export next{folder, manifest, {}, std::vector<std::byte>(manifest.row_bytes() + kVectorBytes)};
  const bool may_share =
      old && old->manifest.dtype == manifest.dtype && old->shards.size() == manifest.shards.size();
  for (std::size_t shard = 0; shard < manifest.shards.size(); ++shard) {
    next.shards.push_back(
        open_chain(folder, manifest, shard, may_share ? old->shards[shard] : SegmentChain()));
    next.deltas = std::max(next.deltas, next.shards.back().size() - 1);
  }
  if (next.deltas > 0) next.maps = std::vector<DeltaMap>(next.shards.begin(), next.shards.end());
  tune_page_faults(next);
  return std::make_shared<const Export>(std::move(next));
}

/// The export that the folder holds, which is `old` if nothing has changed.
///
/// Readers take no lock, so a writer may replace the manifest and remove its files before they are
/// mapped. A missing file is therefore an error only if the manifest is still the same.
Version open_newest(const fs::path& folder, const Version& old) {
  for (ExportManifest manifest = read_export_manifest_in(folder);;) {
    if (old && manifest == old->manifest) return old;
    if (old && manifest.dim != old->manifest.dim) {
      io::refuse(folder.string(), "its rows now have dim ", manifest.dim, " instead of ",
                 old->manifest.dim, "; open a new Snapshot for them");
    }
    try {
      return open_files(folder, manifest, old.get());
    } catch (const FileError& error) {
      if (error.code() != ENOENT) throw;
      const ExportManifest tried = std::exchange(manifest, read_export_manifest_in(folder));
      if (manifest == tried) throw;
    }
  }
}

/// Checks every page of the segments that are not shared with `old`.
void check_new_segments(const Export& next, const Export* old, const Progress& progress) {
  std::vector<const MappedSegment*> segments;
  std::uint64_t bytes = 0;
  for (std::size_t shard = 0; shard < next.shards.size(); ++shard) {
    for (const auto& segment : next.shards[shard]) {
      if (old && shard < old->shards.size() && std::ranges::count(old->shards[shard], segment)) {
        continue;
      }
      segments.push_back(segment.get());
      bytes += segment->layout().end;
    }
  }
  ProgressMeter meter(progress, bytes);
  for (const MappedSegment* segment : segments) {
    const std::uint64_t end = segment->layout().end;
    for (std::uint64_t offset = 0; offset < end; offset += io::kBufferBytes) {
      const std::uint64_t size = std::min<std::uint64_t>(end - offset, io::kBufferBytes);
      if (!next.fits_in_memory) segment->pages().read_ahead(offset, size);  // It takes small pages.
      segment->pages().at(offset, size);
      meter.advance(size);
    }
  }
}

/// Stays right if the process changes its directory, and follows a symbolic link that is repointed.
fs::path absolute_folder(const fs::path& folder) {
  std::error_code error;
  fs::path result = fs::absolute(folder, error);
  if (error) io::fail("open", folder, error.value());
  return result;
}

/// Reads the rows of all shards, one shard after the other. The export must outlive it.
class ExportReader {
 public:
  explicit ExportReader(const Export& version) : rest_(version.shards), chain_(SegmentChain()) {
    settle();
  }

  bool done() const { return chain_.done(); }
  std::uint64_t key() const { return key_of(chain_.hash()); }
  const std::byte* row() const { return chain_.row(); }
  void next() {
    chain_.next();
    settle();
  }

 private:
  void settle() {
    for (; chain_.done() && !rest_.empty(); rest_ = rest_.subspan(1))
      chain_ = ChainReader(rest_[0]);
  }

  std::span<const SegmentChain> rest_;
  ChainReader chain_;
};

}  // namespace

Version Export::of(const Snapshot& snapshot) {
  const std::lock_guard lock(version_mutex);
  return snapshot.version_;
}

Snapshot::Snapshot(const fs::path& folder)
    : version_(open_newest(absolute_folder(folder), nullptr)), dim_(version_->manifest.dim) {}

Snapshot::Snapshot(const Snapshot& other) : version_(Export::of(other)), dim_(other.dim_) {}

bool Snapshot::refresh(const Progress& progress) {
  const Version first = Export::of(*this);
  // If another thread's refresh ends first, its version may be the newer, so this one starts over.
  for (Version old = first;; old = Export::of(*this)) {
    Version next = open_newest(old->folder, old);
    if (next == old) return old != first;
    check_new_segments(*next, old.get(), progress);
    for (std::size_t s = 0; s < next->maps.size(); ++s) next->maps[s].fill(next->shards[s]);
    const std::lock_guard lock(version_mutex);
    if (version_ != old) continue;
    version_.swap(next);
    return true;
  }
}

std::int64_t Snapshot::size() const {
  const Version version = Export::of(*this);
  std::int64_t rows = 0;
  for (const ChainInfo& chain : version->manifest.shards) rows += chain.rows;
  return rows;
}

std::vector<std::uint64_t> Snapshot::keys() const {
  const Version version = Export::of(*this);
  std::vector<std::uint64_t> keys;
  for (ExportReader reader(*version); !reader.done(); reader.next()) keys.push_back(reader.key());
  return keys;
}

TableItems Snapshot::items(std::int64_t batch) const {
  const Version version = Export::of(*this);
  const auto next = [version, place = ExportReader(*version)](std::int64_t limit) mutable {
    std::optional<TableItems::Batch> items;
    if (place.done()) return items;
    auto& [keys, floats] = items.emplace();
    std::vector<const std::byte*> rows;
    ExportReader reader = place;  // A copy, so that a call which throws skips no rows.
    for (; !reader.done() && std::ssize(keys) < limit; reader.next()) {
      keys.push_back(reader.key());
      rows.push_back(reader.row());
    }
    const ExportManifest& format = version->manifest;
    floats.resize(rows.size() * static_cast<std::size_t>(format.dim));
    const cpu::DefaultFloatMode mode;
    cpu::packed_loops(format.dtype)
        .unpack(rows.data(), std::ssize(rows), format.dim, floats.data());
    place = std::move(reader);
    return items;
  };
  return {"Snapshot.items", batch, next};
}

std::string detail::dtype_name(const Snapshot& snapshot) {
  return base::name_of(Export::of(snapshot)->manifest.dtype);
}

detail::ExportSummary detail::inspect(const Snapshot& snapshot, const Progress& progress) {
  const Version version = Export::of(snapshot);
  check_new_segments(*version, nullptr, progress);
  return {std::ssize(version->shards), static_cast<std::int64_t>(version->deltas),
          static_cast<std::int64_t>(bytes_on_disk(*version))};
}

}  // namespace stepwell
