// Every rule in every precision, on every instruction set, at sizes around each vector, block, tile
// and chunk.
#include <cfenv>
#include <deque>

#include "cases.h"
#include "reference.h"
#include "support.h"

namespace stepwell::test {
namespace {

constexpr int kSteps = 6;

class Training {
 public:
  Training(const Rule& rule, const Precision& precision, StepOptions options = {})
      : optimizer_(group_of(rule, precision), std::move(options)) {
    for (const std::int64_t size : kSizes) {
      weights_.emplace_back(precision.weight, size).randomize(generator_, 0.1);
      grads_.emplace_back(precision.grad, size).randomize(generator_, 0.3);
      optimizer_.add(weights_.back().view(), grads_.back().view());
    }
  }

  void step(int threads) { optimizer_.step({.threads = threads}); }

  void draw_gradients() {
    for (Buffer& grad : grads_) grad.randomize(generator_, 0.3);
  }

  std::vector<double> gradients() {
    std::vector<double> all;
    for (Buffer& grad : grads_) append(grad, all);
    return all;
  }

  std::vector<double> weights() {
    std::vector<double> all;
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      const TensorView view = weights_[i].view();
      if (view.dtype() == float32 || view.dtype() == float64) {
        append(weights_[i], all);
      } else {
        Buffer master(float32, view.size());
        optimizer_.read_master(i, master.view());
        append(master, all);
      }
    }
    return all;
  }

  std::vector<Bytes> bits() {
    std::vector<Bytes> all = state_bytes(optimizer_);
    for (const Buffer& weight : weights_) all.push_back(weight.bytes());
    return all;
  }

 private:
  static void append(Buffer& buffer, std::vector<double>& all) {
    for (std::int64_t i = 0; i < buffer.view().size(); ++i) all.push_back(buffer.get(i));
  }

