// Loops work on whole blocks of contiguous memory. Tails and strided tensors reach them through the
// small buffers here, a tile at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/kernels.h"
#include "plan/array.h"

namespace stepwell::cpu {

using plan::Array;
using plan::Axis;
using plan::round_down;
using plan::round_up;
using plan::Walk;
using plan::Walks;

inline constexpr std::int64_t kTile = 8 * kBlock;

/// Some elements of a tensor, and the blocks around them: at most kTile elements in all.
struct Tile {
  Tile(std::int64_t begin_element, std::int64_t end_element, std::int64_t tensor_size)
      : begin(begin_element), end(end_element), size(tensor_size) {}

  std::int64_t begin;
  std::int64_t end;
  std::int64_t size;
  std::int64_t first = round_down(begin);
  std::int64_t count = round_up(end) - first;
};

template <class Visit>
void for_each_tile(std::int64_t begin, std::int64_t end, std::int64_t size, Visit visit,
                   std::int64_t length = kTile) {
  while (begin < end) {
    const std::int64_t stop = round_down(begin) + length < end ? round_down(begin) + length : end;
    visit(Tile(begin, stop, size));
    begin = stop;
  }
}

/// Room for a tile of any element type.
struct alignas(64) TileBuffer {
  std::byte bytes[kTile * sizeof(double)];
};

/// `stream` moved on by a whole number of blocks.
inline Stream advance(Stream stream, format::Id format, std::int64_t elements) {
  const format::Sizes sizes = format::kSizes[format];
  return {stream.main + elements * sizes.main,
          stream.extra + elements * sizes.extra + elements / kBlock * sizes.scale};
}

/// Presents a tile of an array as whole contiguous blocks, padded with zeros, and copies only what
/// is not so already.
class Stage {
 public:
  Stream open(const Array& array, const Tile& tile) {
    if (!is_in_place(array, tile)) return copy_in(array, tile);
    return advance(array.stream, array.format, tile.first);
  }

  /// Writes back what open() copied.
  void close(const Array& array, const Tile& tile) {
    if (!is_in_place(array, tile)) copy_out(array, tile);
  }

  /// The tile as plain float or double, from `tile.first` on. It may be the array's own memory.
  std::byte* read_values(const Kernels& kernels, const Array& array, const Tile& tile);

 private:
  static bool is_in_place(const Array& array, const Tile& tile) {
    const bool is_flat = !array.walks || (array.walks->main.empty() && array.walks->extra.empty());
    return is_flat && tile.end - tile.begin == tile.count;
  }
  Stream copy_in(const Array& array, const Tile& tile);
  void copy_out(const Array& array, const Tile& tile);

  TileBuffer main_;
  TileBuffer extra_;
  TileBuffer values_;
};

inline bool is_plain(format::Id format) {
  return format == format::kId<format::F32> || format == format::kId<format::F64>;
}

/// Copies `size` numbers between formats of one arithmetic. `threads` is as for threads_for().
void convert(const Array& from, const Array& to, std::int64_t size, Operand role, int threads);

}  // namespace stepwell::cpu
