// The four phases that every step goes through, whichever front end it came from.
#pragma once

#include "step/resources.h"

namespace stepwell::stepping {

/// What a front end contributes: it turns its own arguments into a plan.
class Binder {
 public:
  virtual ~Binder() = default;

  /// Checks the arguments, and fills `resources.plan`.
  virtual void bind(Resources& resources) const = 0;
};

/// What a step has besides its plan. Each may be absent.
struct Parties {
  std::span<const TableParameter> tables;
  /// Update the jobs that the plan only measures, by rules that work on whole matrices. Any may be
  /// null.
  std::span<plan::Executor* const> matrices;
  const Peers* peers = nullptr;
  /// It gets the outcome, or is marked as torn if the apply phase throws.
  StepStatus* status = nullptr;
  RunningPart* running = nullptr;
};

/// If a phase before the last throws, nothing has been written.
void run_step(const base::Call& call, const Binder& binder, const Context& context,
              const Parties& parties = {});

/// stepwell::step(), which may be one part of a step inside backward.
void step(std::span<const Parameter> parameters, std::span<const TableParameter> tables,
          std::span<const Group> groups, const StepOptions& options, StepStatus& status,
          const Context& context, RunningPart* running);

}  // namespace stepwell::stepping
