// What an Optimizer holds. The files of this folder each implement some of its methods.
#pragma once

#include <deque>
#include <optional>
#include <unordered_set>

#include "step/optimizer/storage.h"
#include "stepwell/backward_step.h"
#include "stepwell/optimizer.h"

namespace stepwell {
namespace stepping {

/// A copy of a weight, for the time in which the weight shows other values.
struct Kept {
  Storage storage;
  TensorView view;

  Kept() = default;
  Kept(const TensorView& weight, DType dtype)
      : view(storage.zeros_like(weight, dtype, home_of(weight))) {}
};

/// The dense state of one weight.
struct State {
  State() = default;
  /// `weight` must outlive it. The step count starts at `steps`, and all else at its first value.
  State(const TensorView& weight, const StateSpec& spec, std::int64_t steps = 0);

  StateSpec spec;
  Storage storage;
  Parameter tensors;
  /// The average starts from the weight at its first step, as that may have been set since add().
  bool average_has_started = false;
  Kept training_point, before_swap;
};

/// A weight, or a collection.
struct Member {
  std::string name;
  std::size_t group = 0;
  TensorView weight;
  Gradient grad;
  Geometry weight_geometry, values_geometry, rows_geometry;
  State state;
  double squares = 0;  // Of its last gradient, after a step inside backward.

  TableCollection* tables = nullptr;
  std::vector<TableCollection::Gradient> table_gradients;

  /// In Python, a parameter called `handle` stands for a module's tables.
  std::string saved_name() const { return tables ? within("handle") : name; }
  std::string within(const std::string& key) const { return name.empty() ? key : name + "." + key; }
};

struct Buffer {
  std::string name;
  Geometry geometry;
  TensorView tensor;
};

struct OwnGroup {
  explicit OwnGroup(const Group& group) : settings(group) {}

  /// They start afresh if the rule has been replaced by one that keeps others.
  std::span<double> numbers();
  bool has_modes() const { return std::holds_alternative<rules::AdamWScheduleFree>(settings.rule); }

  Group settings;
  std::vector<double> stored_numbers;
  bool is_in_eval = false;
  /// The keys of a loaded group that only Python uses, such as a scheduler's `initial_lr`.
  checkpoint::Fields other_keys;
};

}  // namespace stepping

struct Optimizer::Impl {
  std::deque<stepping::OwnGroup> groups;  // References to their settings are handed out.
  std::deque<stepping::Member> members;
  std::deque<stepping::Buffer> buffers;
  std::unordered_set<std::string> names;
  StepOptions options;
  StepStatus status;
  stepping::Storage status_storage;
  std::optional<BackwardStep> begun;
  bool is_averaged = false;
  Workspace workspace;
  /// The folder and the number of the checkpoint that has been loaded, until the next save.
  std::optional<std::pair<std::filesystem::path, std::int64_t>> resumed_from;

  // What a step passes on. They are here only to keep their memory.
  std::vector<Group> step_groups;
  std::vector<Parameter> step_parameters;

  class Load;

  stepping::Member& member(std::size_t index);
  stepping::Member& weight(const base::Call& call, std::size_t index);
  std::size_t add(const std::string& name, stepping::Member member);
  void move_status_to(Device device);
  /// Before memory on a GPU is freed, or read by the host.
  void wait_for_gpus() const;
  Context with_workspace(Context context);

  Group step_group(std::size_t index);
  Parameter step_parameter(const base::Call& call, std::size_t index, const Gradient& grad,
                           const Context& context);

  /// Each refuses what the one before does, and more.
  void require_whole_step(const base::Call& call) const;
  void require_own_weights(const base::Call& call) const;
  void require_train_mode(const base::Call& call) const;
};

}  // namespace stepwell
