// Row-sparse gradients of dense weights on the CPU.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/array.h"

namespace stepwell::cpu {

/// A row-sparse gradient, and the sums of its duplicate rows.
struct SparseRows {
  /// A row of the weight in the high bits, and its position in `values` in the low ones.
  using Entry = std::uint64_t;

  Array values;             // As given, in row-major order.
  std::int64_t height = 0;  // Of the weight.
  std::int64_t width = 0;   // Elements per row.
  bool lazy = false;
  int position_bits = 0;
  std::vector<Entry> entries;  // One for each row of `values`.

  // coalesce() fills the rest.
  std::vector<std::int64_t> rows;  // Distinct, ascending.
  std::vector<std::byte> sums;     // It starts with a row for each, of float or double.
  std::vector<Entry> spare_entries;
  std::vector<std::byte> plain_values;  // A copy of `values`, if they are strided or fp16.

  std::int64_t summed_size() const { return static_cast<std::int64_t>(rows.size()) * width; }

  /// The index of the first row that does not end before this element of the weight.
  std::size_t first_row_from(std::int64_t element) const;
};

/// Sums duplicate rows in the order in which they came.
void coalesce(SparseRows& sparse, int threads);

/// Writes the tile of the dense gradient that `sparse` stands for, of `bytes` per element.
/// `index` must be first_row_from(tile.begin), and becomes first_row_from(tile.end).
void densify(const SparseRows& sparse, std::size_t& index, const Tile& tile, std::int64_t bytes,
             std::byte* out);

}  // namespace stepwell::cpu
