// The backward half of a step over tables: measuring their gradients, and updating rows with them.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "stepwell/internal/shards.h"
#include "table/pass/key_sums.h"
#include "table/pass/stores.h"

namespace stepwell::table {

/// Whether the rule's coefficients fit in the float32 arithmetic of rows. An lr of 1e39 does not.
bool has_float32_factors(const Rule& rule);

/// The rule with its learning rate multiplied by `lr_scale`.
Rule scaled(Rule rule, double lr_scale);

/// Throws unless the store has a rule that Gradients::apply() can use. `number` is its place in a
/// collection, for the error.
void check_can_update(const char* operation, const Store& store,
                      std::optional<std::size_t> number = {}, double lr_scale = 1);

/// The gradients of one or more forward passes over the same tables. The arrays are borrowed, and
/// never copied: each method finds the duplicates, and sums their gradients, as it goes. Keys that
/// had no row in their forward pass are left out. Apart from pack(), only the constructor
/// allocates.
class Gradients {
 public:
  /// `threads` is the most to use, or 0 for the default.
  Gradients(std::vector<detail::PassGradient> sources, int threads);

  /// Whether a cheap bound shows that every sum is finite. It reads the arrays once, in order.
  bool is_bounded() const;

  /// The squared norm of all keys' summed gradients. Without `exact`, the caller only wants to know
  /// whether it is finite, and gets 0 if is_bounded() says so.
  double sum_squares(bool exact);

  /// The name of the first table for which sum_squares() was not finite. Empty if there is none, or
  /// it has no name.
  std::string first_nonfinite() const;

  /// Updates each key's row by its store's rule and its lr_scale, with its gradient times
  /// `grad_factor`. The caller holds the write locks, and has checked the rules. It cannot fail.
  void apply(const Stores& stores, Duplicates duplicates, double grad_factor);

  /// One table's keys and their sums times `factor`, sorted by shard for sending.
  detail::RowsByShard pack(std::size_t table, std::int64_t shards, float factor);

  /// Writes each key's sum times `factor` to its slot in `out`. There must be just one source.
  void write_sums(const cpu::PlaneView& out, float factor);

 private:
  template <class Run>
  void for_each_table(Run run);

  /// Calls run(task number, workspace) for each of a table's tasks, in parallel, once the workspace
  /// has the task's groups.
  template <class Run>
  void for_each_task(const KeySums& table, Run run);

  void apply(const KeySums& table, Store& store, const Rule& rule, Duplicates duplicates,
             double grad_factor);

  int threads_;
  std::vector<detail::PassGradient> sources_;
  std::vector<KeySums> tables_;
  std::vector<double> squares_;                 // By table.
  std::vector<KeySums::Workspace> workspaces_;  // By cpu::worker_number().
};

}  // namespace stepwell::table
