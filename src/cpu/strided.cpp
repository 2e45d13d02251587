// A range of a walk is cut into boxes. Where a box is adjacent in memory along another axis than in
// the buffer, it is transposed in squares of 128-bit vectors. Loads and stores bound that, so wider
// vectors would gain little. Only a few long rows have loops for each instruction set.
#include "cpu/strided.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/inline.h"
#include "cpu/isa.h"

namespace stepwell::cpu {
namespace {

using plan::Axis;

/// Transposes a square whose rows have up to 16 bytes. The strides are in bytes.
template <class T, std::int64_t kSide>
class Square {
 public:
  STEPWELL_INLINE static void transpose(const std::byte* from, std::int64_t from_stride,
                                        std::byte* to, std::int64_t to_stride) {
    Row rows[kSide];
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) std::memcpy(&rows[i], from + i * from_stride, sizeof(Row));
#pragma GCC unroll 4
    for (int round = 1; round < kSide; round *= 2) shuffle(rows);
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) std::memcpy(to + i * to_stride, &rows[i], sizeof(Row));
  }

 private:
  typedef T Row __attribute__((vector_size(kSide * sizeof(T))));  // NOLINT(modernize-use-using)

  template <int kFirst, int... k>
  STEPWELL_INLINE static Row interleave(Row a, Row b, std::integer_sequence<int, k...>) {
    return __builtin_shufflevector(a, b, (kFirst + k / 2 + k % 2 * kSide)...);
  }

  /// Interleaves the two halves of the square, which rotates the bits of each element's index.
  STEPWELL_INLINE static void shuffle(Row (&rows)[kSide]) {
    constexpr std::make_integer_sequence<int, kSide> kLanes;
    Row next[kSide];
#pragma GCC unroll 8
    for (std::int64_t i = 0; i < kSide / 2; ++i) {
      next[2 * i] = interleave<0>(rows[i], rows[i + kSide / 2], kLanes);
      next[2 * i + 1] = interleave<kSide / 2>(rows[i], rows[i + kSide / 2], kLanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) rows[i] = next[i];
  }
};

template <bool kGathers>
STEPWELL_INLINE void transfer_bytes(std::byte* tensor, std::byte* buffer, std::size_t bytes) {
  std::memcpy(kGathers ? buffer : tensor, kGathers ? tensor : buffer, bytes);
}

/// Copies a plane that is at least a square's side in both directions. The tensor has `rows`, whose
/// stride is in bytes, and the buffer has a row of `pitch` bytes for each column.
template <class T, bool kGathers, std::int64_t kSide>
class Transposer {
 public:
  /// Rows whose stride is a multiple of a large power of two push each other out of the cache, so
  /// unless they are few, they pass through compact memory, a patch at a time.
  static void run(Axis rows, std::int64_t columns, std::byte* tensor, std::byte* buffer,
                  std::int64_t pitch) {
    if (rows.size <= 16) return transpose(rows, columns, tensor, buffer, pitch);
    constexpr std::int64_t kRows = 128, kRowsAhead = 32, kRowBytes = Strided::kBestBytes;
    alignas(64) std::byte patch[kRows * kRowBytes];
    for_each_span(columns, kRowBytes / kBytes, [&](std::int64_t c, std::int64_t width) {
      for_each_span(rows.size, kRows, [&](std::int64_t r, std::int64_t height) {
        const auto move_rows = [&] {
          const std::int64_t bytes = width * kBytes;
          for (std::int64_t i = r; i < r + height; ++i) {
            std::byte* const row = tensor + i * rows.stride + c * kBytes;
            if (i + kRowsAhead < rows.size) prefetch_bytes(row + kRowsAhead * rows.stride, bytes);
            transfer_bytes<kGathers>(row, patch + (i - r) * kRowBytes,
                                     static_cast<std::size_t>(bytes));
          }
        };
        if constexpr (kGathers) move_rows();
        transpose({height, kRowBytes}, width, patch, buffer + c * pitch + r * kBytes, pitch);
        if constexpr (!kGathers) move_rows();
      });
    });
  }

 private:
  static constexpr std::int64_t kBytes = sizeof(T);

  STEPWELL_INLINE static void transpose(Axis rows, std::int64_t columns, std::byte* tensor,
                                        std::byte* buffer, std::int64_t pitch) {
    for_each_span(columns, kSide, [&](std::int64_t c, std::int64_t) {
      for_each_span(rows.size, kSide, [&](std::int64_t r, std::int64_t) {
        std::byte* const in_tensor = tensor + r * rows.stride + c * kBytes;
        std::byte* const in_buffer = buffer + c * pitch + r * kBytes;
        if constexpr (kGathers)
          Square<T, kSide>::transpose(in_tensor, rows.stride, in_buffer, pitch);
        if constexpr (!kGathers)
          Square<T, kSide>::transpose(in_buffer, pitch, in_tensor, rows.stride);
      });
    });
  }

