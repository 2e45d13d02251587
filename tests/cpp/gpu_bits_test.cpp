// The kernels, on a simulated grid, give the CPU's bits.
#include <cmath>
#include <deque>
#include <numeric>

#include "cases.h"
#include "cuda/kernels.h"
#include "gpu_support.h"

namespace stepwell::test {
namespace {

/// Buffers with seeded contents, which two runs fill alike.
class Memory {
 public:
  explicit Memory(Device device) : device_(device) {}

  TensorView random(DType dtype, std::int64_t size, double deviation) {
    buffers_.emplace_back(dtype, size).randomize(generator, deviation);
    return on(device_, buffers_.back().view());
  }

  TensorView number(DType dtype, double value) {
    buffers_.emplace_back(dtype, 1).set(0, value);
    return on(device_, buffers_.back().view());
  }

  /// Everything that was allocated here, and the optimizer's state after its status.
  std::vector<Bytes> bits(Optimizer* optimizer = nullptr) const {
    simulator_finish();
    std::vector<Bytes> all;
    if (optimizer) {
      all = state_bytes(*optimizer);
      all.erase(all.begin(), all.begin() + 4);
    }
    for (const Buffer& buffer : buffers_) all.push_back(buffer.bytes());
    return all;
  }

  std::mt19937 generator{11};

