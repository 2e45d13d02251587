// Switching a folder to a new export.
#include <algorithm>

#include "stepwell/internal/snapshot.h"
#include "store/new_file.h"
#include "store/transaction.h"
#include "table/checkpoint/progress.h"
#include "table/snapshot/export_manifest.h"

namespace stepwell::detail {
namespace {

namespace fs = std::filesystem;

bool is_segment(const fs::path& file) {
  const bool is_unfinished = file.extension() == store::NewFile::kSuffix;
  return table::is_segment_name((is_unfinished ? file.stem() : file.filename()).string());
}

std::vector<std::string> segments_named_by(const fs::path& manifest) {
  std::vector<std::string> names;
  for (const table::ChainInfo& chain : table::read_export_manifest_file(manifest).shards) {
    for (const table::SegmentInfo& segment : chain.segments) names.push_back(segment.file);
  }
  return names;
}

constexpr store::Layout kExportLayout{.manifest = store::kExportManifest,
                                      .marks = {"\"stepwell-export\"", "\"file\":\"rows-"},
                                      .is_data_file = is_segment,
                                      .files_of = segments_named_by};

/// Whether the folder's manifest names, or may name, a segment that is not among `files`.
bool drops_a_segment(const fs::path& folder, const store::Names& files) {
  const fs::path manifest = folder / store::kExportManifest;
  try {
    return !std::ranges::all_of(segments_named_by(manifest),
                                [&](const std::string& name) { return files.contains(name); });
  } catch (const InvalidArgument&) {
    return true;
  } catch (const FileError&) {
    return false;
  }
}

}  // namespace

struct ExportWriter::Impl {
  store::Transaction transaction;
};

ExportWriter::ExportWriter(const fs::path& folder, const Progress& progress)
    : impl_(new Impl{{folder, kExportLayout, table::poll_of(progress)}}) {}

ExportWriter::ExportWriter(ExportWriter&&) noexcept = default;
ExportWriter::~ExportWriter() = default;

void ExportWriter::commit(std::span<const std::string> reports, const Progress& progress) {
  const fs::path& folder = impl_->transaction.folder();
  table::ExportManifest whole;
  store::Names files;
  for (const std::string& report : reports) {
    const table::ExportManifest own = table::read_export_manifest(report, "a shard's report");
    if (whole.shards.empty()) whole = {own.dim, own.dtype};
    if (own.dim != whole.dim || own.dtype != whole.dtype) {
      io::refuse(folder.string(), "all shards must export the same dim and dtype");
    }
    for (const table::SegmentInfo& segment : own.shards[0].segments) {
      files.insert(segment.file);
      if (!io::is_there(folder / segment.file)) {
        io::refuse(folder.string(), "the file of shard ", whole.shards.size(),
                   " is not here; all shards must export to one shared file system");
      }
    }
    whole.shards.push_back(own.shards[0]);
  }
  impl_->transaction.commit(table::write_export_manifest(whole), table::last_chance_of(progress),
                            drops_a_segment(folder, files) ? table::kPreviousManifestName : "");
}

}  // namespace stepwell::detail
