// src/cuda/runtime.cu on a fake CUDA: what its calls leave behind for the rest of the program.
#include <gmock/gmock.h>

#include <cstdlib>

#include "cuda/descriptors.h"
#include "cuda/runtime.h"
#include "gpu_fake_cuda.h"
#include "stepwell/error.h"

namespace stepwell::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

class CudaCalls : public testing::Test {
 protected:
  CudaCalls() { fake_cuda = {}; }

  /// All but synchronize(), which no capture allows.
  void make_every_call(int device) {
    const cuda::Queue queue{device, nullptr};
    std::byte bytes[16] = {};
    std::byte* const scratch = runtime.allocate(queue, sizeof bytes);
    runtime.upload(queue, scratch, bytes, sizeof bytes);
    runtime.launch(queue, 0, {});
    runtime.sort_rows(queue, {});
    EXPECT_FALSE(runtime.capturing(queue));
    runtime.release(queue, scratch);
    cuda::Event* const event = runtime.new_event(device);
    runtime.record(queue, event);
    runtime.wait_for(queue, event);
    runtime.release_after(device, event, runtime.allocate(queue, sizeof bytes));
    for (const std::byte* initial : {bytes + 0, static_cast<std::byte*>(nullptr)}) {
      std::byte* const kept = runtime.keep(device, sizeof bytes, initial);
      runtime.download(queue, bytes, kept, sizeof bytes);
      runtime.drop(device, kept);
    }
    cuda::Mailbox* const mailbox = runtime.new_mailbox(device);
    EXPECT_THAT(fake_cuda.allocations, ElementsAre(mailbox));
    std::free(mailbox);
    fake_cuda.allocations.clear();
  }

  cuda::Runtime& runtime = *cuda::built_runtime();
};

TEST_F(CudaCalls, CreateNoContextOnAnUnusedGpu) {
  make_every_call(1);
  runtime.synchronize(2);
  make_every_call(3);
  EXPECT_THAT(fake_cuda.contexts, ElementsAre(1, 2, 3));
}

TEST_F(CudaCalls, LeaveTheCallersDeviceCurrent) {
  int device = -1;
  fake_cuda.contexts = {0};  // By another thread.
  make_every_call(1);
  cudaGetDevice(&device);
  EXPECT_EQ(device, 0);
  cudaSetDevice(2);
  make_every_call(1);
  cudaGetDevice(&device);
  EXPECT_EQ(device, 2);
}

TEST_F(CudaCalls, LeaveAnotherThreadsCaptureWhole) {
  fake_cuda.another_thread_captures = true;
  make_every_call(0);
  EXPECT_FALSE(fake_cuda.capture_is_ruined);
  EXPECT_EQ(fake_cuda.mode, cudaStreamCaptureModeGlobal);
}

TEST_F(CudaCalls, ReportAFailureToFreeOnce) {
  fake_cuda.result_of_freeing = cudaErrorInvalidResourceHandle;
  runtime.release({}, runtime.allocate({}, 16));
  EXPECT_THAT([&] { runtime.allocate({}, 16); },
              ThrowsMessage<Error>(HasSubstr("while freeing the memory of an earlier call")));
  fake_cuda.result_of_freeing = cudaErrorStreamCaptureInvalidated;
  for (int i = 0; i < 2; ++i) runtime.release({}, runtime.allocate({}, 16));
  EXPECT_THAT(fake_cuda.allocations, IsEmpty());
}

/// Accelerate looks for " out of memory." in the message, and Lightning also for "CUDA".
TEST_F(CudaCalls, RunOutOfMemoryInPyTorchsWords) {
  fake_cuda.result_of_allocating = cudaErrorMemoryAllocation;
  const auto says_so = ThrowsMessage<Error>(HasSubstr("CUDA out of memory. "));
  EXPECT_THAT([&] { runtime.allocate({}, 16); }, says_so);
  EXPECT_THAT([&] { runtime.keep(0, 16, nullptr); }, says_so);
}

TEST_F(CudaCalls, TellHowToBuildForAnotherCard) {
  for (const cudaError_t error :
       {cudaErrorNoKernelImageForDevice, cudaErrorUnsupportedPtxVersion}) {
    fake_cuda.result_of_launching = error;
    EXPECT_THAT([&] { runtime.launch({}, 0, {}); },
                ThrowsMessage<Error>(HasSubstr("CUDAARCHS=native")));
  }
}

TEST_F(CudaCalls, GiveThePoolsMemoryBack) {
  std::byte* const memory = runtime.allocate({.device = 7}, 16);  // No other test has its pool.
  EXPECT_THAT(fake_cuda.release_threshold, testing::AllOf(testing::Gt(0), testing::Le(64 << 20)));
  runtime.release_after(7, runtime.new_event(7), memory);
  EXPECT_LE(fake_cuda.trimmed_to, 64 << 20);
}

}  // namespace
}  // namespace stepwell::test
