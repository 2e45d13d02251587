// Laying out a segment's rows, index and filter.
#include "table/snapshot/segment_writer.h"

#include <algorithm>

#include "table/checkpoint/progress.h"
#include "table/snapshot/segment.h"

namespace stepwell::table {
namespace {

/// Fills the buckets from items that come by ascending hash, and writes each when it is complete.
class IndexWriter {
 public:
  /// It counts the rows, erased keys and buckets in `info`, which must have its `homes`.
  IndexWriter(store::PageWriter& file, SegmentInfo& info) : file_(file), info_(info) { start(); }

  void add(ExportItem item) {
    while (used_ == SegmentBucket::kEntries || info_.buckets < home_of(item.hash, info_.homes)) {
      write_bucket();
    }
    const bool is_erased = item.slot == ExportItem::kErased;
    const unsigned place = is_erased ? SegmentBucket::kErased : info_.rows - bucket_.first_row;
    ++(is_erased ? info_.erased : info_.rows);
    bucket_.hashes[used_] = item.hash;
    bucket_.places ^= (SegmentBucket::kUnused ^ place) << 4 * used_++;
  }

  void finish() {
    do write_bucket();
    while (info_.buckets < info_.homes);
  }

 private:
  void start() {
    std::ranges::fill(bucket_.hashes, UINT64_MAX);
    bucket_.first_row = info_.rows;
    bucket_.places = UINT32_MAX;
    used_ = 0;
  }

  void write_bucket() {
    file_.write(std::as_bytes(std::span(&bucket_, 1)));
    ++info_.buckets;
    start();
  }

  store::PageWriter& file_;
  SegmentInfo& info_;
  SegmentBucket bucket_{};
  unsigned used_ = 0;
};

}  // namespace

SegmentInfo write_segment(const std::filesystem::path& folder, TableScan& scan,
                          const SegmentContent& content, const Progress& progress) {
  constexpr std::uint64_t kIndexBytes = sizeof(SegmentBucket) / kKeysPerHome;
  ProgressMeter meter(progress, content.keys * (scan.row_bytes() + kIndexBytes));
  SegmentInfo info{.file = new_segment_name(),
                   .homes = static_cast<std::uint32_t>(content.keys / kKeysPerHome + 1)};
  store::PageWriter file(folder / info.file);

  std::uint64_t written = 0;
  content.for_each_batch([&](ExportItems items) {
    const io::Bytes rows = scan.pack(items);
    file.write(rows);
    written += rows.size();
    meter.advance(items.size() * scan.row_bytes());
    return true;
  });
  const std::byte padding[sizeof(SegmentBucket)]{};
  file.write({padding, -written % sizeof padding});

  IndexWriter index(file, info);
  std::vector<std::uint64_t> filter(content.is_delta ? info.homes : 0);
  content.for_each_batch([&](ExportItems items) {
    for (const ExportItem item : items) {
      index.add(item);
      if (content.is_delta) filter[home_of(item.hash, info.homes)] |= filter_bits(item.hash);
    }
    meter.advance(items.size() * kIndexBytes);
    return true;
  });
  index.finish();
  file.write(std::as_bytes(std::span(filter)));
  file.commit();
  return info;
}

}  // namespace stepwell::table
