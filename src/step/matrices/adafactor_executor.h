// Adafactor's share of a step. The step's own plan checks its tensors, measures their gradients and
// counts their steps. The tensors then take their passes in *rounds*. On a CPU a round is one
// tensor, which stays in the cache. On a GPU it is many, so that they share each launch.
#pragma once

#include <vector>

#include "plan/factoring.h"
#include "step/matrices/scratch.h"

namespace stepwell::stepping {

/// Serves one step, whose arguments must outlive it.
class AdafactorExecutor final : public plan::Executor {
 public:
  AdafactorExecutor(const base::Call& call, std::span<const Parameter> parameters,
                    std::span<const Group> groups, const StepOptions& options,
                    const Context& context)
      : call_(call),
        parameters_(parameters),
        groups_(groups),
        peers_(options.products.peers),
        threads_(context.threads),
        scratch_(call, options.products, context) {}

  /// Checks what is particular to Adafactor.
  void bind(const plan::Plan& plan, plan::HostNumbers&) override;
  rule::SquareSum measure() override { return rule::SquareSum::empty(); }
  void reserve(const plan::Verdict& verdict) override;

  /// Exchanges between processes run between its writes, and may throw.
  void apply(const plan::Verdict& verdict) override;

 private:
  struct Member {
    const plan::Job* job;
    Device device;
    plan::Factoring tensor;  // Its slab is the largest.
    std::int64_t matrices;   // Of this process's part of the weight.
    MatrixPeers::Team team;
    bool matrices_are_split;
    std::int64_t scratch_offset;  // It is 0 for the first of a round.
  };

  Member member_of(const plan::Plan& plan, const plan::Job& job, const Parameter& parameter) const;
  void find_shape(Member& member, const Parameter& parameter) const;
  void add_up(const Member& member, const TensorView& sums) const;
  plan::Factoring ready(const Member& member, double grad_factor);
  /// `member` is the round's first. One that has several slabs, or is sharded, is alone.
  void apply(const Member& member, std::span<plan::FactoredJob> round);

  const base::Call& call_;
  std::span<const Parameter> parameters_;
  std::span<const Group> groups_;
  MatrixPeers* peers_;
  int threads_;
  std::vector<Member> members_;
  MatrixScratch scratch_;
};

}  // namespace stepwell::stepping
