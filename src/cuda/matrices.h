// Queues Muon's operations on matrices on a GPU. They are those of cpu/matrices.h.
#pragma once

#include "cuda/runtime.h"
#include "plan/matrices.h"

namespace stepwell::cuda {

void normalize(Queue queue, const plan::Matrices& from, std::byte* to, double floor);

void add_to_diagonals(Queue queue, const plan::Matrices& matrices, double amount);

}  // namespace stepwell::cuda
