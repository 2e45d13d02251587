#include "cpu/isa.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>

#include "stepwell/context.h"
#include "stepwell/error.h"

namespace stepwell {
namespace cpu {
namespace {

constexpr std::array<std::string_view, 3> kNames{"baseline", "avx2", "avx512"};

Isa isa_allowed_by_environment() {
  const char* cap = std::getenv("STEPWELL_ISA");  // NOLINT(concurrency-mt-unsafe): read once
  if (!cap || *cap == '\0') return Isa::avx512;
  const auto* found = std::ranges::find(kNames, std::string_view(cap));
  if (found == kNames.end()) {
    throw InvalidArgument(std::string("STEPWELL_ISA must be baseline, avx2 or avx512, got '") +
                          cap + "'");
  }
  return static_cast<Isa>(found - kNames.begin());
}

Isa& current_isa() {
  static Isa isa = std::min(best_supported_isa(), isa_allowed_by_environment());
  return isa;
}

}  // namespace

Isa best_supported_isa() {
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every CPU with AVX2 has F16C too.
  if (!__builtin_cpu_supports("avx2")) return Isa::baseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Isa::avx512 : Isa::avx2;
#else
  return Isa::baseline;
#endif
}

void force_isa(Isa isa) { current_isa() = std::min(isa, best_supported_isa()); }

const Kernels& kernels() {
  [[maybe_unused]] const Isa isa = current_isa();
#ifdef __x86_64__
  if (isa == Isa::avx512) return avx512::kKernels;
  if (isa == Isa::avx2) return avx2::kKernels;
#endif
  return baseline::kKernels;
}

const AdafactorKernels& adafactor_kernels() {
  [[maybe_unused]] const Isa isa = current_isa();
#ifdef __x86_64__
  if (isa == Isa::avx512) return avx512::kAdafactorKernels;
  if (isa == Isa::avx2) return avx2::kAdafactorKernels;
#endif
  return baseline::kAdafactorKernels;
}

const RowKernels& row_kernels() {
  [[maybe_unused]] const Isa isa = current_isa();
#ifdef __x86_64__
  if (isa == Isa::avx512) return avx512::kRowKernels;
  if (isa == Isa::avx2) return avx2::kRowKernels;
#endif
  return baseline::kRowKernels;
}

PackedLoops packed_loops(DType dtype) {
  [[maybe_unused]] const Isa isa = current_isa();
#ifdef __x86_64__
  if (isa == Isa::avx512) return avx512::packed_loops(dtype);
  if (isa == Isa::avx2) return avx2::packed_loops(dtype);
#endif
  return baseline::packed_loops(dtype);
}

InterleaveLoops interleave_loops(std::int64_t bytes, std::int64_t rows) {
  [[maybe_unused]] const Isa isa = current_isa();
#ifdef __x86_64__
  if (isa == Isa::avx512) return avx512::interleave_loops(bytes, rows);
  if (isa == Isa::avx2) return avx2::interleave_loops(bytes, rows);
#endif
  return baseline::interleave_loops(bytes, rows);
}

}  // namespace cpu

std::string_view instruction_set() {
  return cpu::kNames[static_cast<std::size_t>(cpu::current_isa())];
}

}  // namespace stepwell
