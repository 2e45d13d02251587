// Opening a segment.
#include "table/snapshot/segment.h"

namespace stepwell::table {

/// The steps of format::mix() backwards. Its multipliers are odd, so each has an inverse mod 2^64.
std::uint64_t key_of(std::uint64_t hash) {
  std::uint64_t x = (hash ^ hash >> 31 ^ hash >> 62) * 0x319642b2d24d8ec3u;
  x = (x ^ x >> 27 ^ x >> 54) * 0x96de1b173f119089u;
  return x ^ x >> 30 ^ x >> 60;
}

MappedSegment::MappedSegment(const std::filesystem::path& folder, const SegmentInfo& info,
                             std::uint64_t row_bytes, bool is_delta)
    : info_(info),
      row_bytes_(row_bytes),
      layout_(info, row_bytes, is_delta),
      pages_(folder / info.file, layout_.end),
      buckets_(reinterpret_cast<const SegmentBucket*>(pages_.unchecked(layout_.index))),
      short_rows_(row_bytes <= store::kPageBytes ? info.rows : 0) {
  bucket(0);  // Notices at once a small file that is damaged, or another file under this name.
  // The filter is small, so it is checked once and for all.
  if (is_delta) {
    filter_ = reinterpret_cast<const std::uint64_t*>(
        pages_.at(layout_.filter, layout_.end - layout_.filter));
  }
}

void MappedSegment::refuse(const char* cause) const {
  io::refuse(pages_.path().string(), "it is damaged: ", cause);
}

}  // namespace stepwell::table
