// Chooses the executors and the decider for a plan. This is the one place in a step that knows
// which kinds of device there are.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "cpu/executor.h"
#include "cuda/executor.h"
#include "cuda/roaming.h"
#include "step/host_decider.h"

namespace stepwell::stepping {

/// The stream that `context` gives for a GPU.
cuda::Queue queue_of(const base::Call& call, const Context& context, int device);

/// What a GPU needs to decide one tensor's part of a step inside backward by itself.
struct RunningPart {
  cuda::RoamingMemory& norm;  // A plan::RunningNorm. The caller ends any turn that the step begins.
  std::uint32_t id;
  const Peers& ranks;
  plan::Number shared_sums;     // See BackwardStep::share_sums_in().
  bool is_left_to_gpu = false;  // The step sets it. That GPU then also records the tensor's sum.
};

class Devices final : public plan::HostNumbers {
 public:
  /// Starts a call. Both arguments must stay alive until finish().
  void begin(const plan::Plan& plan, const Context& context);

  /// Binds an executor for each device that the plan uses and for each table, and those of
  /// `matrices` that are not null.
  std::span<plan::Executor* const> bind(std::span<const TableParameter> tables,
                                        std::span<plan::Executor* const> matrices);

  /// `keeps_status` says whether the caller needs the status to be current somewhere.
  plan::Decider& choose_decider(const Peers* peers, bool keeps_status, RunningPart* running);

  void finish() noexcept;

  cuda::Reports& reports() { return reports_; }

 private:
  double download(const plan::Input& input) override;
  rule::Status download_status() override;

  void use_gpu(int device);
  std::span<const std::unique_ptr<cuda::Executor>> gpus() const {
    return std::span(gpus_).first(gpus_used_);
  }
  bool gpu_can_decide(const Peers* peers) const;
  plan::Decider* leave_to_gpu(RunningPart& part);
  void find_faults_of_gpus(bool peers_have_tables);
  void refuse_capture(base::Label label, const char* what) const;
  void refuse_captured_host_work() const;

  const plan::Plan* plan_ = nullptr;
  const Context* context_ = nullptr;
  std::span<const TableParameter> tables_;

  cpu::Executor cpu_;
  cuda::Reports reports_;
  std::vector<std::unique_ptr<cuda::Executor>> gpus_;
  std::size_t gpus_used_ = 0;
  std::size_t matrices_used_ = 0;  // Among `executors_`.
  std::vector<plan::Executor*> executors_;
  std::optional<HostDecider> host_decider_;
  std::optional<cuda::StreamDecider> stream_decider_;
};

}  // namespace stepwell::stepping
