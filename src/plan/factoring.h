// One tensor's Adafactor step, described for the device that runs its passes: cpu/adafactor.h or
// cuda/adafactor.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/elementwise.h"
#include "formats/number.h"
#include "rules/adafactor.h"

namespace stepwell::plan {

/// In their order. A vector has only the last two.
enum class FactorPass : std::uint8_t {
  sum,      // Leaves the sums of the squared gradient by row and by column.
  blend,    // Takes them into the moments, and then does as `scale`.
  scale,    // Leaves the scale of each row and each column.
  measure,  // Adds to the totals. A vector's moment takes in its squares here.
  move,     // Updates the weight, with its momentum, average and checksum.
};

/// Where `weighted_sums` are used, `totals` goes on with the root of the mean of the rows' moments,
/// and then with each band's sum of the squared weight.
inline constexpr std::int64_t kRootOfMean = 2, kFirstBandTotal = 3;

/// The tensor is a stack of matrices, of which a pass covers some: a *slab*. That bounds the
/// scratch memory, which for a convolution's many tiny matrices would rival the gradient. A vector
/// counts as one matrix of one row.
struct Factoring {
  rule::Adafactor formula;
  double grad_factor;
  double ema_decay;
  std::uint64_t seed;
  std::uint32_t id;
  bool is_matrix;
  bool is_float64;
  const void* step_address;  // Of the count, which has been advanced. If null, `step_value` has it.
  DType step_dtype;
  double step_value;

  std::int64_t rows, columns;  // Of this process's part of each matrix, which starts at these:
  std::int64_t first_row, first_column;
  std::int64_t whole_rows, whole_columns;
  double whole_size;
  std::int64_t first_matrix, matrices;  // The slab.
  std::int64_t bands;                   // Each sums the columns of some of a matrix's rows.

  std::byte *row_moments, *column_moments;  // Of whole matrices.
  std::byte* checksum;

  // Scratch memory. The arrays of bytes hold numbers of the weight's arithmetic.
  double* totals;        // Of the squared direction, and of the squared weight.
  double* sums;          // For each matrix of the slab: its whole rows, and then its whole columns.
  std::byte* scales;     // Laid out as `sums`.
  std::byte* band_sums;  // By matrix of the slab, band and column.
  /// Null, or laid out as `band_sums`, with each square divided by its row's new moment. With
  /// these a CPU can measure the direction without reading the gradient; see cpu/adafactor.cpp.
  std::byte* weighted_sums;

  STEPWELL_INLINE double step() const {
    return step_address ? format::load_number(step_address, step_dtype) : step_value;
  }

  STEPWELL_INLINE std::int64_t begin() const { return first_matrix * rows * columns; }
  STEPWELL_INLINE std::int64_t end() const { return begin() + matrices * rows * columns; }
  STEPWELL_INLINE std::int64_t lines() const { return whole_rows + whole_columns; }
  STEPWELL_INLINE std::int64_t band_start(std::int64_t band) const { return rows * band / bands; }

  /// Places in `sums` and `scales`. Matrices count from the slab's first.
  STEPWELL_INLINE std::int64_t place_of_row(std::int64_t matrix, std::int64_t row) const {
    return matrix * lines() + first_row + row;
  }
  STEPWELL_INLINE std::int64_t place_of_column(std::int64_t matrix, std::int64_t column) const {
    return matrix * lines() + whole_rows + first_column + column;
  }

  /// `line` counts through a whole matrix's rows, and then its columns.
  template <class T>
  STEPWELL_INLINE T& moment(std::int64_t matrix, std::int64_t line) const {
    matrix += first_matrix;
    return line < whole_rows
               ? reinterpret_cast<T*>(row_moments)[matrix * whole_rows + line]
               : reinterpret_cast<T*>(column_moments)[matrix * whole_columns + line - whole_rows];
  }

  /// What a line's moment becomes, once its sum is complete.
  template <class T>
  STEPWELL_INLINE T blended(const rule::Blend<double>& blend, std::int64_t matrix,
                            std::int64_t line) const {
    const auto length = static_cast<double>(line < whole_rows ? whole_columns : whole_rows);
    const double mean = sums[matrix * lines() + line] / length;
    return lane::flush_subnormal(static_cast<T>(blend(double{moment<T>(matrix, line)}, mean)));
  }

  template <class T>
  STEPWELL_INLINE void blend_line(const rule::Blend<double>& blend, std::int64_t matrix,
                                  std::int64_t line) const {
    moment<T>(matrix, line) = blended<T>(blend, matrix, line);
  }

  template <class T>
  STEPWELL_INLINE void scale_line(std::int64_t matrix, std::int64_t line,
                                  double mean_of_rows) const {
    const T own = moment<T>(matrix, line);
    reinterpret_cast<T*>(scales)[matrix * lines() + line] =
        line < whole_rows ? static_cast<T>(formula.row_scale(own, mean_of_rows))
                          : rule::Adafactor::column_scale(own);
  }

  template <class T>
  STEPWELL_INLINE rule::Move<T> move() const {
    return formula.move<T>(step(), totals[0] / whole_size, totals[1] / whole_size);
  }

  /// Adds the totals of one slab. The first also starts the checksum, to which `move` adds.
  STEPWELL_INLINE void add_to_totals(double of_direction, double of_weight) const {
    totals[0] = of_direction + (first_matrix == 0 ? 0 : totals[0]);
    totals[1] = of_weight + (first_matrix == 0 ? 0 : totals[1]);
    if (checksum) base::write_as(checksum, std::uint64_t{format::Split::kChecksumMark});
  }
};

struct Job;

struct FactoredJob {
  const Job* job;
  Factoring tensor;
};

/// An element's place within a slab.
struct Cursor {
  std::int64_t matrix, row, column;

  STEPWELL_INLINE static Cursor at(const Factoring& tensor, std::int64_t element) {
    const std::int64_t line = (element - tensor.begin()) / tensor.columns;
    const std::int64_t matrix = line / tensor.rows;
    return {matrix, line - matrix * tensor.rows, element - tensor.begin() - line * tensor.columns};
  }

  /// No further than to the end of the row.
  STEPWELL_INLINE void advance(const Factoring& tensor, std::int64_t elements) {
    column += elements;
    if (column < tensor.columns) return;
    column = 0;
    if (++row < tensor.rows) return;
    row = 0;
    ++matrix;
  }
};

}  // namespace stepwell::plan