 private:
  Device device_;
  std::deque<Buffer> buffers_;
};

template <class Run>
void expect_the_cpus_bits(Run run) {
  const std::int64_t launches = simulator_launches();
  const std::vector<Bytes> expected = run(Device{}), found = run(kGpu);
  EXPECT_GT(simulator_launches(), launches);
  ASSERT_EQ(found.size(), expected.size());
  for (std::size_t i = 0; i < found.size(); ++i) EXPECT_TRUE(found[i] == expected[i]) << i;
}

TensorView shaped(const TensorView& flat, std::span<const std::int64_t> shape,
                  std::span<const std::int64_t> strides = {}) {
  return {flat.data(), flat.dtype(), shape, strides, flat.device()};
}

class GpuBits : public SimulatedGpu, public testing::WithParamInterface<Precision> {
 protected:
  /// add(memory, optimizer) supplies the tensors.
  template <class Add>
  void train_every_rule(bool lazy, Add add) {
    const Precision precision = GetParam();
    for (const Rule& rule : kRules) {
      if (!suits(rule, precision)) continue;
      SCOPED_TRACE(&rule - kRules);
      expect_the_cpus_bits([&](Device device) {
        Memory memory(device);
        Optimizer optimizer(group_of(rule, precision, lazy), {.loss_scale = 3.0, .seed = 5});
        const TensorView first = add(memory, optimizer);
        for (int step = 0; step < 3; ++step) optimizer.step();
        if (first.dtype() == bfloat16 || first.dtype() == float16) {
          const TensorView out = memory.random(float32, first.size(), 1);
          optimizer.read_master(0, shaped(out, first.shape()));
        }
        simulator_finish();
        for (const auto& [name, tensor] : optimizer.state()) {  // A lazy GPU leaves it unknown.
          if (lazy && name.ends_with("master_checksum")) std::memset(tensor.data(), 0, 8);
        }
        return memory.bits(&optimizer);
      });
    }
  }
};

TEST_P(GpuBits, AtOddSizesAndOffsets) {
  train_every_rule(false, [](Memory& memory, Optimizer& optimizer) {
    const auto add = [&](std::int64_t size) {
      const TensorView weight = memory.random(GetParam().weight, size, 0.1);
      optimizer.add(weight, memory.random(GetParam().grad, size, 0.3));
      return weight;
    };
    const TensorView first = add(7 * 601);  // A multiple of 7 is aligned.
    for (const std::int64_t size : kSizes) add(size % 10000);
    return first;
  });
}

TEST_P(GpuBits, WithStrides) {
  static constexpr std::int64_t kShape[] = {5, 13, 7}, kPermuted[] = {1, 35, 5},
                                kGapped[] = {200, 15, 2}, kRepeated[] = {0, 1, 13};
  train_every_rule(false, [](Memory& memory, Optimizer& optimizer) {
    const auto add = [&](std::span<const std::int64_t> weight, std::span<const std::int64_t> grad) {
      const TensorView view = shaped(memory.random(GetParam().weight, 1000, 0.1), kShape, weight);
      optimizer.add(view, shaped(memory.random(GetParam().grad, 1000, 0.3), kShape, grad));
      return view;
    };
    const TensorView first = add(kPermuted, {});
    add(kPermuted, kPermuted);
    add(kGapped, kRepeated);
    add({}, kGapped);
    return first;
  });
}

TEST_P(GpuBits, WithSparseRows) {
  static constexpr std::int64_t kCount = 40;
  static constexpr std::int64_t kShapes[][2] = {{50, 37}, {300, 1}, {9, 128},
                                                {2, 600}, {20, 3},  {4, 0}};
  for (const bool lazy : {false, true}) {
    std::deque<std::vector<std::int32_t>> rows;
    train_every_rule(lazy, [&](Memory& memory, Optimizer& optimizer) {
      TensorView first;
      for (const auto& shape : kShapes) {
        const std::int64_t values_shape[] = {kCount, shape[1]}, by_column[] = {1, kCount};
        for (std::int32_t& row : rows.emplace_back(kCount)) {
          row = static_cast<std::int32_t>(memory.generator() % shape[0]);
        }
        const TensorView weight =
            shaped(memory.random(GetParam().weight, shape[0] * shape[1], 0.1), shape);
        const TensorView values = memory.random(GetParam().grad, kCount * shape[1], 0.3);
        optimizer.add(weight, RowSparse{on(weight.device(), rows.back()),
                                        first ? shaped(values, values_shape)
                                              : shaped(values, values_shape, by_column)});
        if (!first) first = weight;
      }
      return first;
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Step, GpuBits, testing::ValuesIn(kPrecisions),
                         [](const auto& tested) { return tested.param.name; });

/// Every rule with every kind of weight, gradient and state. cuda/kernels.h has the lists.
TEST_F(SimulatedGpu, EveryModeGetsItsKernelAndTheCpusBits) {
  using cuda::ContiguousShape, cuda::Singles, cuda::Update;
  const auto kind_of = [](std::size_t kernel) {
    if (kernel >= Singles::kSize) return "own";
    return kernel == Singles::kId<Update<ContiguousShape<float>>> ? "contiguous" : "general";
  };
  const auto expected = [](const Rule& rule, const Precision& mode) {
    const auto* adam = std::get_if<rules::Adam>(&rule);
    const StateSpec spec = state_spec({rule, mode.master, mode.state}, mode.weight);
    const bool is_adam = std::holds_alternative<rules::AdamW>(rule) || (adam && !adam->amsgrad);
    const bool is_plain = mode.grad == mode.weight, is_full = mode.state == none;
    const bool has_master = mode.master && mode.weight == bfloat16;
    if (is_adam) {
      if (is_plain) return mode.weight != float16 || (mode.master && is_full);
      return has_master && is_full;
    }
    if (!is_plain || mode.weight == float16) return false;
    if (mode.weight == float32 || has_master) return is_full || spec.moment_count == 0;
    return std::ranges::all_of(std::span(spec.moments).first(spec.moment_count),
                               [](const MomentSpec& moment) { return moment.dtype != float32; });
  };
  for (const Rule& rule : kRules) {
    for (const DType weight : {float32, bfloat16, float16}) {
      for (const DType state : {none, bfloat16, int8}) {
        for (int choice = 0; choice < (weight == float32 ? 1 : 4); ++choice) {
          const Precision mode{"", weight, choice % 2 ? float32 : weight, choice < 2, state};
          if (!suits(rule, mode)) continue;
          SCOPED_TRACE(testing::PrintToString(std::tuple(&rule - kRules, weight, state, choice)));
          expect_the_cpus_bits([&](Device device) {
            Memory memory(device);
            Optimizer optimizer(Group{rule, mode.master, mode.state});
            optimizer.add(memory.random(weight, 7 * 19, 0.1),
                          memory.random(mode.grad, 7 * 19, 0.3));
            for (int step = 0; step < 2; ++step) optimizer.step();
            return memory.bits(&optimizer);
          });
          EXPECT_STREQ(kind_of(simulator_last_kernel()),
                       expected(rule, mode) ? "own" : "contiguous");
        }
      }
    }
  }
}

/// Whole tiles take a shorter path, which they must leave for a NaN or an element to cut down.
TEST_F(SimulatedGpu, WholeTilesOf8BitMomentsGiveTheCpusBits) {
  constexpr std::int64_t kSize = 7 * 601;
  for (const Rule& rule : kRules) {
    for (const Precision& mode : {Precision{"", float32, float32, true, int8},
                                  Precision{"", bfloat16, bfloat16, true, int8},
                                  Precision{"", bfloat16, bfloat16, false, int8}}) {
      if (!suits(rule, mode)) continue;
      SCOPED_TRACE(&rule - kRules);
      expect_the_cpus_bits([&](Device device) {
        Memory memory(device);
        Buffer grad(mode.grad, kSize);
        Optimizer optimizer(Group{rule, mode.master, mode.state});
        optimizer.add(memory.random(mode.weight, kSize, 0.1), on(device, grad.view()));
        for (int step = 0; step < 4; ++step) {
          grad.randomize(memory.generator, 0.3);
          if (step == 1) grad.set(100, 1e4);
          if (step == 2) grad.set(2200, 1e15);
          // A NaN's payload differs from device to device, unless it is rounded to 16 bits.
          if (step == 2 && !mode.master) grad.set(3000, NAN);
          optimizer.step();
          simulator_finish();
        }
        return memory.bits(&optimizer);
      });
    }
  }
}

TEST_F(SimulatedGpu, OperatorsGiveTheCpusBits) {
  for (const DType dtype : {float32, float64, bfloat16, float16}) {
    for (const bool master : {false, true}) {
      if (master && (dtype == float32 || dtype == float64)) continue;
      expect_the_cpus_bits([&](Device device) {
        Memory memory(device);
        const DType wide = dtype == float64 ? float64 : float32;
        std::vector<AdamWTensor> adam;
        std::vector<MomentumTensor> momentum;
        for (const std::int64_t size : {1, 77, 2100, 5001}) {
          const auto state = [&] { return memory.random(wide, size, 1e-30); };
          const auto weight = [&] { return memory.random(dtype, size, 1); };
          const auto copy = [&] { return master ? memory.random(wide, size, 1) : TensorView(); };
          adam.push_back({weight(), weight(), state(), state(), memory.number(float32, 0.8),
                          memory.number(float64, 0.99), copy(), memory.number(float32, 0.01), 0.1,
                          0.5, size != 77});
          momentum.push_back({weight(), weight(), state(), copy(), 0.1, 0.01});
        }
        const AdamOptions options{.beta1 = memory.number(float32, 0.8),
                                  .beta2 = 0.99,
                                  .skip_update = memory.number(float32, 0)};
        for (int step = 0; step < 3; ++step) {
          merged_adamw(adam, options);
          merged_momentum(momentum, {.rescale_grad = 0.3, .nesterov = true});
        }
        return memory.bits();
      });
    }
  }
}

/// The gradient's squares add up exactly, so the norm does not depend on their order.
TEST_F(SimulatedGpu, MergedStepClipsAndRoundsAsTheCpuDoes) {
  expect_the_cpus_bits([](Device device) {
    constexpr std::int64_t kSize = 2100;
    Memory memory(device);
    std::vector<float> grad(kSize, 0.5f);
    const auto moment = [&] { return Moment{memory.random(bfloat16, kSize, 0), {}}; };
    const MergedParameter parameter{{.weight = memory.random(bfloat16, kSize, 1),
                                     .grad = on(device, grad),
                                     .step = memory.number(DType::int64, 0),
                                     .moments = {moment(), moment(), moment()}},
                                    memory.number(float32, 0.9),
                                    memory.number(float32, 0.999)};
    const MergedGroup group{rules::AdamW{.lr = 0.1, .amsgrad = true}};
    for (int step = 0; step < 3; ++step) {
      merged_step({&parameter, 1}, {}, {&group, 1}, {.max_grad_norm = 1.0});
    }
    return memory.bits();
  });
}

TEST_F(SimulatedGpu, MergedStepHasAKernelForBf16WithAWholeMaster) {
  expect_the_cpus_bits([](Device device) {
    Memory memory(device);
    const auto random = [&](DType dtype, double deviation) {
      return memory.random(dtype, 2100, deviation);
    };
    const MergedParameter parameter{
        {.weight = random(bfloat16, 1),
         .grad = random(bfloat16, 1),
         .master = random(float32, 1),
         .moments = {Moment{random(float32, 0), {}}, Moment{random(float32, 0), {}}}},
        memory.number(float32, 0.9),
        memory.number(float32, 0.999)};
    const MergedGroup group{rules::AdamW{}};
    for (int step = 0; step < 2; ++step) merged_step({&parameter, 1}, {}, {&group, 1}, {});
    return memory.bits();
  });
  EXPECT_GE(simulator_last_kernel(), cuda::Singles::kSize);
}

TEST_F(SimulatedGpu, ConvertsMomentsAsTheCpuDoes) {
  expect_the_cpus_bits([](Device device) {
    constexpr std::int64_t kSize = 2500;
    Memory memory(device);
    std::vector<std::int8_t> codes(kSize);
    const Moment full{memory.random(float32, kSize, 1), {}},
        half{memory.random(bfloat16, kSize, 1), {}},
        bytes{on(device, codes), memory.random(float32, 40, 1)},
        back{memory.random(float32, kSize, 1), {}};
    convert_moment({}, full, half);
    convert_moment({}, half, bytes);
    convert_moment({}, bytes, back);
    return memory.bits();
  });
}

/// Large enough that a block takes several tiles, and runs on from one tensor into the next.
TEST_F(SimulatedGpu, BlocksSpanTensors) {
  expect_the_cpus_bits([](Device device) {
    std::vector<float> weights(4'300'000, 1), grads(weights.size());
    std::iota(grads.begin(), grads.end(), 1.0f);
    Optimizer optimizer(rules::SGD{});
    for (std::size_t at = 0, size = 0; at < weights.size(); at += size) {
      size = std::min(size * 3 % 50021 + 1, weights.size() - at);
      optimizer.add(on(device, std::span(weights).subspan(at, size)),
                    on(device, std::span(grads).subspan(at, size)));
    }
    optimizer.step();
    simulator_finish();
    return std::vector<Bytes>{bytes_of(weights)};
  });
}

TEST_F(SimulatedGpu, TheNormIsAccurateAtAnyMagnitudeAndNamesTheFirstFault) {
  const std::pair<DType, double> cases[] = {{float32, 1},     {float32, 1e37},  {float32, 1e-40},
                                            {bfloat16, 1e30}, {float16, 100},   {float64, 1},
                                            {float64, 1e300}, {float64, 1e-300}};
  std::mt19937 generator(4);
  for (const auto& [dtype, deviation] : cases) {
    std::deque<Buffer> weights, grads;
    Optimizer optimizer(rules::SGD{.lr = 0}, {.skip_nonfinite = true});
    double squares = 0;
    for (const std::int64_t size : {5, 21000, 0, 9001}) {
      grads.emplace_back(dtype, size).randomize(generator, deviation);
      for (std::int64_t i = 0; i < size; ++i)
        squares += std::pow(grads.back().get(i) / deviation, 2);
      optimizer.add(on(kGpu, weights.emplace_back(dtype, size).view()),
                    on(kGpu, grads.back().view()));
    }
    optimizer.step();
    EXPECT_NEAR(optimizer.fetch_status().grad_norm / deviation / std::sqrt(squares), 1,
                dtype == float64 ? 1e-12 : 1e-6);
    grads[3].set(9000, NAN);
    grads[1].set(20999, INFINITY);
    optimizer.step();
    EXPECT_TRUE(optimizer.fetch_status().skipped);
    EXPECT_EQ(optimizer.fetch_status().first_nonfinite, 1);
  }
}

}  // namespace
}  // namespace stepwell::test
