#include "support.h"

namespace stepwell::test {
namespace {

TEST(Optimizer, ResumesExactlyFromItsState) {
  for (const DType state_dtype : {DType::none, DType::bfloat16, DType::int8}) {
    std::mt19937 generator(1);
    Buffer weight(DType::bfloat16, 200), copy(DType::bfloat16, 200), grad(DType::float32, 200);
    const Group group{.rule = rules::AdamW{.amsgrad = true}, .state_dtype = state_dtype};
    const StepOptions options{.loss_scale = DynamicLossScale{8, 3}};
    Optimizer straight(group, options), resumed(group, options);
    straight.add(weight.view(), grad.view());
    resumed.add(copy.view(), grad.view());
    for (int step = 0; step < 10; ++step) {
      if (step == 5) {
        const std::vector<Bytes> saved = state_bytes(straight);
        const std::vector<NamedTensor> targets = resumed.state();
        for (std::size_t i = 0; i < saved.size(); ++i) {
          std::memcpy(targets[i].tensor.data(), saved[i].data(), saved[i].size());
        }
        std::memcpy(copy.view().data(), weight.view().data(), weight.bytes().size());
      }
      grad.randomize(generator, 1);
      straight.step();
      if (step >= 5) resumed.step();
    }
    EXPECT_EQ(copy.bytes(), weight.bytes());
    EXPECT_EQ(state_bytes(resumed), state_bytes(straight));
  }
}

TEST(Optimizer, StartsAnAverageFromTheWeightAtItsFirstStep) {
  std::vector<double> weight{0}, grad{2};
  Optimizer optimizer(Group{.rule = rules::SGD{.lr = 1}, .ema_decay = 0.75});
  optimizer.add(weight, grad);
  weight[0] = 10;
  optimizer.step();
  optimizer.step();
  const std::vector<NamedTensor> state = optimizer.state();
  const TensorView average = std::ranges::find(state, "0.average", &NamedTensor::name)->tensor;
  EXPECT_EQ(*static_cast<double*>(average.data()), 0.75 * (0.75 * 10 + 0.25 * 8) + 0.25 * 6);
}

TEST(Optimizer, KeepsGroupsAndStepCountsApart) {
  std::vector<double> early{0}, late{0}, grad{3};
  Optimizer optimizer(rules::Adam{.lr = 1, .eps = 0});
  optimizer.add(early, grad);
  const std::size_t index = optimizer.add(late, {}, optimizer.add_group({rules::Adam{.lr = 10}}));
  optimizer.step();
  EXPECT_EQ(late[0], 0);
  optimizer.set_gradient(index, grad);
  optimizer.step();
  EXPECT_NEAR(early[0], -2, 1e-9);
  EXPECT_NEAR(late[0], -10, 1e-6);
  optimizer.set_lr(0.5);
  optimizer.step();
  EXPECT_NEAR(late[0], -10.5, 1e-6);
}

TEST(Optimizer, CopiesShapesAndFollowsStrides) {
  std::vector<float> memory(12);
  const std::vector<float> grad{1, 2, 3, 4, 5, 6};
  Optimizer optimizer(rules::SGD{.lr = 1, .momentum = 0.5});
  {
    const std::vector<std::int64_t> shape{2, 3}, strides{1, 4};
    optimizer.add({memory.data(), DType::float32, shape, strides},
                  TensorView(grad.data(), DType::float32, shape));
  }
  optimizer.step();
  optimizer.step();
  EXPECT_THAT(memory, testing::ElementsAre(-2.5, -10, 0, 0, -5, -12.5, 0, 0, -7.5, -15, 0, 0));
}

TEST(Optimizer, RefusesARuleThatWouldMisreadItsState) {
  std::vector<float> weight{0}, grad{1};
  Optimizer optimizer(rules::Adam{});
  optimizer.add(weight, grad);
  optimizer.group().rule = rules::Adagrad{};
  EXPECT_THAT([&] { optimizer.step(); }, refuses("parameter 0 has no sum"));
  EXPECT_THAT([&] { optimizer.add(weight, grad, 3); }, refuses("the group must be below 1, got 3"));
}

}  // namespace
}  // namespace stepwell::test
