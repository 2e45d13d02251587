// Runs the jobs of a plan whose tensors are on one GPU, by writing them down as descriptors and
// queueing kernels. It waits for a GPU only in measure() and raise_any_fault(), and where the host
// needs a number there.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cuda/batch.h"
#include "cuda/reports.h"
#include "plan/executor.h"
#include "stepwell/peers.h"

namespace stepwell::cuda {

/// The GPU always works out the verdict itself, in the kernel that starts the update. Where the
/// host decides, it hands over the facts, so that both come to the same one.
class Executor final : public plan::Executor {
 public:
  explicit Executor(Reports& reports) : reports_(reports) {}

  /// Call it before bind().
  void set_queue(Queue queue) { queue_ = queue; }
  Queue queue() const { return queue_; }

  bool holds(const plan::Number& number) const {
    return number.device.type == DeviceType::cuda && number.device.index == queue_.device;
  }

  /// After bind(): whether the GPU will read settings or sparse rows that the host has not seen.
  bool has_unchecked_values() const { return has_unchecked_values_; }

  /// After bind(): waits for the GPU to look for bad values, and throws the first.
  void raise_any_fault();

  void bind(const plan::Plan& plan, plan::HostNumbers& host) override;
  rule::SquareSum measure() override;
  void reserve(const plan::Verdict& verdict) override;
  void apply(const plan::Verdict&) override { batch_.update(); }
  void finish() noexcept override { batch_.release(); }

 private:
  friend class StreamDecider;

  FaultSite site(base::Label label, const char* expectation) const {
    return reports_.site(*plan_->call, label, expectation);
  }

  void add_job(const plan::Job& job, Ref<Schedule> schedule);
  Ref<Schedule> add_schedule(const plan::Schedule& schedule);
  Ref<double> add_power(const plan::Schedule& planned, std::size_t which, Ref<std::byte> settings);
  Ref<Sparse> add_sparse(const plan::Job& job);
  void add_late_fields(std::span<const plan::LateField> fields, Ref<std::byte> record);
  Ref<double> add_number(const plan::Input& input, bool advances, Ref<double> factor = {});
  void upload_for_check();
  void set_verdict_inputs(const plan::Verdict& verdict);

  Reports& reports_;
  Queue queue_;
  const plan::Plan* plan_ = nullptr;
  plan::HostNumbers* host_ = nullptr;
  std::vector<Ref<Schedule>> schedules_;  // By number in the plan.
  bool has_verdict_inputs_ = false;
  bool has_unchecked_values_ = false;
  Batch batch_;
};

/// Leaves the norm and the verdict to a GPU that holds all that the call writes. Nothing waits, so
/// the host learns the outcome only later, and the whole step can be captured in a graph.
class StreamDecider final : public plan::Decider {
 public:
  /// The executor has been bound. `peers` may be null, and else add up the sums that lie at
  /// Peers::kSharedSums in `shared`.
  StreamDecider(Executor& executor, const Peers* peers, const plan::Number& shared);

  /// Has the verdict rest on a plan::RunningNorm on the GPU, in which this step is tensor `id`.
  void clip_by(std::byte* running_norm, std::uint32_t id);

  void measure() override;

  /// Its `after` is the newest status that the GPU has reported, which is that of an earlier step.
  plan::Verdict decide() override;

 private:
  Executor& executor_;
  const Peers* peers_;
};

/// Queues a copy of `size` numbers between formats of float.
void convert(Queue queue, const plan::Array& from, const plan::Array& to, std::int64_t size,
             format::Operand role);

}  // namespace stepwell::cuda
