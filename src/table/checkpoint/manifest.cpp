// Converting a manifest to and from JSON.
#include "table/checkpoint/manifest.h"

#include <iomanip>

#include "stepwell/internal/settings.h"
#include "store/manifest.h"

namespace stepwell::table {
namespace {

using store::Json;
using store::read_count;

/// Version 2 adds bfloat16 rows. A table of float32 rows is written as version 1, which all
/// releases read.
constexpr store::ManifestKind kTable{"stepwell-table", 2, "a Stepwell table", kMaxManifestBytes};

Json settings_to_json(const auto& variant) {
  Json json = Json::object();
  const char* name =
      detail::list_settings(variant, [&](const char* field, auto value) { json[field] = value; });
  json["name"] = name;
  return json;
}

template <class Variant>
Variant settings_from_json(const Json& json) {
  const auto& name = json.at("name").get_ref<const std::string&>();
  const auto settings = detail::settings_named<Variant>(name, [&](const char* field, auto& value) {
    // Release 0.1 wrote Adam without this one.
    if (json.contains(field) || std::string_view(field) != "rowwise") json.at(field).get_to(value);
  });
  if (!settings) throw InvalidArgument(base::join("this release does not know '", name, "'"));
  return *settings;
}

/// These two call visit(JSON key, member) for each unsigned number, to read it or to write it.
void counts_of(auto& manifest, auto visit) {
  visit("dim", manifest.dim);
  visit("seed", manifest.options.seed);
  visit("min_count", manifest.options.min_count);
  visit("rows", manifest.stats.rows);
  visit("pending", manifest.stats.pending);
  visit("dropped_gradients", manifest.stats.dropped_gradients);
  visit("evicted", manifest.stats.evicted);
}

void counts_of_part(auto& part, std::uint64_t version, auto visit) {
  visit("number", part.number);
  visit("bytes", part.bytes);
  visit("crc32", part.checksum);
  visit("epoch", part.epoch);
  visit("rows", part.rows);
  visit("pending", part.pending);
  visit("erased", part.erased);
  visit("pending_round", part.rounds[0]);
  visit("round", part.rounds[1]);
  visit("shard", part.shard.index);
  visit("shards", part.shard.count);
  if (version >= 2) visit("updates", part.updates);
}

Manifest from_json(const Json& json) {
  std::uint64_t version = 0;
  read_count(json, "version", version);
  Manifest manifest;
  TableOptions& options = manifest.options;
  counts_of(manifest, [&](const char* key, auto& value) { read_count(json, key, value); });
  if (!json.at("rule").is_null()) options.rule = settings_from_json<Rule>(json.at("rule"));
  if (!json.at("max_rows").is_null()) read_count(json, "max_rows", options.max_rows.emplace());
  options.init = settings_from_json<Initializer>(json.at("init"));
  json.at("admit_probability").get_to(options.admit_probability);
  json.at("has_lr_factors").get_to(manifest.has_factors);
  if (version >= 2) {
    if (json.at("dtype") != "bfloat16") throw InvalidArgument("its dtype is not bfloat16");
    options.dtype = DType::bfloat16;
  }
  for (const Json& entry : json.at("parts")) {
    counts_of_part(manifest.parts.emplace_back(), version,
                   [&](const char* key, auto& value) { read_count(entry, key, value); });
  }
  if (manifest.parts.empty()) throw InvalidArgument("it lists no parts");
  return manifest;
}

}  // namespace

std::string Part::file_name() const {
  return base::join("part-", std::setfill('0'), std::setw(6), number, ".safetensors");
}

std::string write_manifest(Manifest& manifest) {
  const TableOptions& options = manifest.options;
  const std::uint64_t version = options.dtype == DType::float32 ? 1 : 2;
  Json json = {{"rule", options.rule ? settings_to_json(*options.rule) : Json()},
               {"init", settings_to_json(options.init)},
               {"admit_probability", options.admit_probability},
               {"max_rows", options.max_rows ? Json(*options.max_rows) : Json()},
               {"has_lr_factors", manifest.has_factors}};
  if (version >= 2) json["dtype"] = base::name_of(options.dtype);
  counts_of(manifest, [&](const char* key, auto value) { json[key] = value; });
  for (const Part& part : manifest.parts) {
    Json& entry = json["parts"].emplace_back();
    counts_of_part(part, version, [&](const char* key, auto value) { entry[key] = value; });
  }
  manifest.checksum = store::seal_manifest(json, kTable.format, version);
  return json.dump(2) + "\n";
}

Manifest read_manifest(std::string_view text, const std::string& name) {
  Manifest manifest;
  store::parse_manifest(text, name, kTable, [&](const Json& json, std::uint32_t checksum) {
    manifest = from_json(json);
    manifest.checksum = checksum;
  });
  return manifest;
}

Manifest read_manifest_file(const std::filesystem::path& path) {
  return read_manifest(store::read_manifest_text(path, kTable), path.string());
}

}  // namespace stepwell::table
