// Groups, parameters and their state: what a rule declares, and where a caller keeps it. Names
// are those of Python's state_dict() and of checkpoints.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "stepwell/rules.h"
#include "stepwell/tensor.h"

namespace stepwell {

/// Tensors of one element, on the host or a GPU, that replace the rule's settings of the same name.
/// They are read when the step runs, so they also take effect in the replay of a CUDA graph.
/// Muon, Adafactor and AdamWScheduleFree take none, and a graph cannot capture their steps.
struct LiveSettings {
  TensorView lr, beta1, beta2, eps, weight_decay;
};

/// Settings that some parameters share. They may change between steps.
struct Group {
  Rule rule;
  /// Whether 16-bit weights keep fp32 precision. Otherwise they are rounded stochastically.
  bool master_weights = true;
  /// bfloat16 or int8 for compact moments. `none` is float32 for weights of 32 bits or fewer, and
  /// the weight's own type for the rest.
  DType state_dtype = DType::none;
  /// Whether a row-sparse gradient leaves the rows that it lacks untouched, decay included.
  bool lazy = false;
  LiveSettings live;
  /// If it is set, each step that is not skipped ends with `average += (1 - ema_decay) * (weight -
  /// average)`, where the weight includes its master. With 0 the average becomes the weight,
  /// whatever it held. Tables and lazy updates refuse it.
  std::optional<double> ema_decay = std::nullopt;
  /// Update number t of the averages, from 1, then has the decay min(ema_decay, (1 + t) / (10 +
  /// t)). The host counts them in `state`, so a CUDA graph cannot capture such a step.
  bool ema_warmup = false;
  /// The numbers that group_numbers() lists, on the host. A step that is not skipped advances them.
  /// Optimizer ignores this member, and keeps them itself.
  std::span<double> state = {};
};

/// Elements that share one scale in an int8 moment, counted in row-major order.
inline constexpr std::int64_t kElementsPerScale = 64;

/// What a tensor of state has one number for.
enum class StateExtent : std::uint8_t {
  element,  ///< It is shaped like the weight.
  block,    ///< Each kElementsPerScale of the weight, rounded up.
  tensor,   ///< The whole weight.
  row,      ///< It is contiguous, and has the weight's shape without the last dimension,
  column,   ///< or without the one before that.
};

/// One buffer of state.
struct MomentSpec {
  const char* name = nullptr;  ///< torch.optim's key for it.
  bool non_negative = false;   ///< Selects the int8 encoding.
  double initial = 0;
  /// What Group::state_dtype asks for, unless the rule keeps this moment in full precision.
  DType dtype = DType::none;
  /// Whether a setting may bring this moment in after training has begun, as `amsgrad` does.
  bool may_start_late = false;
  StateExtent extent = StateExtent::element;
  /// Whether a moment by row or by column has the dimension that it lacks, with a size of 1.
  bool keeps_dimension = false;
};

/// The shape of a moment, for a weight of this shape.
std::vector<std::int64_t> moment_shape(const MomentSpec& spec,
                                       std::span<const std::int64_t> weight);

/// The state that a parameter needs. It starts at zero, or at `MomentSpec::initial`.
struct StateSpec {
  std::array<MomentSpec, kMaxMoments> moments;
  std::size_t moment_count = 0;
  DType master_dtype = DType::none;  ///< int16 for bfloat16 weights, float32 for float16, or none.
  bool counts_steps = false;
  /// Whether state that lacks a step count is still complete, as torch.optim.SGD's is.
  bool count_may_start_late = false;
  /// Of Parameter::average, or none. Unlike the rest, that starts as a copy of the weight.
  DType average_dtype = DType::none;
};

/// The state that the caller must allocate for a weight of this type. Throws where
/// `group.state_dtype` does not suit that type or the rule. Only Adafactor needs the number of the
/// weight's dimensions, and throws without it.
StateSpec state_spec(const Group& group, DType weight,
                     std::optional<std::size_t> dimensions = std::nullopt);

/// The moment that some rule keeps under this name, in full precision and without a first value.
std::optional<MomentSpec> moment_named(std::string_view name);

/// The memory of one such buffer.
struct Moment {
  TensorView values;  ///< Of moment_shape().
  TensorView scales;  ///< int8 only: float32, contiguous, one per kElementsPerScale, rounded up.
};

/// A weight with the state that state_spec() asks for. Elements pair by index, whatever the
/// strides; tensors that are dense and laid out alike are fastest. All are on the weight's device,
/// though the step count of a weight on a GPU may be on the host. Such a count also advances in a
/// step that the GPU skips for a bad value, which the host learns of too late.
struct Parameter {
  TensorView weight;
  Gradient grad;    ///< Only read. Without one, only the average moves, if there is one.
  TensorView step;  ///< Steps taken so far: one int64, float64 or float32 (up to 2^24).
  TensorView master;
  std::array<Moment, kMaxMoments> moments;
  std::size_t group = 0;
  /// Names the parameter in errors and in StepStatus, and keys its stochastic rounding. By default
  /// it is the position in the list. With ids of your own, a step may cover any subset of the
  /// parameters, in any order, and round each as a step over all of them would.
  std::optional<std::uint32_t> id = std::nullopt;
  TensorView average = {};  ///< With Group::ema_decay. It is shaped like the weight.
  /// Optional, for a bfloat16 weight with a master: one int64, in which each step that writes the
  /// weight leaves its master_checksum(). A lazy step on a GPU leaves 0, which means unknown.
  TensorView master_checksum = {};
  /// Leaves the gradient out of the norm, where one of the Peers adds the same one to it.
  bool outside_norm = false;
  /// Says that nothing has written the weight since `master_checksum` was left. Only then can a
  /// step that is not lazy pass over the rows that a sparse gradient leaves as they are.
  bool is_untouched = false;
};

/// One of the tensors that a StateSpec asks for.
struct StateTensor {
  using Extent = StateExtent;

  std::string name;  ///< Such as "step", "master_remainder", "ema" or "exp_avg_int8".
  DType dtype = DType::none;
  Extent extent = Extent::element;
  TensorView& (*in)(Parameter&) = nullptr;  ///< Its place in a Parameter.
  bool is_optional = false;
};

std::vector<StateTensor> state_tensors(const StateSpec& spec);

/// One of the numbers that are kept for a whole group, in Group::state.
struct GroupNumber {
  const char* name = nullptr;
  double initial = 0;
  bool is_count = false;
};

/// AdamWScheduleFree has k, lr_max, weight_sum and scheduled_lr. Group::ema_warmup adds
/// ema_updates.
std::span<const GroupNumber> group_numbers(const Group& group);

}  // namespace stepwell
