// A batch of matrices in scratch memory, for the two small operations that Muon needs beside its
// products. cpu/matrices.h and cuda/matrices.h have them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/registry.h"

namespace stepwell::plan {

/// Row-major, and end to end.
struct Matrices {
  std::byte* data;
  std::int64_t count, rows, columns;
  format::Id format_id;  // F32, F64 or Nearest<Bf16>.

  STEPWELL_INLINE std::int64_t size_of_each() const { return rows * columns; }

  /// Calls visit.template operator()<Format>().
  template <class Visit>
  STEPWELL_INLINE void with_format(Visit visit) const {
    using namespace format;
    if (format_id == kId<F32>) return visit.template operator()<F32>();
    if (format_id == kId<F64>) return visit.template operator()<F64>();
    visit.template operator()<Nearest<Bf16>>();
  }
};

template <class Format>
STEPWELL_INLINE typename Format::Value load_element(const std::byte* array, std::int64_t index) {
  using Bits = decltype(lane::to_bits(typename Format::Value{}));
  return Format::decode(Bits{reinterpret_cast<const typename Format::Stored*>(array)[index]},
                        Bits{0});
}

template <class Format>
STEPWELL_INLINE void store_element(std::byte* array, std::int64_t index,
                                   typename Format::Value value) {
  using Stored = typename Format::Stored;
  using Bits = decltype(lane::to_bits(value));
  reinterpret_cast<Stored*>(array)[index] =
      static_cast<Stored>(Format::encode(value, Bits{0}).main);
}

/// What makes a matrix's norm 1, or less if it is below `floor`. A matrix of zeros stays so.
STEPWELL_INLINE double normalizing_factor(double sum_of_squares, double floor) {
  const double norm = lane::larger(floor, lane::root(sum_of_squares));
  return norm == 0 ? 0 : 1 / norm;
}

/// `index` counts through the diagonals of all the matrices, which are square.
STEPWELL_INLINE void add_to_diagonal_element(const Matrices& matrices, std::int64_t index,
                                             double amount) {
  const std::int64_t at = index * matrices.rows + index % matrices.rows;
  matrices.with_format([&]<class F>() {
    const double sum = load_element<F>(matrices.data, at) + amount;
    store_element<F>(matrices.data, at, static_cast<typename F::Value>(sum));
  });
}

}  // namespace stepwell::plan
