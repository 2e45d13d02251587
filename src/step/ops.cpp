// The front end for PaddlePaddle's merged operators. Each tensor has settings of its own, so each
// gets its own schedule.
#include "stepwell/ops.h"

#include "step/phases.h"
#include "step/status.h"

namespace stepwell {
namespace stepping {
namespace {

using base::Label;
using base::Range;

using MomentNames = std::array<const char*, kMaxMoments>;

struct Mode {
  bool lazy = false;
  /// An operator's caller owns the masters. But an optimizer's user may load other weights, which
  /// a step from the old masters would undo.
  bool live_weight_wins = false;
};

template <class Half>
format::Id master_format(Mode mode) {
  using namespace format;
  return mode.live_weight_wins ? kId<Tracked<Half>> : kId<Mastered<Half>>;
}

/// Adds a job under the latest schedule, with Paddle's rules of precision.
template <class R>
void add_job(Resources& resources, std::uint32_t id, Parameter tensors, const MomentNames& names,
             Mode mode) {
  using namespace format;
  const DType weight = tensors.weight.dtype(), full = base::widened(weight);
  const bool draws = bool(tensors.step);
  plan::Recipe recipe{
      .rule = rule::All::kId<R>,
      .weight_format = draws ? plan::trained_format(weight, false) : plan::plain_format(weight),
      .lazy = mode.lazy,
      .schedule = static_cast<std::uint32_t>(resources.plan.schedules.size() - 1)};
  StateSpec& state = recipe.state;
  for (const rule::Buffer& buffer : R::kState) {
    const std::size_t k = state.moment_count++;
    const DType given = tensors.moments[k].values.dtype();
    const bool is_narrow = base::is_half(given) || (given == DType::int8 && draws);
    state.moments[k] = {.name = names[k],
                        .non_negative = buffer.values == Range::non_negative,
                        .dtype = is_narrow && full == DType::float32 ? given : full};
  }
  if (tensors.master && base::is_half(weight)) {
    state.master_dtype = DType::float32;
    recipe.weight_format =
        weight == DType::bfloat16 ? master_format<Bf16>(mode) : master_format<Fp16>(mode);
  } else if (tensors.master.dtype() == weight) {
    tensors.master = {};
  }
  plan::Job& job = resources.jobs.add(id, tensors, recipe);
  for (std::size_t k = 0; k < state.moment_count; ++k) {
    // Without a count, every step would round with the same draws.
    const DType dtype = state.moments[k].dtype;
    if (dtype != DType::float16 && (dtype != DType::bfloat16 || draws)) continue;
    if (base::on_gpu(tensors.weight)) {
      resources.plan.call->refuse({names[k], id}, "must be float32 on a GPU, got ",
                                  base::name_of(dtype));
    }
    job.formats[plan::kFirstMoment + k] = plan::plain_format(dtype);
  }
}

void bind_clip(plan::Plan& plan, double max_grad_norm) {
  plan.policy =
      policy_of(*plan.call, {.max_grad_norm = max_grad_norm, .skip_nonfinite = false}, {});
  plan.policy.norm_epsilon = 0;
}

void begin_jobs(Resources& resources, const plan::OperandNames& names) {
  resources.fingerprint.forget();
  resources.jobs.begin(names);
}

void add_tensor(Resources& resources, std::uint32_t i, const MomentumTensor& tensor,
                const MomentumOptions& options) {
  const base::Call& call = *resources.plan.call;
  plan::Schedule& schedule = resources.plan.schedules.emplace_back();
  schedule.grad_factor = options.rescale_grad;
  auto& settings = schedule.settings.emplace<rules::SGD>(
      rules::SGD{.momentum = options.mu,
                 .weight_decay = base::check_range(call, {"l2", i}, tensor.l2, Range::non_negative),
                 .nesterov = options.nesterov});
  resources.bind_field(&settings, settings.lr, schedule.late, {"lr", i}, tensor.lr, Range::finite);

  const Parameter tensors{
      tensor.param, tensor.grad, {}, tensor.master_param, {{{tensor.velocity}}}};
  add_job<rule::Momentum>(resources, i, tensors, {"velocities"}, {});
}

plan::Input bind_power(Resources& resources, Label label, const TensorView& power, bool advances,
                       Device device) {
  if (advances) {
    resources.jobs.add_counter(label, power, device);
  } else {
    base::check_number(*resources.plan.call, label, power, base::Access::read);
  }
  base::check_dtype(*resources.plan.call, label, power, DType::float32, DType::float64);
  return {plan::Number::at(power), label, Range::power};
}

/// Adds an Adam job under the latest schedule, which gets the powers.
void add_adam_job(Resources& resources, std::uint32_t id, const MergedParameter& parameter,
                  bool amsgrad, bool advances, Mode mode) {
  plan::Schedule& schedule = resources.plan.schedules.back();
  const Device device = parameter.tensors.weight.device();
  schedule.advances_powers = advances;
  schedule.powers = {
      bind_power(resources, {"beta1_pows", id}, parameter.beta1_pow, advances, device),
      bind_power(resources, {"beta2_pows", id}, parameter.beta2_pow, advances, device)};
  const auto add = amsgrad ? add_job<rule::Amsgrad> : add_job<rule::Adam>;
  add(resources, id, parameter.tensors, {"moments1", "moments2", "moments2_max"}, mode);
}

/// Adam is AdamW without decay.
template <class Tensor>
void add_tensor(Resources& resources, std::uint32_t i, const Tensor& tensor,
                const AdamOptions& options) {
  const base::Call& call = *resources.plan.call;
  plan::Schedule& schedule = resources.plan.schedules.emplace_back();
  auto& settings = schedule.settings.emplace<rules::AdamW>(
      rules::AdamW{.weight_decay = 0, .amsgrad = bool(tensor.moment2_max)});
  if constexpr (std::is_same_v<Tensor, AdamWTensor>) {
    schedule.lr_ratio = base::check_range(call, {"lr_ratio", i}, tensor.lr_ratio, Range::finite);
    base::check_range(call, {"coeff", i}, tensor.coeff, Range::non_negative);
    if (tensor.with_decay) settings.weight_decay = tensor.coeff;
  }
  const auto bind = [&](double& field, Label label, const Scalar& source, Range range) {
    resources.bind_field(&settings, field, schedule.late, label, source, range);
  };
  bind(settings.beta1, {"beta1"}, options.beta1, Range::below_one);
  bind(settings.beta2, {"beta2"}, options.beta2, Range::below_one);
  bind(settings.eps, {"epsilon"}, options.epsilon, Range::non_negative);
  bind(settings.lr, {"lr", i}, tensor.lr, Range::finite);

  const Parameter tensors{tensor.param,
                          tensor.grad,
                          {},
                          tensor.master_param,
                          {{{tensor.moment1}, {tensor.moment2}, {tensor.moment2_max}}}};
  add_adam_job(resources, i, {tensors, tensor.beta1_pow, tensor.beta2_pow}, settings.amsgrad,
               !options.use_global_beta_pow, {.lazy = options.lazy_mode});
}

template <class Tensor, class Options>
class OperatorBinder final : public Binder {
 public:
  OperatorBinder(std::span<const Tensor> tensors, const Options& options)
      : tensors_(tensors), options_(options) {}

