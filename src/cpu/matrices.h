// Muon's operations on matrices in host memory. Neither depends on the number of threads.
#pragma once

#include "plan/matrices.h"

namespace stepwell::cpu {

/// Writes each matrix, divided by the larger of its norm and `floor`, to `to`. That may be in
/// place.
void normalize(const plan::Matrices& from, std::byte* to, double floor, int threads);

void add_to_diagonals(const plan::Matrices& matrices, double amount);

}  // namespace stepwell::cpu
