// How Adafactor's passes get at contiguous parts of tensors of any layout.
#pragma once

#include <algorithm>

#include "cpu/array.h"
#include "cpu/strided.h"

namespace stepwell::cpu {

/// The elements that a pass takes at once, where it needs no Stage.
inline constexpr std::int64_t kSpan = 8 * kTile;

/// An operand, a tile at a time. It skips the Stage where it can, as these passes do so little
/// with each tile that opening it would show.
class Window {
 public:
  explicit Window(const Array& array)
      : array_(array),
        is_flat_(!array.walks || (array.walks->main.empty() && array.walks->extra.empty())) {}

  /// As whole blocks, from `tile.first` on.
  Stream open(const Tile& tile) {
    return in_place(tile) ? advance(array_.stream, array_.format, tile.first)
                          : stage_.open(array_, tile);
  }

  void close(const Tile& tile) {
    if (!in_place(tile)) stage_.close(array_, tile);
  }

 private:
  bool in_place(const Tile& tile) const { return is_flat_ && tile.end - tile.begin == tile.count; }

  Array array_;
  bool is_flat_;
  Stage stage_;
};

/// A gradient, for passes that need no whole blocks and go forward through it, up to `limit`. A
/// strided one is copied many rows at a time, so that each of its cache lines is fetched once.
class GradientWindow {
 public:
  GradientWindow(const Array& array, std::int64_t limit)
      : tensor_{array.stream.main, array.walks ? &array.walks->main : nullptr,
                format::kSizes[array.format].main},
        limit_(limit) {}

  /// Where element `begin` lies, and up to kSpan - 1 after it.
  const std::byte* open(std::int64_t begin, std::int64_t end) {
    if (!tensor_.walk || tensor_.walk->empty()) return tensor_.data + begin * tensor_.bytes;
    if (end > end_) refill(begin);
    return buffer_ + (begin - begin_) * tensor_.bytes;
  }

 private:
  static constexpr std::int64_t kBufferBytes = 1 << 17;
  static_assert(kBufferBytes >= kSpan * sizeof(double));

  /// Takes whole slices if enough of them fit, as a part of one is copied element by element.
  void refill(std::int64_t begin) {
    const std::int64_t room = kBufferBytes / tensor_.bytes;
    const std::int64_t slice = 2 * tensor_.slice() + kSpan <= room ? tensor_.slice() : 1;
    begin_ = begin - begin % slice;
    end_ = std::min((limit_ + slice - 1) / slice * slice, begin_ + room / slice * slice);
    tensor_.gather(begin_, end_, buffer_);
  }

  Strided tensor_;
  std::int64_t limit_;
  std::int64_t begin_ = 0, end_ = 0;  // The elements in the buffer.
  alignas(64) std::byte buffer_[kBufferBytes];
};

}  // namespace stepwell::cpu
