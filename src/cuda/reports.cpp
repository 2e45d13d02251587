#include "cuda/reports.h"

#include <algorithm>

#include "cuda/runtime.h"

namespace stepwell::cuda {

Mailbox* Reports::mailbox(int device) {
  const std::lock_guard lock(mutex_);
  if (!mailbox_) mailbox_ = runtime().new_mailbox(device);
  return mailbox_;
}

FaultSite Reports::site(const base::Call& call, base::Label label, const char* expectation) {
  const std::lock_guard lock(mutex_);
  const Message message{call.operation, label.argument, expectation, label.owner_is_group,
                        bool(call.name_of_tensor)};
  auto found = std::ranges::find(messages_, message);
  if (found == messages_.end()) found = messages_.insert(found, message);
  return {static_cast<std::uint32_t>(found - messages_.begin() + 1),
          static_cast<std::uint32_t>(label.owner)};
}

void Reports::raise_fault(const base::Call& call) {
  std::unique_lock lock(mutex_);
  const std::optional<Fault> fault = mailbox_ ? mailbox_->fault.read() : std::nullopt;
  if (!fault) return;
  mailbox_->fault.remove(*fault);
  lock.unlock();
  raise(call, *fault, ". The GPU found this in an earlier call, and skipped that one");
}

void Reports::raise(const base::Call& call, const Fault& fault, const char* ending) {
  std::unique_lock lock(mutex_);
  const Message message = messages_.at(fault.site.message - 1);
  lock.unlock();  // Naming the tensor runs the caller's code.

  base::Call origin{message.operation, nullptr};
  if (message.names_tensors) {
    origin.name_of_tensor = call.name_of_tensor ? call.name_of_tensor : [](std::size_t id) {
      return base::join("parameter ", id);
    };
  }
  const std::uint32_t owner = fault.site.owner;
  origin.refuse({message.argument, owner == UINT32_MAX ? base::Label::kWholeCall : owner,
                 message.owner_is_group},
                message.expectation, ", got ", fault.value, ending);
}

std::optional<rule::Status> Reports::recent_status(const void* source) {
  const std::lock_guard lock(mutex_);
  const std::optional<StatusCopy> copy = mailbox_ ? mailbox_->status.read() : std::nullopt;
  if (!copy || copy->source != source) return std::nullopt;
  return copy->status;
}

void Reports::forget_status() {
  const std::lock_guard lock(mutex_);
  if (mailbox_) mailbox_->status.clear();
}

}  // namespace stepwell::cuda
