// Files that can be checked a page at a time: the data, and then a CRC-32 for each of its pages.
//
// A page's CRC starts from the CRC of the file's name plus the page's number. So a page that is
// whole, but in the wrong place or the wrong file, does not pass.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/inline.h"
#include "store/new_file.h"

namespace stepwell::store {

inline constexpr std::uint64_t kPageBytes = 4096;

/// The size of a file that has this much data.
std::uint64_t bytes_with_checksums(std::uint64_t data_bytes);

/// Writes such a file, which appears whole or not at all.
class PageWriter {
 public:
  explicit PageWriter(const fs::path& path);

  void write(Bytes bytes);

  /// Adds the checksums, and gives the file its name. The file is read-only, so that a copy over it
  /// fails instead of cutting it short under a reader.
  void commit();

 private:
  void flush();

  fs::path path_;
  NewFile file_;
  std::vector<std::byte> buffer_;
  std::vector<std::uint32_t> checksums_;
};

/// Maps such a file, and remembers which of its pages have passed their check. Thread-safe.
class MappedPages {
 public:
  /// Throws unless the file has the size for `data_bytes`, which must not be 0.
  MappedPages(const fs::path& path, std::uint64_t data_bytes);
  MappedPages(const MappedPages&) = delete;
  MappedPages& operator=(const MappedPages&) = delete;
  ~MappedPages();

  const fs::path& path() const { return path_; }

  /// The address of some data, for a prefetch.
  const std::byte* unchecked(std::uint64_t offset) const { return data_ + offset; }

  /// The address of `size` bytes of data, at least one. Throws if they lie on a damaged page.
  STEPWELL_INLINE const std::byte* at(std::uint64_t offset, std::uint64_t size) const {
    std::uint64_t page = offset / kPageBytes;
    do {
      if (!(passed_[page / 64].load(std::memory_order_relaxed) >> page % 64 & 1)) check(page);
    } while (++page * kPageBytes < offset + size);
    return data_ + offset;
  }

  /// Whether at() has already checked the page of each of these addresses.
  STEPWELL_INLINE bool have_passed(const auto*... addresses) const {
    const auto bit = [&](const void* address) __attribute__((always_inline)) {
      const auto page =
          static_cast<std::uint64_t>(static_cast<const std::byte*>(address) - data_) / kPageBytes;
      return passed_[page / 64].load(std::memory_order_relaxed) >> page % 64 & 1;
    };
    return unchecked_pages_.load(std::memory_order_relaxed) == 0 || (bit(addresses) && ...);
  }

  /// Makes a page fault read just its own page from the disk, and not its surroundings too.
  void expect_random_reads() const;

  /// Makes it read a huge page, which is also mapped as one where the file system can.
  void expect_to_read_all() const;

  /// Starts reading this data from the disk. `offset` must be a multiple of the system's page size.
  void read_ahead(std::uint64_t offset, std::uint64_t size) const;

  /// Stops counting the pages read so far towards this process's memory. They stay readable.
  void release() const;

 private:
  [[gnu::cold]] void check(std::uint64_t page) const;

  fs::path path_;
  std::uint64_t data_bytes_;
  std::uint32_t seed_;
  std::byte* data_ = nullptr;
  std::unique_ptr<std::atomic<std::uint64_t>[]> passed_;  // A bit for each page.
  mutable std::atomic<std::uint64_t> unchecked_pages_;
};

}  // namespace stepwell::store
