// Saving a table's checkpoint folder, from one table or from many shards.
#include <algorithm>
#include <charconv>

#include "store/new_file.h"
#include "store/transaction.h"
#include "table/checkpoint/checkpoint.h"

namespace stepwell {
namespace {

using namespace table;
using detail::SaveState;
namespace fs = std::filesystem;

/// The number in a part's file name, with or without the temporary suffix. Empty for other names.
std::optional<std::uint64_t> part_number(const std::string& name) {
  Part part;
  const std::size_t digits = std::min(name.find('-'), name.size() - 1) + 1;
  std::from_chars(name.data() + digits, name.data() + name.size(), part.number);
  const bool ours = name == part.file_name() || name == part.file_name() + store::NewFile::kSuffix;
  return ours ? std::optional(part.number) : std::nullopt;
}

/// Other programs also write files named part-000001.safetensors, so this looks inside before one
/// is removed.
bool is_our_part(const fs::path& path) {
  if (!part_number(path.filename())) return false;
  if (path.extension() == store::NewFile::kSuffix) return true;
  try {
    return io::read_start(path, 4096).find("\"pending_ages\"") != std::string::npos;
  } catch (const Error&) {
    return false;
  }
}

std::vector<std::string> parts_named_by(const fs::path& manifest) {
  std::vector<std::string> names;
  for (const Part& part : read_manifest_file(manifest).parts) names.push_back(part.file_name());
  return names;
}

constexpr store::Layout kTableLayout{.manifest = store::kTableManifest,
                                     .marks = {"\"stepwell-table\"", "\"has_lr_factors\":"},
                                     .is_data_file = is_our_part,
                                     .files_of = parts_named_by,
                                     .mention_of = [](const std::string& name) {
                                       return base::join(
                                           "\"number\":", part_number(name).value_or(0), ",");
                                     }};

/// Our own manifest may be replaced even if it is damaged, but another program's may not. With no
/// part of ours beside it, it counts as ours only if it can be read. Returns the folder.
fs::path unless_foreign(const fs::path& folder) {
  std::error_code ignored;
  if (fs::weakly_canonical(folder / store::kTableManifest, ignored).parent_path().filename() ==
      store::kModelFiles) {
    io::refuse(folder.string(), "a model's saves remove the parts in that folder; choose another");
  }
  if (!io::is_there(folder / store::kTableManifest)) return folder;
  const auto is_ours = [&](const std::string& name) { return is_our_part(folder / name); };
  if (std::ranges::none_of(io::names_in(folder), is_ours))
    read_manifest_file(folder / store::kTableManifest);
  return folder;
}

[[noreturn]] void refuse_delta(const fs::path& folder) {
  io::refuse(folder.string(), "a delta needs a checkpoint that this table has saved or was ",
             "loaded from; save in full first, which replaces the one that is there");
}

/// The parts that a delta builds on, or none if the save has to be a full one after all. Throws if
/// the folder holds another table's checkpoint, which a full save would destroy.
std::vector<Part> parts_of_base(const fs::path& folder, std::span<const SaveState> shards,
                                const Progress& progress) {
  if (!io::is_there(folder / store::kTableManifest)) return {};
  Manifest manifest;
  try {
    manifest = read_manifest_file(folder / store::kTableManifest);
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(base::join(error.what(), "; a save without `delta` replaces it"));
  }
  const auto has_saved_it = [&](const SaveState& shard) {
    return shard.base == manifest.checksum ||
           std::ranges::count(shard.earlier, manifest.checksum) > 0;
  };
  if (std::ranges::none_of(shards, has_saved_it)) refuse_delta(folder);
  const bool usable = can_add_delta(folder, manifest, shards, progress);
  return usable ? std::move(manifest.parts) : std::vector<Part>();
}

/// Writes the part of a locked store. Returns its report: a manifest with that one part.
std::string write_own_part(Store& store, const fs::path& folder, std::uint64_t first_part,
                           bool changes_only, const Progress& progress) {
  const Part name{.number = first_part + static_cast<std::uint64_t>(store.shard.index)};
  store::NewFile data(folder / name.file_name());
  Manifest manifest = manifest_of(store);
  manifest.parts.push_back(
      write_part(store, changes_only, [&](io::Bytes bytes) { data.write(bytes); }, progress));
  manifest.parts.back().number = name.number;
  data.sync();
  if (progress) progress(1);
  data.commit();

  // The base is about to be replaced. It is noted now, while running out of memory does no harm.
  // It is never forgotten, since a backup in another folder can have the same checksum.
  Changes& changes = store.changes;
  if (changes.base && std::ranges::count(changes.earlier, *changes.base) == 0) {
    changes.earlier.push_back(*changes.base);
  }
  return write_manifest(manifest);
}

}  // namespace

void Table::save(const fs::path& folder, const SaveOptions& options) {
  Store& store = *store_;
  const auto lock = store.lock_to_write(poll_of(options.progress));
  const io::HeldLock held = store.allow_callbacks();
  const SaveState state = detail::save_state(*this);
  detail::CheckpointWriter writer(folder, options.delta, {&state, 1}, options.progress);
  const std::string report =
      write_own_part(store, folder, writer.first_part(), bool(writer.base()), options.progress);
  start_tracking_changes(store, writer.commit({&report, 1}, options.progress));
}

namespace detail {

struct CheckpointWriter::Impl {
  store::Transaction transaction;
  std::size_t shards;
  std::vector<Part> kept;  // The old parts that a delta builds on.
  std::optional<std::uint32_t> base;
  std::uint64_t first_part = 1;
};

CheckpointWriter::CheckpointWriter(const fs::path& folder, bool delta,
                                   std::span<const SaveState> shards, const Progress& progress)
    : impl_(new Impl{{unless_foreign(folder), kTableLayout, poll_of(progress)}, shards.size()}) {
  Impl& self = *impl_;
  check_shard({0, std::ssize(shards)});
  if (delta) self.kept = parts_of_base(folder, shards, progress);
  if (!self.kept.empty()) self.base = shards[0].base;
  for (const std::string& name : self.transaction.old_names()) {
    self.first_part = std::max(self.first_part, part_number(name).value_or(0) + 1);
  }
}

CheckpointWriter::CheckpointWriter(CheckpointWriter&&) noexcept = default;
CheckpointWriter::~CheckpointWriter() = default;

std::uint64_t CheckpointWriter::first_part() const { return impl_->first_part; }
std::optional<std::uint32_t> CheckpointWriter::base() const { return impl_->base; }

std::uint32_t CheckpointWriter::commit(std::span<const std::string> reports,
                                       const Progress& progress) {
  Impl& self = *impl_;
  const fs::path& folder = self.transaction.folder();
  if (reports.size() != self.shards) io::refuse(folder.string(), "a shard has not reported");
  Manifest whole = join_reports(folder, self.kept, reports);
  self.transaction.commit(write_manifest(whole), last_chance_of(progress));
  return whole.checksum;
}

SaveState save_state(const Table& table) {
  const Store& store = Store::of(table);
  const auto lock = store.lock_to_read();
  return {store.changes.base, store.changes.needs_full_save, store.changes.earlier};
}

/// Training may go on before the commit, so changes are tracked from here. They have no base until
/// confirm_save(); if that never comes, the next save is a full one.
std::string write_shard(Table& table, const fs::path& folder, std::uint64_t first_part,
                        std::optional<std::uint32_t> base, const Progress& progress) {
  Store& store = Store::of(table);
  const auto lock = store.lock_to_write(poll_of(progress));
  const io::HeldLock held = store.allow_callbacks();
  if (base && (store.changes.base != base || store.changes.needs_full_save)) refuse_delta(folder);
  std::string report = write_own_part(store, folder, first_part, bool(base), progress);
  start_tracking_changes(store, std::nullopt);
  store.changes.unconfirmed = report;
  return report;
}

void confirm_save(Table& table, const std::string& report, std::uint32_t checksum) {
  Store& store = Store::of(table);
  const auto lock = store.lock_to_write();
  if (store.changes.unconfirmed != report) return;
  store.changes.base = checksum;
}

}  // namespace detail
}  // namespace stepwell
