// The kernels of kernels.h on a real GPU.
#include <array>

#include "cuda/device.cuh"
#include "cuda/kernels.h"

namespace stepwell::cuda {

template <bool kWholeWarp>
struct DeviceCrew {
  __device__ int index() const { return threadIdx.x / kCrew; }

  template <class First, class Second>
  __device__ __forceinline__ void exchange(First first, Second second) const {
    const int member = threadIdx.x % kCrew;
    const unsigned lanes = kWholeWarp ? ~0u : ((1u << kCrew) - 1) << (threadIdx.x % 32 - member);
    auto state = first(member);
    if constexpr (decltype(state)::kHasPeaks) {
#pragma unroll
      for (format::Peaks& peaks : state.peaks) {
#pragma unroll
        for (int distance = 1; distance < kCrew; distance *= 2) {
          const std::uint32_t both =
              __shfl_xor_sync(lanes, peaks.top << 16 | peaks.second, distance);
          peaks.add({both >> 16, both & 0xffffu});
        }
      }
      __syncwarp(lanes);  // All have read the old scale before one writes the new.
    }
    second(member, state);
    if constexpr (!kWholeWarp) __syncwarp(lanes);  // The next exchange may read it again.
  }

  template <class First, class GivesUp, class Second>
  __device__ __forceinline__ bool try_exchange(First first, GivesUp gives_up, Second second) const {
    const int member = threadIdx.x % kCrew;
    auto state = first(member);
    if constexpr (decltype(state)::kHasPeaks) {
#pragma unroll
      for (format::Peaks& peaks : state.peaks) {
#pragma unroll
        for (int distance = 1; distance < kCrew; distance *= 2) {
          peaks.top = max(peaks.top, __shfl_xor_sync(~0u, peaks.top, distance));
        }
      }
    }
    if (__any_sync(~0u, gives_up(state))) return false;
    __syncwarp();  // All have read the old scale before one writes the new.
    second(member, state);
    return true;
  }
};

struct DeviceBlock {
  __device__ std::int64_t index() const { return blockIdx.x; }

  template <class Work>
  __device__ __forceinline__ void threads(Work work) const {
    work(static_cast<int>(threadIdx.x));
    __syncthreads();
  }

  template <bool kWholeWarp, class Work>
  __device__ __forceinline__ void crews(Work work) const {
    DeviceCrew<kWholeWarp> crew;
    work(crew);
  }

  __device__ __forceinline__ void add(std::uint64_t* total, std::uint32_t sum) const {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    if (threadIdx.x % 32 == 0) atomicAdd(reinterpret_cast<std::uint32_t*>(total), sum);
  }
};

/// Without a number of blocks to aim for, ptxas spills registers to fit one more.
template <class Kernel>
constexpr int kResidentBlocks = std::is_same_v<Kernel, Update<GeneralShape<float>>> ? 1 : 2;

/// Long arithmetic between its loads needs more blocks to overlap them. Three moments would spill.
template <class Rule, class Weight, class Grad>
constexpr int
    kResidentBlocks<Update<FusedShape<Rule, format::Fused<Weight, Grad, format::Block8<false>>>>> =
        Rule::kState.size() < 3 ? 3 : 2;

template <class Kernel>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Kernel>) kernel(const Launch launch) {
  __shared__ typename Kernel::Shared shared;
  DeviceBlock block;
  Kernel::run(launch, shared, block);
}

void launch_kernel(Queue queue, std::size_t id, const Launch& launch) {
  static const auto kFunctions = [] {
    std::array<const void*, kKernels> functions{};
    for_each_kernel([&]<class Kernel>(std::size_t at) {
      functions[at] = reinterpret_cast<const void*>(&kernel<Kernel>);
    });
    return functions;
  }();
  void* arguments[] = {const_cast<Launch*>(&launch)};
  check(cudaLaunchKernel(kFunctions[id], dim3(static_cast<unsigned>(launch.blocks)), dim3(kThreads),
                         arguments, 0, stream_of(queue)),
        "launching a kernel");
}

}  // namespace stepwell::cuda
