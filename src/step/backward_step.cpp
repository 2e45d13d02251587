// Each part of a step inside backward is an ordinary step. Where the host decides it, the other
// tensors' squares are added in the way that those of other processes are. A GPU that decides it
// adds them itself, in cuda/prepare.h.
#include "stepwell/backward_step.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "cpu/threads.h"
#include "plan/running_norm.h"
#include "step/phases.h"
#include "step/status.h"

namespace stepwell {
namespace {

plan::RunningNorm on_host(cuda::RoamingMemory& memory) {
  return plan::RunningNorm(memory.on_host().data());
}

/// Options under which the host replaces a call's sum of squares, over all peers, by `widen(sum)`.
template <class Widen>
StepOptions widening(const StepOptions& given, const Widen& widen) {
  StepOptions options = given;
  options.peers.add_up_on_device = nullptr;
  options.peers.add_up = [&given, &widen](std::span<double, 3> sums) {
    if (given.peers.add_up) given.peers.add_up(sums);
    const rule::SquareSum wide = widen({sums[0], sums[1], sums[2], rule::kNoTensor});
    std::ranges::copy(std::array{wide.small, wide.medium, wide.large}, sums.begin());
  };
  return options;
}

}  // namespace

BackwardStep::BackwardStep(std::span<const double> previous, std::span<const std::int64_t> sizes,
                           StepOptions options, const StepStatus& status)
    : options_(std::move(options)),
      status_(status),
      norm_(std::make_unique<cuda::RoamingMemory>(plan::RunningNorm::bytes_for(previous.size()))),
      has_come_(previous.size()) {
  const cpu::DefaultFloatMode mode;
  const base::Call call{"step", nullptr};
  status_.on_device = {};
  status_.skipped = false;  // A part that a GPU decides returns this status as it is.
  const rule::Status before = stepping::internal_status(status_);
  const rule::Policy policy = stepping::policy_of(call, options_, before);
  scale_ = policy.own_scale(before);
  measures_ = policy.measures;

  const plan::RunningNorm norm = on_host(*norm_);
  norm.totals() = {.tensors = previous.size(),
                   .first_nonfinite = rule::kNoTensor,
                   .skips_nonfinite = policy.skips_nonfinite};
  for (std::size_t id = 0; id < previous.size(); ++id) {
    base::check_range(call, {"grad_squares"}, previous[id], base::Range::non_negative);
    const double scaled = previous[id] * scale_ * scale_;
    norm.latest(id) = std::isfinite(scaled) ? scaled : 0;
  }
  for (std::size_t i = previous.size(); i-- > 1;) {
    norm.node(i) = norm.node(2 * i) + norm.node(2 * i + 1);
  }
  if (sizes.empty() || std::ranges::any_of(previous, [](double sum) { return sum != 0; })) return;
  if (sizes.size() != previous.size() || std::ranges::min(sizes) < 0) {
    call.refuse({"sizes"}, "must be ", previous.size(), " numbers that are not negative");
  }
  for (std::size_t id = 0; id < sizes.size(); ++id) {
    norm.totals().all_elements += norm.unknown_size(id) = static_cast<double>(sizes[id]);
  }
}

BackwardStep::BackwardStep(BackwardStep&&) noexcept = default;
BackwardStep& BackwardStep::operator=(BackwardStep&&) noexcept = default;
BackwardStep::~BackwardStep() = default;

void BackwardStep::check_id(std::size_t id) const {
  if (id >= has_come_.size() || has_come(id)) {
    const base::Call call{"step", options_.name_of};
    call.refuse({"the gradient", id}, has_come(id) ? "has come twice in one step inside backward"
                                                   : "was added after the step had begun");
  }
}

void BackwardStep::run(std::span<const Parameter> parameters,
                       std::span<const TableParameter> tables, std::span<const Group> groups,
                       const StepOptions& options, StepStatus& outcome, const Context& context,
                       stepping::RunningPart* part) {
  try {
    stepping::step(parameters, tables, groups, options, outcome, context, part);
  } catch (...) {
    norm_->end_turn();
    status_.torn = outcome.torn;
    throw;
  }
  norm_->end_turn();
}

bool BackwardStep::take(const Parameter& parameter, const Group& group, const Context& context,
                        bool writes) {
  const cpu::DefaultFloatMode mode;
  const std::uint32_t id = parameter.id.value_or(0);
  check_id(id);
  Parameter alone = parameter;
  alone.group = 0;
  Group own_group = group;
  std::vector<double> spare_state(group.state.begin(), group.state.end());
  own_group.state = spare_state;

  rule::SquareSum own = rule::SquareSum::empty();
  const auto widen = [&](const rule::SquareSum& sum) {
    return on_host(*norm_).with(id, own = sum);
  };
  StepOptions options = widening(options_, widen);
  options.skip = writes ? 0.0 : 1.0;
  const base::Call call{"step", nullptr};
  stepping::RunningPart part{*norm_, id, options_.peers,
                             stepping::device_status(call, {.on_device = shared_sums_})};
  StepStatus outcome = status_;
  run({&alone, 1}, {}, {&own_group, 1}, options, outcome, context, measures_ ? &part : nullptr);
  if (!part.is_left_to_gpu) on_host(*norm_).record(id, own);
  has_come_[id] = 1;
  any_has_come_ = true;
  return !outcome.skipped;
}

bool BackwardStep::update(const Parameter& parameter, const Group& group, const Context& context) {
  return take(parameter, group, context, true);
}

void BackwardStep::finish(std::span<const Parameter> parameters,
                          std::span<const TableParameter> tables, std::span<const Group> groups,
                          StepStatus& status, const Context& context) {
  const cpu::DefaultFloatMode mode;
  // It works on a copy, so that an exception leaves this step as it was.
  BackwardStep next({}, {}, options_, status_);
  const std::span<const std::byte> bytes = norm_->on_host();
  next.norm_ = std::make_unique<cuda::RoamingMemory>(bytes.size());
  std::ranges::copy(bytes, next.norm_->on_host().begin());
  next.shared_sums_ = shared_sums_;
  next.has_come_ = has_come_;
  next.any_has_come_ = any_has_come_;

  std::vector<Parameter> due;
  for (const Parameter& parameter : parameters) {
    const std::size_t id = parameter.id.value_or(0);
    // One without a gradient is here for its average, unless that has moved already.
    if (!parameter.grad.values && has_come(id)) continue;
    due.emplace_back(parameter).outside_norm = true;
    if (!parameter.grad.values) continue;
    check_id(id);
    // The next step needs each tensor's own sum, so they are measured one by one.
    if (measures_ && parameter.group < groups.size())
      next.take(parameter, groups[parameter.group], context, false);
  }
  if (!tables.empty()) check_id(tables[0].id);

  const plan::RunningNorm norm = on_host(*next.norm_);
  const plan::RunningNorm::Totals dense = norm.totals();
  rule::SquareSum of_tables = rule::SquareSum::empty();
  const auto widen = [&](const rule::SquareSum& sum) {
    const double total = plan::RunningNorm::plain(of_tables = sum) + dense.squares;
    return rule::SquareSum{dense.is_refused ? -1.0 : 0.0, total, 0, rule::kNoTensor};
  };
  StepStatus outcome = status_;
  run(due, tables, groups, widening(options_, widen), outcome, context, nullptr);
  if (dense.first_nonfinite != rule::kNoTensor) {
    outcome.first_nonfinite = static_cast<std::size_t>(dense.first_nonfinite);
  }
  if (!tables.empty()) {
    norm.record(tables[0].id, of_tables);
    next.has_come_[tables[0].id] = 1;
    next.any_has_come_ = true;
  }
  status = outcome;
  norm_ = std::move(next.norm_);
  has_come_ = std::move(next.has_come_);
  any_has_come_ = next.any_has_come_;
}

/// In a first step, a gradient that was not finite has no earlier sum, and gets the estimate.
std::vector<double> BackwardStep::squares() const {
  const cpu::DefaultFloatMode mode;
  const plan::RunningNorm norm = on_host(*norm_);
  const double known = norm.totals().known_elements;
  std::vector<double> result(has_come_.size());
  for (std::size_t id = 0; id < result.size(); ++id) {
    double sum = norm.latest(id);
    if (known > 0) sum += norm.node(1) / known * norm.unknown_size(id);
    const double unscaled = sum / scale_ / scale_;
    if (has_come(id) && std::isfinite(unscaled)) result[id] = unscaled;
  }
  return result;
}

}  // namespace stepwell
