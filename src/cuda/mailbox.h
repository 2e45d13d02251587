// Host memory that a GPU writes, and that the host looks at without waiting.
#pragma once

#include <atomic>
#include <cstring>
#include <optional>

#include "rules/verdict.h"

namespace stepwell::cuda {

/// Names a fault that only the GPU can see. The host keeps the words; see reports.h.
struct FaultSite {
  std::uint32_t message;  // Counted from 1; 0 is no fault.
  std::uint32_t owner;    // As in base::Label.
};

struct Fault {
  FaultSite site;
  double value;

  STEPWELL_INLINE bool found() const { return site.message != 0; }

  /// Keeps the first one.
  STEPWELL_INLINE void note(FaultSite cause, double seen) {
    if (!found()) *this = {cause, seen};
  }
};

/// A record with its checksum. A GPU's writes reach the host one by one and in any order, so the
/// host takes the record only if the two agree. Unlike a lock or a fence, this costs the GPU no
/// round trip over the bus.
template <class T>
class CheckedRecord {
 public:
  STEPWELL_INLINE void write(const T& record) {
    const auto words = copy_as<Words>(record);
    words_ = words;
    checksum_ = checksum_of(words);
  }

  /// Nothing if there is no record, or if a GPU is in the middle of writing one.
  std::optional<T> read() {
    Words copy;
    for (std::size_t i = 0; i < kWords; ++i) copy.at[i] = std::atomic_ref(words_.at[i]).load();
    if (std::atomic_ref(checksum_).load() != checksum_of(copy)) return std::nullopt;
    return copy_as<T>(copy);
  }

  /// Removes a record that read() has returned, unless another has replaced it.
  void remove(const T& record) {
    std::uint64_t expected = checksum_of(copy_as<Words>(record));
    std::atomic_ref(checksum_).compare_exchange_strong(expected, 0);
  }

  void clear() { std::atomic_ref(checksum_).store(0); }

 private:
  static constexpr std::size_t kWords = sizeof(T) / 8;

  struct Words {
    std::uint64_t at[kWords];
  };

  /// Not bit_cast: between structs whose members differ in type, GCC 12 takes its source and its
  /// result for unrelated memory, and may read the one before it has written the other.
  template <class To, class From>
  STEPWELL_INLINE static To copy_as(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
  }

  /// Never 0, which stands for no record.
  STEPWELL_INLINE static std::uint64_t checksum_of(const Words& words) {
    std::uint64_t sum = 0;
    for (const std::uint64_t word : words.at) {
      sum = (sum ^ word) * 0x9e3779b97f4a7c15;
      sum ^= sum >> 32;
    }
    return sum | 1;
  }

  Words words_{};
  std::uint64_t checksum_ = 0;
};

struct StatusCopy {
  rule::Status status;
  const void* source;  // Where the status itself is.
};

struct Mailbox {
  CheckedRecord<Fault> fault;
  CheckedRecord<StatusCopy> status;
};

}  // namespace stepwell::cuda
