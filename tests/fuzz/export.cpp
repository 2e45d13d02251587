// An export's manifest and segments. An input is the manifest, and then each segment after a mark.
#include <iterator>

#include "base/checks.h"
#include "harness.h"
#include "stepwell/internal/snapshot.h"
#include "store/crc32.h"
#include "table/snapshot/export_manifest.h"

using namespace stepwell;

/// Linked in place of the library's, so that damage gets past the checksums.
std::uint32_t store::crc32(std::span<const std::byte>, std::uint32_t) { return 0; }

namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMark = "|segment|";
const std::vector<std::uint64_t> kKeys{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, UINT64_MAX};
fs::path folder;

std::string read_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

/// Gives the manifest's files, in its order, the contents that follow it in `input`.
void unpack(std::string_view input) {
  const auto take = [&] {
    const std::string_view piece = input.substr(0, input.find(kMark));
    input.remove_prefix(std::min(piece.size() + kMark.size(), input.size()));
    return piece;
  };
  fs::remove_all(folder);
  fs::create_directories(folder);
  fuzz::write_file(folder / store::kExportManifest, take());
  for (const table::ChainInfo& chain : table::read_export_manifest_in(folder).shards) {
    for (const auto& segment : chain.segments) fuzz::write_file(folder / segment.file, take());
  }
}

/// A key that a snapshot does not contain must read as zeros.
void exercise(const Snapshot& snapshot) {
  const auto dim = static_cast<std::size_t>(snapshot.dim());
  std::vector<float> row(dim);
  for (const std::uint64_t key : kKeys) {
    bool found = false;
    snapshot.contains({&key, 1}, {&found, 1});
    snapshot.lookup({&key, 1}, row);
    if (!found && row != std::vector<float>(dim)) std::abort();
  }
  std::vector<float> rows(kKeys.size() * dim);
  snapshot.lookup(kKeys, rows);
  detail::inspect(snapshot);
  snapshot.keys();
  for (TableItems items = snapshot.items(3); items.next();) continue;
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  const fs::path corpus = (*argv)[*argc - 1];
  folder = corpus.string() + ".folder";
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16, DType::int8}) {
    Table table(3);
    std::vector<float> rows(3 * kKeys.size());
    table.pull(kKeys, rows);
    table.export_to(folder, {dtype});
    table.erase(std::span(kKeys).first(2));
    table.assign(std::span(kKeys).last(1), std::span(rows).first(3));
    table.export_to(folder, {.delta = true});

    std::string seed = read_file(folder / store::kExportManifest);
    const table::ExportManifest manifest = table::read_export_manifest_in(folder);
    for (const table::SegmentInfo& segment : manifest.shards[0].segments) {
      seed.append(kMark).append(read_file(folder / segment.file));
    }
    fuzz::write_file(corpus / base::name_of(dtype), seed);
  }
  return 0;
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    unpack({reinterpret_cast<const char*>(data), size});
    exercise(Snapshot(folder));
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
