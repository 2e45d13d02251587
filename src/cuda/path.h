// Where the elements of a strided tensor lie.
#pragma once

#include "cuda/grid.h"

namespace stepwell::cuda {

/// Finds an array's elements in memory, along its strides.
struct Path {
  const Axis* axes = nullptr;
  std::uint32_t rank = 0;
  // A Cursor is faster, but takes registers, which kernels for mostly contiguous arrays lack.
  bool uses_cursor = false;

  STEPWELL_INLINE static Path of(const Launch& launch, List<Axis> list) {
    return {launch.address(list.first), list.count};
  }

  STEPWELL_INLINE bool contiguous() const { return rank == 0; }

  STEPWELL_INLINE std::int64_t offset_of(std::int64_t element) const {
    std::int64_t offset = rank == 0 ? element : 0;
    STEPWELL_KEEP_LOOP
    for (std::uint32_t axis = 0; axis < rank; ++axis) {
      const std::int64_t rest = element / axes[axis].size;
      offset += (element - rest * axes[axis].size) * axes[axis].stride;
      element = rest;
    }
    return offset;
  }
};

/// Walks a strided path by additions, as far as its first two axes reach.
class Cursor {
 public:
  STEPWELL_INLINE Cursor(const Path& path, std::int64_t element) : inner_(path.axes[0]) {
    const Axis outer = path.rank > 1 ? path.axes[1] : Axis{1, 0};
    const std::int64_t line = element / inner_.size;
    left_ = (line + 1) * inner_.size - element;
    offset_ =
        (inner_.size - left_) * inner_.stride + Path{path.axes + 1, path.rank - 1}.offset_of(line);
    to_next_line_ = outer.stride - (inner_.size - 1) * inner_.stride;
    reach_ = (outer.size - 1 - line % outer.size) * inner_.size + left_;
  }

  /// How often next() may be called.
  STEPWELL_INLINE std::int64_t reach() const { return reach_; }

  STEPWELL_INLINE std::int64_t next() {
    const std::int64_t offset = offset_;
    const bool ends_line = --left_ == 0;
    offset_ += ends_line ? to_next_line_ : inner_.stride;
    left_ = ends_line ? inner_.size : left_;
    return offset;
  }

 private:
  Axis inner_;
  std::int64_t offset_, left_, to_next_line_, reach_;
};

}  // namespace stepwell::cuda
