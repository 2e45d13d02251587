// The front end for frameworks, which Optimizer and stepwell.optim use: it turns parameters, groups
// and options into a plan.
#include "stepwell/step.h"

#include <string_view>

#include "rules/select.h"
#include "step/live_settings.h"
#include "step/matrices/adafactor_executor.h"
#include "step/matrices/muon_executor.h"
#include "step/phases.h"
#include "step/status.h"

namespace stepwell {
namespace stepping {
namespace {

using base::Label;
using base::Range;

bool has_gradient(const Parameter& parameter) {
  return parameter.grad.values || parameter.grad.rows;
}

/// Whether a step has anything to do for the parameter.
bool takes_part(const Parameter& parameter, const Group& group) {
  return has_gradient(parameter) || (parameter.average && group.ema_decay);
}

/// Whether an element without a gradient stays as it is, and so does its state.
bool rests(const Group& group) {
  bool result = false;
  rule::select_for_tensors(group.rule, [&]<class R>(const auto& settings) {
    if constexpr (requires { R::rests(settings); }) result = R::rests(settings);
  });
  // Encoding an 8-bit block again may cut down its largest element.
  return result && !group.ema_decay && !group.live.weight_decay && !group.live.eps &&
         group.state_dtype != DType::int8;
}

/// Each group becomes the schedule with the same number.
class StepBinder final : public Binder {
 public:
  StepBinder(std::span<const Parameter> parameters, std::span<const TableParameter> tables,
             std::span<const Group> groups, const StepOptions& options, const StepStatus& status)
      : parameters_(parameters),
        tables_(tables),
        groups_(groups),
        options_(options),
        status_(status) {}

  void bind(Resources& resources) const override {
    for (std::size_t i = 0; i < groups_.size(); ++i) bind_group(resources, i);
    bind_options(resources);
    for (const TableParameter& table : tables_) check_table(*resources.plan.call, table);

    if (resources.fingerprint.matches(
            [&](auto& writer) { describe(writer, resources.moment_counts); })) {
      follow_gradients(resources.jobs);
    } else {
      make_jobs(resources);
    }
    resources.fingerprint.confirm();
  }

 private:
  std::uint32_t id_at(std::size_t position) const {
    return parameters_[position].id.value_or(static_cast<std::uint32_t>(position));
  }

  void bind_group(Resources& resources, std::size_t index) const {
    const Group& group = groups_[index];
    const base::Call& call = *resources.plan.call;
    base::check_settings(call, group.rule, index);
    plan::Schedule& schedule = resources.plan.schedules.emplace_back(plan::Schedule{group.rule});
    if (const std::size_t count = group_numbers(group).size();
        count > 0 && group.state.size() != count) {
      call.refuse({"the state", index, true}, "must have the ", count,
                  " numbers that group_numbers() lists, got ", group.state.size());
    }
    if (group.ema_decay) {
      const Label label{"ema_decay", index, true};
      schedule.decay = base::check_range(call, label, *group.ema_decay, Range::up_to_one);
      if (group.lazy) call.refuse(label, "moves every row at each step, so lazy must be off");
      if (group.ema_warmup)
        schedule.decay = std::min(schedule.decay, bind_warmup(resources, index));
    }
    const auto bind_settings = [&]<class Settings>(Settings& settings) {
      schedule.grad_factor = settings.maximize ? -1 : 1;
      if (rule::NeedsHost<Settings>) resources.plan.rule_that_needs_host = Settings::kName;
      for (const auto& live : stepping::kLiveSettings) {
        const TensorView& tensor = group.live.*live.second;
        if (!tensor) continue;
        const Label label{live.first, index, true};
        if (rule::NeedsHost<Settings>) call.refuse(label, "must be a number for ", Settings::kName);
        bool found = false;
        Settings::fields(settings, [&]<class T>(std::string_view name, T& field, Range range) {
          if constexpr (std::is_same_v<T, double>) {
            if (name != label.argument) return;
            resources.bind_field(&settings, field, schedule.late, label, tensor, range);
            found = true;
          }
        });
        if (!found) call.refuse(label, "is given as a tensor, but ", Settings::kName, " has none");
      }
    };
    std::visit(bind_settings, schedule.settings);
    rule::select_for_tensors(group.rule, [&]<class R>(const auto& settings) {
      if constexpr (rule::HasGroupState<R>)
        schedule.group_state = bind_state<R>(resources, index, settings);
    });
  }

  /// Returns the highest decay of this step's averages, and has the step counted with the others.
  double bind_warmup(Resources& resources, std::size_t index) const {
    double& count = groups_[index].state.back();
    const Label label{"ema_updates", index, true};
    const double update = base::check_range(*resources.plan.call, label, count, Range::count) + 1;
    resources.devices.write_later({&count, DType::float64, {}}, update);
    resources.plan.rule_that_needs_host = "ema_warmup";
    return (1 + update) / (10 + update);
  }

