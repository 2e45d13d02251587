#include "gpu_fake_cuda.h"

#include <cuda.h>

#include <cstdlib>
#include <cstring>
#include <string_view>

#include "cuda/device.cuh"

namespace stepwell::test {
FakeCuda fake_cuda;
}

namespace {

using stepwell::test::fake_cuda;

char context_handles[8];

/// A thread without a context gets that of its device at the first call that needs one.
cudaError_t use_context() {
  if (fake_cuda.current_context < 0) fake_cuda.current_context = fake_cuda.selected_device;
  fake_cuda.contexts.insert(fake_cuda.current_context);
  return cudaSuccess;
}

/// For the calls that the reference calls "potentially unsafe" during a capture.
cudaError_t unsafe_call() {
  use_context();
  if (!fake_cuda.another_thread_captures || fake_cuda.mode != cudaStreamCaptureModeGlobal) {
    return cudaSuccess;
  }
  fake_cuda.capture_is_ruined = true;
  return cudaErrorStreamCaptureUnsupported;
}

cudaError_t allocate(void** memory, std::size_t bytes) {
  if (const cudaError_t result = unsafe_call()) return result;
  if (fake_cuda.result_of_allocating) return fake_cuda.result_of_allocating;
  *memory = std::malloc(bytes);
  fake_cuda.allocations.insert(*memory);
  return cudaSuccess;
}

cudaError_t release(void* memory) {
  if (const cudaError_t result = unsafe_call()) return result;
  if (fake_cuda.allocations.erase(memory) == 0) return cudaErrorInvalidValue;
  std::free(memory);
  return fake_cuda.result_of_freeing;
}

CUresult get_context(CUcontext* context) {
  const int device = fake_cuda.current_context;
  *context = device < 0 ? nullptr : reinterpret_cast<CUcontext>(context_handles + device);
  return CUDA_SUCCESS;
}

CUresult set_context(CUcontext context) {
  fake_cuda.current_context =
      context ? static_cast<int>(reinterpret_cast<char*>(context) - context_handles) : -1;
  return CUDA_SUCCESS;
}

CUresult primary_context_state(CUdevice device, unsigned*, int* active) {
  *active = fake_cuda.contexts.contains(device) ? 1 : 0;
  return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  const std::string_view name = symbol;
  *function = name == "cuCtxGetCurrent"   ? reinterpret_cast<void*>(get_context)
              : name == "cuCtxSetCurrent" ? reinterpret_cast<void*>(set_context)
              : name == "cuDevicePrimaryCtxGetState"
                  ? reinterpret_cast<void*>(primary_context_state)
                  : nullptr;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = fake_cuda.current_context < 0 ? fake_cuda.selected_device : fake_cuda.current_context;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  fake_cuda.current_context = fake_cuda.selected_device = device;
  return use_context();
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, fake_cuda.mode);
  return use_context();
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return use_context();
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "a fake error"; }

cudaError_t cudaMalloc(void** memory, std::size_t bytes) { return allocate(memory, bytes); }
cudaError_t cudaHostAlloc(void** memory, std::size_t bytes, unsigned) {
  return allocate(memory, bytes);
}
cudaError_t cudaMallocFromPoolAsync(void** memory, std::size_t bytes, cudaMemPool_t, cudaStream_t) {
  return allocate(memory, bytes);
}
cudaError_t cudaFree(void* memory) { return release(memory); }
cudaError_t cudaFreeAsync(void* memory, cudaStream_t) { return release(memory); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return allocate(reinterpret_cast<void**>(event), 1);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return release(event); }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return use_context(); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return use_context(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return unsafe_call(); }

cudaError_t cudaMemPoolCreate(cudaMemPool_t*, const cudaMemPoolProps*) { return unsafe_call(); }
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void* value) {
  fake_cuda.release_threshold = *static_cast<std::uint64_t*>(value);
  return unsafe_call();
}
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, std::size_t bytes) {
  fake_cuda.trimmed_to = bytes;
  return unsafe_call();
}

cudaError_t cudaMemset(void* to, int value, std::size_t bytes) {
  std::memset(to, value, bytes);
  return unsafe_call();
}
cudaError_t cudaMemcpy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind) {
  std::memcpy(to, from, bytes);
  return unsafe_call();
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind,
                            cudaStream_t) {
  std::memcpy(to, from, bytes);
  return use_context();
}
cudaError_t cudaStreamSynchronize(cudaStream_t) { return unsafe_call(); }
cudaError_t cudaDeviceSynchronize() { return unsafe_call(); }
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

// In the place of the files that have kernels.
namespace stepwell::cuda {
void upload_as_arguments(Queue, std::byte*, const std::byte*, std::size_t) { use_context(); }
void launch_kernel(Queue, std::size_t, const Launch&) {
  use_context();
  check(fake_cuda.result_of_launching, "launching a kernel");
}
void sort_rows_with_cub(Queue, const Sparse&) { use_context(); }
}  // namespace stepwell::cuda
