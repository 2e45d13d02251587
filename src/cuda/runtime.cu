// The Runtime of runtime.h, on the real CUDA. It is plain C++, which the tests link to a fake CUDA.
#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <string>

#include "cuda/guards.cuh"
#include "cuda/mailbox.h"
#include "stepwell/error.h"

namespace stepwell::cuda {

void check(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // Or the next call of CUB's would report it again.
  const std::string cause = std::string(": ") + cudaGetErrorString(result);
  switch (result) {
    case cudaErrorInsufficientDriver:
    case cudaErrorNoDevice:
    case cudaErrorStubLibrary:
      throw Error("a tensor is on a GPU, but there is no GPU with an NVIDIA driver for CUDA " +
                  std::to_string(CUDART_VERSION / 1000) + cause);
    case cudaErrorMemoryAllocation:
      // PyTorch's first sentence, by which Accelerate and Lightning know to try a smaller batch.
      throw Error(std::string("CUDA out of memory. Stepwell was ") + action +
                  ", and cannot use what PyTorch has cached; torch.cuda.empty_cache() frees that");
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
    case cudaErrorUnsupportedPtxVersion:
    case cudaErrorJitCompilerNotFound:
    case cudaErrorJitCompilationDisabled:
      throw Error(
          "this build of Stepwell has no code that this GPU and its driver can run; build it again "
          "on this machine, with CUDAARCHS=native in the environment" +
          cause);
    default: throw Error(std::string("CUDA failed while ") + action + cause);
  }
}

namespace {

/// The size down to which the pool gives unused memory back. Most steps need less, and so map none.
constexpr std::uint64_t kKeptBytes = std::uint64_t{32} << 20;

class CudaRuntime final : public Runtime {
 public:
  std::byte* allocate(Queue queue, std::size_t bytes) override {
    throw_failure_to_free();
    const BesideCapture allowed(queue.device);
    void* memory = nullptr;
    check(cudaMallocFromPoolAsync(&memory, bytes, pool(queue.device), stream_of(queue)),
          "allocating a step's scratch memory");
    return static_cast<std::byte*>(memory);
  }

  void release(Queue queue, std::byte* memory) noexcept override {
    free_with(queue.device, [&] { return cudaFreeAsync(memory, stream_of(queue)); });
  }

  void upload(Queue queue, std::byte* to, const std::byte* from, std::size_t bytes) override {
    const OnDevice current(queue.device);
    upload_as_arguments(queue, to, from, bytes);
  }

  void launch(Queue queue, std::size_t kernel, const Launch& launch) override {
    const OnDevice current(queue.device);
    launch_kernel(queue, kernel, launch);
  }

  void sort_rows(Queue queue, const Sparse& sparse) override {
    const OnDevice current(queue.device);
    sort_rows_with_cub(queue, sparse);
  }

  Event* new_event(int device) override {
    const BesideCapture allowed(device);
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    return reinterpret_cast<Event*>(event);
  }

  void record(Queue queue, Event* event) noexcept override {
    free_with(queue.device, [&] { return cudaEventRecord(handle_of(event), stream_of(queue)); });
  }

  void wait_for(Queue queue, Event* event) override {
    const OnDevice current(queue.device);
    check(cudaStreamWaitEvent(stream_of(queue), handle_of(event), 0), "ordering two steps");
  }

  bool capturing(Queue queue) override {
    const OnDevice current(queue.device);
    cudaStreamCaptureStatus status{};
    check(cudaStreamIsCapturing(stream_of(queue), &status), "asking a stream about capture");
    return status != cudaStreamCaptureStatusNone;
  }

  Mailbox* new_mailbox(int device) override {
    const BesideCapture allowed(device);
    void* memory = nullptr;
    check(cudaHostAlloc(&memory, sizeof(Mailbox), cudaHostAllocPortable | cudaHostAllocMapped),
          "allocating pinned memory");
    return new (memory) Mailbox{};
  }

