#include "step/phases.h"

#include "cpu/threads.h"
#include "step/status.h"

namespace stepwell::stepping {

void run_step(const base::Call& call, const Binder& binder, const Context& context,
              const Parties& parties) {
  StepStatus* const status = parties.status;
  const cpu::DefaultFloatMode mode;
  Resources& resources = Resources::of(context);
  Devices& devices = resources.devices;
  const auto finish = [](Devices* used) { used->finish(); };
  const std::unique_ptr<Devices, decltype(finish)> finish_on_exit(&devices, finish);

  // Bind: check the arguments, make the plan or keep the last one, and hand out its jobs.
  resources.begin(call, context);
  binder.bind(resources);
  const std::span<plan::Executor* const> executors = devices.bind(parties.tables, parties.matrices);
  plan::Decider& decider =
      devices.choose_decider(parties.peers, status != nullptr, parties.running);

  // Measure: read the gradients for the norm, on every executor and then over all processes.
  decider.measure();

  // Decide: the clip factor, the skip and the next loss scale. Then do all else that can fail.
  const plan::Verdict verdict = decider.decide();
  for (plan::Executor* executor : executors) executor->reserve(verdict);

  // Apply: write counters, weights and state. Only Muon's products, exchanges, and CUDA
  // itself, can fail from here on.
  if (status) status->torn = true;
  if (!verdict.skipped()) devices.write_counters();
  for (plan::Executor* executor : executors) executor->apply(verdict);
  if (status) {
    publish_status(verdict.after, *status);
    status->torn = false;
  }
}

}  // namespace stepwell::stepping
