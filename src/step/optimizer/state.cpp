// Makes an Optimizer's state from the rules' declarations, and lists it.
#include <algorithm>
#include <set>

#include "plan/layout.h"
#include "step/devices.h"
#include "step/optimizer/impl.h"
#include "step/status.h"

namespace stepwell {
namespace stepping {
namespace {

using namespace plan;

/// Sets a moment on the host to its initial value.
void fill(const MomentSpec& spec, const Moment& moment) {
  const TensorView& values = moment.values;
  const auto fill_with = [&](auto value) {
    std::fill_n(static_cast<decltype(value)*>(values.data()), real_size(values), value);
  };
  const format::Id format = moment_format(values.dtype(), spec.non_negative);
  if (format == format::kId<format::F64>) {
    fill_with(spec.initial);
  } else if (format == format::kId<format::F32>) {
    fill_with(static_cast<float>(spec.initial));
  } else {
    const auto initial = static_cast<float>(spec.initial);
    const std::vector<std::int64_t> broadcast(values.shape().size(), 0);
    convert_moment(spec, {{&initial, DType::float32, values.shape(), broadcast}, {}}, moment);
  }
}

}  // namespace

State::State(const TensorView& weight, const StateSpec& needed, std::int64_t steps) : spec(needed) {
  const Device device = home_of(weight);
  const auto moments = std::span(spec.moments).first(spec.moment_count);
  // State that does not start at zero is filled on the host.
  const bool filled = steps != 0 || std::ranges::any_of(moments, [](const MomentSpec& moment) {
                        return moment.initial != 0;
                      });
  const Device made_on = filled ? Device{} : device;
  spec.counts_steps = true;  // A setting that needs the count may be turned on later.
  const std::vector<StateTensor> all = state_tensors(spec);
  spec.counts_steps = needed.counts_steps;
  for (const StateTensor& each : all) {
    using enum StateTensor::Extent;
    if (each.extent == row || each.extent == column) {
      const MomentSpec& moment = *std::ranges::find(moments, each.extent, &MomentSpec::extent);
      each.in(tensors) = storage.zeros(each.dtype, moment_shape(moment, weight.shape()), made_on);
      continue;
    }
    each.in(tensors) =
        each.extent == element
            ? storage.zeros_like(weight, each.dtype, made_on)
            : storage.zeros(each.dtype, each.extent == block ? scale_count(weight.size()) : 1,
                            made_on);
  }
  if (!filled) return;
  write_as(tensors.step.data(), steps);
  for (std::size_t i = 0; i < moments.size(); ++i) {
    if (moments[i].initial != 0) fill(moments[i], tensors.moments[i]);
  }
  if (!on_gpu(weight)) return;
  for (const StateTensor& each : all) each.in(tensors) = storage.copy_to(device, each.in(tensors));
  storage.free_host_memory();
}

std::span<double> OwnGroup::numbers() {
  const std::span<const GroupNumber> declared = group_numbers(settings);
  // Turning ema_warmup on or off adds or drops only the last.
  while (stored_numbers.size() < declared.size())
    stored_numbers.push_back(declared[stored_numbers.size()].initial);
  stored_numbers.resize(declared.size());
  return stored_numbers;
}

}  // namespace stepping

void Optimizer::Impl::move_status_to(Device device) {
  std::array<double, kDeviceStatusSize> numbers{};
  base::write_as(numbers.data(), stepping::internal_status(status));
  status.on_device = status_storage.copy_to(device, numbers);
}

void Optimizer::Impl::wait_for_gpus() const {
  std::set<int> devices;
  for (const stepping::Member& member : members) {
    if (base::on_gpu(member.weight)) devices.insert(member.weight.device().index);
  }
  for (const stepping::Buffer& buffer : buffers) {
    if (base::on_gpu(buffer.tensor)) devices.insert(buffer.tensor.device().index);
  }
  for (const int device : devices) cuda::runtime().synchronize(device);
}

std::vector<NamedTensor> Optimizer::state() {
  using base::join;
  impl_->require_train_mode({"Optimizer::state", nullptr});
  StepStatus& status = impl_->status;
  std::vector<NamedTensor> state;
  auto* on_device = static_cast<double*>(status.on_device.data());
  for_each_carried(status, [&](const char* name, auto& own) {
    state.push_back(
        {name, on_device ? TensorView(on_device++, DType::float64, 1, status.on_device.device())
                         : TensorView(std::span(&own, 1))});
  });
  for (std::size_t i = 0; i < impl_->groups.size(); ++i) {
    double* value = impl_->groups[i].numbers().data();
    for (const GroupNumber& number : group_numbers(impl_->groups[i].settings)) {
      state.push_back({join("group.", i, ".", number.name), std::span(value++, 1)});
    }
  }
  for (stepping::Member& member : impl_->members) {
    const auto list = [&](const std::string& name, const TensorView& tensor) {
      if (tensor) state.push_back({join(member.name, ".", name), tensor});
    };
    stepping::State& own = member.state;
    if (!own.spec.counts_steps) list("step", own.tensors.step);
    for (const StateTensor& each : state_tensors(own.spec)) list(each.name, each.in(own.tensors));
    if (own.tensors.average) list("ema_has_started", std::span(&own.average_has_started, 1));
    list("grad_squares", std::span(&member.squares, 1));
  }
  return state;
}

}  // namespace stepwell
