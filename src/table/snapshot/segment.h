// One file of an export: rows in the order of their keys' hashes, an index to them and, in a delta,
// a filter. docs/formats.md defines the format.
#pragma once

#include <cstdint>

#include "base/bytes.h"
#include "formats/random.h"
#include "store/checked_pages.h"
#include "table/snapshot/export_manifest.h"

namespace stepwell::table {

/// A segment stores these in place of the keys. No two keys have the same, so key_of() undoes it.
inline std::uint64_t export_hash(std::uint64_t key) { return format::mix(key); }
std::uint64_t key_of(std::uint64_t hash);

/// So the index takes 16 bytes a key, and about 1 key in 40 lies outside its home bucket.
inline constexpr std::uint64_t kKeysPerHome = 4;

/// The bucket at which the search for a hash starts. A larger hash never has an earlier one.
inline std::uint64_t home_of(std::uint64_t hash, std::uint32_t homes) {
  return (hash >> 32) * homes >> 32;
}

/// The bits that a hash sets in the filter's word for its home.
inline std::uint64_t filter_bits(std::uint64_t hash) {
  const auto bit = [&](int shift) { return std::uint64_t{1} << (hash >> shift & 63); };
  return bit(0) | bit(6) | bit(12) | bit(18);
}

/// One cache line of the index. Hashes ascend through all buckets, and each lies in its home bucket
/// or as soon after it as there was room.
struct SegmentBucket {
  static constexpr unsigned kEntries = 7;
  static constexpr unsigned kErased = 14, kUnused = 15;

  std::uint64_t hashes[kEntries];  // Unused entries come last, and hold the largest number.
  std::uint32_t first_row;
  std::uint32_t places;  // Four bits for each entry: its row minus first_row, kErased or kUnused.

  unsigned place(unsigned i) const { return places >> 4 * i & 15; }

  /// How many entries are below `hash`, by a binary search without branches.
  unsigned count_below(std::uint64_t hash) const {
    unsigned i = 4 * unsigned{hashes[3] < hash};
    i += 2 * unsigned{hashes[i + 1] < hash};
    asm("" : "+r"(i));  // Or the compiler turns the step above into a branch.
    return i + unsigned{hashes[i] < hash};
  }
};
static_assert(sizeof(SegmentBucket) == 64);

/// Where the sections of a segment's data start, and where the last ends. The rows come first.
struct SegmentLayout {
  SegmentLayout(const SegmentInfo& info, std::uint64_t row_bytes, bool is_delta)
      : index((info.rows * row_bytes + 63) / 64 * 64),
        filter(index + info.buckets * sizeof(SegmentBucket)),
        end(filter + (is_delta ? info.homes * sizeof(std::uint64_t) : 0)) {}

  std::uint64_t index;
  std::uint64_t filter;
  std::uint64_t end;
};

/// A mapped segment. Whatever the file holds, no method reads outside it; each throws where it
/// meets damage. Thread-safe.
class MappedSegment {
 public:
  /// What a segment says of one key.
  struct Answer {
    bool is_listed = false;
    const std::byte* row = nullptr;  // Null if the key is listed as erased.
  };

  MappedSegment(const std::filesystem::path& folder, const SegmentInfo& info,
                std::uint64_t row_bytes, bool is_delta);

  const SegmentInfo& info() const { return info_; }
  const store::MappedPages& pages() const { return pages_; }
  const SegmentLayout& layout() const { return layout_; }
  bool is_delta() const { return filter_ != nullptr; }

  /// For a delta: false if it surely does not list the hash. True for about 1 in 200 of the others.
  STEPWELL_INLINE bool may_list(std::uint64_t hash) const {
    return (~filter_[home_of(hash, info_.homes)] & filter_bits(hash)) == 0;
  }

  void prefetch_filter(std::uint64_t hash) const {
    __builtin_prefetch(filter_ + home_of(hash, info_.homes));
  }

  /// The hash's home bucket, which has not been checked.
  STEPWELL_INLINE const SegmentBucket* home(std::uint64_t hash) const {
    return buckets_ + home_of(hash, info_.homes);
  }

  /// The usual case of find(): the hash has a row in its home, and their pages have been checked
  /// before. It returns null in any other case, and reads no other bucket.
  STEPWELL_INLINE const std::byte* row_at_home(const SegmentBucket* home,
                                               std::uint64_t hash) const {
    const unsigned i = home->count_below(hash), place = home->place(i);
    const std::uint64_t row = std::uint64_t{home->first_row} + place;
    // With all entries below the hash, this is the bucket's last word, and its place is kUnused.
    const auto found =
        base::read_as<std::uint64_t>(reinterpret_cast<const std::byte*>(home) + 8 * i);
    if (place >= SegmentBucket::kErased || row >= short_rows_ || found != hash) return nullptr;
    const std::byte* const start = pages_.unchecked(row * row_bytes_);
    return pages_.have_passed(home, start, start + row_bytes_ - 1) ? start : nullptr;
  }

  STEPWELL_INLINE Answer find(std::uint64_t hash) const {
    for (std::uint64_t b = home_of(hash, info_.homes); b < info_.buckets; ++b) {
      const SegmentBucket& found = bucket(b);
      const unsigned i = found.count_below(hash);
      if (i == SegmentBucket::kEntries) continue;
      return found.hashes[i] == hash ? answer(found, i) : Answer{};
    }
    return {};
  }

  STEPWELL_INLINE const SegmentBucket& bucket(std::uint64_t b) const {
    return *reinterpret_cast<const SegmentBucket*>(
        pages_.at(layout_.index + b * sizeof(SegmentBucket), 1));
  }

  STEPWELL_INLINE Answer answer(const SegmentBucket& found, unsigned i) const {
    const unsigned place = found.place(i);
    if (place >= SegmentBucket::kErased) return {.is_listed = place == SegmentBucket::kErased};
    const std::uint64_t row = std::uint64_t{found.first_row} + place;
    if (row >= info_.rows) refuse("its index points past its rows");
    return {true, pages_.at(row * row_bytes_, row_bytes_)};
  }

  [[noreturn, gnu::cold]] void refuse(const char* cause) const;

 private:
  SegmentInfo info_;
  std::uint64_t row_bytes_;
  SegmentLayout layout_;
  store::MappedPages pages_;
  const SegmentBucket* buckets_;
  std::uint64_t short_rows_;  // Its rows, or 0 if a row may lie on more than two pages.
  const std::uint64_t* filter_ = nullptr;
};

}  // namespace stepwell::table
