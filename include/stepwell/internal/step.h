// What the Python bindings add to a step: tables, and other processes that share the norm.
// Nothing in this folder is public API.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "stepwell/step.h"

namespace stepwell {

namespace plan {
class Executor;
}

namespace detail {

/// The gradients of a module's tables, waiting for a step. It serves one step. See
/// internal/embedding.h.
class TableUpdate {
 public:
  virtual ~TableUpdate() = default;

  /// Whether a step has applied it. That happens together with the step's other writes.
  virtual bool applied() const = 0;

  /// For the step. `id` names the table in errors, and `group` holds its rule.
  virtual plan::Executor& executor(std::uint32_t id, std::size_t group) = 0;
};

struct TableParameter {
  std::uint32_t id;
  std::size_t group;
  TableUpdate* update;
};

/// Processes that each hold a part of the weights, and must agree on the norm.
class Peers {
 public:
  virtual ~Peers() = default;

  /// Replaces each number by its sum over all processes.
  virtual void add_up(std::span<double, 3> sums) = 0;

  /// The same, in the stream's order, for the three elements of StepStatus::on_device that start at
  /// kSharedSums.
  virtual void add_up_on_device() = 0;
  static constexpr std::size_t kSharedSums = 8;

  /// Whether any of them steps a table. A table refuses a gradient that is not finite, so then all
  /// must learn of one, even in a step that takes no norm.
  bool have_tables = false;
};

/// Processes that share out Muon's matrices. Each works on some, and all get all the results.
class MatrixPeers {
 public:
  /// The processes that hold the same weights, each either whole or in part.
  struct Team {
    std::size_t number = 0;
    std::int64_t size = 1;
    std::int64_t rank = 0;
    bool holds_parts = false;
    bool repeats_a_part = false;  // Whether another process supplies the part that this one has.
  };

  /// This process has the box of a weight that starts at `offsets` within the whole.
  struct Place {
    Team team;
    std::vector<std::int64_t> whole_shape, offsets;
  };

  virtual ~MatrixPeers() = default;

  /// Nothing for a weight that this process works on alone.
  virtual std::optional<Place> place_of(std::uint32_t id) = 0;

  /// Each takes contiguous scratch memory, and works in the order of its device's stream.
  virtual void set_to_zero(const TensorView& values) = 0;
  virtual void add_up(const Team& team, const TensorView& values) = 0;
};

struct StepExtras {
  std::span<const TableParameter> tables;
  Peers* peers = nullptr;
  /// Empty, or for each parameter whether to leave its gradient out of the norm, as a peer counts
  /// it.
  std::span<const std::uint8_t> outside_norm;
  MatrixPeers* matrix_peers = nullptr;
};

void step(std::span<const Parameter> parameters, std::span<const Group> groups,
          const StepOptions& options, StepStatus& status, const Context& context,
          const StepExtras& extras);

/// The inverse of read_master(): stores a float32 `value` as a 16-bit weight and its master, as a
/// step would.
void split_master(const TensorView& value, const TensorView& weight, const TensorView& master,
                  const Context& context);

}  // namespace detail
}  // namespace stepwell
