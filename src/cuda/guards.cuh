// Keeps our calls of CUDA from disturbing the program around them.
#pragma once

#include <cuda.h>

#include "cuda/device.cuh"

namespace stepwell::cuda {

/// Makes a device current, and afterwards whatever was.
///
/// A thread that has not used CUDA reports device 0. Since CUDA 12, selecting a device creates its
/// context, which takes hundreds of megabytes. So going back by cudaSetDevice() alone would make
/// every rank of a job occupy the first GPU.
class OnDevice {
 public:
  explicit OnDevice(int device) {
    check(cudaGetDevice(&device_before_), "finding the current device");
    if (device_before_ == device) return;
    const Driver& calls = driver();
    calls.get_context(&context_before_);
    check(cudaSetDevice(device), "selecting a tensor's device");
    restores_with_ = &calls;
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;

  ~OnDevice() {
    if (!restores_with_) return;
    unsigned flags = 0;
    int in_use = 0;
    if (!context_before_) restores_with_->primary_context_state(device_before_, &flags, &in_use);
    if (in_use) {
      cudaSetDevice(device_before_);
    } else {
      restores_with_->set_context(context_before_);
    }
  }

 private:
  /// They are looked up, since linking the driver would keep the library from loading without one.
  struct Driver {
    decltype(&cuCtxGetCurrent) get_context;
    decltype(&cuCtxSetCurrent) set_context;
    decltype(&cuDevicePrimaryCtxGetState) primary_context_state;
  };

  template <class Function>
  static void find(const char* name, Function& function) {
    void* address = nullptr;
#if CUDART_VERSION >= 12050
    const cudaError_t result =
        cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault);
#else
    const cudaError_t result = cudaGetDriverEntryPoint(name, &address, cudaEnableDefault);
#endif
    check(result == cudaSuccess && !address ? cudaErrorSymbolNotFound : result,
          "finding the driver's functions");
    function = reinterpret_cast<Function>(address);
  }

  static const Driver& driver() {
    static const Driver kDriver = [] {
      Driver calls{};
      find("cuCtxGetCurrent", calls.get_context);
      find("cuCtxSetCurrent", calls.set_context);
      find("cuDevicePrimaryCtxGetState", calls.primary_context_state);
      return calls;
    }();
    return kDriver;
  }

  int device_before_ = 0;
  CUcontext context_before_ = nullptr;
  const Driver* restores_with_ = nullptr;  // Null if the device was current already.
};

/// Makes a device current, and allows calls that allocate, free or wait. While any thread captures
/// a graph in global mode, which is PyTorch's default, those would fail and also ruin that capture.
class BesideCapture {
 public:
  explicit BesideCapture(int device) : current_(device) {
    check(cudaThreadExchangeStreamCaptureMode(&mode_), "setting a capture mode");
  }
  BesideCapture(const BesideCapture&) = delete;
  BesideCapture& operator=(const BesideCapture&) = delete;
  ~BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  OnDevice current_;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace stepwell::cuda
