// The parts that a row has under a given rule: its weights and its optimizer state.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/checks.h"

namespace stepwell::table {

/// One named part of every row. Checkpoints hold an array for each.
struct Column {
  /// The plane that holds it. Columns that are used together share one: reaching another plane
  /// costs a miss in the TLB, which is slower than a further cache line.
  enum Home : std::uint8_t { kWeights, kState, kFactors, kHomes };

  const char* name;
  Home home;
  std::uint32_t offset;  // Within the plane's record, in bytes.
  std::uint32_t width;   // In elements.
  bool is_vector;        // Whether it has an element for each weight, even where `dim` is 1.
  DType dtype = DType::float32;  // Or bfloat16, or int32, which stands for an unsigned count.
  base::Range values = base::Range::finite;
  float initial = 0;

  std::size_t bytes() const { return width * static_cast<std::size_t>(base::bytes_of(dtype)); }

  /// Sets the column's elements of one row to their initial value.
  void reset(std::byte* stored) const;

  /// These copy the column's elements of one row, as stored, to and from floats. A bfloat16 is the
  /// nearest one that is as finite as the float. A count keeps its bits.
  void decode(const std::byte* stored, float* floats) const;
  void encode(const float* floats, std::byte* stored) const;
};

/// The weights first, then the state that the rule declares, then the factor of the learning rate.
/// The columns with an element for each weight have the type `of_vectors`.
std::vector<Column> columns_of(std::int64_t dim, const std::optional<Rule>& rule, bool has_factors,
                               DType of_vectors = DType::float32);

/// Whether columns_of() is the same for both, first values included. It allocates nothing.
bool have_same_columns(const Rule& a, const Rule& b);

/// Such as "Adam with amsgrad". Two rules with the same description keep the same state.
std::string describe(const Rule& rule);

/// Refuses a rule that tables lack, and settings that are out of range.
void check_row_rule(const base::Call& call, const Rule& rule);

}  // namespace stepwell::table
