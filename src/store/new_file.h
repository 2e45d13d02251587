// Writing a file that appears whole or not at all.
#pragma once

#include <cstring>

#include "io/file.h"

namespace stepwell::store {

namespace fs = std::filesystem;
using io::Bytes;

/// A file that appears whole or not at all. It is written under a temporary name, and the
/// destructor removes it unless commit() was reached.
class NewFile {
 public:
  static constexpr const char* kSuffix = ".partial";

  explicit NewFile(const fs::path& path) : NewFile(path, path.string() + kSuffix) {}
  NewFile(fs::path path, const fs::path& temporary);
  ~NewFile();

  void write(Bytes bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  void sync() const { file_.sync(); }

  /// Syncs the file and renames it to its path. The new name is durable once the folder is synced.
  void commit();

  /// Leaves the file under its temporary name, for the caller to rename.
  void release() { is_temporary_ = false; }

 private:
  fs::path path_;
  io::File file_;
  bool is_temporary_ = true;
  std::uint64_t size_ = 0;
  std::uint64_t started_ = 0, awaited_ = 0;  // The sizes at which write-back last began, and ended.
};

/// Gathers small writes in a buffer, which it passes to `sink` when full and at flush().
class Writer {
 public:
  explicit Writer(std::function<void(Bytes)> sink);

  void write(const void* data, std::size_t size) {
    if (size == 0 || size > buffer_.size() - used_) return write_in_parts(data, size);
    std::memcpy(buffer_.data() + used_, data, size);
    used_ += size;
  }
  void write(std::string_view text) { write(text.data(), text.size()); }
  void flush();

  /// The size and the CRC-32 of all that has been flushed.
  std::uint64_t size() const { return size_; }
  std::uint32_t checksum() const { return checksum_; }

 private:
  void write_in_parts(const void* data, std::size_t size);

  std::function<void(Bytes)> sink_;
  std::vector<std::byte> buffer_;
  std::size_t used_ = 0;
  std::uint64_t size_ = 0;
  std::uint32_t checksum_ = 0;
};

}  // namespace stepwell::store
