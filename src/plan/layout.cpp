#include "plan/layout.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "stepwell/step.h"

namespace stepwell::plan {

static_assert(kElementsPerScale == format::kBlock);

std::int64_t stride_of(const TensorView& tensor, std::size_t dim) {
  if (!tensor.strides().empty()) return tensor.strides()[dim];
  std::int64_t stride = 1;
  for (const std::int64_t size : tensor.shape().subspan(dim + 1)) stride *= size;
  return stride;
}

void Order::set_row_major(const TensorView& tensor) {
  dims_.clear();
  for (std::size_t dim = tensor.shape().size(); dim-- > 0;) {
    if (tensor.shape()[dim] > 1) dims_.push_back(dim);
  }
}

void Order::set_as_in_memory(const TensorView& tensor) {
  set_row_major(tensor);
  std::ranges::sort(dims_, {}, [&](std::size_t dim) {
    return std::pair(std::abs(stride_of(tensor, dim)), ~dim);  // A gradient's strides may be equal.
  });
}

void Order::walk_of(const TensorView& tensor, Walk& walk) const {
  walk.clear();
  if (tensor.size() == 0) return;
  const std::int64_t parts = is_complex(tensor.dtype()) ? 2 : 1;
  if (parts == 2) walk.push_back({2, 1});
  for (const std::size_t dim : dims_) {
    const Axis axis{tensor.shape()[dim], stride_of(tensor, dim) * parts};
    if (!walk.empty() && walk.back().size * walk.back().stride == axis.stride) {
      walk.back().size *= axis.size;
    } else {
      walk.push_back(axis);
    }
  }
  if (walk.size() == 1 && walk[0].stride == 1) walk.clear();
}

void check_scales(const Call& call, Label label, const TensorView& scales, const TensorView& codes,
                  Access access) {
  const std::int64_t expected = scale_count(codes.size());
  if (scales.dtype() != DType::float32 || scales.size() != expected || !scales.strides().empty()) {
    call.refuse(label, "is int8 and needs ", expected, " contiguous float32 scales, got ",
                scales.size(), " of ", name_of(scales.dtype()));
  }
  check_memory(call, label, scales, access, codes.device());
}

}  // namespace stepwell::plan
