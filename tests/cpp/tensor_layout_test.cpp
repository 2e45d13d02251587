// Tensors of any layout, and sparse gradients, must give the bits of contiguous dense ones.
#include <algorithm>
#include <bit>
#include <numeric>
#include <tuple>
#include <utility>

#include "cases.h"
#include "cpu/strided.h"
#include "support.h"

namespace stepwell::test {
namespace {

using Dims = std::vector<std::int64_t>;

/// A tensor whose elements are reached by their row-major index, whatever its strides.
class Permuted {
 public:
  /// `order` lists the dimensions from the fastest, and `gap` pads that one.
  Permuted(DType dtype, Dims shape, const Dims& order, std::int64_t gap = 0)
      : shape_(std::move(shape)), strides_(shape_.size()), memory_(dtype, lay_out(order, gap)) {}

  TensorView view() { return {memory_.view().data(), memory_.view().dtype(), shape_, strides_}; }

  void assign(const std::vector<double>& values) {
    for (std::size_t i = 0; i < values.size(); ++i) memory_.set(offset_of(i), values[i]);
  }

  std::vector<double> values() {
    std::vector<double> all(static_cast<std::size_t>(view().size()));
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = memory_.get(offset_of(i));
    return all;
  }

 private:
  std::int64_t lay_out(const Dims& order, std::int64_t gap) {
    std::int64_t size = 1;
    for (const std::int64_t dim : order) {
      strides_[static_cast<std::size_t>(dim)] = size;
      size *= shape_[static_cast<std::size_t>(dim)] + std::exchange(gap, 0);
    }
    return size;
  }

  std::int64_t offset_of(std::size_t element) const {
    std::int64_t offset = 0, rest = static_cast<std::int64_t>(element);
    for (std::size_t dim = shape_.size(); dim-- > 0; rest /= shape_[dim]) {
      offset += rest % shape_[dim] * strides_[dim];
    }
    return offset;
  }

