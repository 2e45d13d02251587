#include "cpu/array.h"

#include <algorithm>
#include <cstring>

#include "cpu/isa.h"
#include "cpu/strided.h"
#include "cpu/threads.h"

namespace stepwell::cpu {
namespace {

enum class Direction : bool { gather, scatter };

/// A tile's share of one of a format's two arrays.
struct Part {
  std::byte* data;
  const Walk* walk;  // Null where it is contiguous.
  std::int64_t bytes;
  std::int64_t begin;
  std::int64_t end;

  bool in_place(const Tile& tile) const { return !walk && end - begin == tile.count; }

  template <Direction kDirection>
  void transfer(const Tile& tile, TileBuffer& buffer) const {
    std::byte* at = buffer.bytes + (begin - tile.first) * bytes;
    const auto size = static_cast<std::size_t>((end - begin) * bytes);
    if constexpr (kDirection == Direction::gather) {
      if (walk) return Strided{data, walk, bytes}.gather(begin, end, at);
      std::memcpy(at, data + begin * bytes, size);
    } else {
      if (walk) return Strided{data, walk, bytes}.scatter(begin, end, at);
      std::memcpy(data + begin * bytes, at, size);
    }
  }

  std::byte* open(const Tile& tile, TileBuffer& buffer) const {
    if (in_place(tile)) return data + begin * bytes;
    if (end - begin != tile.count) {
      std::memset(buffer.bytes, 0, static_cast<std::size_t>(tile.count * bytes));
    }
    transfer<Direction::gather>(tile, buffer);
    return buffer.bytes;
  }

  void close(const Tile& tile, TileBuffer& buffer) const {
    if (!in_place(tile)) transfer<Direction::scatter>(tile, buffer);
  }
};

/// The codes of an 8-bit block share a scale, so the whole block is copied even if the tile covers
/// only some of it.
Part main_part(const Array& array, const Tile& tile) {
  const format::Sizes sizes = format::kSizes[array.format];
  return {array.stream.main,
          array.walks && !array.walks->main.empty() ? &array.walks->main : nullptr, sizes.main,
          sizes.scale ? tile.first : tile.begin,
          sizes.scale ? std::min(tile.first + tile.count, tile.size) : tile.end};
}

Part extra_part(const Array& array, const Tile& tile) {
  return {array.stream.extra,
          array.walks && !array.walks->extra.empty() ? &array.walks->extra : nullptr,
          format::kSizes[array.format].extra, tile.begin, tile.end};
}

}  // namespace

Stream Stage::copy_in(const Array& array, const Tile& tile) {
  return {main_part(array, tile).open(tile, main_),
          format::kSizes[array.format].extra
              ? extra_part(array, tile).open(tile, extra_)
              : advance(array.stream, array.format, tile.first).extra};
}

void Stage::copy_out(const Array& array, const Tile& tile) {
  main_part(array, tile).close(tile, main_);
  if (format::kSizes[array.format].extra) extra_part(array, tile).close(tile, extra_);
}

std::byte* Stage::read_values(const Kernels& kernels, const Array& array, const Tile& tile) {
  const Stream stream = open(array, tile);
  if (is_plain(array.format)) return stream.main;
  kernels.decode[array.format](stream, tile.count, values_.bytes);
  return values_.bytes;
}

void convert(const Array& from, const Array& to, std::int64_t size, Operand role, int threads) {
  const Kernels& loops = kernels();
  threads = threads_for(size / 4, threads);  // It does far less for an element than an update.
  const std::int64_t share = round_up(size / threads + 1);
  parallel_for(threads, threads, [&](std::int64_t task) {
    Stage source, target;
    for_each_tile(task * share, std::min(size, (task + 1) * share), size, [&](const Tile& tile) {
      const Stream out = target.open(to, tile);
      if (is_plain(to.format) && role < kFirstMoment) {  // A moment's subnormals are flushed.
        loops.decode[from.format](source.open(from, tile), tile.count, out.main);
      } else {
        loops.encode[to.format](source.read_values(loops, from, tile), tile.count, out,
                                {0, tile.first}, role, nullptr);
      }
      target.close(to, tile);
    });
  });
}

}  // namespace stepwell::cpu
