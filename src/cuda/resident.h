// Memory on a GPU that one workspace keeps from call to call, so that an unchanged step need not
// send its descriptors again.
#pragma once

#include <span>
#include <vector>

#include "cuda/runtime.h"

namespace stepwell::cuda {

/// Calls take turns with it, even if they are on different streams. A CUDA graph must not use it,
/// as a replay would find the descriptors of a later call.
class ResidentMemory {
 public:
  ResidentMemory() = default;
  ResidentMemory(const ResidentMemory&) = delete;
  ResidentMemory& operator=(const ResidentMemory&) = delete;

  /// Waits for the last call's work.
  ~ResidentMemory() { give_up(); }

  /// Returns at least `bytes`, for work that is queued before the next end_turn().
  std::byte* begin_turn(Queue queue, std::size_t bytes);
  void end_turn() noexcept { runtime_->record(queue_, last_use_); }

  /// Makes the memory start with `table`. It sends all up to the last byte that differs from the
  /// previous table, and at least `head` bytes. So what changes often should come first.
  void send(std::span<const std::byte> table, std::size_t head);

 private:
  void give_up() noexcept;

  Runtime* runtime_ = nullptr;  // Tests change the one in use.
  Queue queue_;
  Event* last_use_ = nullptr;
  std::byte* memory_ = nullptr;
  std::size_t capacity_ = 0;
  std::vector<std::byte> sent_;
};

}  // namespace stepwell::cuda
