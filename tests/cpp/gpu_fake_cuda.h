// A CUDA runtime and driver that keep only the books: contexts, capture modes and allocations.
// They follow NVIDIA's reference, from CUDA 12 on, and let src/cuda/runtime.cu run without a GPU.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <set>

namespace stepwell::test {

struct FakeCuda {
  std::set<int> contexts;  // The devices whose primary context has been created.
  std::set<void*> allocations;
  bool another_thread_captures = false;  // In global mode.
  bool capture_is_ruined = false;
  cudaError_t result_of_allocating = cudaSuccess;
  cudaError_t result_of_freeing = cudaSuccess;
  cudaError_t result_of_launching = cudaSuccess;
  std::uint64_t release_threshold = 0;  // Of the latest pool.
  std::size_t trimmed_to = SIZE_MAX;

  // Of the calling thread.
  int selected_device = 0;
  int current_context = -1;  // The device that it is for, or -1 for none.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
};

extern FakeCuda fake_cuda;

}  // namespace stepwell::test
