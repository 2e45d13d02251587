// The memory of a table's rows and their optimizer state.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "stepwell/table.h"
#include "table/index/plane.h"
#include "table/rows/columns.h"

namespace stepwell::table {

/// Hands out slots, and holds a row for each. A row's weights, state and learning-rate
/// factor lie in separate planes under the same slot, so that a lookup reads only weights.
class RowStore {
 public:
  RowStore(std::int64_t dim, const TableOptions& options);

  /// Other columns for all rows, with the new planes that they need, at their initial values.
  struct Layout {
    std::vector<Column> columns;
    std::optional<Plane> planes[Column::kHomes];
    Slot end;  // The slots that those planes cover.
  };

  /// A plane that rows have already is kept, apart from the rule's state if `resets_state`.
  Layout plan_columns(std::vector<Column> columns, bool resets_state = false) const;
  /// Whether the layout still fits: no slot or factor has been added since it was planned.
  bool fits(const Layout& layout) const;
  void set_columns(Layout layout) noexcept;
  const std::vector<Column>& columns() const { return columns_; }
  bool has_factors() const { return planes_[Column::kFactors].view().bytes > 0; }

  /// Allocates, so that take() can hand out this many more rows without failing.
  void reserve(std::uint64_t rows);

  /// Fills `slots` with free ones. Thread-safe.
  void take(std::span<Slot> slots);

  /// Frees a slot. Not thread-safe.
  void give_back(Slot slot);

  /// Writes the `dim` weights that a new row for `key` starts with.
  void draw_weights(std::uint64_t key, float* out) const;
  void initialize_weights(Slot slot, std::uint64_t key) const;
  void initialize_state(Slot slot) const;

  /// A row's elements of one column, as stored.
  std::byte* at(const Column& column, Slot slot) const {
    return planes_[column.home].view().at<std::byte>(slot) + column.offset;
  }
  void read(const Column& column, Slot slot, float* values) const {
    column.decode(at(column, slot), values);
  }
  void write(const Column& column, Slot slot, const float* values) const {
    column.encode(values, at(column, slot));
  }
  const cpu::PlaneView& weights() const { return planes_[Column::kWeights].view(); }
  cpu::RowPlanes planes() const;

  std::int64_t size() const { return size_; }
  std::uint64_t bytes() const;

 private:
  void draw(std::uint64_t key, DType dtype, void* row) const;

  std::int64_t dim_;
  std::uint64_t seed_;
  cpu::RowInit init_;
  const cpu::RowKernels& loops_;
  std::vector<Column> columns_;
  Plane planes_[Column::kHomes];
  std::int64_t size_ = 0;
  Slot end_ = cpu::kFirstRow;  // One past the last slot that has ever been used.
  Slot free_ = 0;              // The first free slot, or 0. Each has the next in its first word.
  std::mutex mutex_;
};

}  // namespace stepwell::table
