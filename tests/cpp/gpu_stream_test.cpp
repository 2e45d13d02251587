// What the host does around the kernels: waits, launches, streams, graphs and errors.
#include <bit>
#include <cmath>

#include "cuda/mailbox.h"
#include "cuda/resident.h"
#include "gpu_support.h"

namespace stepwell::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

using GpuStream = SimulatedGpu;

TEST_F(GpuStream, LaunchesOncePerCombinationOfTypesAndNeverWaits) {
  std::vector<float> weights(3000), grads(3000, 1), lr{0.5f};
  std::vector<double> wide_weight(1), wide_grad(1);
  Optimizer optimizer(Group{.rule = rules::AdamW{}, .live = {.lr = on(kGpu, lr)}},
                      {.max_grad_norm = 1.0, .loss_scale = DynamicLossScale{}});
  optimizer.add(on(kGpu, wide_weight), on(kGpu, wide_grad));
  for (std::size_t at = 0; at < weights.size(); at += 3) {
    optimizer.add(on(kGpu, std::span(weights).subspan(at, 3)),
                  on(kGpu, std::span(grads).subspan(at, 3)));
  }
  simulator_finish();
  const std::int64_t waits = simulator_waits(), launches = simulator_launches(),
                     allocations = simulator_allocations();
  optimizer.step({.stream = &lr});
  EXPECT_EQ(simulator_last_stream(), &lr);
  EXPECT_EQ(simulator_launches() - launches, 5);  // Norm, total, prepare, and two updates.
  EXPECT_EQ(simulator_waits(), waits);
  EXPECT_EQ(weights[0], 0);
  simulator_finish();
  EXPECT_NEAR(weights[2999], -0.5, 1e-3);
  EXPECT_EQ(simulator_allocations(), allocations + 1);  // It keeps its descriptors.
  optimizer = Optimizer(rules::SGD{});
  simulator_finish();
  EXPECT_EQ(simulator_allocations(), allocations);
}

