#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "stepwell/stepwell.h"

namespace stepwell::test {

using Bytes = std::vector<std::byte>;

/// A 16-bit float format, worked out with libm in fp64: an oracle that shares no code with ours.
struct HalfOracle {
  int mantissa_bits;
  int bias;

  double value(std::uint16_t bits) const;
  double spacing(double x) const;
  std::uint16_t nearest(double x) const;
};

inline constexpr HalfOracle kBf16{7, 127};
inline constexpr HalfOracle kFp16{10, 15};

/// Zeros at an odd offset from a vector's alignment, between guard bytes that must not change.
class Buffer {
 public:
  Buffer(DType dtype, std::int64_t size);
  Buffer(Buffer&&) = default;
  ~Buffer();

  TensorView view() { return {memory_.data() + offset_, dtype_, size_}; }
  Bytes bytes() const;
  double get(std::int64_t index) const;
  void set(std::int64_t index, double value);
  void randomize(std::mt19937& generator, double deviation);

 private:
  DType dtype_;
  std::int64_t size_;
  std::size_t offset_;
  Bytes memory_;
};

Bytes bytes_of(const TensorView& tensor);
std::vector<Bytes> state_bytes(Optimizer& optimizer);

/// Runs `body` under each instruction set that this CPU has. If it lacks one that the library was
/// built for, a test that has not failed counts as skipped.
void for_each_isa(const std::function<void()>& body);

inline auto refuses(const std::string& words) {
  return testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr(words));
}

}  // namespace stepwell::test
