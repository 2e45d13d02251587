#include "cuda/executor.h"

#include <cstddef>

namespace stepwell::cuda {
namespace {

List<Axis> append_walk(DescriptorTable& table, const plan::Walk& walk) {
  return table.append(std::span<const Axis>(walk));
}

Ref<double> field_of(Ref<std::byte> record, std::size_t offset) {
  return {record.offset + static_cast<std::uint32_t>(offset)};
}

}  // namespace

void Executor::bind(const plan::Plan& plan, plan::HostNumbers& host) {
  plan_ = &plan;
  host_ = &host;
  batch_.begin(queue_, reports_.mailbox(queue_.device));
  has_verdict_inputs_ = has_unchecked_values_ = false;
  const auto jobs = plan.jobs_on({DeviceType::cuda, static_cast<std::int8_t>(queue_.device)});
  // Settings change at most steps, and jobs seldom. With the settings first, only they are sent.
  schedules_.assign(plan.schedules.size(), {});
  for (const plan::Job& job : jobs) {
    Ref<Schedule>& schedule = schedules_[job.schedule];
    if (!schedule.offset) schedule = add_schedule(plan.schedules[job.schedule]);
  }
  for (const plan::Job& job : jobs) add_job(job, schedules_[job.schedule]);
}

Ref<Schedule> Executor::add_schedule(const plan::Schedule& planned) {
  Schedule schedule{.grad_factor = planned.grad_factor,
                    .lr_ratio = planned.lr_ratio,
                    .decay = planned.decay,
                    .group_state = planned.group_state,
                    .kind = static_cast<std::uint8_t>(planned.settings.index())};
  std::visit([&](const auto& own) { schedule.settings = {batch_.table().append(own).offset}; },
             planned.settings);
  add_late_fields(plan_->fields(planned.late), schedule.settings);
  if (planned.powers[0].number) {
    schedule.power1 = add_power(planned, 0, schedule.settings);
    schedule.power2 = add_power(planned, 1, schedule.settings);
  }
  return batch_.table().append(schedule);
}

/// Only the merged operators keep powers, and their settings are always those of AdamW.
Ref<double> Executor::add_power(const plan::Schedule& planned, std::size_t which,
                                Ref<std::byte> settings) {
  const plan::Input& power = planned.powers[which];
  const std::size_t offset =
      which == 0 ? offsetof(rules::AdamW, beta1) : offsetof(rules::AdamW, beta2);
  const Ref<double> beta = field_of(settings, offset);
  const Ref<double> value = add_number(power, planned.advances_powers, beta);
  if (planned.advances_powers && !holds(power.number)) {
    // The host advances this power, so it needs the beta even if the GPU holds that.
    const auto late = plan_->fields(planned.late);
    const auto found = std::ranges::find(late, offset, &plan::LateField::offset);
    const double factor = found == late.end() ? batch_.table()[beta] : host_->read(found->input);
    host_->write_later(power.number, batch_.table()[value] * factor);
  }
  return value;
}

/// The GPU reads those that it holds when it gets to them, and the host reads the others now.
void Executor::add_late_fields(std::span<const plan::LateField> fields, Ref<std::byte> record) {
  for (const auto& [offset, input] : fields) {
    const Ref<double> target = field_of(record, offset);
    if (holds(input.number)) {
      has_unchecked_values_ = true;
      batch_.add({.address = input.number.address,
                  .site = site(input.label, base::expectation(input.range)),
                  .target = target,
                  .dtype = input.number.dtype,
                  .range = input.range});
    } else {
      batch_.table()[target] = host_->read(input);
    }
  }
}

/// Returns where the GPU will have the value of a step count or a power. If the GPU holds one that
/// `advances`, it multiplies it by `factor`, or without a factor adds 1.
Ref<double> Executor::add_number(const plan::Input& input, bool advances, Ref<double> factor) {
  if (!holds(input.number)) return batch_.table().append(host_->read(input));
  const Ref<double> value = batch_.table().append(0.0);
  batch_.add({.address = input.number.address,
              .site = site(input.label, base::expectation(input.range)),
              .target = value,
              .factor = factor,
              .dtype = input.number.dtype,
              .range = input.range,
              .is_counter = advances});
  return value;
}

void Executor::add_job(const plan::Job& job, Ref<Schedule> schedule) {
  Job described{.streams = job.streams,
                .average = job.average,
                .checksum = reinterpret_cast<std::uint64_t*>(job.checksum),
                .size = job.size,
                .id = job.id,
                .schedule = schedule,
                .rule = job.rule,
                .work = job.work};
  for (std::size_t i = 0; i < kOperands; ++i) {
    described.formats[i] = i < job.operands ? job.formats[i] : kAbsent;
  }
  if (job.steps_taken) {
    described.steps_taken = add_number(plan::step_count_of(job), plan_->advances_step_counts);
    if (plan_->advances_step_counts && !holds(job.steps_taken)) {
      host_->write_later(job.steps_taken, batch_.table()[described.steps_taken] + 1);
    }
  }
  if (job.walks) {
    Paths paths{.master = append_walk(batch_.table(), (*job.walks)[kWeight].extra),
                .average = append_walk(batch_.table(), job.walks->average.main)};
    for (std::size_t i = 0; i < job.operands; ++i) {
      paths.main[i] = append_walk(batch_.table(), (*job.walks)[i].main);
    }
    described.paths = batch_.table().append(paths);
  }
  if (job.sparse) described.sparse = add_sparse(job);
  batch_.add(described, job.outside_norm);
}

Ref<Sparse> Executor::add_sparse(const plan::Job& job) {
  const plan::SparseGradient& given = *job.sparse;
  has_unchecked_values_ = true;
  return batch_.table().append(
      Sparse{.rows = given.rows,
             .row_step = given.row_step,
             .values = given.values.main,
             .path = append_walk(batch_.table(), given.walks.main),
             .count = given.count,
             .width = job.width(),
             .height = job.height,
             .site = site({plan_->names.grad, job.id}, "must name rows that the weight has"),
             .rows_dtype = given.rows_dtype,
             .format = given.format,
             .lazy = given.lazy});
}

void Executor::set_verdict_inputs(const plan::Verdict& verdict) {
  has_verdict_inputs_ = true;
  Control& control = batch_.control();
  control.policy = verdict.policy;
  control.squares = verdict.squares;
  control.own_status = verdict.before;
  control.status = holds(plan_->device_status)
                       ? static_cast<rule::Status*>(plan_->device_status.address)
                       : nullptr;
  control.seed = plan_->seed;
  control.factor_message = site({plan_->names.weight}, plan::kFactorExpectation).message;
  control.scale_message = site({"loss_scale"}, plan::kScaleExpectation).message;
}

void Executor::upload_for_check() {
  batch_.control().factor_message = site({plan_->names.weight}, plan::kFactorExpectation).message;
  batch_.upload();
}

void Executor::raise_any_fault() {
  upload_for_check();
  Fault fault{};
  runtime().download(queue_, &fault, batch_.check(), sizeof fault);
  if (fault.found()) reports_.raise(*plan_->call, fault);
}

rule::SquareSum Executor::measure() {
  if (!plan_->policy.measures) return rule::SquareSum::empty();
  upload_for_check();
  // The host waits here anyway, so a bad value can stop the step on every device and rank.
  const rule::SquareSum* const sum = batch_.measure();
  const Fault* const outcome = batch_.check();
  rule::SquareSum total{};
  runtime().download(queue_, &total, sum, sizeof total);
  if (total.refused_by_a_peer()) {
    Fault fault{};
    runtime().download(queue_, &fault, outcome, sizeof fault);
    reports_.raise(*plan_->call, fault);
  }
  return total;
}

void Executor::reserve(const plan::Verdict& verdict) {
  if (has_verdict_inputs_) return;  // From a StreamDecider, which has also sent them.
  set_verdict_inputs(verdict);
  batch_.upload();
}

StreamDecider::StreamDecider(Executor& executor, const Peers* peers, const plan::Number& shared)
    : executor_(executor), peers_(peers) {
  const plan::Plan& plan = *executor.plan_;
  executor.set_verdict_inputs({.policy = plan.policy, .before = plan.status});
  executor.add_late_fields(plan.fields(plan.late_policy), {offsetof(Control, policy)});
  if (peers) {
    executor.batch_.control().shared_squares = reinterpret_cast<rule::SquareSum*>(
        static_cast<double*>(shared.address) + Peers::kSharedSums);
  }
}

void StreamDecider::clip_by(std::byte* running_norm, std::uint32_t id) {
  executor_.batch_.control().running_norm = running_norm;
  executor_.batch_.control().running_id = id;
}

void StreamDecider::measure() {
  executor_.batch_.upload();
  if (!executor_.plan_->policy.measures) return;
  executor_.batch_.measure();
  if (!peers_) return;
  executor_.batch_.check();
  peers_->add_up_on_device();
}

plan::Verdict StreamDecider::decide() {
  const plan::Plan& plan = *executor_.plan_;
  const auto recent = executor_.reports_.recent_status(plan.device_status.address);
  return {.after = plan.device_status && recent ? *recent : plan.status};
}

void convert(Queue queue, const plan::Array& from, const plan::Array& to, std::int64_t size,
             format::Operand role) {
  DescriptorTable table;
  const auto side = [&](const plan::Array& array) {
    return Side{array.stream, append_walk(table, array.walks->main),
                append_walk(table, array.walks->extra), array.format};
  };
  convert(queue, table, {side(from), side(to), size, role});
}

}  // namespace stepwell::cuda
