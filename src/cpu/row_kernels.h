// The loops over table rows of one instruction set. Rows are scattered, so each prefetches ahead.
#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>

#include "rules/registry.h"
#include "stepwell/table.h"

namespace stepwell::cpu {

/// Where a row is stored. Slots below kFirstRow stand for keys that have no row, and read as zeros.
using Slot = std::uint32_t;
inline constexpr Slot kFirstRow = 2;

/// One kind of data for all rows: a record for each slot, in blocks of 2^shift records.
struct PlaneView {
  std::byte* const* blocks = nullptr;
  std::uint32_t shift = 0;
  std::uint32_t bytes = 0;       // Of a record. 0 where the plane does not exist.
  DType dtype = DType::float32;  // Or bfloat16, for weights.

  template <class T = float>
  STEPWELL_INLINE T* at(Slot slot) const {
    return reinterpret_cast<T*>(blocks[slot >> shift] +
                                std::size_t{slot & ((1u << shift) - 1)} * bytes);
  }
};

/// The first multiple of a float's size from this many bytes on.
STEPWELL_INLINE std::uint32_t scalars_after(std::uint32_t bytes) { return (bytes + 3) / 4 * 4; }

struct RowPlanes {
  PlaneView weights;
  /// The moments, one after the other. Then, from scalars_after() those, the row's clock and the
  /// rule's buffers of Extent::row.
  PlaneView state;
  PlaneView factors;  // Of the learning rate.
  std::int64_t dim = 0;
};

/// Row i, unless it has no slot, takes one step with the gradient at `grads + i * dim`.
struct RowUpdate {
  RowPlanes planes;
  const Slot* slots;
  const float* grads;
  const std::uint32_t* divisors;  // By row, of its gradient. Null for 1.
  std::int64_t rows;
  const void* settings;  // The alternative of Rule that the loop was made for.
  double grad_factor;
  /// For bfloat16 rows: row i is rounded by draws that depend on `keys[i]` and on this seed.
  const std::uint64_t* keys;
  std::uint64_t rounding_seed;
};

/// Bag b is the scaled sum of the rows at positions starts[b] to starts[b + 1]. It is written to
/// `out + b * stride`.
struct RowPooling {
  PlaneView weights;
  std::int64_t dim;
  const Slot* slots;            // By place.
  const std::uint32_t* places;  // By position. Null where they are the positions.
  const float* scales;          // By position. Null for 1.
  const std::uint32_t* starts;  // Null where each position is a bag.
  std::int64_t begin;           // Bags.
  std::int64_t end;
  float* out;
  std::int64_t stride;
};

/// The reverse of pooling. Each place in [begin, end) adds its bag's gradient, times its scale, to
/// the sum of its group. Places of groups outside [first_group, first_group + group_count) are
/// passed over. table/index/batch.h and key_groups.h explain the terms.
struct RowSumming {
  const float* grads;  // Bag b has `grads + b * stride`.
  std::int64_t stride;
  std::int64_t dim;
  const std::uint32_t* groups;     // By place, from `begin`. Null where each place is a group.
  const std::uint32_t* positions;  // By place. Null where they are the places.
  std::uint32_t begin;
  std::uint32_t end;
  std::uint32_t first_position;  // The two arrays below start at this position.
  const std::uint32_t* bags;     // Null where each position is a bag.
  const float* scales;           // Null for 1.
  std::uint32_t first_group;
  std::uint32_t group_count;
  float* sums;  // A row for each group.
};

/// A new row is offset + spread * (a draw from the shape).
struct RowInit {
  enum class Shape : std::uint8_t { constant, uniform, normal, truncated_normal };

  Shape shape;
  float offset;
  float spread;
};

struct RowKernels {
  /// By the index of the settings in Rule.
  void (*update[std::variant_size_v<Rule>])(const RowUpdate&);
  void (*pool)(const RowPooling&);
  void (*add_to_sums)(const RowSumming&);
  /// Sets floats to -0, the one value whose sum with any other is that other, bit for bit.
  void (*clear_sums)(float* sums, std::int64_t count);
  double (*sum_squares)(const float* values, std::int64_t count);
  void (*initialize)(const RowInit&, std::uint64_t row_seed, std::int64_t dim, DType, void* row);
};

// row_kernels.cpp is compiled once for each of these.
namespace baseline {
extern const RowKernels kRowKernels;
}
namespace avx2 {
extern const RowKernels kRowKernels;
}
namespace avx512 {
extern const RowKernels kRowKernels;
}

}  // namespace stepwell::cpu