  Dims shape_, strides_;
  Buffer memory_;
};

Dims row_major(const Dims& shape) {
  Dims order(shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  return order;
}

/// Small multiples of 1/64, which every type holds, and whose sums are exact.
std::vector<double> draw_exact(std::mt19937& generator, std::int64_t count) {
  std::vector<double> values(static_cast<std::size_t>(count));
  for (double& value : values) value = static_cast<double>(generator() % 31) / 64 - 0.25;
  return values;
}

TEST(Layout, AnyStridesGiveTheBitsOfContiguousTensors) {
  const Dims shapes[] = {{3, 5},         {131, 300},   {37, 1030},        {1100, 35}, {2, 9, 17},
                         {41, 96, 3, 3}, {9, 3, 7, 7}, {5, 33, 2, 16, 7}, {45, 70, 2}};
  std::mt19937 generator(1);
  for (const Precision& precision : kPrecisions) {
    for (const Dims& shape : shapes) {
      SCOPED_TRACE(testing::Message() << precision.name << " " << &shape - shapes);
      Dims weight_order = row_major(shape), grad_order = weight_order;
      // Without 8-bit moments, random draws follow the weight's memory.
      if (precision.state == int8 || (precision.master && precision.state == none)) {
        std::ranges::shuffle(weight_order, generator);
      }
      std::ranges::shuffle(grad_order, generator);
      if (shape.size() == 2) std::ranges::sort(grad_order);
      if (shape.back() == 2) grad_order = {2, 0, 1};  // As a transposed complex matrix has.
      Permuted weight(precision.weight, shape, weight_order, generator() % 2 == 0 ? 0 : 3),
          grad(precision.grad, shape, grad_order, (&shape - shapes) % 2),
          plain_weight(precision.weight, shape, row_major(shape)),
          plain_grad(precision.grad, shape, row_major(shape));
      const std::vector<double> start = draw_exact(generator, weight.view().size()),
                                slope = draw_exact(generator, weight.view().size());
      const auto train = [&](Permuted& own, Permuted& own_grad, int threads) {
        own.assign(start);
        own_grad.assign(slope);
        Group group = group_of(rules::AdamW{.lr = 0.02}, precision);
        group.ema_decay = 0.5;
        Optimizer optimizer(group, {.max_grad_norm = 1.0});
        optimizer.add(own.view(), own_grad.view());
        for (int step = 0; step < 2; ++step) optimizer.step({.threads = threads});
        const std::vector<double> trained = own.values();
        optimizer.swap_in_average();
        const std::vector<double> averaged = own.values();
        optimizer.swap_back();
        return std::array{trained, averaged, own.values()};
      };
      EXPECT_TRUE(train(weight, grad, 2) == train(plain_weight, plain_grad, 1));
    }
  }
}

TEST(Layout, LongRowsWithGapsGiveTheBitsOfContiguousOnes) {
  std::mt19937 generator(3);
  for (const Precision& precision : kPrecisions) {
    for (const Dims& shape : {Dims{150, 256}, Dims{35, 1101}, Dims{5, 8230}}) {
      const std::vector<double> start = draw_exact(generator, shape[0] * shape[1]),
                                slope = draw_exact(generator, shape[0] * shape[1]);
      const auto train = [&](std::int64_t gap, std::int64_t grad_gap) {
        Permuted weight(precision.weight, shape, {1, 0}, gap),
            grad(precision.grad, shape, {1, 0}, grad_gap);
        weight.assign(start);
        grad.assign(slope);
        Optimizer optimizer(group_of(rules::AdamW{.lr = 0.02}, precision));
        optimizer.add(weight.view(), grad.view());
        for (int step = 0; step < 2; ++step) optimizer.step({.threads = 2});
        return weight.values();
      };
      const std::vector<double> expected = train(0, 0);
      EXPECT_TRUE(train(3, 0) == expected && train(0, 5) == expected && train(3, 5) == expected)
          << precision.name << " " << shape[1];
    }
  }
}

TEST(Layout, ChannelsLastIsCopiedInRowMajorOrderOnEveryInstructionSet) {
  const auto check = [&]<class T>(T, std::int64_t positions, std::int64_t channels) {
    const plan::Walk walk{{positions, channels}, {channels, 1}, {3, positions * channels}};
    const std::int64_t size = 3 * positions * channels, begin = 1, end = size - 2;
    std::vector<T> tensor(static_cast<std::size_t>(size)), buffer = tensor, back = tensor;
    std::iota(tensor.begin(), tensor.end(), T{1});
    const auto bytes = [](std::vector<T>& x) { return reinterpret_cast<std::byte*>(x.data()); };
    cpu::Strided{bytes(tensor), &walk, sizeof(T)}.gather(begin, end, bytes(buffer));
    cpu::Strided{bytes(back), &walk, sizeof(T)}.scatter(begin, end, bytes(buffer));
    for (std::int64_t i = 0; i < size; ++i) {
      const std::int64_t own = i % (positions * channels);
      const auto at =
          static_cast<std::size_t>(i - own + own % positions * channels + own / positions);
      const bool is_copied = i >= begin && i < end;
      ASSERT_TRUE(back[at] == (is_copied ? tensor[at] : 0) &&
                  (!is_copied || buffer[static_cast<std::size_t>(i - begin)] == tensor[at]))
          << sizeof(T) << " bytes, " << positions << " by " << channels;
    }
  };
  for_each_isa([&] {
    for (const std::int64_t positions : {2, 3, 4, 5, 7, 9, 25}) {
      for (const std::int64_t channels : {3, 6, 32, 45}) {
        std::apply([&](auto... type) { (check(type, positions, channels), ...); },
                   std::tuple<std::uint8_t, std::uint16_t, std::uint32_t, std::uint64_t>());
      }
    }
  });
}

/// The weight after two steps with a sparse gradient, or with the dense one that it stands for.
std::vector<double> train_rows(const Group& group, const Precision& precision, const Dims& shape,
                               bool is_sparse, std::int64_t gap) {
  std::mt19937 generator(2);
  const std::int64_t count = shape[0] / 2, width = shape[1];
  Permuted weight(precision.weight, shape, {1, 0}, gap), dense(precision.grad, shape, {1, 0}),
      values(precision.grad, {count, width}, {1, 0}, gap);
  weight.assign(draw_exact(generator, weight.view().size()));
  Dims rows(static_cast<std::size_t>(count));
  Optimizer optimizer(group);
  optimizer.add(weight.view(),
                is_sparse ? Gradient(RowSparse{rows, values.view()}) : Gradient(dense.view()));
  for (int step = 0; step < 2; ++step) {
    const std::vector<double> drawn = draw_exact(generator, count * width);
    std::vector<double> sums(static_cast<std::size_t>(weight.view().size()));
    auto value = drawn.begin();
    for (std::int64_t& row : rows) {
      row = static_cast<std::int64_t>(generator()) % shape[0];
      for (double& sum : std::span(sums.begin() + row * width, sums.begin() + (row + 1) * width)) {
        sum += *value++;
      }
    }
    values.assign(drawn);
    dense.assign(sums);
    optimizer.step({.threads = 2});
  }
  return weight.values();
}

TEST(Layout, ASparseGradientGivesTheBitsOfTheDenseOne) {
  // Rows that share random draws, short ones, long ones that end within blocks, and whole blocks.
  const Dims shapes[] = {{2500, 5}, {2500, 6}, {120, 700}, {40, 1101}, {130, 256}};
  const Rule some[] = {rules::SGD{.lr = 0.1}, rules::SGD{.lr = 0.1, .weight_decay = 0.1},
                       rules::Adagrad{.lr = 0.1}, rules::Adam{.lr = 0.1}};
  for (const Precision& precision : kPrecisions) {
    for (const Rule& rule : some) {
      for (const Dims& shape : shapes) {
        SCOPED_TRACE(testing::Message()
                     << precision.name << " " << &rule - some << " " << shape[1]);
        const Group group = group_of(rule, precision), lazy = group_of(rule, precision, true);
        const std::vector<double> expected = train_rows(group, precision, shape, false, 0);
        EXPECT_TRUE(train_rows(group, precision, shape, true, (&rule - some) / 3) == expected);
        // With gaps, a lazy update takes each row by itself.
        EXPECT_TRUE(train_rows(lazy, precision, shape, true, 0) ==
                    train_rows(lazy, precision, shape, true, 1));
      }
    }
  }
}

// Row 7 has half of the entries, and so fills the shares of several threads.
TEST(Layout, ThreadsSumEachSparseRowOnce) {
  constexpr std::int64_t kHeight = 3000, kWidth = 6, kCount = 20000;
  std::mt19937 generator(4);
  Dims rows(kCount);
  std::vector<double> expected(kHeight * kWidth);
  for (std::int64_t& row : rows) {
    row = generator() % 2 ? 7 : static_cast<std::int64_t>(generator() % kHeight);
    for (double& value : std::span(expected.begin() + row * kWidth, kWidth)) --value;
  }
  for (const int threads : {1, 2, 7}) {
    Permuted weight(float32, {kHeight, kWidth}, {1, 0}), ones(float32, {kCount, kWidth}, {1, 0});
    weight.assign(std::vector<double>(kHeight * kWidth, 0));
    ones.assign(std::vector<double>(kCount * kWidth, 1));
    Optimizer optimizer(group_of(rules::SGD{.lr = 1}, kPrecisions[0]));
    optimizer.add(weight.view(), RowSparse{rows, ones.view()});
    optimizer.step({.threads = threads});
    EXPECT_TRUE(weight.values() == expected) << threads;
  }
}

TEST(Layout, ARuleThatRestsPassesOverAbsentRowsUntilItsSettingsChange) {
  // Any arithmetic would turn a signalling NaN into a quiet one.
  const float untouched = std::numeric_limits<float>::signaling_NaN();
  std::vector<float> weight{untouched, 1, 1}, values{1};
  std::vector<std::int32_t> rows{1};
  Optimizer optimizer(rules::SGD{.lr = 0.5});
  optimizer.add(weight, RowSparse{rows, values});
  optimizer.step();
  EXPECT_EQ(std::bit_cast<std::uint32_t>(weight[0]), std::bit_cast<std::uint32_t>(untouched));
  EXPECT_EQ(weight[1], 0.5);
  std::get<rules::SGD>(optimizer.group().rule).weight_decay = 1;
  optimizer.step();
  EXPECT_EQ(weight[2], 0.5);
}

}  // namespace
}  // namespace stepwell::test
