// How Adafactor's passes get at contiguous parts of tensors of any layout.
#pragma once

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

/// A gradient, for passes that need no whole blocks.
class GradientWindow {
 public:
  explicit GradientWindow(const Array& array)
      : tensor_{array.stream.main, array.walks ? &array.walks->main : nullptr,
                format::kSizes[array.format].main} {}

  /// Where element `begin` lies, and up to kSpan - 1 after it.
  const std::byte* open(std::int64_t begin, std::int64_t end) {
    if (!tensor_.walk || tensor_.walk->empty()) return tensor_.data + begin * tensor_.bytes;
    tensor_.gather(begin, end, buffer_);
    return buffer_;
  }

 private:
  Strided tensor_;
  alignas(64) std::byte buffer_[kSpan * sizeof(double)];
};

}  // namespace stepwell::cpu
