// Chooses among the instruction sets that the loops were compiled for.
#pragma once

#include <cstdint>

#include "cpu/adafactor_kernels.h"
#include "cpu/interleave_kernels.h"
#include "cpu/kernels.h"
#include "cpu/packed_kernels.h"
#include "cpu/row_kernels.h"

namespace stepwell::cpu {

enum class Isa : std::uint8_t { baseline, avx2, avx512 };

Isa best_supported_isa();

/// Overrides STEPWELL_ISA, so that one test process can compare the sets.
void force_isa(Isa isa);

/// The loops in use. Throws if STEPWELL_ISA names no instruction set.
const Kernels& kernels();
const AdafactorKernels& adafactor_kernels();
const RowKernels& row_kernels();
PackedLoops packed_loops(DType dtype);
InterleaveLoops interleave_loops(std::int64_t bytes, std::int64_t rows);

}  // namespace stepwell::cpu
