// Muon's share of a step. The step's own plan checks its tensors and measures their gradients. Each
// batch then takes two small plans of its own, with the iteration between them.
#pragma once

#include <list>
#include <optional>

#include "base/memory.h"
#include "step/matrices/batches.h"

namespace stepwell::stepping {

/// Serves one step, whose arguments must outlive it.
class MuonStep {
 public:
  /// Checks what is particular to Muon.
  MuonStep(const base::Call& call, std::span<const Parameter> parameters,
           std::span<const Group> groups, const StepOptions& options, const Context& context,
           detail::MatrixPeers* peers);

  /// Gets the scratch memory, and tries the products. `workspace` is for the batches' plans.
  void reserve(Workspace& workspace);

  /// `grad_factor` unscales and clips.
  void apply(double grad_factor);

 private:
  /// The scratch memory on one device, which its batches use in turn.
  struct Memory {
    Device device;
    std::int64_t bytes = 0;
    std::byte* data = nullptr;
    std::optional<base::ZeroedBuffer> own_on_host;
    std::optional<cuda::Scratch> own_on_gpu;
  };

  Memory& memory_on(Device device);
  void allocate(Memory& memory) const;
  cuda::Queue queue_on(Device device) const;
  void try_products(const MatrixBatch& batch);
  void apply(const MatrixBatch& batch, double grad_factor);

  const base::Call& call_;
  std::span<const Group> groups_;
  const StepOptions& options_;
  Context context_;
  detail::MatrixPeers* peers_;
  std::vector<MatrixBatch> batches_;
  std::list<Memory> memories_;
};

}  // namespace stepwell::stepping
