// Copies between a strided tensor and contiguous memory, for any layout.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/inline.h"
#include "plan/array.h"

namespace stepwell::cpu {

/// Prefetches every cache line that holds one of these bytes, of which there must be some.
inline void prefetch_bytes(const std::byte* first, std::int64_t bytes) {
  for (std::int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(first + at, 0, 2);
  __builtin_prefetch(first + bytes - 1, 0, 2);
}

/// Copies bytes from the tensor to the buffer or back. For a few, a call would cost more than that.
template <bool kGathers>
STEPWELL_INLINE void transfer_run(std::byte* tensor, std::byte* buffer, std::int64_t bytes) {
  std::byte* const to = kGathers ? buffer : tensor;
  const std::byte* const from = kGathers ? tensor : buffer;
  if (bytes < 16 || bytes > 128) {
    std::memcpy(to, from, static_cast<std::size_t>(bytes));
    return;
  }
#pragma GCC unroll 8
  for (std::int64_t at = 0; at < 112; at += 16) {
    if (at + 16 >= bytes) break;
    std::memcpy(to + at, from + at, 16);
  }
  std::memcpy(to + bytes - 16, from + bytes - 16, 16);
}

/// The elements of a tensor in the order of `walk`, which must not be empty.
struct Strided {
  std::byte* data;
  const plan::Walk* walk;
  std::int64_t bytes;  // Of an element: 1, 2, 4 or 8.

  std::byte* at(std::int64_t element) const;

  /// Each run of this many elements is adjacent in memory.
  std::int64_t run() const { return walk->front().stride == 1 ? walk->front().size : 1; }

  /// Both copy the elements [begin, end). `buffer` is where the first of them lies.
  void gather(std::int64_t begin, std::int64_t end, std::byte* buffer) const;
  void scatter(std::int64_t begin, std::int64_t end, std::byte* buffer) const;

  /// How far apart in the walk the elements are that are adjacent in memory. For a transposed
  /// matrix that is the length of a row.
  std::int64_t slice() const;

  /// A copy is fastest if it starts and ends at multiples of this many elements. It then moves
  /// whole cache lines, and no part of a row or a filter has to go element by element.
  std::int64_t best_count() const;
};

}  // namespace stepwell::cpu