  void download(Queue queue, void* to, const void* from, std::size_t bytes) override {
    const BesideCapture allowed(queue.device);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream_of(queue)),
          "copying to the host");
    check(cudaStreamSynchronize(stream_of(queue)), "waiting for a stream");
  }

  void copy_in(Queue queue, void* to, const void* from, std::size_t bytes) override {
    const BesideCapture allowed(queue.device);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream_of(queue)),
          "copying to the device");
    check(cudaStreamSynchronize(stream_of(queue)), "waiting for a stream");
  }

  void synchronize(int device) override {
    const OnDevice current(device);
    check(cudaDeviceSynchronize(), "waiting for the device");
  }

  std::byte* keep(int device, std::size_t bytes, const std::byte* initial) override {
    throw_failure_to_free();
    const BesideCapture allowed(device);
    void* memory = nullptr;
    check(cudaMalloc(&memory, std::max<std::size_t>(bytes, 1)), "allocating an optimizer's state");
    cudaError_t result = initial ? cudaMemcpy(memory, initial, bytes, cudaMemcpyHostToDevice)
                                 : cudaMemset(memory, 0, bytes);
    if (result == cudaSuccess) result = cudaStreamSynchronize(nullptr);
    if (result != cudaSuccess) cudaFree(memory);
    check(result, "filling an optimizer's state");
    return static_cast<std::byte*>(memory);
  }

  void drop(int device, std::byte* memory) noexcept override {
    free_with(device, [&] { return cudaFree(memory); });
  }

  void release_after(int device, Event* event, std::byte* memory) noexcept override {
    free_with(device, [&] {
      // cudaFree() does not wait for the users of memory that is from a pool.
      const cudaError_t waited = cudaEventSynchronize(handle_of(event));
      cudaEventDestroy(handle_of(event));
      if (waited != cudaSuccess || !memory) return waited;
      const cudaError_t freed = cudaFree(memory);
      return freed == cudaSuccess ? cudaMemPoolTrimTo(pool(device), kKeptBytes) : freed;
    });
  }

 private:
  static cudaEvent_t handle_of(Event* event) { return reinterpret_cast<cudaEvent_t>(event); }

  /// Freeing happens in destructors, so its failure is kept for the next allocation to throw.
  template <class Free>
  void free_with(int device, Free free) noexcept {
    cudaError_t result = cudaSuccess;
    try {
      const BesideCapture allowed(device);
      result = free();
    } catch (const Error&) {  // The device is out of reach, which the next call finds by itself.
    }
    if (result == cudaSuccess) return;
    cudaGetLastError();
    // The memory of a ruined capture goes with it, and whoever ends the capture is told.
    if (result != cudaErrorStreamCaptureInvalidated) failure_to_free_ = result;
  }

  void throw_failure_to_free() {
    check(failure_to_free_.exchange(cudaSuccess), "freeing the memory of an earlier call");
  }

  /// The default pool gives its memory back at every synchronisation, which would be every step.
  /// Ours then gives back only what is unused and lies beyond kKeptBytes.
  cudaMemPool_t pool(int device) {
    const std::lock_guard lock(mutex_);
    cudaMemPool_t& found = pools_[device];
    if (!found) {
      cudaMemPoolProps properties{};
      properties.allocType = cudaMemAllocationTypePinned;
      properties.location.type = cudaMemLocationTypeDevice;
      properties.location.id = device;
      check(cudaMemPoolCreate(&found, &properties), "creating a memory pool");
      std::uint64_t kept = kKeptBytes;
      check(cudaMemPoolSetAttribute(found, cudaMemPoolAttrReleaseThreshold, &kept),
            "setting up a memory pool");
    }
    return found;
  }

  std::atomic<cudaError_t> failure_to_free_ = cudaSuccess;
  std::mutex mutex_;
  std::map<int, cudaMemPool_t> pools_;
};

}  // namespace

/// Never destroyed, as a static Optimizer may free its state after any static of ours has gone.
Runtime* built_runtime() {
  static Runtime* const kRuntime = new CudaRuntime;
  return kRuntime;
}

}  // namespace stepwell::cuda
