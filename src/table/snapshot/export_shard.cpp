// Exporting one table, or one shard of it: in full, or as a delta.
//
// A delta is found by comparing the table with the folder's export. So the table keeps no record of
// its exports, checkpoints cannot disturb them, and any process can continue a folder's chain.
#include <algorithm>
#include <cstring>
#include <deque>
#include <optional>

#include "stepwell/internal/snapshot.h"
#include "table/checkpoint/progress.h"
#include "table/rows/store.h"
#include "table/snapshot/chain.h"
#include "table/snapshot/segment_writer.h"

namespace stepwell {
namespace {

using namespace table;
namespace fs = std::filesystem;

/// Each delta is one more file to open and to map.
constexpr std::size_t kMaxDeltas = 16;

/// The hashes of the keys that a delta must list, ascending.
using Changed = std::deque<std::uint64_t>;

/// Runs read(), and returns false if it finds the old export missing or damaged.
bool try_reading(const auto& read) {
  try {
    read();
    return true;
  } catch (const Error&) {
    return false;
  }
}

/// How many keys the next delta may list, or nothing if the chain is full. All deltas together list
/// at most half as many keys as the base.
std::optional<std::uint64_t> room_for_delta(const ChainInfo& chain) {
  std::int64_t room = chain.segments[0].rows / 2;
  for (const SegmentInfo& delta : std::span(chain.segments).subspan(1)) {
    room -= std::int64_t{delta.rows} + delta.erased;
  }
  if (room < 0 || chain.segments.size() > kMaxDeltas) return std::nullopt;
  return room;
}

/// The keys whose packed rows differ between the table and the chain, or that only one of them has.
/// Nothing if there are more than `limit`, or if the chain is damaged.
std::optional<Changed> compare(TableScan& scan, const SegmentChain& chain, std::uint64_t limit,
                               const Progress& progress) {
  std::optional<ChainReader> old;
  Changed changed;
  const auto note_erased_below = [&](std::optional<std::uint64_t> hash) {
    for (; !old->done() && (!hash || old->hash() < *hash) && changed.size() <= limit; old->next()) {
      changed.push_back(old->hash());
    }
  };
  const auto compare_batch = [&](ExportItems items, const std::byte* row) {
    for (const ExportItem item : items) {
      note_erased_below(item.hash);
      const bool existed = !old->done() && old->hash() == item.hash;
      if (!existed || std::memcmp(old->row(), row, scan.row_bytes()) != 0) {
        changed.push_back(item.hash);
      }
      if (existed) old->next();
      row += scan.row_bytes();
    }
  };

  if (!try_reading([&] { old.emplace(chain); })) return std::nullopt;
  ProgressMeter meter(progress, scan.rows());
  bool is_whole = true;
  scan.for_each_batch([&](ExportItems items) {
    const io::Bytes rows = scan.pack(items);
    is_whole = try_reading([&] { compare_batch(items, rows.data()); });
    for (const auto& segment : chain) segment->pages().release();
    meter.advance(items.size());
    return is_whole && changed.size() <= limit;
  });
  is_whole = is_whole && try_reading([&] { note_erased_below(std::nullopt); });
  if (!is_whole || changed.size() > limit) return std::nullopt;
  return changed;
}

SegmentContent content_of(const TableScan& scan, const Changed& changed) {
  return {changed.size(), true, [&](const ItemVisitor& visit) {
            std::vector<ExportItem> items;
            for (const std::uint64_t hash : changed) {
              items.push_back(scan.find(hash));
              if (items.size() < scan.batch_size()) continue;
              visit(items);
              items.clear();
            }
            visit(items);
          }};
}

/// The export that a delta is to follow, or nothing if the folder has none that can be read.
std::optional<ExportManifest> previous_export(const Store& store, const fs::path& folder) {
  std::optional<ExportManifest> old;
  try_reading([&] { old = read_export_manifest_in(folder); });
  if (old && old->dim != store.dim) {
    io::refuse(folder.string(), "it holds another table's export, with dim ", old->dim,
               " instead of ", store.dim, "; only a full export replaces that");
  }
  return old;
}

/// The caller has locked the store and the folder. The report is a manifest with this one shard.
std::string export_locked(const Store& store, const fs::path& folder,
                          const ExportOptions& options) {
  const auto old = options.delta ? previous_export(store, folder) : std::nullopt;
  const bool has_had_one =
      io::is_there(folder / store::kExportManifest) || io::is_there(folder / kPreviousManifestName);
  if (options.delta && !old && !options.dtype && has_had_one) {
    io::refuse(folder.string(),
               "its export cannot be read, so its type is unknown; give a dtype to replace it");
  }
  ExportManifest report{store.dim, options.dtype.value_or(old ? old->dtype : DType::float32)};
  TableScan scan(store, report);

  const auto shard = static_cast<std::size_t>(store.shard.index);
  const bool may_follow =
      old && old->dtype == report.dtype && std::ssize(old->shards) == store.shard.count;
  const auto room = may_follow ? room_for_delta(old->shards[shard]) : std::nullopt;
  std::optional<Changed> changed;
  const double comparing = room ? 0.8 : 0;  // Its share of the job.
  if (SegmentChain chain; room && try_reading([&] { chain = open_chain(folder, *old, shard); })) {
    changed = compare(scan, chain, *room, stage_of(options.progress, 0, comparing));
  }

  ChainInfo& chain = report.shards.emplace_back(old && changed ? old->shards[shard] : ChainInfo());
  chain.rows = static_cast<std::uint32_t>(scan.rows());
  if (!changed || !changed->empty()) {
    const SegmentContent all{scan.rows(), false,
                             [&](const ItemVisitor& visit) { scan.for_each_batch(visit); }};
    chain.segments.push_back(write_segment(folder, scan, changed ? content_of(scan, *changed) : all,
                                           stage_of(options.progress, comparing, 1)));
  }
  return write_export_manifest(report);
}

}  // namespace

void Table::export_to(const fs::path& folder, const ExportOptions& options) const {
  if (options.dtype) check_export_dtype(*options.dtype);
  const auto lock = store_->lock_to_read(poll_of(options.progress));
  const io::HeldLock held = store_->allow_callbacks();
  detail::ExportWriter writer(folder, options.progress);
  const std::string report = export_locked(*store_, folder, options);
  writer.commit({&report, 1}, options.progress);
}

std::string detail::export_shard(const Table& table, const fs::path& folder,
                                 const ExportOptions& options) {
  if (options.dtype) check_export_dtype(*options.dtype);
  if (std::error_code ignored; !fs::is_directory(folder, ignored)) {
    io::refuse(folder.string(),
               "this shard does not see it; all shards must export to one shared file system");
  }
  const Store& store = Store::of(table);
  const auto lock = store.lock_to_read(poll_of(options.progress));
  const io::HeldLock held = store.allow_callbacks();
  return export_locked(store, folder, options);
}

}  // namespace stepwell
