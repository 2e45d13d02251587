#include <bit>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "cpu/array.h"
#include "cpu/isa.h"
#include "formats/random.h"
#include "support.h"

namespace stepwell::test {
namespace {

using namespace format;

/// Numbers in a format, coded by the loops of the instruction set in use.
template <class Format>
struct Coded {
  explicit Coded(std::size_t size) : main(size), extra(size) {}

  explicit Coded(std::vector<float> values, std::uint32_t key = 0, int operand = kWeight)
      : Coded(values.size()) {
    cpu::kernels().encode[kId<Format>](bytes(values), std::ssize(values), stream(), {key, 0},
                                       operand, nullptr);
  }

  std::vector<float> decoded() {
    std::vector<float> values(main.size());
    cpu::kernels().decode[kId<Format>](stream(), std::ssize(values), bytes(values));
    return values;
  }

  static std::byte* bytes(auto& vector) { return reinterpret_cast<std::byte*>(vector.data()); }
  cpu::Stream stream() { return {bytes(main), bytes(extra)}; }

  using Extra = typename Format::Extra;
  std::vector<typename Format::Stored> main;
  std::vector<std::conditional_t<std::is_void_v<Extra>, std::uint32_t, Extra>> extra;
};

bool same(double a, double b) {
  return (a == b && std::signbit(a) == std::signbit(b)) || (std::isnan(a) && std::isnan(b));
}

/// Each 16-bit value, the tie after it, the floats next to both, and the extremes of float.
std::vector<float> hard_cases(const HalfOracle& oracle) {
  std::vector<float> cases{FLT_MAX,
                           -FLT_MAX,
                           FLT_TRUE_MIN,
                           std::bit_cast<float>(0x7fffffffu),
                           std::bit_cast<float>(0xffffffffu),
                           std::bit_cast<float>(0x7f800001u)};
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const double value = oracle.value(static_cast<std::uint16_t>(bits));
    const double gap = std::isfinite(value) ? std::copysign(oracle.spacing(value), value) : 0;
    for (const float x : {static_cast<float>(value), static_cast<float>(value + gap / 2)}) {
      cases.insert(cases.end(), {x, std::nextafter(x, -INFINITY), std::nextafter(x, INFINITY)});
    }
  }
  cases.resize(static_cast<std::size_t>(cpu::round_up(std::ssize(cases))));
  return cases;
}

template <class Half>
class HalfFormat : public testing::Test {
 protected:
  static constexpr HalfOracle kOracle = std::is_same_v<Half, Bf16> ? kBf16 : kFp16;
};
using Halves = testing::Types<Bf16, Fp16>;
TYPED_TEST_SUITE(HalfFormat, Halves, );

TYPED_TEST(HalfFormat, WidensEveryPattern) {
  for_each_isa([&] {
    Coded<Nearest<TypeParam>> coded(1 << 16);
    std::iota(coded.main.begin(), coded.main.end(), 0);
    const std::vector<float> values = coded.decoded();
    for (const std::uint16_t bits : coded.main) {
      ASSERT_TRUE(same(values[bits], this->kOracle.value(bits))) << bits;
      ASSERT_TRUE(same(values[bits], TypeParam::widen(std::uint32_t{bits}))) << bits;
    }
  });
}

TYPED_TEST(HalfFormat, RoundsToNearestEven) {
  const HalfOracle& oracle = this->kOracle;
  const std::vector<float> cases = hard_cases(oracle);
  for_each_isa([&] {
    const Coded<Nearest<TypeParam>> coded(cases);
    for (std::size_t i = 0; i < cases.size(); ++i) {
      const double expected = oracle.value(oracle.nearest(cases[i]));
      const auto scalar = static_cast<std::uint16_t>(TypeParam::nearest(cases[i]));
      ASSERT_TRUE(same(oracle.value(coded.main[i]), expected)) << cases[i];
      ASSERT_TRUE(same(oracle.value(scalar), expected)) << cases[i];
    }
  });
}

TYPED_TEST(HalfFormat, RoundsStochasticallyToANeighbour) {
  const HalfOracle& oracle = this->kOracle;
  const std::vector<float> cases = hard_cases(oracle);
  for_each_isa([&] {
    const std::vector<float> found = Coded<Stochastic<TypeParam>>(cases, 11).decoded();
    for (std::size_t i = 0; i < cases.size(); ++i) {
      const double x = cases[i], gap = std::isfinite(x) ? oracle.spacing(x) : 1;
      const auto is = [&](double y) { return same(found[i], oracle.value(oracle.nearest(y))); };
      ASSERT_TRUE(is(std::floor(x / gap) * gap) || is(std::ceil(x / gap) * gap)) << x;
    }
  });
}

TYPED_TEST(HalfFormat, RoundsStochasticallyWithoutBias) {
  const HalfOracle& oracle = this->kOracle;
  for (const double base : {1.0, -300.0, oracle.value(5), 0.0}) {
    for (const double share : {1.0 / 256, 0.25, 0.875}) {
      const double gap = oracle.spacing(base);
      const auto x = static_cast<float>(base + share * gap);
      // Over the elements of one step, and over the steps of one element.
      const std::vector<float> across =
          Coded<Stochastic<TypeParam>>(std::vector(1 << 16, x)).decoded();
      double along = 0;
      for (std::uint64_t step = 0; step < 1 << 16; ++step) {
        const std::uint32_t noise = element_noise(draw_key(0, 0, step), 9, 0u);
        along += TypeParam::widen(TypeParam::stochastic(x, draw(noise, 1)));
      }
      const double sigma = gap * std::sqrt(share * (1 - share)) / 256;
      EXPECT_NEAR(std::accumulate(across.begin(), across.end(), 0.0) / (1 << 16), x, 4 * sigma);
      EXPECT_NEAR(along / (1 << 16), x, 4 * sigma);
    }
  }
}

TEST(Draws, OfNeighbouringElementsAndBuffersAreUncorrelated) {
  const auto uniform = [](std::uint64_t step, std::int64_t element, int buffer) {
    return draw(element_noise(draw_key(1, 2, step), element, 0u), buffer) * 0x1p-32 - 0.5;
  };
  for (const int distance : {0, 1, 2, 16, 89, 768}) {
    for (const int buffer : {1, 2, 3}) {
      if (distance == 0 && buffer == 1) continue;
      double product = 0;
      for (std::uint64_t step = 0; step < 40000; ++step) {
        product += uniform(step, 5, 1) * uniform(step, 5 + distance, buffer);
      }
      EXPECT_NEAR(12 * product / 40000, 0, 0.02) << distance << " " << buffer;
    }
  }
}

/// The rounding errors of a few blocks in which every element is the same share of the way from 1
/// to the next value of the format. They are in units of their standard deviation.
template <class Format>
std::vector<float> rounding_errors(double share, std::uint64_t step, int operand,
                                   std::size_t size = kBlock) {
  const double gap = std::ldexp(1.0, int{Format::kDroppedBits} - 23);
  const auto x = static_cast<float>(1 + share * gap);
  std::vector<float> errors =
      Coded<Format>(std::vector(size, x), draw_key(3, 4, step), operand).decoded();
  for (float& e : errors) e = static_cast<float>((e - x) / gap / std::sqrt(share * (1 - share)));
  return errors;
}

template <class Format>
class Rounding : public testing::Test {};
using RandomizedFormats =
    testing::Types<Stochastic<Bf16>, Stochastic<Fp16>, Block8<false>, Block8<true>>;
TYPED_TEST_SUITE(Rounding, RandomizedFormats, );

TYPED_TEST(Rounding, HasNoBiasInAnyElementOverTheSteps) {
  constexpr int kSteps = 10000;
  for (const double share : {1.0 / 256, 0.25, 0.875}) {
    std::vector<double> sums(kBlock);
    for (int step = 0; step < kSteps; ++step) {
      const std::vector<float> errors = rounding_errors<TypeParam>(share, step, kFirstMoment);
      for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += errors[i];
    }
    for (const double sum : sums) EXPECT_NEAR(sum / std::sqrt(kSteps), 0, 4.5) << share;
  }
}

TYPED_TEST(Rounding, HasNoBiasOverTheEvenOrTheOddElementsOfOneStep) {
  constexpr std::size_t kPairs = 1 << 16;
  for (const double share : {1.0 / 256, 0.25, 0.875}) {
    const std::vector<float> errors = rounding_errors<TypeParam>(share, 1, kWeight, 2 * kPairs);
    double sums[2] = {};
    for (std::size_t i = 0; i < errors.size(); ++i) sums[i % 2] += errors[i];
    for (const double sum : sums) EXPECT_NEAR(sum / std::sqrt(kPairs), 0, 4.5) << share;
  }
}

TYPED_TEST(Rounding, IsUncorrelatedBetweenElementsAndBuffers) {
  constexpr int kSteps = 10000, kBuffers = 3;
  constexpr std::size_t kCount = kBuffers * kBlock;
  // Each buffer of the first pair, against every buffer of every element.
  constexpr std::size_t kFirsts[] = {0, 1, kBlock, kBlock + 1, 2 * kBlock, 2 * kBlock + 1};
  std::vector<double> products(kCount * kCount);
  for (int step = 0; step < kSteps; ++step) {
    std::vector<float> errors;
    for (int operand = kWeight; operand < kWeight + kBuffers; ++operand) {
      std::ranges::copy(rounding_errors<TypeParam>(0.375, step, operand),
                        std::back_inserter(errors));
    }
    for (const std::size_t i : kFirsts) {
      for (std::size_t j = 0; j < kCount; ++j) products[i * kCount + j] += errors[i] * errors[j];
    }
  }
  for (const std::size_t i : kFirsts) {
    for (std::size_t j = 0; j < kCount; ++j) {
      EXPECT_NEAR(products[i * kCount + j] / kSteps, i == j ? 1 : 0, 0.05) << i << " " << j;
    }
  }
}

/// Of all 2^20 values that a share of a draw can have, as many round up as the dropped bits say.
TEST(Block8, RoundsUpWithExactlyTheChanceOfItsRemainder) {
  using Format = Block8<false>;
  for (const std::uint32_t remainder : {0u, 1u, 0x12345u, 0xfffffu}) {
    const float x = std::bit_cast<float>(std::bit_cast<std::uint32_t>(-1.0f) + remainder);
    const std::uint32_t below = std::bit_cast<std::uint32_t>(1.0f) >> 20;
    std::uint32_t even_ups = 0, odd_ups = 0;
    for (std::uint32_t bits = 0; bits < 1 << 20; ++bits) {
      const auto goes_up = [&](std::uint32_t pair_draw, bool is_odd) {
        const std::uint32_t dithered = Format::dither(x, share_of_pair<Format>(pair_draw, is_odd));
        return Format::grid_point(dithered >> 16) - below;
      };
      even_ups += goes_up(bits, false);
      odd_ups += goes_up(bits << 12, true);
    }
    EXPECT_EQ(even_ups, remainder);
    EXPECT_EQ(odd_ups, remainder);
  }
}

TEST(SplitMaster, IsExactAndRoundsTiesAwayFromZero) {
  const std::vector<float> cases = hard_cases(kBf16);
  for_each_isa([&] {
    Coded<Split> coded(cases);
    const std::vector<float> joined = coded.decoded();
    for (std::size_t i = 0; i < cases.size(); ++i) {
      const double x = cases[i], weight = kBf16.value(coded.main[i]);
      ASSERT_TRUE(same(weight, kBf16.value(kBf16.nearest(x * (1 + 0x1p-40))))) << x;
      ASSERT_TRUE(same(joined[i], std::isfinite(weight) && weight != 0 ? x : weight)) << x;
    }
  });
}

TEST(SplitMaster, AStaleRemainderNeverChangesTheWeight) {
  for_each_isa([&] {
    for (const int remainder : {-32768, -1, 1, 32767}) {
      Coded<Split> written(1 << 16);
      std::iota(written.main.begin(), written.main.end(), 0);
      std::ranges::fill(written.extra, remainder);
      const Coded<Split> again(written.decoded());
      for (const std::uint16_t bits : written.main) {
        ASSERT_TRUE(same(kBf16.value(again.main[bits]), kBf16.value(bits))) << bits;
      }
    }
  });
}

TEST(Fp16Master, YieldsToAnOverwrittenWeight) {
  for_each_isa([&] {
    Coded<Tracked<Fp16>> coded(std::vector(kBlock, 1.0001f));
    coded.main[1] = kFp16.nearest(3);
    EXPECT_EQ(coded.decoded()[0], 1.0001f);
    EXPECT_EQ(coded.decoded()[1], 3);
  });
}

/// The stored format, by the table in docs/formats.md. Checkpoints depend on it.
template <bool kNonNegative>
void expect_every_code_to_be_as_documented(std::uint32_t top) {
  constexpr std::uint32_t kLevels = kNonNegative ? 255 : 127;
  Coded<Block8<kNonNegative>> coded(256);
  std::iota(coded.main.begin(), coded.main.end(), 0);
  std::ranges::fill(coded.extra, top << 20);
  std::vector<float> values = coded.decoded();
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    const std::uint32_t code = byte & kLevels, sign = byte > kLevels ? 1u << 31 : 0;
    const std::uint32_t magnitude = (std::max(top, kLevels) - kLevels + code) << 20;
    ASSERT_EQ(std::bit_cast<std::uint32_t>(values[byte]), code ? sign | magnitude : 0) << byte;
  }

