// Copies between a strided tensor and contiguous memory, for any layout.
#pragma once

#include <cstddef>
#include <cstdint>

#include "plan/array.h"

namespace stepwell::cpu {

/// Prefetches every cache line that holds one of these bytes, of which there must be some.
inline void prefetch_bytes(const std::byte* first, std::int64_t bytes) {
  for (std::int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(first + at, 0, 2);
  __builtin_prefetch(first + bytes - 1, 0, 2);
}

/// The elements of a tensor in the order of `walk`, which must not be empty.
struct Strided {
  std::byte* data;
  const plan::Walk* walk;
  std::int64_t bytes;  // Of an element: 1, 2, 4 or 8.

  /// Both copy the elements [begin, end). `buffer` is where the first of them lies.
  void gather(std::int64_t begin, std::int64_t end, std::byte* buffer) const;
  void scatter(std::int64_t begin, std::int64_t end, std::byte* buffer) const;

  /// A copy is fastest if it starts and ends at multiples of this many elements. It then moves
  /// whole cache lines, and no part of a row or a filter has to go element by element.
  std::int64_t best_count() const;
};

}  // namespace stepwell::cpu
