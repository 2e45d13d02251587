// The fp32 values of many weights at once, out and in. Threads share the work by elements, as in a
// step. Nothing in this folder is public API.
#pragma once

#include <span>
#include <vector>

#include "stepwell/context.h"
#include "stepwell/tensor.h"

namespace stepwell::detail {

/// A weight of 16 or 32 bits, and a float32 tensor for its value. The rest is optional, and as in
/// a Parameter.
struct WeightValue {
  TensorView weight, value, master, master_checksum;
};

/// Writes each `value`. Returns, for each, whether its checksum shows that the weight has been
/// overwritten since its master was stored. That question waits for a GPU.
std::vector<bool> read_weights(std::span<const WeightValue> weights, const Context& context);

/// Writes each weight, with its checksum and its master, which one of 16 bits must have. It has
/// changed nothing if it throws.
void write_weights(std::span<const WeightValue> weights, const Context& context);

/// For each, whether an element of `value` may be beyond the largest number of a 16-bit weight.
/// It looks only at dense values on the CPU, and says true for the others.
std::vector<bool> may_overflow(std::span<const WeightValue> weights, const Context& context);

}  // namespace stepwell::detail