TEST_F(GpuStream, AnUnchangedStepSendsOnlyItsSettings) {
  std::vector<float> weights(1000), grads(1000, 1), moved{100}, lr{1000};
  Optimizer optimizer(rules::SGD{.lr = 1});
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (i == 500) optimizer.add_group(Group{rules::SGD{.lr = 1}});
    optimizer.add(on(kGpu, std::span(weights).subspan(i, 1)),
                  on(kGpu, std::span(grads).subspan(i, 1)), i / 500);
  }
  const auto bytes_of_step = [&] {
    const std::int64_t before = simulator_uploaded_bytes();
    optimizer.step();
    return simulator_uploaded_bytes() - before;
  };
  EXPECT_GT(bytes_of_step(), 100'000);
  optimizer.set_lr(10);
  [[maybe_unused]] const std::int64_t steady = bytes_of_step();
#if __has_builtin(__builtin_clear_padding)
  EXPECT_LT(steady, 1000);
#endif
  optimizer.set_gradient(999, on(kGpu, moved));
  optimizer.step();
  // The GPU overwrites the rate among the descriptors, and the next step must not find that one.
  optimizer.group(1).live.lr = on(kGpu, lr);
  optimizer.step();
  optimizer.group(1).live.lr = {};
  optimizer.step();
  simulator_finish();
  EXPECT_THAT((std::array{weights[0], weights[998], weights[999]}),
              ElementsAre(-41, -1031, -102'011));
}

TEST_F(GpuStream, CallsOnTwoStreamsTakeTurnsWithTheDescriptors) {
  std::vector<float> p(3), g{1}, u(3);
  char streams[2];
  // The simulator would run the stream with the lower address first.
  for (std::size_t i = 0; i < 3; ++i) {
    const MomentumTensor tensor{on(kGpu, std::span(p).subspan(i, 1)),
                                on(kGpu, g),
                                on(kGpu, std::span(u).subspan(i, 1)),
                                {},
                                1.0 + static_cast<double>(i)};
    merged_momentum({&tensor, 1}, {}, {.stream = &streams[(i + 1) % 2]});
  }
  simulator_finish();
  EXPECT_THAT(p, ElementsAre(-1, -2, -3));
}

TEST_F(GpuStream, QueuedStepsKeepTheirOwnGradientsAndSettings) {
  std::vector<float> weight{0}, grads{1, 10, 100};
  Optimizer optimizer(rules::SGD{});
  optimizer.add(on(kGpu, weight), {});
  for (std::size_t i = 0; i < 3; ++i) {
    optimizer.set_gradient(0, on(kGpu, std::span(grads).subspan(i, 1)));
    optimizer.set_lr(static_cast<double>(i + 1));
    optimizer.step();
  }
  simulator_finish();
  EXPECT_EQ(weight[0], -321);
}

TEST_F(GpuStream, AReplayEqualsEagerStepsOnTheCpu) {
  std::vector<float> weight{1}, expected{1}, grad{0}, lr{0};
  const auto make = [&](Device device, std::vector<float>& target) {
    Optimizer optimizer(Group{.rule = rules::Adam{}, .live = {.lr = on(device, lr)}},
                        {.max_grad_norm = 1.0, .loss_scale = DynamicLossScale{8, 2}});
    optimizer.add(on(device, target), on(device, grad));
    return optimizer;
  };
  Optimizer captured = make(kGpu, weight), eager = make({}, expected);
  simulator_begin_capture(nullptr);
  captured.step();
  const int graph = simulator_end_capture();
  for (const float g : {3.0f, INFINITY, 40.0f, -1.0f, NAN, 2.0f}) {
    grad[0] = g;
    lr[0] += 0.125f;
    simulator_replay(graph);
    const StepStatus found = captured.fetch_status(), wanted = eager.step();
    EXPECT_EQ(weight, expected);
    EXPECT_EQ(found.skipped_steps, wanted.skipped_steps);
    EXPECT_EQ(captured.loss_scale(), eager.loss_scale());
  }
}

TEST_F(GpuStream, RefusesToCaptureWhatAReplayWouldMiss) {
  std::vector<float> weight{1}, other{1}, grad{1}, lr{1};
  Optimizer host_lr(Group{.rule = rules::SGD{}, .live = {.lr = lr}}), mixed(rules::SGD{});
  host_lr.add(on(kGpu, weight), on(kGpu, grad));
  mixed.add(on(kGpu, weight), on(kGpu, grad));
  mixed.add(other, grad);
  simulator_begin_capture(nullptr);
  EXPECT_THAT([&] { host_lr.step(); }, refuses("lr of group 0 is on the host, which a CUDA"));
  EXPECT_THAT([&] { mixed.step(); }, refuses("the weight of parameter 1 is on the CPU, which"));
  simulator_replay(simulator_end_capture());
  simulator_finish();
  EXPECT_EQ(weight[0] + other[0], 2);
}

TEST_F(GpuStream, SeveralDevicesShareANorm) {
  std::vector<float> weights(3), grads{2, 3, 6};
  const Device devices[] = {kGpu, {}, {DeviceType::cuda, 1}};
  Optimizer optimizer(rules::SGD{.lr = 1});
  for (std::size_t i = 0; i < 3; ++i) {
    optimizer.add(on(devices[i], std::span(weights).subspan(i, 1)),
                  on(devices[i], std::span(grads).subspan(i, 1)));
  }
  void* const streams[] = {&weights, &grads};
  optimizer.step({.streams = streams});
  optimizer.options() = {.max_grad_norm = 1.75, .loss_scale = DynamicLossScale{2, 1}};
  optimizer.step({.streams = streams});
  optimizer.step({.streams = streams});
  EXPECT_EQ(optimizer.fetch_status().grad_norm, 1.75);
  for (std::size_t i = 0; i < 3; ++i) EXPECT_NEAR(weights[i], -1.5 * grads[i], 1e-5);
  EXPECT_THAT([&] { optimizer.step({.stream = &weights}); }, refuses("has one stream"));
}

TEST_F(GpuStream, ABadValueSkipsTheStepAndIsRaisedOnce) {
  std::vector<float> weight{1, 1}, grad{1}, lr{NAN};
  std::vector<std::int64_t> rows{0};
  Optimizer optimizer(Group{.rule = rules::Adam{}, .live = {.lr = on(kGpu, lr)}});
  optimizer.add(on(kGpu, weight), RowSparse{on(kGpu, rows), on(kGpu, grad)});
  const std::vector<Bytes> before = state_bytes(optimizer);
  const auto expect_fault = [&](const char* words) {
    optimizer.step();
    EXPECT_THAT([&] { optimizer.fetch_status(); }, refuses(words));
    EXPECT_TRUE(optimizer.fetch_status().skipped);
    EXPECT_THAT(weight, ElementsAre(1, 1));
    EXPECT_TRUE(std::ranges::equal(std::span(before).subspan(4),
                                   state_bytes(optimizer) | std::views::drop(4)));
  };
  expect_fault("step: lr of group 0 must be finite, got nan. The GPU found this");
  lr[0] = 1;
  rows[0] = -7;
  expect_fault("the gradient of parameter 0 must name rows that the weight has, got -7");
  rows[0] = 1;
  optimizer.options().grad_scale = 0.0;
  expect_fault("loss_scale is too small to divide by");
  optimizer.options().grad_scale = 1.0;
  std::get<rules::Adam>(optimizer.group().rule).eps = 1e300;
  expect_fault("the weight of parameter 0 must be updated with factors that");
}

TEST_F(GpuStream, ABadValueStopsEveryDeviceWithOrWithoutANorm) {
  for (const bool takes_norm : {false, true}) {
    for (const Device first : {Device{}, Device{DeviceType::cuda, 1}}) {
      std::vector<float> weight{1}, other{1}, grad{1};
      std::vector<std::int64_t> rows{1};
      Optimizer optimizer(rules::SGD{.lr = 1}, {.skip_nonfinite = takes_norm});
      optimizer.add(on(first, other), on(first, grad));
      optimizer.add(on(kGpu, weight), RowSparse{on(kGpu, rows), on(kGpu, grad)});
      EXPECT_THAT([&] { optimizer.step(); }, refuses("must name rows that the weight has, got 1"));
      simulator_finish();
      EXPECT_THAT((std::array{weight[0], other[0]}), ElementsAre(1, 1));
      rows[0] = 0;
      optimizer.step();
      simulator_finish();
      EXPECT_THAT((std::array{weight[0], other[0]}), ElementsAre(0, 0));
    }
  }
}

TEST_F(GpuStream, ABadRateOfOneGroupStopsTheMatricesOfAnother) {
  std::vector<float> weight{1}, matrix{1}, grad{1}, lr{NAN};
  Optimizer optimizer(Group{.rule = rules::SGD{}, .live = {.lr = on(kGpu, lr)}});
  optimizer.add(on(kGpu, weight), on(kGpu, grad));
  optimizer.add_group(Group{rules::Adafactor{}});
  optimizer.add(on(kGpu, matrix), on(kGpu, grad), 1);
  EXPECT_THAT([&] { optimizer.step(); }, refuses("lr of group 0 must be finite"));
  simulator_finish();
  EXPECT_EQ(matrix[0], 1);

  optimizer.group(0).live.lr = {};
  const std::int64_t waits = simulator_waits();
  optimizer.step();
  EXPECT_EQ(simulator_waits(), waits);
  simulator_finish();
  EXPECT_LT(matrix[0], 1);
}

TEST_F(GpuStream, MemoryThatALaterStepDoesNotNeedGoesBack) {
  cuda::ResidentMemory memory;
  for (const std::size_t bytes : {32 << 20, 16 << 20, 4096}) {
    memory.begin_turn({}, bytes);
    memory.end_turn();
    EXPECT_EQ(simulator_last_allocation(), bytes == 4096 ? bytes : 32 << 20);
  }
  simulator_finish();
}

/// One of several ranks that add up on their GPUs. They run one after the other, so each gets the
/// sums of those before it.
class Rank {
 public:
  Rank(std::array<double, 3>& totals, float rate) : lr{rate}, totals_(totals) {
    status.on_device = on(kGpu, numbers_);
  }

  void step() {
    const Parameter parameter{.weight = on(kGpu, weight), .grad = on(kGpu, grad_)};
    const Group group{.rule = rules::SGD{}, .live = {.lr = on(kGpu, lr)}};
    const Peers peers{[](std::span<double, 3>) { ADD_FAILURE() << "the host waited"; },
                      [this] { add_up_on_device(); }};
    stepwell::step({&parameter, 1}, {&group, 1},
                   {.loss_scale = DynamicLossScale{1, 1}, .peers = peers}, status,
                   {.workspace = &workspace_});
  }
  void fetch() { fetch_status(status, {.workspace = &workspace_}); }

  void add_up_on_device() {
    simulator_finish();
    for (std::size_t i = 0; i < 3; ++i) {
      numbers_[Peers::kSharedSums + i] = totals_[i] += numbers_[Peers::kSharedSums + i];
    }
  }

  std::vector<float> weight{1}, lr;
  StepStatus status;

 private:
  std::array<double, 3>& totals_;
  std::vector<float> grad_{1};
  std::vector<double> numbers_ = std::vector<double>(kDeviceStatusSize);
  Workspace workspace_;
};

TEST_F(GpuStream, ABadValueOnOneRankSkipsTheStepOnAll) {
  std::array<double, 3> totals{};
  Rank faulty(totals, NAN), sound(totals, 1);
  for (Rank* rank : {&faulty, &sound}) rank->step();
  EXPECT_THAT([&] { faulty.fetch(); }, refuses("lr of group 0 must be finite"));
  sound.fetch();
  for (const Rank* rank : {&faulty, &sound}) {
    EXPECT_EQ(rank->weight[0], 1);
    EXPECT_EQ(rank->status.skipped_steps, 1);
    EXPECT_EQ(rank->status.dynamic_scale, 0);
  }
  totals = {};
  faulty.lr[0] = 1;
  for (Rank* rank : {&faulty, &sound}) {
    rank->step();
    rank->fetch();
    EXPECT_EQ(rank->weight[0], 0);
    EXPECT_EQ(rank->status.dynamic_scale, 2);
  }
}

TEST_F(GpuStream, AStepReportsNoStatusFromBeforeAFetch) {
  std::vector<float> weight{1}, grad{NAN};
  std::vector<double> numbers(kDeviceStatusSize);
  const Parameter parameter{.weight = on(kGpu, weight), .grad = on(kGpu, grad)};
  const Group group{rules::SGD{}};
  StepStatus status{.on_device = on(kGpu, numbers)};
  const auto take_step = [&] {
    step({&parameter, 1}, {&group, 1}, {.skip_nonfinite = true}, status);
    simulator_finish();
    return status.skipped_streak;
  };
  for (const int lagging : {0, 1, 2}) EXPECT_EQ(take_step(), lagging);
  std::ranges::fill(numbers, 0);
  fetch_status(status);
  EXPECT_EQ(take_step(), 0);
}

TEST(Mailbox, HalfOfARecordIsNeverTaken) {
  using Record = cuda::CheckedRecord<rule::Status>;
  constexpr std::size_t kWords = sizeof(Record) / 8;
  Record before, after;
  EXPECT_FALSE(before.read());
  const rule::Status old_status{1024, 5, 0, 0, 0, 0.5, 0}, new_status{512, 0, 1, 1, 1, INFINITY, 3};
  before.write(old_status);
  after.write(new_status);
  const auto old_words = std::bit_cast<std::array<std::uint64_t, kWords>>(before),
             new_words = std::bit_cast<std::array<std::uint64_t, kWords>>(after);
  for (unsigned arrived = 1; arrived + 1 < 1u << kWords; ++arrived) {
    auto words = old_words;
    for (std::size_t i = 0; i < kWords; ++i) words[i] = (arrived >> i & 1 ? new_words : words)[i];
    EXPECT_FALSE(std::bit_cast<Record>(words).read()) << arrived;
  }
  after.remove(old_status);
  EXPECT_EQ(after.read().value_or(old_status).dynamic_scale, 512);
  after.remove(new_status);
  EXPECT_FALSE(after.read());
}

TEST_F(GpuStream, PowersAndTheSkipFlagMayEachBeOnTheHost) {
  for (const Device powers_on : {kGpu, Device{}}) {
    for (const Device skip_on : {kGpu, Device{}}) {
      std::vector<float> p{1}, g{1}, m{0}, v{0}, power1{0.5f}, power2{0.25f}, lr{0.5f}, skip{1};
      const AdamTensor tensor{on(kGpu, p), on(kGpu, g),           on(kGpu, m),
                              on(kGpu, v), on(powers_on, power1), on(powers_on, power2),
                              {},          on(kGpu, lr)};
      const AdamOptions options{.beta1 = 0.5, .beta2 = 0.25, .skip_update = on(skip_on, skip)};
      const std::int64_t waits = simulator_waits();
      for (const float flag : {1.0f, 0.0f}) {
        skip[0] = flag;
        merged_adam({&tensor, 1}, options);
        simulator_finish();
      }
      EXPECT_THAT((std::array{p[0], power1[0], power2[0]}), ElementsAre(0.5f, 0.25f, 0.0625f));
      // Powers on the host cannot advance until the host knows whether the call is skipped.
      EXPECT_EQ(simulator_waits() > waits,
                powers_on.type == DeviceType::cpu && skip_on.type == DeviceType::cuda);
    }
  }
}

TEST_F(GpuStream, AnOperatorRaisesAnEarlierFaultWithoutWaiting) {
  std::vector<float> p{1}, g{1}, u{0}, lr{INFINITY};
  const MomentumTensor tensor{on(kGpu, p), on(kGpu, g), on(kGpu, u), {}, on(kGpu, lr)};
  merged_momentum({&tensor, 1});
  simulator_finish();
  EXPECT_THAT([&] { merged_momentum({&tensor, 1}); },
              refuses("merged_momentum: lr[0] must be finite, got inf"));
  EXPECT_EQ(p[0] + u[0], 1);
}

TEST_F(GpuStream, RefusesTensorsThatAKernelCouldNotReach) {
  std::vector<float> p(3), g(2), u(2);
  const auto call = [&](const TensorView& param, const TensorView& grad) {
    return [=, &u] {
      const MomentumTensor tensor{param, grad, on(kGpu, u)};
      merged_momentum({&tensor, 1});
    };
  };
  const TensorView crooked(reinterpret_cast<std::byte*>(p.data()) + 2, DType::float32, 2, kGpu);
  EXPECT_THAT(call(crooked, on(kGpu, g)), refuses("params[0] must start at a multiple of 4 bytes"));
  EXPECT_THAT(call(on(kGpu, std::span(p).first(2)), g),
              refuses("grads[0] is on the CPU, but its weight is on cuda:0"));
}

TEST(NoGpu, SaysWhatIsMissing) {
  std::vector<float> weight{1};
  Optimizer optimizer(rules::SGD{});
  try {
    optimizer.add(on(kGpu, weight), {});
  } catch (const Error& error) {
    EXPECT_THAT(error.what(), HasSubstr(has_cuda() ? "NVIDIA driver" : "built without CUDA"));
    return;
  }
  GTEST_SKIP() << "this machine has a GPU";
}

}  // namespace
}  // namespace stepwell::test
