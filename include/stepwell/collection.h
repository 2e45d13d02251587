// The tables of a model with many features, read and updated together.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "stepwell/snapshot.h"
#include "stepwell/step.h"
#include "stepwell/table.h"

namespace stepwell {

namespace table {
struct Pass;
}
namespace detail {
struct Layout;
}

/// Pools each feature's rows into bags, side by side in one output. A call spreads the work of all
/// tables over the threads.
///
///     std::vector<Table> tables;
///     tables.emplace_back(16, TableOptions{.rule = rules::Adagrad{}});
///     TableCollection features(std::move(tables), {{"item"}, {.name = "history", .mean = true}});
///     const TableCollection::Bags inputs[] = {{items}, {history, lengths}};
///     const auto pass = features.pull(samples, inputs, out);   // out: samples x 32 floats
///     features.push(pass, grad);                               // grad: like out
///
/// Ownership: the collection owns its tables. Arrays are only borrowed during a call.
///
/// Thread safety and errors: as for Table, over all tables at once. Each call is atomic, and one
/// that throws has changed no table.
class TableCollection {
 public:
  struct Feature {
    std::string name;       ///< For errors.
    std::size_t table = 0;  ///< Features may share one.
    /// Whether a bag's sum is divided by its number of keys. An empty bag gives zeros either way.
    bool mean = false;
    /// A key that stands for none: it is not counted, gets no row, and has no share of a mean.
    std::optional<std::uint64_t> padding;
    /// Multiplies the learning rate of the feature's table. At 0 the table is frozen: it is only
    /// looked up (so do not evict() from it), needs no rule, and has no part in a norm. Features
    /// that share a table take that of the first.
    double lr_scale = 1;
  };

  /// The features that a call reads, in the order of its inputs and of its output's columns. Empty
  /// means all.
  using Only = std::span<const std::size_t>;

  /// One feature's input: a bag of keys for each sample.
  struct Bags {
    Table::Keys keys;
    std::span<const std::int64_t> lengths;  ///< By sample. Leave it empty if they are all equal.
    std::span<const float> weights;  ///< One for each key, which multiplies its row, or none.
    /// Keeps a copy of each key's row in the pass, for weight_gradients().
    bool needs_weight_gradients = false;
  };

  /// What pull() leaves for the update. Copies share it, and any thread may use one.
  class Pass {
   public:
    /// Writes the gradient of each of a feature's weights, given `grad`, that of the output.
    void weight_gradients(std::size_t feature, std::span<const float> grad,
                          std::span<float> out) const;

   private:
    friend class TableCollection;
    std::shared_ptr<table::Pass> pass_;
    std::shared_ptr<const void> owner_;
    std::vector<std::size_t> only_;
  };

  /// A pass, and the gradient of its output.
  struct Gradient {
    Pass pass;
    std::span<const float> grad;
  };

  /// Throws if a table has no feature, as when a Feature's `table` was left at 0 by mistake.
  TableCollection(std::vector<Table> tables, std::vector<Feature> features);
  TableCollection(TableCollection&&) noexcept = default;
  TableCollection& operator=(TableCollection&&) noexcept = default;

  /// The floats of output for each sample, and the first of them that belongs to a feature.
  std::int64_t dim() const;
  std::int64_t column(std::size_t feature) const;

  std::size_t table_count() const { return tables_.size(); }
  /// In checkpoints, a table has the name of its first feature.
  const std::string& table_name(std::size_t index) const;

  /// A table may be used and configured by itself. Another of the same dim may be assigned to it.
  Table& table(std::size_t index) { return tables_.at(index); }
  const Table& table(std::size_t index) const { return tables_.at(index); }

  /// Table::pull() and Table::lookup() for the features. `inputs` has an element for each, and
  /// `out` has their rows side by side for each sample: dim() floats, if all are read.
  Pass pull(std::size_t samples, std::span<const Bags> inputs, std::span<float> out,
            Only only = {});
  void lookup(std::size_t samples, std::span<const Bags> inputs, std::span<float> out,
              Only only = {}) const;

  /// The same without pooling: `out` gets a row of the feature's table for each key, and zeros for
  /// the feature's padding. Unless `count`, the keys are not counted, admitted or marked as seen,
  /// which suits sampled negatives; the rows that exist still get their gradients.
  Pass pull_rows(std::size_t feature, Table::Keys keys, std::span<float> out, bool count = true);
  void lookup_rows(std::size_t feature, Table::Keys keys, std::span<float> out) const;

  /// Sums each key's gradient over all features and passes, multiplies it by `factor`, and updates
  /// the key's row once by its table's rule. Throws if a sum is not finite.
  void push(std::span<const Gradient> gradients, double factor = 1);
  void push(const Pass& pass, std::span<const float> grad, double factor = 1);

  /// The squared norm of those sums, from which to choose a `factor` that clips. It is not finite
  /// if one of them is not.
  double squared_norm(std::span<const Gradient> gradients) const;

  /// In place of push(), for a step() together with dense weights; Optimizer calls it for you. The
  /// collection and the gradients' arrays must outlive the result. It is null for no gradients.
  std::unique_ptr<TableUpdate> update(std::span<const Gradient> gradients);

 private:
  struct Parts;

  std::vector<Table> tables_;
  std::shared_ptr<const Parts> parts_;
};

/// Serves the exports of a TableCollection's tables, and pools their rows as it does.
///
///     const SnapshotCollection served({Snapshot("export/item")}, features);
///     served.lookup(samples, inputs, out);
///
/// Thread safety and errors: as for Snapshot. A call sees one version of each export.
class SnapshotCollection {
 public:
  using Feature = TableCollection::Feature;
  using Bags = TableCollection::Bags;

  SnapshotCollection(std::vector<Snapshot> snapshots, std::vector<Feature> features);

  std::int64_t dim() const;
  std::int64_t column(std::size_t feature) const;

  /// Call refresh() on one to move it to its newest export.
  Snapshot& snapshot(std::size_t index) { return snapshots_.at(index); }
  const Snapshot& snapshot(std::size_t index) const { return snapshots_.at(index); }

  void lookup(std::size_t samples, std::span<const Bags> inputs, std::span<float> out,
              TableCollection::Only only = {}) const;
  void lookup_rows(std::size_t feature, Table::Keys keys, std::span<float> out) const;

 private:
  std::vector<Snapshot> snapshots_;
  std::shared_ptr<const detail::Layout> layout_;
};

}  // namespace stepwell
