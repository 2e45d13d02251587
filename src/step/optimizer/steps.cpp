// An Optimizer's steps, which are those of step.h and backward_step.h.
#include "step/optimizer/impl.h"
#include "step/status.h"

namespace stepwell {

Group Optimizer::Impl::step_group(std::size_t index) {
  Group group = groups[index].settings;
  group.state = groups[index].numbers();
  return group;
}

/// It may fill an average that has not started. That counts as no change until the step has marked
/// it.
Parameter Optimizer::Impl::step_parameter(const base::Call& call, std::size_t index,
                                          const Gradient& grad, const Context& context) {
  const stepping::Member& own = members[index];
  Parameter parameter = own.state.tensors;
  parameter.weight = own.weight;
  parameter.grad = grad;
  parameter.group = own.group;
  parameter.id = static_cast<std::uint32_t>(index);
  if (own.tables) return parameter;

  // step() checks the types of moments, but cannot know which rule filled them.
  const StateSpec needed =
      state_spec(groups[own.group].settings, own.weight.dtype(), own.weight.shape().size());
  for (std::size_t m = 0; m < needed.moment_count; ++m) {
    const char* held = own.state.spec.moments[m].name;
    if (!held || std::string_view(held) != needed.moments[m].name) {
      call.refuse({"parameter"}, index, " has no ", needed.moments[m].name,
                  ": its group changed after add()");
    }
  }

  if (!parameter.average || own.state.average_has_started) return parameter;
  if (!grad.values) {
    parameter.average = {};
  } else if (base::is_half(own.weight.dtype())) {
    stepwell::read_master(own.weight, parameter.master, parameter.average, context);
  } else {
    const AveragedWeight copy{.weight = parameter.average, .kept = own.weight};
    stepwell::swap_back({&copy, 1}, context);
  }
  return parameter;
}

bool Optimizer::update(std::size_t parameter, const Gradient& grad, const Context& context) {
  const base::Call call{"Optimizer::update", nullptr};
  Impl& self = *impl_;
  stepping::Member& own = self.weight(call, parameter);
  stepping::refuse_if_torn(call, self.status);
  if (!grad.values) call.refuse({"grad"}, "must be present");
  const Context own_context = self.with_workspace(context);
  if (!self.begun) {
    self.require_train_mode(call);
    fetch_status(context);
    self.status.on_device = {};  // Such a step ends on the host.
    std::vector<double> squares;
    std::vector<std::int64_t> sizes;
    for (const stepping::Member& member : self.members) {
      squares.push_back(member.squares);
      sizes.push_back(member.weight.size());
    }
    self.begun.emplace(squares, sizes, self.options, self.status);
  }
  BackwardStep& begun = *self.begun;
  try {
    const Parameter tensors = self.step_parameter(call, parameter, grad, own_context);
    const bool wrote = begun.update(tensors, self.step_group(own.group), own_context);
    own.state.average_has_started = bool(tensors.average);
    return wrote;
  } catch (...) {
    self.status.torn = begun.torn();
    if (!begun.any_has_come()) self.begun.reset();
    throw;
  }
}

const StepStatus& Optimizer::step(const Context& context) {
  const base::Call call{"Optimizer::step", nullptr};
  Impl& self = *impl_;
  stepping::refuse_if_torn(call, self.status);
  if (!self.begun) self.require_train_mode(call);
  const Context own_context = self.with_workspace(context);
  self.step_groups.clear();
  for (std::size_t i = 0; i < self.groups.size(); ++i)
    self.step_groups.push_back(self.step_group(i));
  self.step_parameters.clear();
  std::vector<std::unique_ptr<TableUpdate>> updates;
  std::vector<TableParameter> tables;
  for (std::uint32_t id = 0; id < self.members.size(); ++id) {
    const stepping::Member& own = self.members[id];
    const bool has_come = self.begun && self.begun->has_come(id);
    self.step_parameters.push_back(
        self.step_parameter(call, id, has_come ? Gradient() : own.grad, own_context));
    if (own.table_gradients.empty()) continue;
    updates.push_back(own.tables->update(own.table_gradients));
    tables.push_back({id, own.group, updates.back().get()});
  }

  std::vector<double> squares;
  if (self.begun) {
    try {
      self.begun->finish(self.step_parameters, tables, self.step_groups, self.status, own_context);
    } catch (...) {
      self.status.torn = self.begun->torn();
      throw;
    }
    squares = self.begun->squares();
    self.begun.reset();
  } else {
    stepwell::step(self.step_parameters, tables, self.step_groups, self.options, self.status,
                   own_context);
  }
  for (std::size_t i = 0; i < self.members.size(); ++i) {
    stepping::Member& own = self.members[i];
    own.state.average_has_started = bool(self.step_parameters[i].average);
    own.table_gradients.clear();
    if (!squares.empty()) own.squares = squares[i];
  }
  return self.status;
}

}  // namespace stepwell