  void bind(Resources& resources) const override {
    plan::Plan& plan = resources.plan;
    bind_clip(plan, options_.max_grad_norm);
    resources.bind_field(&plan.policy, plan.policy.skip, plan.late_policy, {"skip_update"},
                         options_.skip_update, Range::any);
    begin_jobs(resources, {"params", "grads", "master_params"});
    for (std::uint32_t i = 0; i < tensors_.size(); ++i) {
      resources.jobs.check_weight(i, tensors_[i].param);
      add_tensor(resources, i, tensors_[i], options_);
    }
    resources.jobs.end();
  }

 private:
  std::span<const Tensor> tensors_;
  const Options& options_;
};

template <class Tensor, class Options>
void run_operator(const base::Call& call, std::span<const Tensor> tensors, const Options& options,
                  const Context& context) {
  run_step(call, OperatorBinder(tensors, options), context);
}

/// The first schedules are the groups', for the tables. Then each weight gets a copy of its
/// group's.
class MergedBinder final : public Binder {
 public:
  MergedBinder(std::span<const MergedParameter> parameters, std::span<const TableParameter> tables,
               std::span<const MergedGroup> groups, const StepOptions& options)
      : parameters_(parameters), tables_(tables), groups_(groups), options_(options) {}

  void bind(Resources& resources) const override {
    plan::Plan& plan = resources.plan;
    const base::Call& call = *plan.call;
    bind_clip(plan, options_.max_grad_norm.value_or(0));
    plan.seed = options_.seed;
    for (const MergedGroup& group : groups_) {
      base::check_settings(call, group.rule, plan.schedules.size());
      base::check_range(call, {"rescale_grad"}, group.rescale_grad, Range::finite);
      const bool maximizes = std::visit([](const auto& rule) { return rule.maximize; }, group.rule);
      plan.schedules.push_back({group.rule, {}, (maximizes ? -1 : 1) * group.rescale_grad});
    }
    for (const auto& [id, group, update] : tables_) {
      if (!update) call.refuse({"the table", id}, "has no update");
      if (group_of(call, id, group).rescale_grad != 1) {
        call.refuse({"the table", id}, "takes no rescale_grad; scale the loss instead");
      }
    }
    begin_jobs(resources, {"the weight", "the gradient", "the master"});
    for (std::uint32_t i = 0; i < parameters_.size(); ++i) {
      add(resources, parameters_[i].tensors.id.value_or(i), parameters_[i]);
    }
    resources.jobs.end();
  }

