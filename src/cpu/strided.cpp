// A range of a walk is cut into boxes. Where a box is adjacent in memory along another axis than in
// the buffer, it is transposed in squares of 128-bit vectors. Loads and stores bound that, so wider
// vectors would gain little. Only a few long rows have loops for each instruction set.
#include "cpu/strided.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <utility>

#include "base/inline.h"
#include "cpu/isa.h"

namespace stepwell::cpu {
namespace {

using plan::Axis;

/// A transposition is at its best if it takes this many adjacent bytes at a time from the tensor.
constexpr std::int64_t kBestRun = 128;

/// The axis along which elements of `step` numbers are adjacent, or 0 if there is none.
std::size_t adjacent_axis(std::span<const Axis> walk, std::int64_t step) {
  const auto found = std::ranges::find(walk, step, &Axis::stride);
  return found == walk.end() ? 0 : static_cast<std::size_t>(found - walk.begin());
}

/// Whether the numbers come in adjacent pairs, as complex ones do. A pair can move as one element.
bool has_pairs(const plan::Walk& walk) {
  return walk.size() > 1 && walk[0].size == 2 && walk[0].stride == 1;
}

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

template <class T>
class Square<T, 1> {
 public:
  STEPWELL_INLINE static void transpose(const std::byte* from, std::int64_t, std::byte* to,
                                        std::int64_t) {
    std::memcpy(to, from, sizeof(T));
  }
};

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
    constexpr std::int64_t kRows = 128, kRowsAhead = 32, kRowBytes = kBestRun;
    alignas(64) std::byte patch[kRows * kRowBytes];
    for_each_span(columns, kRowBytes / kBytes, [&](std::int64_t c, std::int64_t width) {
      for_each_span(rows.size, kRows, [&](std::int64_t r, std::int64_t height) {
        const auto move_rows = [&] {
          const std::int64_t bytes = width * kBytes;
          for (std::int64_t i = r; i < r + height; ++i) {
            std::byte* const row = tensor + i * rows.stride + c * kBytes;
            if (i + kRowsAhead < rows.size) prefetch_bytes(row + kRowsAhead * rows.stride, bytes);
            transfer_run<kGathers>(row, patch + (i - r) * kRowBytes, bytes);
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
  /// The walk's strides count numbers of `unit` bytes, of which T is one or a pair.
  WalkCopier(std::span<const Axis> walk, std::int64_t unit)
      : walk_(walk), unit_(unit), adjacent_(adjacent_axis(walk, kBytes / unit)) {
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
  // NOLINTNEXTLINE(misc-no-recursion): once for each axis
  void copy(std::size_t top, std::byte* tensor, std::int64_t begin, std::int64_t end,
            std::byte* buffer) const {
    const std::int64_t within = within_[top], stride = walk_[top].stride * unit_;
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
  static constexpr std::int64_t kNarrower = kWidest >= 8 ? kWidest / 2 : kWidest;

  /// Copies `size` positions of `axis`, and all of the axes below it. The adjacent axis is put off
  /// until last: once it has been passed, `columns` is its number of positions.
  // NOLINTNEXTLINE(misc-no-recursion): once for each axis
  void copy_box(std::size_t axis, std::int64_t size, std::byte* tensor, std::byte* buffer,
                std::int64_t columns) const {
    if (axis == 0) return copy_plane({size, walk_[0].stride * unit_}, columns, tensor, buffer);
    const std::int64_t below = walk_[axis - 1].size;
    if (axis == adjacent_) return copy_box(axis - 1, below, tensor, buffer, size);
    for (std::int64_t i = 0; i < size; ++i) {
      copy_box(axis - 1, below, tensor + i * walk_[axis].stride * unit_,
               buffer + i * within_[axis] * kBytes, columns);
    }
  }

  void copy_plane(Axis rows, std::int64_t columns, std::byte* tensor, std::byte* buffer) const {
    const std::int64_t pitch = within_[adjacent_] * kBytes;
    const std::int64_t side = std::min(rows.size, columns);
    if (interleave_ && columns * kBytes >= kMinInterleavedBytes) {
      interleave_(tensor, rows.stride, columns, buffer);
    } else if (columns == 1 && rows.stride == kBytes && rows.size >= kWidest) {
      transfer_run<kGathers>(tensor, buffer, rows.size * kBytes);
    } else if (side >= std::max<std::int64_t>(kWidest, 2)) {
      Transposer<T, kGathers, kWidest>::run(rows, columns, tensor, buffer, pitch);
    } else if (kNarrower < kWidest && side >= kNarrower) {
      Transposer<T, kGathers, kNarrower>::run(rows, columns, tensor, buffer, pitch);
    } else {
      for (std::int64_t c = 0; c < columns; ++c, tensor += kBytes, buffer += pitch) {
#pragma GCC unroll 4
        for (std::int64_t r = 0; r < rows.size; ++r) {
          transfer_run<kGathers>(tensor + r * rows.stride, buffer + r * kBytes, kBytes);
        }
      }
    }
  }

  std::span<const Axis> walk_;
  std::int64_t unit_;
  std::size_t adjacent_;
  InterleaveLoop interleave_ = nullptr;
  std::int64_t within_[64];  // For each axis, the elements within one of its positions.
};

template <bool kGathers>
void copy_walk(const Strided& tensor, std::int64_t begin, std::int64_t end, std::byte* buffer) {
  const std::int64_t numbers = has_pairs(*tensor.walk) && begin % 2 == 0 && end % 2 == 0 ? 2 : 1;
  const std::span<const Axis> walk = std::span(*tensor.walk).subspan(numbers == 2 ? 1 : 0);
  const auto run = [&]<class T>(T) {
    const WalkCopier<T, kGathers> copier(walk, tensor.bytes);
    copier.copy(walk.size() - 1, tensor.data, begin / numbers, end / numbers, buffer);
  };
  switch (numbers * tensor.bytes) {
    case 1: return run(std::uint8_t{});
    case 2: return run(std::uint16_t{});
    case 4: return run(std::uint32_t{});
    case 8: return run(std::uint64_t{});
    default: return run(std::array<std::uint64_t, 2>{});
  }
}

}  // namespace

std::byte* Strided::at(std::int64_t element) const {
  std::int64_t offset = 0;
  for (const Axis& axis : *walk) {
    offset += element % axis.size * axis.stride;
    element /= axis.size;
  }
  return data + offset * bytes;
}

void Strided::gather(std::int64_t begin, std::int64_t end, std::byte* buffer) const {
  copy_walk<true>(*this, begin, end, buffer);
}

void Strided::scatter(std::int64_t begin, std::int64_t end, std::byte* buffer) const {
  copy_walk<false>(*this, begin, end, buffer);
}

std::int64_t Strided::slice() const {
  std::int64_t count = 1;
  const std::size_t axis = adjacent_axis(*walk, has_pairs(*walk) ? 2 : 1);
  for (const Axis& each : std::span(*walk).first(axis)) count *= each.size;
  return count;
}

std::int64_t Strided::best_count() const {
  const std::int64_t numbers = has_pairs(*walk) ? 2 : 1;
  const std::size_t axis = adjacent_axis(*walk, numbers);
  if (axis == 0) return 1;
  const std::int64_t within = slice();
  constexpr std::int64_t kFew = 1 << 14;  // Up to this, a copy takes all of the axis.
  const std::int64_t all = (*walk)[axis].size;
  return within * (within * all <= kFew ? all : std::min(all, kBestRun / (numbers * bytes)));
}

}  // namespace stepwell::cpu
