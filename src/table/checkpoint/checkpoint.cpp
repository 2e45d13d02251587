// Loading a checkpoint folder, and writing and reading a checkpoint in memory.
#include "table/checkpoint/checkpoint.h"

#include <fcntl.h>

#include <algorithm>

#include "base/checks.h"
#include "store/locked_folder.h"

namespace stepwell {

namespace fs = std::filesystem;
using namespace table;

Manifest table::manifest_of(const Store& store) {
  return {.dim = store.dim,
          .options = store.options,
          .has_factors = store.rows.has_factors(),
          .stats = {store.rows.size(), store.pending, store.dropped_gradients, store.evicted}};
}

void table::start_tracking_changes(Store& store, std::optional<std::uint32_t> base) {
  store.index.for_each([](Entry entry) { entry.flags() &= ~kChanged; });
  store.changes = {
      .base = base, .needs_full_save = false, .earlier = std::move(store.changes.earlier)};
  store.next_generation();
}

namespace {

/// Makes one shard of the table that `manifest` describes, with rows of `dtype` if that is given.
/// read(reader, index) opens part `index` and passes it to the reader. `name` is the manifest's,
/// for errors.
template <class Read>
std::unique_ptr<Store> build(const Manifest& manifest, Shard shard, const std::string& name,
                             const Progress& progress, std::optional<DType> dtype, Read read) {
  TableOptions options = manifest.options;
  options.dtype = dtype.value_or(options.dtype);
  std::unique_ptr<Store> store;
  try {
    store = std::make_unique<Store>(manifest.dim, options, shard);
  } catch (const InvalidArgument& error) {
    io::refuse(name, error.what());
  }
  if (manifest.has_factors) store->add_factors();

  PartReader reader(*store, manifest, progress);
  for (std::size_t index = 0; index < manifest.parts.size(); ++index) {
    if (reader.needs(manifest.parts[index])) read(reader, index);
  }
  // A shard that missed a call of evict(), such as one that restarted, catches up with the others.
  store->epoch = std::ranges::max(manifest.parts, {}, &Part::epoch).epoch;

  const TableStats& stats = manifest.stats;
  if (shard.count == 1 && (store->rows.size() != stats.rows || store->pending != stats.pending)) {
    io::refuse(name, "its parts hold ", store->rows.size(), " rows and ", store->pending,
               " pending keys, which is not what it says");
  }
  // These are totals over all shards, so one shard carries them on.
  if (shard.index == 0) {
    store->dropped_gradients = stats.dropped_gradients;
    store->evicted = stats.evicted;
  }
  return store;
}

constexpr const char* kSerialized = "the serialized table";

/// Reads the manifest at the end of what serialize() wrote, and leaves only the part in `bytes`.
Manifest take_manifest(io::Bytes& bytes) {
  std::uint64_t length = UINT64_MAX;
  if (bytes.size() >= sizeof length) {
    length = base::read_as<std::uint64_t>(bytes.last(sizeof length).data());
    bytes = bytes.first(bytes.size() - sizeof length);
  }
  if (length > std::min<std::uint64_t>(bytes.size(), kMaxManifestBytes)) {
    io::refuse(kSerialized, "it is damaged or truncated: its manifest does not fit");
  }
  Manifest manifest = read_manifest(
      {reinterpret_cast<const char*>(bytes.last(length).data()), length}, kSerialized);
  if (manifest.parts.size() != 1) io::refuse(kSerialized, "it must have one part");
  bytes = bytes.first(bytes.size() - length);
  return manifest;
}

std::unique_ptr<Store> build_from_memory(const Manifest& manifest, std::span<const io::Bytes> parts,
                                         Shard shard, const Progress& progress,
                                         std::optional<DType> dtype) {
  return build(manifest, shard, kSerialized, progress, dtype,
               [&](PartReader& reader, std::size_t index) {
                 reader.read(index, io::Source::of(kSerialized, parts[index]));
               });
}

}  // namespace

Table Table::load(const fs::path& folder, const Progress& progress, std::optional<DType> dtype) {
  return detail::load_shard(folder, {}, progress, dtype);
}

Table detail::load_shard(const fs::path& path, Shard shard, const Progress& progress,
                         std::optional<DType> dtype) {
  std::error_code ignored;
  const bool is_manifest = path.extension() == ".json" && fs::is_regular_file(path, ignored);
  const fs::path folder = is_manifest ? fs::absolute(path).parent_path() : path;
  const fs::path manifest_path = is_manifest ? path : path / store::kTableManifest;
  if (!io::is_there(manifest_path)) store::refuse_other_format(folder, store::kTableManifest);
  const store::LockedFolder locked(folder, false, poll_of(progress));
  const Manifest manifest = read_manifest_file(manifest_path);
  auto store = build(manifest, shard, manifest_path.string(), progress, dtype,
                     [&](PartReader& reader, std::size_t index) {
                       const io::File file(folder / manifest.parts[index].file_name(), O_RDONLY);
                       reader.read(index, io::Source::of(file));
                     });
  start_tracking_changes(*store, manifest.checksum);
  store->changes.needs_full_save = store->options.dtype != manifest.options.dtype;
  return Store::wrap(std::move(store));
}

std::vector<std::byte> Table::serialize() const { return detail::serialize(*this, {}); }

/// The bytes are one part, then the manifest, then the manifest's length.
std::vector<std::byte> detail::serialize(const Table& table, const Progress& progress) {
  const Store& store = Store::of(table);
  const auto lock = store.lock_to_read(poll_of(progress));
  const io::HeldLock held = store.allow_callbacks();
  std::vector<std::byte> out;
  std::size_t row_bytes = 0;
  for (const Column& column : store.rows.columns()) row_bytes += column.bytes();
  constexpr std::size_t kKeyBytes = 20, kTextBytes = 4096;
  out.reserve(static_cast<std::size_t>(store.rows.size()) * (row_bytes + kKeyBytes) +
              static_cast<std::size_t>(store.pending) * kKeyBytes + kTextBytes);
  const auto append = [&](io::Bytes bytes) { out.insert(out.end(), bytes.begin(), bytes.end()); };

  Manifest manifest = manifest_of(store);
  manifest.parts.push_back(write_part(store, false, append, progress));
  const std::string text = write_manifest(manifest);
  const std::uint64_t length = text.size();
  append(std::as_bytes(std::span(text)));
  append(std::as_bytes(std::span(&length, 1)));
  return out;
}

Table Table::deserialize(std::span<const std::byte> bytes, std::optional<DType> dtype) {
  return detail::deserialize_shard(bytes, {}, std::nullopt, {}, dtype);
}

Table detail::deserialize_shard(io::Bytes bytes, Shard shard, std::optional<std::uint64_t> new_seed,
                                const Progress& progress, std::optional<DType> dtype) {
  Manifest manifest = take_manifest(bytes);
  manifest.options.seed = new_seed.value_or(manifest.options.seed);
  return Store::wrap(build_from_memory(manifest, {&bytes, 1}, shard, progress, dtype));
}

Table detail::deserialize_shards(std::vector<io::Bytes> sources, Shard shard,
                                 const Progress& progress, std::optional<DType> dtype) {
  std::vector<Manifest> manifests;
  manifests.reserve(sources.size());
  for (io::Bytes& bytes : sources) manifests.push_back(take_manifest(bytes));
  const Manifest whole = join_shards(kSerialized, manifests);
  const bool is_own = whole.parts.size() == 1 && whole.parts[0].shard == shard;
  for (std::int64_t index = 0; const Part& part : whole.parts) {
    if (!is_own && part.shard != Shard{index++, std::ssize(whole.parts)})
      io::refuse(kSerialized, "one of its shards is missing");
  }
  auto store = build_from_memory(whole, sources, shard, progress, dtype);
  if (is_own) {  // The counters are then this shard's, and no totals.
    store->dropped_gradients = whole.stats.dropped_gradients;
    store->evicted = whole.stats.evicted;
  }
  return Store::wrap(std::move(store));
}

}  // namespace stepwell
