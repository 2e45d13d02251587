// What a Workspace holds, and the front ends' means of filling its plan.
#pragma once

#include "plan/job_builder.h"
#include "step/devices.h"
#include "step/fingerprint.h"

namespace stepwell::stepping {

struct Resources {
  plan::Plan plan;
  plan::JobBuilder jobs{plan};
  Fingerprint fingerprint;                 // Of the arguments that `plan`'s jobs were made from.
  std::vector<std::size_t> moment_counts;  // By group. It is here only to keep its memory.
  Devices devices;
  std::optional<Workspace> of_matrices;  // For the plans that Muon runs within a step.

  /// Those of the context's workspace, or else of the calling thread.
  static Resources& of(const Context& context);

  /// Starts a call, with an empty plan but for its jobs. Throws what a GPU has found since the
  /// last.
  void begin(const base::Call& call, const Context& context);

  /// Sets `field`, a member of `record`, from a number or a tensor. One on a GPU is not read yet,
  /// and joins `late`, which must be the last fields of the plan.
  void bind_field(const void* record, double& field, plan::LateFields& late, base::Label label,
                  const Scalar& source, base::Range range);
};

}  // namespace stepwell::stepping
