// The loops of one instruction set that transpose a small, odd number of long rows. Under
// channels_last, those are the positions of a convolution's kernel.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stepwell::cpu {

/// Copies between rows that lie `stride` bytes apart, and `woven`, which has their columns end to
/// end. A row must have at least kMinInterleavedBytes.
using InterleaveLoop = void (*)(std::byte* rows, std::int64_t stride, std::int64_t columns,
                                std::byte* woven);

inline constexpr std::int64_t kMinInterleavedBytes = 64;

/// Both are null where there is no loop.
struct InterleaveLoops {
  InterleaveLoop weave = nullptr, unweave = nullptr;
};

// interleave_kernels.cpp is compiled once for each of these. `bytes` are those of an element.
namespace baseline {
InterleaveLoops interleave_loops(std::int64_t bytes, std::int64_t rows);
}
namespace avx2 {
InterleaveLoops interleave_loops(std::int64_t bytes, std::int64_t rows);
}
namespace avx512 {
InterleaveLoops interleave_loops(std::int64_t bytes, std::int64_t rows);
}

}  // namespace stepwell::cpu
