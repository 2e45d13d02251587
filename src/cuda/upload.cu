// Sends bytes to a GPU as the arguments of a kernel.
#include <algorithm>
#include <cstring>

#include "cuda/device.cuh"

namespace stepwell::cuda {
namespace {

/// Bytes that travel as a kernel's argument. CUDA copies those at the launch, and a graph keeps its
/// copy, so there is no pinned buffer to guard. The limit is 32,764 bytes.
template <unsigned kVectors>
struct ArgumentBytes {
  uint4 vectors[kVectors];
};

template <unsigned kVectors>
__global__ void unpack(const __grid_constant__ ArgumentBytes<kVectors> argument, uint4* to,
                       unsigned count) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) to[i] = argument.vectors[i];
}

/// Sends as much as fits, and returns how many bytes that was.
template <unsigned kVectors>
std::size_t send(Queue queue, std::byte* to, const std::byte* from, std::size_t bytes) {
  constexpr unsigned kWarp = 32;  // Arguments are read one address at a time, so spread them wide.
  ArgumentBytes<kVectors> argument;
  bytes = std::min(bytes, sizeof argument);
  std::memcpy(&argument, from, bytes);
  auto count = static_cast<unsigned>(bytes / sizeof(uint4));
  void* arguments[] = {&argument, &to, &count};
  check(cudaLaunchKernel(reinterpret_cast<const void*>(&unpack<kVectors>),
                         dim3((count + kWarp - 1) / kWarp), dim3(kWarp), arguments, 0,
                         stream_of(queue)),
        "sending a step's descriptors");
  return bytes;
}

}  // namespace

void upload_as_arguments(Queue queue, std::byte* to, const std::byte* from, std::size_t bytes) {
  constexpr unsigned kSmall = 250, kLarge = 2040;
  for (std::size_t sent = 0; sent < bytes;) {
    const std::size_t left = bytes - sent;
    const auto send_some = left <= sizeof(ArgumentBytes<kSmall>) ? send<kSmall> : send<kLarge>;
    sent += send_some(queue, to + sent, from + sent, left);
  }
}

}  // namespace stepwell::cuda
