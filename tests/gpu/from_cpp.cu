// The C++ API on a real GPU, beside the CPU: steps on a stream, a skip, a checkpoint and a graph.
#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "stepwell/optimizer.h"

namespace {

using namespace stepwell;
using Bits = std::vector<std::uint16_t>;

constexpr std::int64_t kSize = 1'000'003;
constexpr std::size_t kBytes = kSize * sizeof(std::uint16_t);

void require(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error("failed: " + what);
}

void check(cudaError_t result) { require(result == cudaSuccess, cudaGetErrorString(result)); }

/// Of either sign, between 2^-7 and 2.
Bits random_bf16(std::mt19937& random) {
  Bits bits(kSize);
  for (std::uint16_t& x : bits) x = (random() & 0x83ff) | 0x3c00;
  return bits;
}

struct OnGpu {
  OnGpu() { check(cudaMalloc(&data, kBytes)); }
  OnGpu(const OnGpu&) = delete;
  ~OnGpu() { cudaFree(data); }

  void write(const Bits& bits, cudaStream_t stream) const {
    check(cudaMemcpyAsync(data, bits.data(), kBytes, cudaMemcpyHostToDevice, stream));
  }
  Bits read() const {
    Bits bits(kSize);
    check(cudaDeviceSynchronize());
    check(cudaMemcpy(bits.data(), data, kBytes, cudaMemcpyDeviceToHost));
    return bits;
  }
  TensorView view() const { return {data, DType::bfloat16, kSize, {DeviceType::cuda, 0}}; }

  std::uint16_t* data = nullptr;
};

Optimizer adamw(const TensorView& weight, const TensorView& grad) {
  Optimizer optimizer(Group{.rule = rules::AdamW{.lr = 0.01}, .state_dtype = DType::int8},
                      {.skip_nonfinite = true});
  optimizer.add("weight", weight, grad);
  return optimizer;
}

void run(const std::filesystem::path& folder) {
  std::mt19937 random(1);
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  const Context context{.stream = stream};

  Bits weight = random_bf16(random), grad(kSize);
  const OnGpu gpu_weight, gpu_grad;
  gpu_weight.write(weight, stream);
  Optimizer cpu =
      adamw({weight.data(), DType::bfloat16, kSize}, {grad.data(), DType::bfloat16, kSize});
  Optimizer gpu = adamw(gpu_weight.view(), gpu_grad.view());
  const auto step_the_cpu = [&](bool with_nan = false) {
    std::ranges::copy(random_bf16(random), grad.begin());
    if (with_nan) grad.back() = 0x7fc0;
    cpu.step();
    gpu_grad.write(grad, stream);
  };

  for (int step = 0; step < 4; ++step) {
    step_the_cpu(step == 2);
    gpu.step(context);
  }
  const StepStatus& status = gpu.fetch_status(context);
  require(status.skipped_steps == 1, "one step is skipped");
  require(std::abs(status.grad_norm / cpu.fetch_status().grad_norm - 1) < 1e-6, "the norm");
  require(gpu_weight.read() == weight, "the steps");

  std::filesystem::remove_all(folder);
  gpu.save(folder);
  gpu_weight.write(Bits(kSize), stream);
  gpu = adamw(gpu_weight.view(), gpu_grad.view());
  gpu.load(folder);
  step_the_cpu();
  gpu.step(context);
  require(gpu_weight.read() == weight, "a step after a load");

  cudaGraph_t graph = nullptr;
  cudaGraphExec_t instance = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  gpu.step(context);
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&instance, graph));
  for (int step = 0; step < 3; ++step) {
    step_the_cpu();
    check(cudaGraphLaunch(instance, stream));
  }
  require(gpu_weight.read() == weight, "the replays");
}

}  // namespace

int main(int, char** arguments) { run(std::string(arguments[0]) + ".checkpoint"); }
