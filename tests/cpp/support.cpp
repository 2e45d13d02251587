#include "support.h"

#include <algorithm>
#include <cmath>

#include "base/checks.h"
#include "cpu/isa.h"

namespace stepwell::test {
namespace {

constexpr std::byte kGuard{0xa5};
constexpr std::size_t kGuardBytes = 320;

std::size_t bytes_in(DType dtype, std::int64_t count) {
  return static_cast<std::size_t>(count * base::bytes_of(dtype));
}

const HalfOracle& oracle_for(DType dtype) { return dtype == DType::bfloat16 ? kBf16 : kFp16; }

}  // namespace

double HalfOracle::value(std::uint16_t bits) const {
  const int exponent = (bits & 0x7fff) >> mantissa_bits;
  const int fraction = bits & ((1 << mantissa_bits) - 1);
  double magnitude = std::ldexp(fraction + (exponent ? 1 << mantissa_bits : 0),
                                std::max(exponent, 1) - bias - mantissa_bits);
  if (exponent == 2 * bias + 1) magnitude = fraction ? NAN : INFINITY;
  return bits & 0x8000 ? -magnitude : magnitude;
}

double HalfOracle::spacing(double x) const {
  return std::ldexp(1, std::max(x == 0 ? -bias : std::ilogb(x), 1 - bias) - mantissa_bits);
}

std::uint16_t HalfOracle::nearest(double x) const {
  const int infinity = (2 * bias + 1) << mantissa_bits;
  int bits = std::isnan(x) ? infinity + 1 : infinity;
  if (std::isfinite(x)) {
    const int binade = std::ilogb(spacing(x)) + mantissa_bits + bias - 1;
    const auto units = static_cast<int>(std::nearbyint(std::abs(x) / spacing(x)));
    bits = std::min((binade << mantissa_bits) + units, infinity);
  }
  return static_cast<std::uint16_t>(bits | (std::signbit(x) ? 0x8000 : 0));
}

Buffer::Buffer(DType dtype, std::int64_t size)
    : dtype_(dtype),
      size_(size),
      offset_(kGuardBytes + bytes_in(dtype, size % 7)),
      memory_(offset_ + bytes_in(dtype, size) + kGuardBytes, kGuard) {
  std::fill_n(memory_.data() + offset_, bytes_in(dtype, size), std::byte{0});
}

Buffer::~Buffer() {
  if (memory_.empty()) return;
  const auto intact = [](std::span<const std::byte> guard) {
    return std::ranges::all_of(guard, [](std::byte b) { return b == kGuard; });
  };
  EXPECT_TRUE(intact(std::span(memory_).first(offset_))) << "write before a tensor of " << size_;
  EXPECT_TRUE(intact(std::span(memory_).last(kGuardBytes))) << "write after a tensor of " << size_;
}

Bytes Buffer::bytes() const {
  return {memory_.data() + offset_, memory_.data() + offset_ + bytes_in(dtype_, size_)};
}

double Buffer::get(std::int64_t index) const {
  const std::byte* at = memory_.data() + offset_ + bytes_in(dtype_, index);
  if (dtype_ == DType::float32) return base::read_as<float>(at);
  if (dtype_ == DType::float64) return base::read_as<double>(at);
  return oracle_for(dtype_).value(base::read_as<std::uint16_t>(at));
}

void Buffer::set(std::int64_t index, double value) {
  std::byte* at = memory_.data() + offset_ + bytes_in(dtype_, index);
  if (dtype_ == DType::float32) {
    base::write_as(at, static_cast<float>(value));
  } else if (dtype_ == DType::float64) {
    base::write_as(at, value);
  } else {
    base::write_as(at, oracle_for(dtype_).nearest(value));
  }
}

void Buffer::randomize(std::mt19937& generator, double deviation) {
  std::normal_distribution<double> normal;
  for (std::int64_t i = 0; i < size_; ++i) set(i, deviation * normal(generator));
}

Bytes bytes_of(const TensorView& tensor) {
  const auto* data = static_cast<const std::byte*>(tensor.data());
  return {data, data + bytes_in(tensor.dtype(), tensor.size())};
}

std::vector<Bytes> state_bytes(Optimizer& optimizer) {
  std::vector<Bytes> all;
  for (const NamedTensor& entry : optimizer.state()) all.push_back(bytes_of(entry.tensor));
  return all;
}

void for_each_isa(const std::function<void()>& body) {
  for (const cpu::Isa isa : {cpu::Isa::baseline, cpu::Isa::avx2, cpu::Isa::avx512}) {
    if (isa > cpu::best_supported_isa()) {
#ifdef __x86_64__
      GTEST_SKIP() << "it has run only up to " << instruction_set() << ", this CPU's best";
#else
      return;
#endif
    }
    cpu::force_isa(isa);
    SCOPED_TRACE(instruction_set());
    body();
  }
}

}  // namespace stepwell::test