  /// Returns the group's numbers before the step, and has them advanced with the other counters.
  template <class R>
  rule::GroupState bind_state(Resources& resources, std::size_t index, const auto& settings) const {
    const base::Call& call = *resources.plan.call;
    const std::span<double> own = groups_[index].state.first(R::kGroupState.size());
    rule::GroupState before{};
    for (std::size_t i = 0; i < own.size(); ++i) {
      const rule::Buffer& number = R::kGroupState[i];
      before.at[i] = base::check_range(call, {number.name, index, true}, own[i], number.values);
    }
    rule::GroupState after = before;
    R::advance(settings, after);
    for (std::size_t i = 0; i < own.size(); ++i) {
      resources.devices.write_later({&own[i], DType::float64, {}}, after.at[i]);
    }
    return before;
  }

  void bind_options(Resources& resources) const {
    plan::Plan& plan = resources.plan;
    plan.seed = options_.seed;
    plan.status = internal_status(status_);
    plan.device_status = device_status(*plan.call, status_);
    rule::Policy& policy = plan.policy = policy_of(*plan.call, options_, plan.status);
    resources.bind_field(&policy, policy.skip, plan.late_policy, {"skip"}, options_.skip,
                         Range::any);
    resources.bind_field(&policy, policy.grad_scale, plan.late_policy, {"grad_scale"},
                         options_.grad_scale, Range::non_negative);
  }

  const Group& group_of(const base::Call& call, std::uint32_t id, std::size_t index) const {
    if (index >= groups_.size()) {
      call.refuse({"the group", id}, "must be below ", groups_.size(), ", got ", index);
    }
    return groups_[index];
  }

  void check_table(const base::Call& call, const TableParameter& table) const {
    const Group& group = group_of(call, table.id, table.group);
    const Label label{"the table", table.id};
    if (!table.update) call.refuse(label, "has no update");
    if (group.state_dtype != DType::none && group.state_dtype != DType::float32) {
      call.refuse(label, "keeps its state in float32, so its group must have no state_dtype");
    }
    if (group.ema_decay) call.refuse(label, "keeps no average; give it a group without ema_decay");
    if (const char* name = rule::name_if_it_needs_host(group.rule)) {
      call.refuse(label, "cannot be trained by ", name, "; give it another rule, within Combined");
    }
  }

  /// Adds all that make_jobs() depends on, but for the addresses of dense gradients.
  [[gnu::always_inline]] void describe(Fingerprint::Writer& fingerprint,
                                       std::vector<std::size_t>& moment_counts) const {
    fingerprint.add(parameters_.size());
    fingerprint.add(status_.on_device);
    fingerprint.add(groups_.size());
    moment_counts.clear();
    for (const Group& group : groups_) {
      std::uint64_t rule = 0;
      rule::select_for_tensors(group.rule, [&]<class R>(const auto& settings) {
        moment_counts.push_back(rule::kBufferCount<R>);
        rule = rule::All::kId<R> | std::uint64_t{R::counts_steps(settings)} << 8;
      });
      if (rule::is_adafactor(group.rule)) {
        // That of a matrix. A vector has one fewer.
        moment_counts.push_back(state_spec({group.rule}, DType::float32, 2).moment_count);
        rule = std::uint64_t{moment_counts.back()} << 32 | std::uint64_t{group.rule.index()} << 40;
      }
      fingerprint.add(
          rule | std::uint64_t{group.master_weights} << 9 | std::uint64_t{group.lazy} << 10 |
          std::uint64_t{group.ema_decay.has_value()} << 11 | std::uint64_t{rests(group)} << 12 |
          static_cast<std::uint64_t>(group.state_dtype) << 16);
    }
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      const Parameter& parameter = parameters_[i];
      fingerprint.add(id_at(i) | std::uint64_t{parameter.outside_norm} << 32 |
                      std::uint64_t{has_gradient(parameter)} << 33 |
                      std::uint64_t{bool(parameter.average)} << 34 |
                      std::uint64_t{parameter.is_untouched} << 35);
      fingerprint.add(parameter.group);
      if (parameter.group >= groups_.size() || !takes_part(parameter, groups_[parameter.group])) {
        continue;
      }
      fingerprint.add(parameter.weight);
      fingerprint.add(parameter.grad.rows);
      if (parameter.grad.rows) {
        fingerprint.add(parameter.grad.values);
      } else {
        fingerprint.add_layout(parameter.grad.values);
      }
      fingerprint.add(parameter.step);
      fingerprint.add(parameter.master);
      fingerprint.add(parameter.master_checksum);
      if (groups_[parameter.group].ema_decay) fingerprint.add(parameter.average);
      std::size_t moments = moment_counts[parameter.group];
      if (rule::is_adafactor(groups_[parameter.group].rule) && parameter.weight.shape().size() < 2)
        --moments;
      for (const Moment& moment : std::span(parameter.moments).first(moments)) {
        fingerprint.add(moment.values);
        if (moment.values.dtype() == DType::int8) fingerprint.add(moment.scales);
      }
    }
  }

