// The names by which a folder's format is known.
#pragma once

#include <filesystem>
#include <utility>

#include "io/file.h"

namespace stepwell::store {

inline constexpr const char* kTableManifest = "manifest.json";
inline constexpr const char* kExportManifest = "stepwell-export.json";
/// The folder, within that of a model's checkpoints, that holds their data.
inline constexpr const char* kModelFiles = "checkpoint-files";

/// For a folder that lacks the manifest `missing`. Throws if it has something of another format, so
/// that the caller does not report that nothing was saved.
inline void refuse_other_format(const std::filesystem::path& folder, const char* missing) {
  constexpr std::pair<const char*, const char*> kAdvice[] = {
      {kModelFiles,
       "a model's checkpoint; use checkpoint.load(), or Table.load() on the manifest of one "
       "table, which `python -m stepwell inspect` lists"},
      {kTableManifest, "a table's checkpoint; use Table.load()"},
      {kExportManifest, "an export, from which training cannot resume; use Snapshot()"},
      {".metadata", "PyTorch's checkpoint; use torch.distributed.checkpoint.load()"}};
  for (const auto& [name, advice] : kAdvice) {
    if (io::is_there(folder / name)) {
      io::refuse(folder.string(), "it has no ", missing, ", and seems to hold ", advice);
    }
  }
}

}  // namespace stepwell::store
