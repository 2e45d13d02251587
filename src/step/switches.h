// The part of switches.cpp that is not public.
#pragma once

#include "base/describe.h"
#include "stepwell/context.h"

namespace stepwell::stepping {

/// Writes master_checksum() to one int64 on the weight's device, without waiting for a GPU.
void write_checksum(const base::Call& call, const TensorView& weight, const TensorView& master,
                    const TensorView& out, const Context& context);

/// Reads a tensor of one int64. It waits for a GPU.
std::int64_t read_integer(const base::Call& call, const TensorView& tensor, const Context& context);

}  // namespace stepwell::stepping