  void make_jobs(Resources& resources) const {
    plan::JobBuilder& jobs = resources.jobs;
    jobs.begin({"the weight", "the gradient", "the master"});
    const Parameter* previous = nullptr;  // Neighbours mostly share their recipe.
    plan::Recipe recipe;
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      const Parameter& parameter = parameters_[i];
      const Group& group = group_of(*resources.plan.call, id_at(i), parameter.group);
      if (!takes_part(parameter, group)) continue;
      jobs.check_weight(id_at(i), parameter.weight);
      if (!has_gradient(parameter)) {
        add_average(jobs, id_at(i), parameter);
        continue;
      }
      if (!previous || previous->group != parameter.group ||
          previous->is_untouched != parameter.is_untouched ||
          previous->weight.dtype() != parameter.weight.dtype() || rule::is_adafactor(group.rule)) {
        recipe = recipe_for(group, parameter);
      }
      previous = &parameter;
      jobs.add(id_at(i), parameter, recipe).outside_norm = parameter.outside_norm;
    }
    jobs.add_written({"the status on_device"}, status_.on_device);
    jobs.end();
  }

  /// A weight without a gradient needs no other state, not even a master.
  static void add_average(plan::JobBuilder& jobs, std::uint32_t id, const Parameter& parameter) {
    const DType weight = parameter.weight.dtype();
    plan::Recipe recipe{.work = rule::Work::average,
                        .weight_format = plan::trained_format(weight, bool(parameter.master)),
                        .schedule = static_cast<std::uint32_t>(parameter.group)};
    if (parameter.master) recipe.state.master_dtype = plan::master_dtype(weight);
    recipe.state.average_dtype = base::widened(weight);
    jobs.add(id,
             {.weight = parameter.weight, .master = parameter.master, .average = parameter.average},
             recipe);
  }

  static plan::Recipe recipe_for(const Group& group, const Parameter& parameter) {
    const DType weight = parameter.weight.dtype();
    const bool is_whole = is_muon(group) || rule::is_adafactor(group.rule);
    plan::Recipe recipe{.work = is_whole ? rule::Work::measure : rule::Work::update,
                        .weight_format = plan::trained_format(weight, group.master_weights),
                        .lazy = group.lazy,
                        .state = state_spec(group, weight, parameter.weight.shape().size()),
                        .schedule = static_cast<std::uint32_t>(parameter.group)};
    // The checksum of a split master covers all rows, of which the user may have overwritten any.
    recipe.lazy |= rests(group) &&
                   (recipe.weight_format != format::kId<format::Split> || parameter.is_untouched);
    rule::select_for_tensors(group.rule,
                             [&]<class R>(const auto&) { recipe.rule = rule::All::kId<R>; });
    return recipe;
  }

  /// Frameworks free the gradients after each step, so even a steady loop has them at new
  /// addresses.
  void follow_gradients(plan::JobBuilder& jobs) const {
    std::size_t job = 0;
    for (const Parameter& parameter : parameters_) {
      if (!takes_part(parameter, groups_[parameter.group])) continue;
      if (parameter.grad.values && !parameter.grad.rows)
        jobs.move_gradient(job, parameter.grad.values);
      ++job;
    }
    jobs.end();
  }

  std::span<const Parameter> parameters_;
  std::span<const TableParameter> tables_;
  std::span<const Group> groups_;
  const StepOptions& options_;
  const StepStatus& status_;
};

}  // namespace
}  // namespace stepping

void stepping::step(std::span<const Parameter> parameters, std::span<const TableParameter> tables,
                    std::span<const Group> groups, const StepOptions& options, StepStatus& status,
                    const Context& context, RunningPart* running) {
  const base::Call call{"step", [&options](std::size_t id) {
                          return options.name_of ? options.name_of(id)
                                                 : base::join("parameter ", id);
                        }};
  stepping::refuse_if_torn(call, status);
  const stepping::StepBinder binder(parameters, tables, groups, options, status);
  stepping::MuonExecutor muon(call, parameters, groups, options, context);
  stepping::AdafactorExecutor adafactor(call, parameters, groups, options, context);
  const std::array<plan::Executor*, 2> matrices{
      std::ranges::any_of(groups, stepping::is_muon) ? &muon : nullptr,
      std::ranges::any_of(groups, rule::is_adafactor, &Group::rule) ? &adafactor : nullptr};
  stepping::run_step(call, binder, context,
                     {.tables = tables,
                      .matrices = matrices,
                      .peers = options.peers.add_up ? &options.peers : nullptr,
                      .status = &status,
                      .running = running});
}

void step(std::span<const Parameter> parameters, std::span<const TableParameter> tables,
          std::span<const Group> groups, const StepOptions& options, StepStatus& status,
          const Context& context) {
  stepping::step(parameters, tables, groups, options, status, context, nullptr);
}

void step(std::span<const Parameter> parameters, std::span<const Group> groups,
          const StepOptions& options, StepStatus& status, const Context& context) {
  step(parameters, {}, groups, options, status, context);
}

}  // namespace stepwell
