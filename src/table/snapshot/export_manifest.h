// An export's settings and list of files, as JSON. docs/formats.md defines the format.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "stepwell/tensor.h"
#include "store/markers.h"

namespace stepwell::table {

/// The manifest from before the last export that replaced a base. It keeps that generation's
/// segments: on NFS, a server that has mapped a file dies if another host removes it.
inline constexpr const char* kPreviousManifestName = "stepwell-export.previous.json";

/// The manifest's entry for one file. A segment holds all rows of a shard, or a delta to them.
struct SegmentInfo {
  std::string file;
  std::uint32_t rows = 0;
  std::uint32_t erased = 0;
  std::uint32_t homes = 0;    // The buckets at which a search can start.
  std::uint32_t buckets = 0;  // Those, and the ones that took the last home's overflow.

  bool operator==(const SegmentInfo&) const = default;
};

struct ChainInfo {
  std::uint32_t rows = 0;             // After the last delta.
  std::vector<SegmentInfo> segments;  // The base, and then its deltas from old to new.

  bool operator==(const ChainInfo&) const = default;
};

struct ExportManifest {
  std::int64_t dim = 0;
  DType dtype = DType::float32;
  std::vector<ChainInfo> shards;

  std::uint64_t row_bytes() const;
  bool operator==(const ExportManifest&) const = default;
};

/// Throws unless exports have this type.
void check_export_dtype(DType dtype);

/// A random name for a segment's file. No name is used twice, in any folder, so a name stands for
/// its content, and copying an export over an older one replaces no segment with another.
std::string new_segment_name();
bool is_segment_name(std::string_view name);

std::string write_export_manifest(const ExportManifest& manifest);

/// Parses and checks the JSON text. Error messages start with `name`.
ExportManifest read_export_manifest(std::string_view text, const std::string& name);
ExportManifest read_export_manifest_file(const std::filesystem::path& path);
ExportManifest read_export_manifest_in(const std::filesystem::path& folder);

}  // namespace stepwell::table
