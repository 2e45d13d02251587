// The update of one tensor, checked and described for whichever device will run it.
#pragma once

#include <array>
#include <cstdint>

#include "plan/array.h"
#include "rules/registry.h"
#include "stepwell/tensor.h"

namespace stepwell::plan {

/// The place of a tensor of one element, such as a step count or a learning rate.
struct Number {
  void* address = nullptr;  // Null for none.
  DType dtype = DType::none;
  Device device;

  static Number at(const TensorView& tensor) {
    return {tensor.data(), tensor.dtype(), tensor.device()};
  }
  explicit operator bool() const { return address != nullptr; }
};

/// A row-sparse gradient as the caller gave it. The executor checks the row numbers and sums the
/// duplicates, since both need the elements.
struct SparseGradient {
  std::byte* rows;
  std::int64_t row_step;  // In bytes.
  DType rows_dtype;
  std::int64_t count;
  Stream values;
  format::Id format;
  Walks walks;  // Through the values, in row-major order.
  bool lazy;    // Whether the rows that it lacks stay as they are.
};

/// The paths through a job's operands.
struct JobWalks : std::array<Walks, kOperands> {
  Walks average;
  Walks grad_as_in_memory;  // For the norm, to which the order of elements means nothing.
};

struct Job {
  /// By operand: the gradient, the weight, and then the rule's buffers. The executor fills in the
  /// stream of a sparse gradient, with the summed rows.
  format::Streams streams;
  std::array<format::Id, kOperands> formats;
  std::uint8_t operands;
  rule::Id rule;
  bool outside_norm;  // Another process adds the same gradient to the norm.
  rule::Work work;
  std::uint32_t schedule;  // Its position in Plan::schedules.
  std::uint32_t id;        // Names the tensor in errors, and keys its random draws.

  std::int64_t size;    // In real numbers, so twice the elements of a complex tensor.
  std::int64_t height;  // Seen as a matrix, the weight has this many rows: its first dimension.
  Number steps_taken;   // Absent where the rule keeps no count.

  std::byte* average;   // The moving average of the weight, or null.
  std::byte* checksum;  // Where the job leaves that of its split master, or null.

  const JobWalks* walks;         // Null where all operands are contiguous.
  const SparseGradient* sparse;  // Null for a dense gradient.

  std::int64_t width() const { return height > 0 ? size / height : 0; }

  Array average_array() const {
    const bool wide = formats[kWeight] == format::kId<format::F64>;
    return {{average},
            wide ? formats[kWeight] : format::kId<format::F32>,
            walks ? &walks->average : nullptr};
  }

  Array array(std::size_t operand) const {
    return {streams.of[operand], formats[operand], walks ? &(*walks)[operand] : nullptr};
  }
};

}  // namespace stepwell::plan