  // Each block gets the largest value, and so the scale and the codes that it was decoded from.
  for (std::size_t i = 0; i < 256; i += kBlock) {
    values[i] = values[kLevels];
    coded.main[i] = coded.main[kLevels];
  }
  const Coded<Block8<kNonNegative>> again(values, 5);
  EXPECT_EQ(again.main, coded.main);
  EXPECT_EQ(again.extra[3], std::max(top, kLevels) << 20);
}

TEST(Block8, ReadsAndWritesEveryCodeAsDocumented) {
  for_each_isa([&] {
    for (const std::uint32_t top : {0u, 100u, 200u, 256u, 0x3f9u, 0x7f7u}) {
      expect_every_code_to_be_as_documented<false>(top);
      expect_every_code_to_be_as_documented<true>(top);
    }
  });
}

TEST(Block8, KeepsThreeMantissaBitsAcrossItsWindow) {
  std::mt19937 generator(1);
  std::vector<float> values(100 * kBlock);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double octave = std::uniform_real_distribution<double>(0, 15)(generator);
    values[i] =
        std::ldexp(static_cast<float>(std::exp2(octave)), static_cast<int>(i) / 64 * 2 - 120);
    if (i % 3 == 0) values[i] = -values[i];
  }
  for_each_isa([&] {
    const std::vector<float> found = Coded<Block8<false>>(values).decoded();
    for (std::size_t i = 0; i < values.size(); ++i) {
      ASSERT_LT(std::abs(found[i] - values[i]), std::ldexp(1.0, std::ilogb(values[i]) - 3)) << i;
    }
    EXPECT_EQ(Coded<Block8<false>>(found, 99).decoded(), found);
  });
}

