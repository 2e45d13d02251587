// Finding a folder's checkpoints, and applying `keep`.
#include "model/folder.h"

#include <fcntl.h>

#include <algorithm>
#include <iomanip>
#include <map>
#include <random>

#include "store/manifest.h"
#include "store/new_file.h"

namespace stepwell::model {
namespace {

namespace fs = std::filesystem;

/// An empty file that tells a lost manifest from a killed first save.
constexpr const char* kCommitted = "committed";

Manifest start_of(const fs::path& manifest) {
  return read_manifest_start(manifest, manifest.parent_path() / kFiles);
}

bool is_data_file(const fs::path& file) {
  const bool is_unfinished = file.extension() == store::NewFile::kSuffix;
  return is_file_name((is_unfinished ? file.stem() : file.filename()).string());
}

std::vector<std::string> files_of(const fs::path& manifest) {
  std::vector<std::string> names;
  for (auto& [name, bytes] : start_of(manifest).files) names.push_back(std::move(name));
  return names;
}

constexpr store::Layout kLayout{
    .manifest = kNewest,
    .subfolder = kFiles,
    .marks = {"\"stepwell-checkpoint\"", "\"files\":{\"tensors-", "\"extras\":[{\"ranks\":"},
    .is_data_file = is_data_file,
    .files_of = files_of};

std::string earlier_name(std::int64_t number) {
  return base::join("checkpoint-", std::setfill('0'), std::setw(6), number, ".json");
}

/// By number, the newest first.
std::map<std::int64_t, fs::path, std::greater<>> earlier_manifests(const fs::path& folder) {
  constexpr std::size_t kPrefix = std::string_view("checkpoint-").size(), kLongest = 34;
  std::map<std::int64_t, fs::path, std::greater<>> found;
  for (const std::string& name : io::names_in(folder)) {
    if (name.size() <= kPrefix || name.size() > kLongest) continue;
    std::int64_t number = 0;
    std::from_chars(name.data() + kPrefix, name.data() + name.size(), number);
    if (name.starts_with("checkpoint-") && name == earlier_name(number))
      found[number] = folder / name;
  }
  return found;
}

/// Our own manifest may be replaced even if it is damaged, but another program's or a later
/// release's may not. Returns the folder.
fs::path replaceable(const fs::path& folder) {
  if (!io::is_there(folder / kNewest)) return folder;
  try {
    start_of(folder / kNewest);
  } catch (const store::NewerFormat&) {
    throw;
  } catch (const InvalidArgument&) {
    if (!io::is_there(folder / kFiles)) throw;
  }
  return folder;
}

/// A checkpoint that is being superseded is seldom read again. With its pages free, the new one
/// takes their place in the page cache, and does not push out the training data.
void release_cache(const fs::path& path) {
  try {
    posix_fadvise(io::File(path, O_RDONLY).descriptor(), 0, 0, POSIX_FADV_DONTNEED);
  } catch (const FileError&) {
    return;
  }
}

}  // namespace

std::optional<fs::path> find_manifest(const fs::path& path) {
  if (std::error_code ignored; !fs::is_directory(path, ignored)) {
    if (io::is_there(path)) return path;
    const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
    if (path.extension() != ".json" || !io::is_there(folder / kFiles)) return std::nullopt;
    const std::vector<fs::path> others = store::manifests_in(folder, kLayout);
    if (others.empty()) return std::nullopt;
    const auto quoted = [](const fs::path& other) {
      return base::join("'", other.filename().string(), "'");
    };
    throw InvalidArgument(base::join(path.string(),
                                     " is not there; that folder has the checkpoints ",
                                     json::list(others, quoted)));
  }
  // An error other than absence must not pass for an empty folder.
  std::error_code error;
  if (fs::exists(path / kNewest, error)) return path / kNewest;
  if (error) io::fail("read", path / kNewest, error.value());
  if (io::is_there(path / kFiles)) {
    const std::string advice = advice_on_earlier(path, "");
    if (advice.empty() && !io::is_there(path / kFiles / kCommitted)) return std::nullopt;
    io::refuse(path.string(), "it is damaged: ", kNewest, " is missing",
               advice.empty() ? "; to start afresh, remove the folder" : advice);
  }
  store::refuse_other_format(path, kNewest);
  return std::nullopt;
}

std::string advice_on_earlier(const fs::path& folder, std::string_view error) {
  std::vector<fs::path> others;
  for (const auto& [number, path] : earlier_manifests(folder)) others.push_back(path);
  for (const fs::path& path : store::manifests_in(folder, kLayout)) {
    if (path.filename() != kNewest && std::ranges::count(others, path) == 0) others.push_back(path);
  }
  const auto is_named = [&](const auto& file) { return error.find(file.first) != error.npos; };
  for (const fs::path& path : others) {
    try {
      if (std::ranges::any_of(read_manifest(path).files, is_named)) continue;
      return "; to go back to an earlier checkpoint, load " + path.string();
    } catch (const Error&) {
      continue;
    }
  }
  return others.empty() ? "" : "; no earlier checkpoint here can replace it";
}

Folder::Folder(const fs::path& path, const io::Poll& poll)
    : transaction_(replaceable(path), kLayout, poll) {
  if (!io::is_there(path / kNewest)) return;
  try {
    Manifest previous = read_manifest(path / kNewest);
    for (const Span& header : previous.headers) release_cache(files() / header.file);
    previous_number_ = previous.number;
    previous_tables_ = std::move(previous.tables);
  } catch (const store::NewerFormat&) {
    throw;
  } catch (const InvalidArgument&) {
    return;
  }
}

std::uint64_t Folder::new_id() const {
  std::random_device device;
  for (;;) {
    const auto id = std::uniform_int_distribution<std::uint64_t>(100'000'000, 999'999'999)(device);
    const auto has_it = [text = base::join("-", id)](const std::string& name) {
      return name.find(text) != std::string::npos;
    };
    if (std::ranges::none_of(transaction_.old_names(), has_it)) return id;
  }
}

void Folder::commit(Manifest& manifest, const Options& options, const io::Poll& last_chance) {
  const auto earlier = earlier_manifests(transaction_.folder());
  manifest.number =
      1 + std::max(previous_number_.value_or(0), earlier.empty() ? 0 : earlier.begin()->first);
  const std::string kept =
      previous_number_ && options.keep > 1 ? earlier_name(*previous_number_) : "";
  if (!transaction_.commit(write_manifest(manifest), last_chance, kept)) return;
  try {
    const io::File mark(files() / kCommitted, O_RDONLY | O_CREAT);
    remove_earlier_manifests(options);
  } catch (const std::exception&) {
    return;  // The save has succeeded, and the next one removes them.
  }
}

/// Those that the run has gone back from go first, and then the oldest. One that is visibly damaged
/// does not count as kept. Another program's is left alone, and so are a user's copy, which has
/// another number in its name than in it, and the target of a user's symbolic link.
void Folder::remove_earlier_manifests(const Options& options) const {
  const fs::path& folder = transaction_.folder();
  const auto by_number = earlier_manifests(folder);
  std::vector<std::pair<std::int64_t, fs::path>> earlier(by_number.begin(), by_number.end());
  const auto is_not_later = [&](const auto& entry) {
    return entry.first <= options.resumed_from.value_or(entry.first);
  };
  std::ranges::rotate(earlier, std::ranges::find_if(earlier, is_not_later));
  std::set<fs::path> linked;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (entry.is_symlink()) linked.insert(fs::read_symlink(entry).filename());
  }
  std::int64_t to_keep = options.keep - 1;
  for (const auto& [number, path] : earlier) {
    bool is_whole = false;
    try {
      if (start_of(path).number != number) continue;
      is_whole = true;
    } catch (const store::NewerFormat&) {
      continue;
    } catch (const Error&) {
      if (!store::may_be_manifest(path, kLayout)) continue;
    }
    if (to_keep > 0) {
      to_keep -= is_whole;
    } else if (!linked.contains(path.filename())) {
      fs::remove(path);
    }
  }
}

}  // namespace stepwell::model

bool stepwell::checkpoint::exists(const std::filesystem::path& path) {
  return model::find_manifest(path).has_value();
}
