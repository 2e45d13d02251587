// Adafactor on the CPU and on the simulated GPU. The Python tests compare it with the originals.
#include <cmath>
#include <numeric>

#include "base/bytes.h"
#include "gpu_support.h"

namespace stepwell::test {
namespace {

struct FactorCase {
  DType dtype;
  std::vector<std::int64_t> shape, strides;
  bool master = true;
};

/// A weight, and an optimizer with a momentum, an average and clipping.
struct FactorRun {
  FactorRun(const FactorCase& given, Device device)
      : size(std::reduce(given.shape.begin(), given.shape.end(), std::int64_t{1},
                         std::multiplies())),
        weight(given.dtype, size),
        grad(given.dtype, size),
        optimizer(Group{.rule = rules::AdafactorTransformers{.beta1 = 0.5, .weight_decay = 0.1},
                        .master_weights = given.master,
                        .ema_decay = 0.9,
                        .ema_warmup = true},
                  {.max_grad_norm = 3}) {
    std::mt19937 generator(0);
    weight.randomize(generator, 1);
    const auto view = [&](Buffer& buffer) {
      return TensorView(buffer.view().data(), given.dtype, given.shape, given.strides, device);
    };
    optimizer.add(view(weight), view(grad));
  }

  void step(unsigned seed, int threads = 1) {
    std::mt19937 generator(seed);
    grad.randomize(generator, seed);
    optimizer.step({.threads = threads});
    simulator_finish();
  }

  std::int64_t size;
  Buffer weight, grad;
  Optimizer optimizer;
};

class AdafactorShapes : public SimulatedGpu, public testing::WithParamInterface<FactorCase> {};

TEST_P(AdafactorShapes, HasTheSameBitsWithAnyThreadsAndInstructions) {
  std::vector<Bytes> expected;
  int threads = 0;
  for_each_isa([&] {
    FactorRun run(GetParam(), {});
    ++threads;
    for (const unsigned seed : {1u, 2u}) run.step(seed, threads);
    std::vector<Bytes> all = state_bytes(run.optimizer);
    all.push_back(run.weight.bytes());
    if (expected.empty()) expected = all;
    EXPECT_TRUE(all == expected);
  });
}

TEST_P(AdafactorShapes, AGpuAgreesWithTheCpu) {
  FactorRun cpu(GetParam(), {}), gpu(GetParam(), kGpu);
  for (const unsigned seed : {1u, 2u}) {
    cpu.step(seed);
    gpu.step(seed);
  }
  // Sums differ in their last bits, which now and then tips the rounding of a 16-bit weight.
  const auto disagreements = [](std::int64_t size, auto ours, auto theirs) {
    std::int64_t count = 0;
    for (std::int64_t i = 0; i < size; ++i) {
      count += !(std::abs(ours(i) - theirs(i)) <= 1e-4 * std::abs(theirs(i)));
    }
    return count;
  };
  const auto weight_of = [](FactorRun& run) {
    return [&run](std::int64_t i) { return run.weight.get(i); };
  };
  EXPECT_LE(disagreements(cpu.size, weight_of(gpu), weight_of(cpu)), cpu.size / 300);
  const std::vector<NamedTensor> ours = gpu.optimizer.state(), theirs = cpu.optimizer.state();
  TensorView remainder;
  for (std::size_t k = 0; k < ours.size(); ++k) {
    const auto& [name, tensor] = ours[k];
    if (name == "0.master_remainder") remainder = on({}, tensor);
    if (name == "0.master_checksum") {
      const TensorView weight(gpu.weight.view().data(), DType::bfloat16, GetParam().shape,
                              GetParam().strides);
      EXPECT_EQ(base::read_as<std::int64_t>(tensor.data()), master_checksum(weight, remainder));
    }
    if (tensor.dtype() != DType::float32) continue;
    const auto values_of = [](const TensorView& view) {
      return [&view](std::int64_t i) { return static_cast<const float*>(view.data())[i]; };
    };
    EXPECT_LE(disagreements(tensor.size(), values_of(tensor), values_of(theirs[k].tensor)),
              tensor.size() / 300)
        << name;
  }
}

INSTANTIATE_TEST_SUITE_P(
    , AdafactorShapes,
    testing::Values(FactorCase{DType::float32, {261, 203}}, FactorCase{DType::float64, {2, 130, 7}},
                    FactorCase{DType::bfloat16, {3, 1100}}, FactorCase{DType::float16, {5001}},
                    FactorCase{DType::bfloat16, {37, 45}, {1, 37}},
                    FactorCase{DType::float16, {129, 256}},
                    FactorCase{DType::float32, {2, 4200, 3}},
                    FactorCase{DType::bfloat16, {140, 300}, {}, false},
                    FactorCase{DType::float32, {350'001, 2, 1}}));  // Several slabs on a GPU.

TEST(Adafactor, ResumesFromItsOwnCheckpoint) {
  const FactorCase given{DType::bfloat16, {2, 9, 7}};
  const std::filesystem::path folder = std::filesystem::path(testing::TempDir()) /
                                       ("adafactor-" + std::to_string(std::random_device()()));
  FactorRun first(given, {}), second(given, {});
  std::get<rules::AdafactorTransformers>(second.optimizer.group(0).rule).beta1 = 0.1;
  first.step(1);
  first.optimizer.save(folder);
  second.optimizer.load(folder);
  std::filesystem::remove_all(folder);
  first.step(2);
  second.step(2);
  EXPECT_EQ(second.weight.bytes(), first.weight.bytes());
  EXPECT_EQ(state_bytes(second.optimizer), state_bytes(first.optimizer));
}

}  // namespace
}  // namespace stepwell::test
