// Writing under a temporary name, and buffering.
#include "store/new_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "store/crc32.h"

namespace stepwell::store {

NewFile::NewFile(fs::path path, const fs::path& temporary)
    : path_(std::move(path)), file_(temporary, O_WRONLY | O_CREAT | O_TRUNC) {}

NewFile::~NewFile() {
  if (is_temporary_) unlink(file_.path().c_str());
}

/// Starts to write each stretch back as soon as it is complete, so that the disk works while the
/// caller prepares more. The final sync cannot be interrupted. To keep it short, this also waits
/// for the disk after every kMaxBacklog bytes.
void NewFile::write(Bytes bytes) {
  constexpr std::uint64_t kStretchBytes = 1 << 20, kMaxBacklog = 64 * kStretchBytes;
  file_.write(bytes);
  size_ += bytes.size();
  // Whole stretches only: a write to a page that is on its way may have to wait for it.
  const std::uint64_t end = size_ - size_ % kStretchBytes;
  if (end == started_) return;
  const bool waits = end - awaited_ >= kMaxBacklog;
  if (waits) awaited_ = end;
  const std::uint64_t begin = waits ? 0 : started_;
  started_ = end;
  const int result = sync_file_range(
      file_.descriptor(), static_cast<off_t>(begin), static_cast<off_t>(end - begin),
      SYNC_FILE_RANGE_WRITE | (waits ? SYNC_FILE_RANGE_WAIT_BEFORE : 0));
  // A failed write is reported only once, so the final sync would not see it. The other errors
  // mean that this file system does not support the call.
  const bool unsupported = errno == ENOSYS || errno == EINVAL || errno == ESPIPE ||
                           errno == EOPNOTSUPP || errno == EPERM || errno == EINTR;
  if (result != 0 && !unsupported) io::fail("write", file_.path(), errno);
}

void NewFile::commit() {
  file_.sync();
  if (std::rename(file_.path().c_str(), path_.c_str()) != 0) io::fail("write", path_, errno);
  is_temporary_ = false;
}

Writer::Writer(std::function<void(Bytes)> sink)
    : sink_(std::move(sink)), buffer_(io::kBufferBytes) {}

void Writer::write_in_parts(const void* data, std::size_t size) {
  for (Bytes rest(static_cast<const std::byte*>(data), size); !rest.empty();) {
    if (used_ == buffer_.size()) flush();
    const std::size_t count = std::min(rest.size(), buffer_.size() - used_);
    std::memcpy(buffer_.data() + used_, rest.data(), count);
    used_ += count;
    rest = rest.subspan(count);
  }
}

void Writer::flush() {
  const Bytes bytes(buffer_.data(), used_);
  checksum_ = crc32(bytes, checksum_);
  size_ += used_;
  used_ = 0;
  sink_(bytes);
}

}  // namespace stepwell::store
