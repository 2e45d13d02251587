#include "step/resources.h"

namespace stepwell {

Workspace::Workspace() : resources_(std::make_unique<stepping::Resources>()) {}
Workspace::Workspace(Workspace&&) noexcept = default;
Workspace& Workspace::operator=(Workspace&&) noexcept = default;
Workspace::~Workspace() = default;

namespace stepping {

Resources& Resources::of(const Context& context) {
  thread_local Workspace of_this_thread;
  Workspace& workspace = context.workspace ? *context.workspace : of_this_thread;
  if (!workspace.resources_) workspace = Workspace();  // It was moved from.
  return *workspace.resources_;
}

void Resources::begin(const base::Call& call, const Context& context) {
  plan.call = &call;
  plan.threads = context.threads;
  plan.seed = 0;
  plan.advances_step_counts = true;
  plan.rule_that_needs_host = nullptr;
  plan.schedules.clear();
  plan.late_fields.clear();
  plan.policy = {};
  plan.late_policy = {};
  plan.status = {};
  plan.device_status = {};
  devices.begin(plan, context);
}

void Resources::bind_field(const void* record, double& field, plan::LateFields& late,
                           base::Label label, const Scalar& source, base::Range range) {
  if (!source.tensor) {
    field = base::check_range(*plan.call, label, source.value, range);
    return;
  }
  base::check_number(*plan.call, label, source.tensor, base::Access::read);
  const plan::Input input{plan::Number::at(source.tensor), label, range};
  if (input.number.device.type == DeviceType::cpu) {
    field = devices.read(input);
    return;
  }
  if (late.count++ == 0) late.first = static_cast<std::uint32_t>(plan.late_fields.size());
  const auto offset = reinterpret_cast<const char*>(&field) - static_cast<const char*>(record);
  plan.late_fields.push_back({static_cast<std::size_t>(offset), input});
}

}  // namespace stepping
}  // namespace stepwell
