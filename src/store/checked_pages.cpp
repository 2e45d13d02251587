// Writing and mapping files that have a checksum for each page.
#include "store/checked_pages.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>

#include "base/bytes.h"
#include "store/crc32.h"

namespace stepwell::store {
namespace {

/// Where a file system can, it caches an aligned write of this size as one huge page. Readers then
/// map it as one, which makes their random accesses faster.
constexpr std::size_t kHugePageBytes = std::size_t{1} << 21;

std::uint64_t pages_in(std::uint64_t bytes) { return (bytes + kPageBytes - 1) / kPageBytes; }

std::uint32_t seed_of(const fs::path& path) {
  const std::string name = path.filename().string();
  return crc32(std::as_bytes(std::span(name)));
}

/// `rest` starts with the page, and ends no later than the data.
std::uint32_t page_checksum(Bytes rest, std::uint32_t seed, std::uint64_t page) {
  return crc32(rest.first(std::min<std::size_t>(rest.size(), kPageBytes)),
               seed + static_cast<std::uint32_t>(page));
}

}  // namespace

std::uint64_t bytes_with_checksums(std::uint64_t data_bytes) {
  return data_bytes + pages_in(data_bytes) * sizeof(std::uint32_t);
}

PageWriter::PageWriter(const fs::path& path) : path_(path), file_(path) {
  buffer_.reserve(kHugePageBytes);
}

void PageWriter::write(Bytes bytes) {
  while (!bytes.empty()) {
    const Bytes piece = bytes.first(std::min(bytes.size(), kHugePageBytes - buffer_.size()));
    buffer_.insert(buffer_.end(), piece.begin(), piece.end());
    bytes = bytes.subspan(piece.size());
    if (buffer_.size() == kHugePageBytes) flush();
  }
}

void PageWriter::flush() {
  const std::uint32_t seed = seed_of(path_);
  for (std::size_t offset = 0; offset < buffer_.size(); offset += kPageBytes) {
    checksums_.push_back(page_checksum(Bytes(buffer_).subspan(offset), seed, checksums_.size()));
  }
  file_.write(buffer_);
  buffer_.clear();
}

void PageWriter::commit() {
  flush();
  file_.write(std::as_bytes(std::span(checksums_)));
  file_.commit();
  std::error_code ignored;  // Some file systems have no permissions.
  fs::permissions(path_, fs::perms::owner_write | fs::perms::group_write | fs::perms::others_write,
                  fs::perm_options::remove, ignored);
}

MappedPages::MappedPages(const fs::path& path, std::uint64_t data_bytes)
    : path_(path),
      data_bytes_(data_bytes),
      seed_(seed_of(path)),
      unchecked_pages_(pages_in(data_bytes)) {
  const io::File file(path, O_RDONLY);
  const std::uint64_t bytes = bytes_with_checksums(data_bytes);
  if (file.size() != bytes) {
    io::refuse(path.string(), "it is damaged or incomplete: it has ", file.size(),
               " bytes instead of ", bytes);
  }
  passed_ = std::make_unique<std::atomic<std::uint64_t>[]>(pages_in(data_bytes) / 64 + 1);
  void* const address = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (address == MAP_FAILED) io::fail("map", path, errno);
  data_ = static_cast<std::byte*>(address);
}

MappedPages::~MappedPages() { munmap(data_, bytes_with_checksums(data_bytes_)); }

void MappedPages::expect_random_reads() const {
  madvise(data_, bytes_with_checksums(data_bytes_), MADV_RANDOM);
}

void MappedPages::expect_to_read_all() const {
  madvise(data_, bytes_with_checksums(data_bytes_), MADV_HUGEPAGE);
}

void MappedPages::read_ahead(std::uint64_t offset, std::uint64_t size) const {
  madvise(data_ + offset, size, MADV_WILLNEED);
}

void MappedPages::release() const {
  madvise(data_, bytes_with_checksums(data_bytes_), MADV_DONTNEED);
}

void MappedPages::check(std::uint64_t page) const {
  const auto expected =
      base::read_as<std::uint32_t>(data_ + data_bytes_ + page * sizeof(std::uint32_t));
  const Bytes rest = Bytes(data_, data_bytes_).subspan(page * kPageBytes);
  if (page_checksum(rest, seed_, page) != expected) {
    io::refuse(path_.string(), "it is damaged: the page at byte ", page * kPageBytes,
               " does not match its checksum");
  }
  const std::uint64_t bit = std::uint64_t{1} << page % 64;
  if (!(passed_[page / 64].fetch_or(bit, std::memory_order_relaxed) & bit)) --unchecked_pages_;
}

}  // namespace stepwell::store