TEST(Block8, NeverTurnsASecondMomentIntoZero) {
  std::vector<float> values(kBlock, FLT_MIN);
  values[0] = 0x1p100f;
  values[1] = 0;
  values[2] = 0x1p70f;
  for_each_isa([&] {
    const std::vector<float> found = Coded<Block8<true>>(values).decoded();
    EXPECT_THAT(std::span(found).first(4), testing::ElementsAre(0x1p100f, 0, 0x1p70f, 0x1.4p68f));
  });
}

TEST(Block8, KeepsInfinityAndNan) {
  for_each_isa([&] {
    for (const float special : {INFINITY, -INFINITY, NAN, std::bit_cast<float>(0x7fffffffu)}) {
      std::vector<float> values(kBlock, 1);
      values[9] = special;
      EXPECT_TRUE(same(Coded<Block8<false>>(values).decoded()[9], special));
    }
  });
}

/// Processors make different NaNs, and a block's other elements must not show which one it was.
TEST(Block8, StoresEveryNanAlike) {
  const auto with_nan = [](std::uint32_t bits) {
    std::vector<float> values(kBlock, 1);
    values[9] = std::bit_cast<float>(bits);
    const Coded<Block8<true>> coded(values);
    return std::pair(coded.main, coded.extra);
  };
  for_each_isa([&] {
    for (const std::uint32_t nan : {0xffc00000u, 0x7fffffffu, 0xffffffffu, 0x7f800001u}) {
      EXPECT_EQ(with_nan(nan), with_nan(0x7fc00000u)) << nan;
    }
  });
}

}  // namespace
}  // namespace stepwell::test
