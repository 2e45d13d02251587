// Queues Adafactor's passes on a GPU, each over many tensors at once.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "cuda/descriptors.h"
#include "cuda/runtime.h"
#include "plan/factoring.h"
#include "plan/job.h"

namespace stepwell::cuda {

/// Sums are added in an order that depends on each tensor's shape alone, but that is not the CPU's.
class FactorPasses {
 public:
  /// Sends the tensors' descriptions. Their scratch memory must not overlap.
  FactorPasses(Queue queue, std::span<const plan::FactoredJob> tensors);

  /// A vector sits out the passes that it does not have.
  void run(plan::FactorPass pass) const;

 private:
  static constexpr std::size_t kParts = 8;

  template <class... Parts>
  void launch() const;

  Queue queue_;
  std::optional<Scratch> memory_;
  std::array<Launch, kParts> launches_{};  // In the order of FactorKernels.
};

}  // namespace stepwell::cuda
