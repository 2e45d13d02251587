// Row-sparse gradients of dense weights on the CPU.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "cpu/array.h"

namespace stepwell::cpu {

/// A row-sparse gradient, and the sums of its duplicate rows.
struct SparseRows {
  using Entry = std::pair<std::int64_t, std::int64_t>;  // A row of the weight, and its position.

  Array values;             // As given, in row-major order.
  std::int64_t height = 0;  // Of the weight.
  std::int64_t width = 0;   // Elements per row.
  bool lazy = false;
  std::vector<Entry> entries;  // One for each row of `values`.

  // coalesce() fills the rest.
  std::vector<std::int64_t> rows;    // Distinct, ascending.
  std::vector<std::size_t> offsets;  // Where each starts in `entries`, and the end.
  std::vector<std::byte> sums;       // It starts with a row for each, of float or double.
  std::vector<Entry> spare_entries;
  std::vector<std::byte> plain_values;  // A copy of `values`, unless they are so already.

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
