// A step inside backward on a GPU, which keeps the running norm there.
#include <cmath>

#include "gpu_support.h"
#include "stepwell/backward_step.h"

namespace stepwell::test {
namespace {

/// Three weights of one element under plain SGD, each on a device of its own choice.
struct ThreeWeights {
  std::array<Device, 3> devices{kGpu, kGpu, kGpu};
  StepOptions options{.max_grad_norm = 1.0, .loss_scale = DynamicLossScale{4, 2}};
  Group group{rules::SGD{.lr = 1}};
  TensorView shared_sums;

  std::array<double, 3> weights{}, grads{};
  std::vector<double> squares{0, 0, 0};
  StepStatus status;
  Workspace workspace;
  std::array<char, 2> streams{};

  /// Takes the gradients from the last to the first, on two streams in turn.
  BackwardStep backward(std::array<double, 3> given) {
    grads = given;
    BackwardStep begun(squares, std::array<std::int64_t, 3>{1, 1, 1}, options, status);
    begun.share_sums_in(shared_sums);
    for (std::uint32_t id = 3; id-- > 0;) {
      begun.update({.weight = on(devices[id], std::span(&weights[id], 1)),
                    .grad = on(devices[id], std::span(&grads[id], 1)),
                    .id = id},
                   group, {.workspace = &workspace, .stream = &streams[id % 2]});
    }
    return begun;
  }

  void finish(BackwardStep& begun) {
    begun.finish({}, {}, {&group, 1}, status, {.workspace = &workspace});
    squares = begun.squares();
    simulator_finish();
  }

  void step(std::array<double, 3> given) {
    BackwardStep begun = backward(given);
    finish(begun);
  }
};

using GpuBackward = SimulatedGpu;

TEST_F(GpuBackward, WaitsOnceForAllTensors) {
  ThreeWeights gpu{.options = {.max_grad_norm = 1.0}, .squares = {144, 16, 9}};
  const std::int64_t waits = simulator_waits();
  BackwardStep begun = gpu.backward({12, 4, 3});
  EXPECT_EQ(simulator_waits(), waits);
  gpu.finish(begun);
  EXPECT_EQ(simulator_waits(), waits + 1);
  EXPECT_EQ(gpu.status.grad_norm, 13);
  EXPECT_THAT(gpu.weights, testing::Pointwise(testing::DoubleNear(1e-6),
                                              std::array{-12. / 13, -4. / 13, -3. / 13}));
}

TEST_F(GpuBackward, GivesTheHostsBitsWhereverTheTensorsAre) {
  const Device other{DeviceType::cuda, 1};
  for (const auto& devices : {std::array{kGpu, kGpu, kGpu}, std::array{kGpu, Device{}, kGpu},
                              std::array{other, kGpu, other}}) {
    ThreeWeights cpu{.devices = {}}, gpu{.devices = devices};
    for (const std::array<double, 3>& grads :
         {std::array<double, 3>{INFINITY, 5, 7}, {1, 2, 3}, {1, NAN, 2}, {0, 1e30, 1}, {3, 2, 1}}) {
      cpu.step(grads);
      gpu.step(grads);
      EXPECT_EQ(gpu.weights, cpu.weights);
      EXPECT_EQ(gpu.squares, cpu.squares);
      EXPECT_EQ(gpu.status.skipped, cpu.status.skipped);
      EXPECT_EQ(gpu.status.first_nonfinite, cpu.status.first_nonfinite);
      EXPECT_EQ(gpu.status.dynamic_scale, cpu.status.dynamic_scale);
    }
  }
}

TEST_F(GpuBackward, RanksAddUpEachSumOnTheGpu) {
  std::vector<double> numbers(kDeviceStatusSize);
  const auto twice = [](std::span<double, 3> sums) {
    for (double& sum : sums) sum *= 2;
  };
  ThreeWeights cpu{.devices = {}}, gpu{.shared_sums = on(kGpu, numbers)};
  cpu.options.peers =
      gpu.options.peers = {twice, [&] {
                             simulator_finish();
                             twice(std::span(numbers).subspan<Peers::kSharedSums, 3>());
                           }};
  const std::int64_t waits = simulator_waits();
  for (ThreeWeights* each : {&cpu, &gpu}) each->step({12, 4, 3});
  EXPECT_EQ(simulator_waits(), waits + 1);
  EXPECT_EQ(gpu.weights, cpu.weights);
  EXPECT_DOUBLE_EQ(gpu.status.grad_norm, 13 * std::sqrt(2) / 4);
}

TEST_F(GpuBackward, ABadValueIsRaisedAtTheEndAndCountsAsASkip) {
  std::vector<float> lr{NAN};
  ThreeWeights gpu;
  gpu.group.live.lr = on(kGpu, lr);
  BackwardStep begun = gpu.backward({1, 2, 3});
  EXPECT_THAT([&] { gpu.finish(begun); }, refuses("lr of group 0 must be finite"));
  lr[0] = 1;
  gpu.finish(begun);
  EXPECT_TRUE(gpu.status.skipped);
  EXPECT_THAT(gpu.weights, testing::Each(0));
}

TEST_F(GpuBackward, AGraphCannotCaptureTheRunningNorm) {
  ThreeWeights gpu;
  simulator_begin_capture(gpu.streams.data());
  EXPECT_THAT([&] { gpu.backward({1, 2, 3}); }, refuses("which a CUDA graph cannot capture"));
  simulator_end_capture();
}

}  // namespace
}  // namespace stepwell::test
