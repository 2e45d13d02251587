#include "cuda/resident.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace stepwell::cuda {

std::byte* ResidentMemory::begin_turn(Queue queue, std::size_t bytes) {
  if (runtime_ != &runtime()) {
    give_up();
    last_use_ = runtime().new_event(queue.device);
    runtime_ = &runtime();
  }
  queue_ = queue;
  runtime_->wait_for(queue, last_use_);
  // One step with a huge sparse gradient must not hold its memory for good.
  constexpr std::size_t kSpare = std::size_t{16} << 20;
  if (bytes > capacity_ || capacity_ > 4 * bytes + kSpare) {
    sent_.clear();
    capacity_ = 0;
    if (memory_) runtime_->release(queue, std::exchange(memory_, nullptr));
    memory_ = runtime_->allocate(queue, bytes);
    capacity_ = bytes;
  }
  return memory_;
}

void ResidentMemory::send(std::span<const std::byte> table, std::size_t head) {
  constexpr std::size_t kPiece = 256;
  std::size_t end = table.size();
  while (sent_.size() == table.size() && end > head) {
    const std::size_t start = end - std::min(kPiece, end - head);
    if (std::memcmp(&table[start], &sent_[start], end - start) != 0) break;
    end = start;
  }
  std::vector<std::byte> copy = std::exchange(sent_, {});  // If the upload fails, none is known.
  copy.resize(table.size());
  std::memcpy(copy.data(), table.data(), end);
  runtime_->upload(queue_, memory_, table.data(), end);
  sent_ = std::move(copy);
}

void ResidentMemory::give_up() noexcept {
  if (runtime_) runtime_->release_after(queue_.device, last_use_, memory_);
  runtime_ = nullptr;
  memory_ = nullptr;
  capacity_ = 0;
}

}  // namespace stepwell::cuda
