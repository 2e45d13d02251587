// Bytes that the host and the GPUs take turns to work on. They stay where they were last used.
#pragma once

#include <memory>

#include "cuda/resident.h"

namespace stepwell::cuda {

class RoamingMemory {
 public:
  /// It starts on the host, as zeros. `bytes` is a multiple of 16.
  explicit RoamingMemory(std::size_t bytes) : host_(bytes) {}

  /// Waits if a GPU has it.
  std::span<std::byte> on_host() {
    if (is_on_gpu_) {
      // The default stream, as the caller may have destroyed the one that it last used.
      const Queue queue{device_, nullptr};
      runtime().download(queue, host_.data(), gpu_->begin_turn(queue, host_.size()), host_.size());
      is_on_gpu_ = false;
    }
    return host_;
  }

  /// Its address for work that is queued before the next end_turn(). That work follows all earlier
  /// turns, also those on other streams. It waits only if another GPU has the bytes.
  std::byte* begin_turn(Queue queue) {
    if (!gpu_ || device_ != queue.device) {
      on_host();
      gpu_ = std::make_unique<ResidentMemory>();
      device_ = queue.device;
    }
    std::byte* const memory = gpu_->begin_turn(queue, host_.size());
    is_in_turn_ = true;
    if (!is_on_gpu_) runtime().upload(queue, memory, host_.data(), host_.size());
    is_on_gpu_ = true;
    return memory;
  }

  /// Does nothing outside a turn.
  void end_turn() noexcept {
    if (is_in_turn_) gpu_->end_turn();
    is_in_turn_ = false;
  }

 private:
  std::vector<std::byte> host_;
  std::unique_ptr<ResidentMemory> gpu_;
  int device_ = 0;          // That of `gpu_`.
  bool is_on_gpu_ = false;  // Whether `host_` is out of date.
  bool is_in_turn_ = false;
};

}  // namespace stepwell::cuda
