#include "step/devices.h"

namespace stepwell::stepping {

cuda::Queue queue_of(const base::Call& call, const Context& context, int device) {
  if (context.streams.empty()) return {device, context.stream};
  if (device < 0 || static_cast<std::size_t>(device) >= context.streams.size()) {
    call.refuse({"the context"}, "has no stream for cuda:", device);
  }
  return {device, context.streams[static_cast<std::size_t>(device)]};
}

void Devices::begin(const plan::Plan& plan, const Context& context) {
  HostNumbers::begin(*plan.call);
  plan_ = &plan;
  context_ = &context;
  gpus_used_ = 0;
  executors_.clear();
  reports_.raise_fault(*plan.call);
}

/// GPUs come first, so that they work while the host does. Matrices come last: their plans read the
/// step counts that a GPU's own executor advances.
std::span<plan::Executor* const> Devices::bind(std::span<const TableParameter> tables,
                                               std::span<plan::Executor* const> matrices) {
  tables_ = tables;
  for (const auto& [device, jobs] : plan_->devices) {
    if (device.type == DeviceType::cuda && !jobs.empty()) use_gpu(int{device.index});
  }
  if (plan_->device_status) use_gpu(int{plan_->device_status.device.index});
  for (const auto& gpu : gpus()) executors_.push_back(gpu.get());
  if (!plan_->jobs_on({}).empty()) executors_.push_back(&cpu_);
  for (const auto& [id, group, update] : tables) executors_.push_back(&update->executor(id, group));
  const std::size_t others = executors_.size();
  for (plan::Executor* each : matrices) {
    if (each) executors_.push_back(each);
  }
  matrices_used_ = executors_.size() - others;

  for (plan::Executor* executor : executors_) executor->bind(*plan_, *this);
  return executors_;
}

void Devices::use_gpu(int device) {
  const auto is_it = [&](const auto& gpu) { return gpu->queue().device == device; };
  if (std::ranges::any_of(gpus(), is_it)) return;
  if (gpus_used_ > 0 && context_->stream && context_->streams.empty()) {
    plan_->call->refuse({"the context"}, "has one stream, but the tensors are on several GPUs");
  }
  if (gpus_used_ == gpus_.size()) gpus_.push_back(std::make_unique<cuda::Executor>(reports_));
  gpus_[gpus_used_]->set_queue(queue_of(*plan_->call, *context_, device));
  ++gpus_used_;
}

plan::Decider& Devices::choose_decider(const Peers* peers, bool keeps_status,
                                       RunningPart* running) {
  if (plan::Decider* decider = running ? leave_to_gpu(*running) : nullptr) return *decider;
  if (gpu_can_decide(peers) && (plan_->device_status || !keeps_status)) {
    plan::Decider& decider = stream_decider_.emplace(*gpus_[0], peers, plan_->device_status);
    refuse_captured_host_work();
    return decider;
  }
  if (plan_->policy.measures) refuse_capture({"the gradient norm"}, "is needed on the host");
  refuse_captured_host_work();
  if (!plan_->policy.measures) find_faults_of_gpus(peers && peers->have_tables);
  const bool has_tables = !tables_.empty() || (peers && peers->have_tables);
  return host_decider_.emplace(*plan_, executors_, *this, peers, has_tables);
}

/// Whether a GPU may decide alone. Then nothing else may need the verdict: no other executor, and
/// no counter or rule on the host.
bool Devices::gpu_can_decide(const Peers* peers) const {
  return gpus_used_ == 1 && executors_.size() == 1 && !has_writes() &&
         !plan_->rule_that_needs_host &&
         !(peers && (peers->have_tables || !peers->add_up_on_device));
}

/// Null if the host must decide. A graph cannot have the running norm, as the host reads it at the
/// end of the step.
plan::Decider* Devices::leave_to_gpu(RunningPart& part) {
  const Peers* const ranks = part.ranks.add_up ? &part.ranks : nullptr;
  if (!gpu_can_decide(ranks)) return nullptr;
  cuda::Executor& gpu = *gpus_[0];
  if ((ranks && !gpu.holds(part.shared_sums)) || cuda::runtime().capturing(gpu.queue())) {
    return nullptr;
  }
  cuda::StreamDecider& decider = stream_decider_.emplace(gpu, ranks, part.shared_sums);
  decider.clip_by(part.norm.begin_turn(gpu.queue()), part.id);
  part.is_left_to_gpu = true;
  return &decider;
}

/// A GPU skips its share of a step if it finds a bad value. If the step writes elsewhere too, the
/// host must therefore learn of that first. With a norm it does so anyway.
///
/// A rule with work on the host is spared the wait unless the GPU holds settings or sparse rows.
/// The operators never wait for this, as Paddle keeps their powers on the host and its rate on the
/// GPU in every step.
void Devices::find_faults_of_gpus(bool peers_have_tables) {
  const bool is_spread = executors_.size() - matrices_used_ > 1 || peers_have_tables;
  const bool works_on_host = matrices_used_ > 0 || plan_->rule_that_needs_host;
  if (is_spread) refuse_capture({"the step"}, "is on several devices");
  for (const auto& gpu : gpus()) {
    if (is_spread || (works_on_host && gpu->has_unchecked_values())) gpu->raise_any_fault();
  }
}

void Devices::finish() noexcept {
  for (plan::Executor* executor : executors_) executor->finish();
}

double Devices::download(const plan::Input& input) {
  refuse_capture(input.label, "is needed on the host");
  const auto& [address, dtype, device] = input.number;
  std::uint64_t copy = 0;
  cuda::runtime().download(queue_of(*plan_->call, *context_, device.index), &copy, address,
                           static_cast<std::size_t>(base::bytes_of(dtype)));
  return format::load_number(&copy, dtype);
}

rule::Status Devices::download_status() {
  const plan::Number& place = plan_->device_status;
  rule::Status status{};
  cuda::runtime().download(queue_of(*plan_->call, *context_, place.device.index), &status,
                           place.address, sizeof status);
  return status;
}

/// Throws if the stream of a GPU in use is being captured into a graph.
void Devices::refuse_capture(base::Label label, const char* what) const {
  for (const auto& gpu : gpus()) {
    if (cuda::runtime().capturing(gpu->queue())) {
      plan_->call->refuse(label, what, ", which a CUDA graph cannot capture");
    }
  }
}

/// A graph's replay would leave out whatever the host has read or would write.
void Devices::refuse_captured_host_work() const {
  if (const auto jobs = plan_->jobs_on({}); !jobs.empty()) {
    refuse_capture({plan_->names.weight, jobs[0].id}, "is on the CPU");
  }
  if (!tables_.empty()) refuse_capture({"the table", tables_[0].id}, "is on the host");
  if (const char* rule = plan_->rule_that_needs_host)
    refuse_capture({rule}, "works on the host too");
  if (last_read()) refuse_capture(*last_read(), "is on the host");
}

}  // namespace stepwell::stepping
