// A folder of a model's checkpoints: which it has, and which it keeps.
//
//     checkpoint.json           the newest manifest
//     checkpoint-000006.json    an earlier one
//     checkpoint-files/         the tensors and tables of them all
#pragma once

#include "model/manifest.h"
#include "store/transaction.h"
#include "table/checkpoint/manifest.h"

namespace stepwell::model {

inline constexpr const char* kNewest = "checkpoint.json";
inline constexpr const char* kFiles = store::kModelFiles;

/// The manifest that a user's path stands for, or nothing if nothing has been saved there yet.
std::optional<std::filesystem::path> find_manifest(const std::filesystem::path& path);

/// The end of an `error` about the folder's newest checkpoint: another that needs no file that the
/// error names.
std::string advice_on_earlier(const std::filesystem::path& folder, std::string_view error);

/// The folder during one save, as the rank that commits it sees it. It is locked meanwhile.
class Folder {
 public:
  Folder(const std::filesystem::path& path, const io::Poll& poll);

  const std::filesystem::path& files() const { return transaction_.files(); }

  /// The tables of the newest checkpoint, if that can be read.
  const std::vector<SavedTable>& previous_tables() const { return previous_tables_; }

  /// Nine digits that are in no file's name yet, for the names of this save's files. They are
  /// random, so that a rank of an earlier job which is still writing, though its first rank has
  /// died, cannot overwrite a file of this one.
  std::uint64_t new_id() const;

  /// Numbers the manifest, makes it the newest, and removes the checkpoints beyond `keep`.
  void commit(Manifest& manifest, const Options& options, const io::Poll& last_chance);

 private:
  void remove_earlier_manifests(const Options& options) const;

  store::Transaction transaction_;
  std::optional<std::int64_t> previous_number_;
  std::vector<SavedTable> previous_tables_;
};

}  // namespace stepwell::model