 private:
  const MergedGroup& group_of(const base::Call& call, std::uint32_t id, std::size_t index) const {
    if (index >= groups_.size()) call.refuse({"the group", id}, "does not exist: ", index);
    const Rule& rule = groups_[index].rule;
    if (!std::holds_alternative<rules::SGD>(rule) && !std::holds_alternative<rules::Adam>(rule) &&
        !std::holds_alternative<rules::AdamW>(rule)) {
      call.refuse({"the rule", id}, "must be SGD, Adam or AdamW");
    }
    return groups_[index];
  }

  void add(Resources& resources, std::uint32_t id, const MergedParameter& parameter) const {
    const Parameter& tensors = parameter.tensors;
    const MergedGroup& group = group_of(*resources.plan.call, id, tensors.group);
    resources.jobs.check_weight(id, tensors.weight);
    resources.plan.schedules.push_back(resources.plan.schedules[tensors.group]);
    const Mode mode{.lazy = group.lazy_mode, .live_weight_wins = true};
    if (const auto* sgd = std::get_if<rules::SGD>(&group.rule)) {
      const bool has_momentum = sgd->momentum != 0 || tensors.moments[0].values;
      const auto add_sgd = has_momentum ? add_job<rule::Momentum> : add_job<rule::Descent>;
      return add_sgd(resources, id, tensors, {"the velocity"}, mode);
    }
    const auto* adam = std::get_if<rules::Adam>(&group.rule);
    const bool amsgrad = adam ? adam->amsgrad : std::get<rules::AdamW>(group.rule).amsgrad;
    add_adam_job(resources, id, parameter, amsgrad, true, mode);
  }

  std::span<const MergedParameter> parameters_;
  std::span<const TableParameter> tables_;
  std::span<const MergedGroup> groups_;
  const StepOptions& options_;
};

}  // namespace
}  // namespace stepping

void merged_momentum(std::span<const MomentumTensor> tensors, const MomentumOptions& options,
                     const Context& context) {
  const base::Call call{"merged_momentum", nullptr};
  base::check_range(call, {"mu"}, options.mu, base::Range::non_negative);
  base::check_range(call, {"rescale_grad"}, options.rescale_grad, base::Range::finite);
  stepping::run_operator(call, tensors, options, context);
}

void merged_adam(std::span<const AdamTensor> tensors, const AdamOptions& options,
                 const Context& context) {
  stepping::run_operator({"merged_adam", nullptr}, tensors, options, context);
}

void merged_adamw(std::span<const AdamWTensor> tensors, const AdamOptions& options,
                  const Context& context) {
  stepping::run_operator({"merged_adamw", nullptr}, tensors, options, context);
}

void merged_step(std::span<const MergedParameter> parameters,
                 std::span<const TableParameter> tables, std::span<const MergedGroup> groups,
                 const StepOptions& options, const Context& context) {
  const base::Call call{"step", options.name_of};
  stepping::run_step(call, stepping::MergedBinder(parameters, tables, groups, options), context,
                     {.tables = tables});
}

}  // namespace stepwell