  /// Calls visit(first, length) for spans of up to `most` that cover `size`. None is shorter than a
  /// square's side, so the last may overlap the one before it.
  template <class Visit>
  STEPWELL_INLINE static void for_each_span(std::int64_t size, std::int64_t most, Visit visit) {
    for (std::int64_t at = 0; at < size; at += most) {
      const std::int64_t first = std::min(at, size - kSide);
      visit(first, std::min(most, size - first));
    }
  }
};

template <class T, bool kGathers>
class WalkCopier {
 public:
  explicit WalkCopier(const Strided& tensor)
      : walk_(*tensor.walk), adjacent_(tensor.adjacent_axis()) {
    std::int64_t elements = 1;
    for (std::size_t axis = 0; axis < walk_.size(); elements *= walk_[axis++].size) {
      within_[axis] = elements;
    }
    if (adjacent_ == 1) {
      const auto [weave, unweave] = interleave_loops(kBytes, walk_[0].size);
      interleave_ = kGathers ? weave : unweave;
    }
  }

  /// Copies elements [begin, end) of the axes up to `top`.
  void copy(std::size_t top, std::byte* tensor, std::int64_t begin, std::int64_t end,
            std::byte* buffer) const {
    const std::int64_t within = within_[top], stride = walk_[top].stride * kBytes;
    while (begin < end) {
      const std::int64_t index = begin / within, offset = begin % within;
      const std::int64_t whole = offset == 0 ? (end - begin) / within : 0;
      const std::int64_t count = whole ? whole * within : std::min(within - offset, end - begin);
      if (whole) {
        copy_box(top, whole, tensor + index * stride, buffer, 1);
      } else {
        copy(top - 1, tensor + index * stride, offset, offset + count, buffer);
      }
      begin += count;
      buffer += count * kBytes;
    }
  }

 private:
  static constexpr std::int64_t kBytes = sizeof(T), kWidest = 16 / kBytes;

  /// Copies `size` positions of `axis`, and all of the axes below it. The adjacent axis is put off
  /// until last: once it has been passed, `columns` is its number of positions.
  void copy_box(std::size_t axis, std::int64_t size, std::byte* tensor, std::byte* buffer,
                std::int64_t columns) const {
    if (axis == 0) return copy_plane({size, walk_[0].stride * kBytes}, columns, tensor, buffer);
    const std::int64_t below = walk_[axis - 1].size;
    if (axis == adjacent_) return copy_box(axis - 1, below, tensor, buffer, size);
    for (std::int64_t i = 0; i < size; ++i) {
      copy_box(axis - 1, below, tensor + i * walk_[axis].stride * kBytes,
               buffer + i * within_[axis] * kBytes, columns);
    }
  }

  void copy_plane(Axis rows, std::int64_t columns, std::byte* tensor, std::byte* buffer) const {
    const std::int64_t pitch = within_[adjacent_] * kBytes;
    const std::int64_t side = std::min(rows.size, columns);
    if (interleave_ && columns * kBytes >= kMinInterleavedBytes) {
      interleave_(tensor, rows.stride, columns, buffer);
    } else if (side >= kWidest) {
      Transposer<T, kGathers, kWidest>::run(rows, columns, tensor, buffer, pitch);
    } else if (side >= kWidest / 2 && kWidest >= 8) {
      Transposer<T, kGathers, std::max<std::int64_t>(kWidest / 2, 2)>::run(rows, columns, tensor,
                                                                           buffer, pitch);
    } else if (columns == 1 && rows.stride == kBytes && rows.size >= kWidest) {
      transfer_bytes<kGathers>(tensor, buffer, static_cast<std::size_t>(rows.size * kBytes));
    } else {
      for (std::int64_t c = 0; c < columns; ++c, tensor += kBytes, buffer += pitch) {
#pragma GCC unroll 4
        for (std::int64_t r = 0; r < rows.size; ++r) {
          transfer_bytes<kGathers>(tensor + r * rows.stride, buffer + r * kBytes, kBytes);
        }
      }
    }
  }

  const plan::Walk& walk_;
  std::size_t adjacent_;
  InterleaveLoop interleave_ = nullptr;
  std::int64_t within_[64];  // For each axis, the elements within one of its positions.
};

template <bool kGathers>
void copy_walk(const Strided& tensor, std::int64_t begin, std::int64_t end, std::byte* buffer) {
  const auto run = [&]<class T>(T) {
    WalkCopier<T, kGathers>(tensor).copy(tensor.walk->size() - 1, tensor.data, begin, end, buffer);
  };
  switch (tensor.bytes) {
    case 1: return run(std::uint8_t{});
    case 2: return run(std::uint16_t{});
    case 4: return run(std::uint32_t{});
    default: return run(std::uint64_t{});
  }
}

}  // namespace

void Strided::gather(std::int64_t begin, std::int64_t end, std::byte* buffer) const {
  copy_walk<true>(*this, begin, end, buffer);
}

void Strided::scatter(std::int64_t begin, std::int64_t end, std::byte* buffer) const {
  copy_walk<false>(*this, begin, end, buffer);
}

std::size_t Strided::adjacent_axis() const {
  const auto found = std::ranges::find(*walk, 1, &Axis::stride);
  return found == walk->end() ? 0 : static_cast<std::size_t>(found - walk->begin());
}

}  // namespace stepwell::cpu
