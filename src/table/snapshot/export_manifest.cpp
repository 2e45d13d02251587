// Converting an export's manifest to and from JSON.
#include "table/snapshot/export_manifest.h"

#include <iomanip>
#include <random>

#include "base/checks.h"
#include "stepwell/internal/snapshot.h"
#include "store/manifest.h"
#include "table/checkpoint/manifest.h"
#include "table/index/sharding.h"

namespace stepwell {
namespace table {
namespace {

using store::Json;

constexpr store::ManifestKind kExport{"stepwell-export", 1, "a Stepwell export"};
constexpr std::string_view kPrefix = "rows-", kExtension = ".bin";
constexpr int kNameDigits = 16;

/// Calls visit(JSON key, member) for each of a segment's numbers, to read it or to write it.
void counts_of_segment(auto& segment, auto visit) {
  visit("rows", segment.rows);
  visit("erased", segment.erased);
  visit("homes", segment.homes);
  visit("buckets", segment.buckets);
}

ChainInfo chain_from_json(const Json& json) {
  ChainInfo chain;
  store::read_count(json, "rows", chain.rows);
  for (const Json& entry : json.at("segments")) {
    SegmentInfo& segment = chain.segments.emplace_back();
    entry.at("file").get_to(segment.file);
    counts_of_segment(segment,
                      [&](const char* key, auto& value) { store::read_count(entry, key, value); });
    if (!is_segment_name(segment.file)) throw InvalidArgument("it lists a file that is no segment");
    if (segment.homes == 0 || segment.homes > segment.buckets) {
      throw InvalidArgument("homes must be from 1 to the number of buckets");
    }
  }
  if (chain.segments.empty()) throw InvalidArgument("it lists a shard with no segments");
  return chain;
}

}  // namespace

std::uint64_t ExportManifest::row_bytes() const {
  return static_cast<std::uint64_t>(dim * base::bytes_of(dtype)) +
         (dtype == DType::int8 ? sizeof(float) : 0);
}

void check_export_dtype(DType dtype) { detail::export_dtype(base::name_of(dtype)); }

std::string new_segment_name() {
  std::random_device device;
  return base::join(kPrefix, std::hex, std::setfill('0'), std::setw(kNameDigits),
                    std::uniform_int_distribution<std::uint64_t>()(device), kExtension);
}

bool is_segment_name(std::string_view name) {
  constexpr std::size_t kEnd = kPrefix.size() + kNameDigits;
  return name.starts_with(kPrefix) &&
         name.find_first_not_of("0123456789abcdef", kPrefix.size()) == kEnd &&
         name.substr(kEnd) == kExtension;
}

std::string write_export_manifest(const ExportManifest& manifest) {
  Json json = {{"dim", manifest.dim}, {"dtype", base::name_of(manifest.dtype)}};
  for (const ChainInfo& chain : manifest.shards) {
    Json& shard = json["shards"].emplace_back();
    shard["rows"] = chain.rows;
    for (const SegmentInfo& segment : chain.segments) {
      Json& entry = shard["segments"].emplace_back();
      entry["file"] = segment.file;
      counts_of_segment(segment, [&](const char* key, auto value) { entry[key] = value; });
    }
  }
  store::seal_manifest(json, kExport.format, kExport.version);
  return json.dump(2) + "\n";
}

ExportManifest read_export_manifest(std::string_view text, const std::string& name) {
  ExportManifest manifest;
  store::parse_manifest(text, name, kExport, [&](const Json& json, std::uint32_t) {
    store::read_count(json, "dim", manifest.dim);
    if (manifest.dim < 1 || manifest.dim > Table::kMaxDim) {
      throw InvalidArgument(base::join("dim must be from 1 to ", Table::kMaxDim));
    }
    manifest.dtype = detail::export_dtype(json.at("dtype").get<std::string>());
    for (const Json& shard : json.at("shards")) manifest.shards.push_back(chain_from_json(shard));
    check_shard({0, std::ssize(manifest.shards)});
  });
  return manifest;
}

ExportManifest read_export_manifest_file(const std::filesystem::path& path) {
  return read_export_manifest(store::read_manifest_text(path, kExport), path.string());
}

ExportManifest read_export_manifest_in(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / store::kExportManifest;
  if (!io::is_there(path)) store::refuse_other_format(folder, store::kExportManifest);
  return read_export_manifest_file(path);
}

}  // namespace table

DType detail::export_dtype(const std::string& name) {
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16, DType::int8}) {
    if (name == base::name_of(dtype)) return dtype;
  }
  throw InvalidArgument("an export's dtype must be float32, float16, bfloat16 or int8, got " +
                        name);
}

}  // namespace stepwell
