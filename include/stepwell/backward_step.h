// A step that is taken tensor by tensor, while the backward pass still runs, so that each gradient
// can be freed at once. A plain training loop wants Optimizer::update().
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "stepwell/step.h"

namespace stepwell {

namespace cuda {
class RoamingMemory;
}
namespace stepping {
struct RunningPart;
}

/// Serves one step. The norm of all gradients is not known until the last has come, so each is
/// clipped by a running norm: the root of the sum, over all tensors, of each one's latest finite
/// sum of squares. That is from this step if its gradient has come, and else from the previous one.
/// The first step takes the elements that are still to come to be like those that have.
///
/// On a GPU the running norm stays there, and the host waits for it once, in finish(). It waits
/// sooner only for a tensor on another device, and under Muon, Adafactor, schedule-free AdamW and
/// `ema_warmup`, whose verdict the host needs.
///
/// A method that throws has changed nothing, unless it sets torn(); see step(). Either way, the
/// tensors that came before keep their updates.
class BackwardStep {
 public:
  /// `previous` is the last step's squares(), with an entry for each parameter id. While all are
  /// zero, `sizes` should have each one's number of elements, or 0 where no gradient is expected.
  BackwardStep(std::span<const double> previous, std::span<const std::int64_t> sizes,
               StepOptions options, const StepStatus& status);
  BackwardStep(BackwardStep&&) noexcept;
  BackwardStep& operator=(BackwardStep&&) noexcept;
  ~BackwardStep();

  /// Takes the gradient of one parameter, which must have an id. Returns whether it was updated:
  /// the first gradient that is not finite and all later ones are dropped, if the options skip
  /// those. A GPU may still drop one for which this returns true. Peers must all pass their
  /// part of the same tensor.
  bool update(const Parameter& parameter, const Group& group, const Context& context = {});

  /// Updates the tables and the parameters that have not come, by the true norm, and gives `status`
  /// the norm, the skip and the next loss scale. Those that have come may be listed too, without a
  /// gradient. Only this call advances Group::state.
  void finish(std::span<const Parameter> parameters, std::span<const TableParameter> tables,
              std::span<const Group> groups, StepStatus& status, const Context& context = {});

  bool has_come(std::size_t id) const { return id < has_come_.size() && has_come_[id] != 0; }
  bool any_has_come() const { return any_has_come_; }
  bool torn() const { return status_.torn; }
  bool measures() const { return measures_; }

  /// After finish(): each id's unscaled sum of squares. It is zero for one without a gradient. The
  /// first table has that of all tables.
  std::vector<double> squares() const;

  StepOptions& options() { return options_; }

  /// For Peers::add_up_on_device, in the place of StepStatus::on_device: as many float64 on the
  /// GPU. Without them, each update waits for the peers' sum. They must stay until finish()
  /// returns.
  void share_sums_in(const TensorView& scratch) { shared_sums_ = scratch; }

 private:
  bool take(const Parameter& parameter, const Group& group, const Context& context, bool writes);
  void run(std::span<const Parameter> parameters, std::span<const TableParameter> tables,
           std::span<const Group> groups, const StepOptions& options, StepStatus& outcome,
           const Context& context, stepping::RunningPart* part);
  void check_id(std::size_t id) const;

  StepOptions options_;
  StepStatus status_;  // Before the step.
  TensorView shared_sums_;
  double scale_ = 1;
  bool measures_ = false;

  std::unique_ptr<cuda::RoamingMemory> norm_;  // Holds a plan::RunningNorm.
  std::vector<std::uint8_t> has_come_;
  bool any_has_come_ = false;
};

}  // namespace stepwell
