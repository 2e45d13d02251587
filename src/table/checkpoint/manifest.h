// A checkpoint's settings and list of files, as JSON. docs/formats.md defines the format.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "stepwell/internal/shards.h"
#include "store/markers.h"

namespace stepwell::table {

/// The manifest's entry for one safetensors file, which holds a whole shard or a delta to it.
struct Part {
  std::uint64_t number = 0;
  std::uint64_t bytes = 0;
  std::uint32_t checksum = 0;
  std::uint32_t epoch = 0;  // Store::epoch at the save, which the file's ages are relative to.
  std::uint64_t rows = 0;
  std::uint64_t pending = 0;
  std::uint64_t erased = 0;
  std::array<std::uint32_t, 2> rounds{};  // Store::rounds at the save.
  detail::Shard shard;
  std::uint64_t updates = 0;  // Store::updates at the save.

  std::string file_name() const;
};

struct Manifest {
  std::int64_t dim = 0;
  TableOptions options;
  bool has_factors = false;
  TableStats stats;
  std::vector<Part> parts;
  std::uint32_t checksum = 0;  // Of the JSON text. It also serves as the checkpoint's identity.
};

inline constexpr std::uint64_t kMaxManifestBytes = 1 << 24;

/// Returns the JSON text, and sets `manifest.checksum`.
std::string write_manifest(Manifest& manifest);

/// Parses the JSON text and verifies its checksum. Error messages start with `name`.
Manifest read_manifest(std::string_view text, const std::string& name);

/// Reads and checks a manifest. Its parts are in the same folder.
Manifest read_manifest_file(const std::filesystem::path& path);

}  // namespace stepwell::table
