// What GPUs tell the host without being waited for: bad values that they have met, and a recent
// copy of the status. Both arrive in a Mailbox in pinned host memory.
#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "base/describe.h"
#include "cuda/mailbox.h"

namespace stepwell::cuda {

/// Thread-safe, so that one thread may look for faults while another takes a step.
class Reports {
 public:
  /// It is allocated at the first call, and serves all devices.
  Mailbox* mailbox(int device);

  /// Keeps the words for a fault that a GPU may find, and returns the numbers that stand for them.
  FaultSite site(const base::Call& call, base::Label label, const char* expectation);

  /// Throws, once, if a GPU has skipped a call for a bad value.
  void raise_fault(const base::Call& call);

  /// Throws the error for a fault, with `ending` after its words.
  [[noreturn]] void raise(const base::Call& call, const Fault& fault, const char* ending = "");

  /// The last copy that a GPU has sent of the status at `source`, if any.
  std::optional<rule::Status> recent_status(const void* source);

  /// Drops that copy. The host has fetched the status itself, and may go on to change it.
  void forget_status();

 private:
  struct Message {
    const char* operation;
    const char* argument;
    const char* expectation;
    bool owner_is_group;
    bool names_tensors;

    bool operator==(const Message&) const = default;
  };

  std::mutex mutex_;
  Mailbox* mailbox_ = nullptr;
  std::vector<Message> messages_;  // They stay, as a graph's replay may report one at any time.
};

}  // namespace stepwell::cuda
