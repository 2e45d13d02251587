// What the files that nvcc compiles share.
#pragma once

#include <cuda_runtime.h>

#include "cuda/runtime.h"

namespace stepwell::cuda {

void check(cudaError_t result, const char* action);

inline cudaStream_t stream_of(Queue queue) { return static_cast<cudaStream_t>(queue.stream); }

// These run on the current device.
void upload_as_arguments(Queue queue, std::byte* to, const std::byte* from, std::size_t bytes);
void launch_kernel(Queue queue, std::size_t kernel, const Launch& launch);
void sort_rows_with_cub(Queue queue, const Sparse& sparse);

}  // namespace stepwell::cuda
