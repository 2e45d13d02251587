// Tables as a layer of a model: a forward pass that pools rows, and the record that it leaves for
// their gradients. stepwell.nn is built on it. Nothing in this folder is public API.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "stepwell/collection.h"
#include "stepwell/step.h"

namespace stepwell::detail {

/// Which table each feature reads, and which columns of the output it writes.
struct Layout {
  using Feature = TableCollection::Feature;

  /// What a pass needs to know of a table before it reads any row.
  struct TableShape {
    std::int64_t dim;
    std::string name;  ///< For errors. It is empty where there can be only one table.
    double lr_scale = 1;
  };

  /// A table without a feature gets no keys in a pass.
  Layout(std::vector<TableShape> table_shapes, std::vector<Feature> all_features);

  /// For a collection, in which each table has a feature that gives it its lr_scale.
  static Layout of_collection(std::span<const std::int64_t> dims, std::vector<Feature> features);

  /// The same tables with only these features, in this order.
  Layout select(const char* operation, TableCollection::Only only) const;

  /// Throws if there is no such feature.
  std::int64_t column(const char* operation, std::size_t feature) const;

  std::vector<TableShape> tables;
  std::vector<Feature> features;
  std::vector<std::vector<std::size_t>> readers;  ///< By table: its features.
  std::vector<std::int64_t> columns;              ///< By feature: its first column.
  std::int64_t dim = 0;                           ///< Of the output.
};

/// One feature's input.
struct Ids : TableCollection::Bags {
  std::size_t samples = 0;
  /// Unless it is 0, bags of equal length start this many keys apart, as in a column of a matrix.
  /// `keys` then has the address of the first key, and the number of keys without the gaps.
  std::size_t stride = 0;
};

/// A forward pass: each table's keys, and after embed() which of them had a row.
using ForwardPass = std::shared_ptr<table::Pass>;

/// The tables of a pass, in its order.
using Tables = std::span<Table* const>;

/// Checks the inputs, one for each feature, and copies their keys. It touches no table.
ForwardPass group_ids(const char* operation, const Layout& layout, std::span<const Ids> inputs);
ForwardPass group_ids(const char* operation, const Layout& layout, std::size_t samples,
                      std::span<const TableCollection::Bags> inputs, TableCollection::Only only);

/// A pass in which each key is its own row of the output, with the tables' rows end to end. It
/// serves embed(), or gradients that come with their keys and not from a forward pass.
ForwardPass pass_for(std::span<const Table::Keys> keys, std::span<const Layout::TableShape> tables);
ForwardPass pass_for(Table::Keys keys, std::int64_t dim);

/// As pass_for(), over the tables of `like`, for gradients that have been summed ahead of their
/// step. `dropped` has the occurrences that each table's sums left out, for its statistics.
ForwardPass pass_like(const ForwardPass& like, std::span<const Table::Keys> keys,
                      std::span<const std::int64_t> dropped);

/// A pull keeps `max_rows` from evicting its rows until the table's next step, or the end of its
/// pass. This has a pass do so for `others`, which are over the same tables and may then end.
void hold_rows_of(const ForwardPass& forward_pass, std::span<const ForwardPass> others);

/// The same pass for some of its tables. It has the same output, of which it covers their columns.
ForwardPass select_tables(const ForwardPass& forward_pass, std::span<const std::size_t> tables);
bool is_same_pass(const ForwardPass& a, const ForwardPass& b);

/// Pools the rows into `out`, by a pull if `counts` and else by a lookup. A frozen table is always
/// looked up. Call it once.
void embed(Tables tables, const ForwardPass& forward_pass, bool counts, std::span<float> out);

/// After embed(): the distinct keys that had a row, and whether some key that would
/// get a gradient had none.
std::vector<std::uint64_t> keys_with_rows(const ForwardPass& forward_pass);
bool has_keys_without_rows(const ForwardPass& forward_pass);

struct PassGradient {
  ForwardPass forward_pass;
  std::span<const float> grad;  ///< Of the forward pass's output.
};

/// Writes the gradients of these features' weights, end to end.
void weight_gradients(const PassGradient& gradient, std::span<const std::size_t> features,
                      std::span<float> out);

}  // namespace stepwell::detail
