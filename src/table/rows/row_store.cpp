// Allocating, initializing and recycling rows.
#include "table/rows/row_store.h"

#include <algorithm>

#include "base/bytes.h"
#include "base/checks.h"
#include "cpu/isa.h"
#include "formats/half.h"
#include "formats/random.h"

namespace stepwell::table {
namespace {

using Shape = cpu::RowInit::Shape;

constexpr std::uint64_t kMaxSlots = UINT32_MAX;

cpu::RowInit row_init(Shape shape, double offset, double spread) {
  constexpr double kLargest = 1e37;  // So that no draw overflows.
  if (std::abs(offset) > kLargest || spread > kLargest) {
    throw InvalidArgument("Table: the initializer's values must lie within 1e37");
  }
  return {shape, static_cast<float>(offset), static_cast<float>(spread)};
}

cpu::RowInit row_init(init::Constant c) { return row_init(Shape::constant, c.value, 0); }
cpu::RowInit row_init(init::Normal n) { return row_init(Shape::normal, n.mean, n.std); }
cpu::RowInit row_init(init::TruncatedNormal n) {
  return row_init(Shape::truncated_normal, n.mean, n.std);
}
cpu::RowInit row_init(init::Uniform u) {
  if (u.low > u.high) {
    throw InvalidArgument(
        base::join("Table: low must not exceed high, got ", u.low, " and ", u.high));
  }
  return row_init(Shape::uniform, u.low, u.high - u.low);
}

}  // namespace

RowStore::RowStore(std::int64_t dim, const TableOptions& options)
    : dim_(dim),
      seed_(format::mix(options.seed + 1)),
      init_(std::visit([](auto init) { return row_init(init); }, options.init)),
      loops_(cpu::row_kernels()) {
  set_columns(plan_columns(columns_of(dim, options.rule, false, options.dtype)));
}

RowStore::Layout RowStore::plan_columns(std::vector<Column> columns, bool resets_state) const {
  std::size_t bytes[Column::kHomes] = {};
  DType dtypes[Column::kHomes] = {};
  for (const Column& column : columns) {
    bytes[column.home] = column.offset + column.bytes();
    dtypes[column.home] = column.dtype;
  }
  bytes[Column::kWeights] = std::max(bytes[Column::kWeights], sizeof free_);
  Layout layout{.columns = std::move(columns), .end = end_};
  for (std::size_t home = 0; home < Column::kHomes; ++home) {
    if (planes_[home].view().bytes > 0 && !(resets_state && home == Column::kState)) continue;
    layout.planes[home].emplace(bytes[home], dtypes[home]).reserve(end_);
  }

  for (const Column& column : layout.columns) {
    const std::optional<Plane>& plane = layout.planes[column.home];
    if (!plane || column.initial == 0) continue;
    for (Slot slot = cpu::kFirstRow; slot < end_; ++slot) {
      column.reset(plane->view().at<std::byte>(slot) + column.offset);
    }
  }
  return layout;
}

bool RowStore::fits(const Layout& layout) const {
  return layout.end == end_ && !(layout.planes[Column::kFactors] && has_factors());
}

void RowStore::set_columns(Layout layout) noexcept {
  for (std::size_t home = 0; home < Column::kHomes; ++home) {
    if (std::optional<Plane>& plane = layout.planes[home]) planes_[home] = std::move(*plane);
  }
  columns_ = std::move(layout.columns);
}

void RowStore::reserve(std::uint64_t rows) {
  const std::uint64_t slots = cpu::kFirstRow + static_cast<std::uint64_t>(size_) + rows;
  if (slots >= kMaxSlots) {
    throw InvalidArgument(base::join("Table: it holds ", size_, " rows, and ", rows,
                                     " more could pass the limit of ", kMaxSlots - 3));
  }
  for (Plane& plane : planes_) plane.reserve(slots);
}

void RowStore::take(std::span<Slot> slots) {
  const std::lock_guard lock(mutex_);
  for (Slot& slot : slots) {
    slot = free_ ? free_ : end_++;
    if (free_) free_ = base::read_as<Slot>(at(columns_[0], free_));
    ++size_;
  }
  for (Plane& plane : planes_) plane.note_used(end_);
}

void RowStore::give_back(Slot slot) {
  base::write_as(at(columns_[0], slot), free_);
  free_ = slot;
  --size_;
}

void RowStore::draw(std::uint64_t key, DType dtype, void* row) const {
  loops_.initialize(init_, format::mix(format::mix(key) + seed_), dim_, dtype, row);
}

void RowStore::draw_weights(std::uint64_t key, float* out) const {
  draw(key, DType::float32, out);
  if (columns_[0].dtype != DType::bfloat16) return;
  std::transform(out, out + dim_, out,
                 [](float x) { return format::Bf16::widen(format::Bf16::nearest(x)); });
}

void RowStore::initialize_weights(Slot slot, std::uint64_t key) const {
  draw(key, columns_[0].dtype, at(columns_[0], slot));
}

void RowStore::initialize_state(Slot slot) const {
  for (const Column& column : std::span(columns_).subspan(1)) column.reset(at(column, slot));
}

cpu::RowPlanes RowStore::planes() const {
  return {planes_[Column::kWeights].view(), planes_[Column::kState].view(),
          planes_[Column::kFactors].view(), dim_};
}

std::uint64_t RowStore::bytes() const {
  std::uint64_t per_row = 0;
  for (const Plane& plane : planes_) per_row += plane.view().bytes;
  return per_row * (end_ - cpu::kFirstRow);
}

}  // namespace stepwell::table