  std::mt19937 generator_{7};
  std::deque<Buffer> weights_;
  std::deque<Buffer> grads_;
  Optimizer optimizer_;
};

class EveryPrecision : public testing::TestWithParam<Precision> {};

TEST_P(EveryPrecision, FollowsTheReference) {
  for (const Rule& rule : kRules) {
    if (!suits(rule, GetParam())) continue;
    SCOPED_TRACE(&rule - kRules);
    Training training(rule, GetParam());
    const std::vector<double> start = training.weights();
    std::vector<Reference> expected(start.size());
    for (std::size_t i = 0; i < start.size(); ++i) expected[i].p = start[i];
    for (int step = 0; step < kSteps; ++step) {
      training.draw_gradients();
      const std::vector<double> grads = training.gradients();
      for (std::size_t i = 0; i < grads.size(); ++i) expected[i].step(rule, grads[i]);
      training.step(2);
    }

    const std::vector<double> found = training.weights();
    double error = 0, moved = 0, worst = 0;
    for (std::size_t i = 0; i < found.size(); ++i) {
      error += std::pow(found[i] - expected[i].p, 2);
      moved += std::pow(start[i] - expected[i].p, 2);
      worst = std::max(worst, std::abs(found[i] - expected[i].p));
    }
    const double typical_move = std::sqrt(moved / static_cast<double>(found.size()));
    if (std::holds_alternative<rules::Lion>(rule) && GetParam().state != none) {
      // Where its moment is rounded, a sign near zero may flip.
      EXPECT_LT(std::sqrt(error / moved), std::max(GetParam().tolerance, 0.04));
      continue;
    }
    EXPECT_LT(std::sqrt(error / moved), GetParam().tolerance);
    EXPECT_LT(worst / typical_move, 10 * GetParam().tolerance);
  }
}

TEST_P(EveryPrecision, GivesTheSameBitsOnAnyInstructionSetAndThreadCount) {
  for (const Rule& rule : kRules) {
    if (!suits(rule, GetParam())) continue;
    SCOPED_TRACE(&rule - kRules);
    std::vector<Bytes> first;
    int threads = 0;
    for_each_isa([&] {
      Training training(rule, GetParam(), {.max_grad_norm = 20.0, .loss_scale = 3.0, .seed = 5});
      threads = threads % 3 + 1;
      for (int step = 0; step < 3; ++step) training.step(threads);
      if (first.empty()) first = training.bits();
      EXPECT_TRUE(training.bits() == first);
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Step, EveryPrecision, testing::ValuesIn(kPrecisions),
                         [](const auto& tested) { return tested.param.name; });

TEST(Step, IgnoresAndRestoresTheCallersRoundingMode) {
  const StepOptions options{.max_grad_norm = 1.0};
  Training normal(kRules[3], kPrecisions[0], options),
      disturbed(kRules[3], kPrecisions[0], options);
  normal.step(2);
  std::fesetround(FE_UPWARD);
  disturbed.step(2);
  const int mode_after = std::fegetround();
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(mode_after, FE_UPWARD);
  EXPECT_TRUE(normal.bits() == disturbed.bits());
}

TEST(Step, StoresSubnormalMomentsAsZero) {
  for (const DType state : {none, bfloat16, int8}) {
    std::vector<float> weight(70, 1), grad(70, 1e-3f);
    Optimizer optimizer(
        Group{.rule = rules::Adam{.beta1 = 0.5, .beta2 = 0.5}, .state_dtype = state});
    optimizer.add(weight, grad);
    optimizer.step();
    std::ranges::fill(grad, 0);
    for (int step = 0; step < 125; ++step) optimizer.step();  // Down to 2^-136 and 2^-146.
    for (const auto& [name, tensor] : optimizer.state()) {
      if (name.find("exp_avg") == std::string::npos) continue;
      const Bytes bytes = bytes_of(tensor);
      EXPECT_EQ(bytes, Bytes(bytes.size())) << name;
    }
  }
}

TEST(Step, SkipsOnRequestWithoutCountingTheStep) {
  std::vector<float> weight{1}, grad{1};
  bool skip[] = {true};
  Optimizer optimizer(rules::SGD{.lr = 1, .momentum = 0.5, .dampening = 0.5},
                      {.skip = TensorView(skip)});
  optimizer.add(weight, grad);
  EXPECT_TRUE(optimizer.step().skipped);
  EXPECT_EQ(weight[0], 1);
  skip[0] = false;
  EXPECT_EQ(optimizer.step().skipped_steps, 1);
  EXPECT_EQ(weight[0], 0);  // Still the first step, which is not dampened.
}

TEST(Step, RefusesACountThatFloat32CannotAdvance) {
  float weight[] = {1}, grad[] = {1}, sum[] = {0}, count[] = {0x1p24f};
  const Parameter parameter{.weight = weight, .grad = grad, .step = count, .moments = {{{sum}}}};
  const Group group{rules::Adagrad{}};
  StepStatus status;
  EXPECT_THAT([&] { step({&parameter, 1}, {&group, 1}, {}, status); },
              refuses("step of parameter 0 must be a whole number from 0 to 16777215"));
}

TEST(Step, SparseRowsGiveTheSameBitsOnAnyInstructionSetAndThreadCount) {
  constexpr std::int64_t kWidth = 37, kHeight = 4000, kCount = 3000;
  const std::int64_t shape[] = {kHeight, kWidth}, values_shape[] = {kCount, kWidth};
  for (const bool lazy : {false, true}) {
    std::vector<Bytes> first;
    int threads = 0;
    for_each_isa([&] {
      std::mt19937 generator(3);
      Buffer weight(bfloat16, kHeight * kWidth), values(bfloat16, kCount * kWidth);
      values.randomize(generator, 1);
      std::vector<std::int32_t> rows(kCount);
      Optimizer optimizer(Group{rules::AdamW{}, false, int8, lazy}, {.max_grad_norm = 1.0});
      optimizer.add({weight.view().data(), bfloat16, shape},
                    RowSparse{rows, {values.view().data(), bfloat16, values_shape}});
      ++threads;
      for (int step = 0; step < 3; ++step) {
        for (std::int32_t& row : rows) row = static_cast<std::int32_t>(generator() % kHeight);
        optimizer.step({.threads = threads});
      }
      std::vector<Bytes> bits = state_bytes(optimizer);
      bits.push_back(weight.bytes());
      if (first.empty()) first = bits;
      EXPECT_TRUE(bits == first);
    });
  }
}

}  // namespace
}  // namespace stepwell::test
