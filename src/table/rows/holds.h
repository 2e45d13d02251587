// The keys of forward passes whose gradients may still come. `max_rows` must not evict their rows.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

namespace stepwell::table {

class Holds;

/// One pass's keys in one table. The pass owns it, so it ends with a pass that is dropped.
struct Hold {
  std::shared_ptr<Holds> table;
  std::vector<std::uint64_t> keys;
};

/// A table's holds since its last step. It is thread-safe, and may outlive the table.
class Holds : public std::enable_shared_from_this<Holds> {
 public:
  std::shared_ptr<const Hold> add(std::vector<std::uint64_t> keys) {
    auto hold = std::make_shared<const Hold>(Hold{shared_from_this(), std::move(keys)});
    const std::scoped_lock lock(mutex_);
    std::erase_if(holds_, [](const auto& each) { return each.expired(); });
    holds_.push_back(hold);
    return hold;
  }

  std::vector<std::shared_ptr<const Hold>> alive() {
    const std::scoped_lock lock(mutex_);
    std::vector<std::shared_ptr<const Hold>> found;
    for (const auto& each : holds_) {
      if (auto hold = each.lock()) found.push_back(std::move(hold));
    }
    return found;
  }

  /// A step ends all holds. Otherwise evictions would depend on how long a program keeps its old
  /// passes, and differ after a resume.
  void clear() {
    const std::scoped_lock lock(mutex_);
    holds_.clear();
  }

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<const Hold>> holds_;
};

}  // namespace stepwell::table
