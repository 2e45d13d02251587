// Puts other values into weights and takes them out again. These are plans like a step's, so they
// have its checks, layouts, threads and devices.
#include "step/switches.h"

#include "plan/layout.h"
#include "step/phases.h"

namespace stepwell {
namespace {

using namespace plan;
using rule::Work;
using stepping::Resources;

/// `add(resources, id)` adds the job of each of `count` weights.
template <class Add>
class SwitchBinder final : public stepping::Binder {
 public:
  SwitchBinder(const char* source, std::size_t count, Add add)
      : source_(source), count_(count), add_(add) {}

  void bind(Resources& resources) const override {
    resources.fingerprint.forget();
    resources.jobs.begin({"weight", source_, "master"});
    for (std::uint32_t id = 0; id < count_; ++id) add_(resources, id);
    resources.jobs.end();
  }

 private:
  const char* source_;
  std::size_t count_;
  Add add_;
};

/// The recipe for a weight with its master, if it has one. Without, it is rounded to nearest.
Recipe recipe_for(Resources& resources, Work work, const Parameter& tensors, double decay = 1) {
  std::vector<Schedule>& schedules = resources.plan.schedules;
  if (schedules.empty() || schedules.back().decay != decay) schedules.push_back({.decay = decay});
  const DType weight = tensors.weight.dtype();
  Recipe recipe{
      .work = work,
      .weight_format = tensors.master ? trained_format(weight, true) : plain_format(weight),
      .schedule = static_cast<std::uint32_t>(schedules.size() - 1)};
  if (tensors.master) recipe.state.master_dtype = master_dtype(weight);
  return recipe;
}

void keep_in(const TensorView& kept, const MomentSpec& spec, Parameter& tensors, Recipe& recipe) {
  tensors.moments[0].values = kept;
  recipe.state.moments[recipe.state.moment_count++] = spec;
}

void switch_mode(const Call& call, Work work, std::span<const ScheduleFreeWeight> weights,
                 const Context& context) {
  const auto add = [&](Resources& resources, std::uint32_t id) {
    const ScheduleFreeWeight& own = weights[id];
    resources.jobs.check_weight(id, own.weight);
    if (!(own.beta1 >= FLT_MIN && own.beta1 < 1)) {
      call.refuse({"beta1", id}, "must be above 0 and below 1, got ", own.beta1);
    }
    const DType wide = widened(own.weight.dtype());
    check_dtype(call, {"z", id}, own.z, wide);
    Parameter tensors{.weight = own.weight,
                      .grad = own.z,
                      .master = own.master,
                      .master_checksum = own.master_checksum};
    Recipe recipe = recipe_for(resources, work, tensors, own.beta1);
    if (own.y || work == Work::show_average) {
      keep_in(own.y, {.name = "y", .dtype = wide}, tensors, recipe);
    }
    resources.jobs.add(id, tensors, recipe);
  };
  run_step(call, SwitchBinder("z", weights.size(), add), context);
}

void swap(const Call& call, Work work, std::span<const AveragedWeight> weights,
          const Context& context) {
  const bool in = work == Work::swap_in;
  const char* const source = in ? "average" : "kept";
  const auto add = [&](Resources& resources, std::uint32_t id) {
    const AveragedWeight& own = weights[id];
    resources.jobs.check_weight(id, own.weight);
    const DType dtype = own.weight.dtype();
    Parameter tensors{.weight = own.weight, .grad = in ? own.average : own.kept};
    check_dtype(call, {source, id}, tensors.grad.values, in ? widened(dtype) : dtype);
    Recipe recipe = recipe_for(resources, work, tensors);
    if (in) keep_in(own.kept, {.name = "kept", .dtype = dtype}, tensors, recipe);
    resources.jobs.add(id, tensors, recipe);
  };
  run_step(call, SwitchBinder(source, weights.size(), add), context);
}

}  // namespace

void show_average(std::span<const ScheduleFreeWeight> weights, const Context& context) {
  switch_mode({"show_average", nullptr}, Work::show_average, weights, context);
}

void show_training_point(std::span<const ScheduleFreeWeight> weights, const Context& context) {
  switch_mode({"show_training_point", nullptr}, Work::show_training_point, weights, context);
}

void swap_in_average(std::span<const AveragedWeight> weights, const Context& context) {
  swap({"swap_in_average", nullptr}, Work::swap_in, weights, context);
}

void swap_back(std::span<const AveragedWeight> weights, const Context& context) {
  swap({"swap_back", nullptr}, Work::swap_back, weights, context);
}

void stepping::write_checksum(const Call& call, const TensorView& weight, const TensorView& master,
                              const TensorView& out, const Context& context) {
  const Parameter tensors{.weight = weight, .master = master, .master_checksum = out};
  const auto add = [&](Resources& resources, std::uint32_t id) {
    resources.jobs.add(id, tensors, recipe_for(resources, Work::checksum, tensors));
  };
  run_step(call, SwitchBinder("", 1, add), context);
}

std::int64_t stepping::read_integer(const Call& call, const TensorView& tensor,
                                    const Context& context) {
  if (!on_gpu(tensor)) return read_as<std::int64_t>(tensor.data());
  std::int64_t value = 0;
  cuda::runtime().download(queue_of(call, context, tensor.device().index), &value, tensor.data(),
                           sizeof value);
  return value;
}

std::int64_t master_checksum(const TensorView& weight, const TensorView& master,
                             const Context& context) {
  const Call call{"master_checksum", nullptr};
  const Device device = home_of(weight);
  check_memory(call, {"weight"}, weight, Access::read, device);
  check_dtype(call, {"weight"}, weight, DType::bfloat16);
  check_memory(call, {"master"}, master, Access::read, device);
  std::int64_t result = 0;
  const auto write_to = [&](void* address) {
    stepping::write_checksum(call, weight, master, {address, DType::int64, 1, device}, context);
  };
  if (on_gpu(weight)) {
    const cuda::Queue queue = stepping::queue_of(call, context, device.index);
    const cuda::Scratch memory(queue, sizeof result);
    write_to(memory.data());
    cuda::runtime().download(queue, &result, memory.data(), sizeof result);
  } else {
    write_to(&result);
  }
  return result;
}

}  // namespace stepwell
