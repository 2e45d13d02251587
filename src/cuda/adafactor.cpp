#include "cuda/adafactor.h"

#include <utility>
#include <vector>

#include "cuda/batch.h"
#include "cuda/kernels.h"

namespace stepwell::cuda {
namespace {

FactorWork describe_factoring(DescriptorTable& table, const plan::FactoredJob& given) {
  const plan::Job& job = *given.job;
  const plan::Factoring& tensor = given.tensor;
  const auto side = [&](const plan::Array& array) {
    Side result{array.stream, {}, {}, array.format};
    if (!array.walks) return result;
    result.main = table.append(std::span<const Axis>(array.walks->main));
    result.extra = table.append(std::span<const Axis>(array.walks->extra));
    return result;
  };
  const std::size_t momentum = kFirstMoment + (tensor.is_matrix ? 2u : 1u);
  return {.tensor = tensor,
          .size = job.size,
          .grad = side(job.array(kGrad)),
          .weight = side(job.array(kWeight)),
          .moment = tensor.is_matrix ? Side{} : side(job.array(kFirstMoment)),
          .momentum = momentum < job.operands ? side(job.array(momentum)) : Side{},
          .average = job.average ? side(job.average_array()) : Side{}};
}

}  // namespace

FactorPasses::FactorPasses(Queue queue, std::span<const plan::FactoredJob> tensors)
    : queue_(queue) {
  static_assert(kParts == FactorKernels::kSize);
  DescriptorTable table;
  std::vector<Ref<FactorWork>> works;
  for (const plan::FactoredJob& each : tensors) {
    FactorWork work = describe_factoring(table, each);
    work.share_out();
    works.push_back(table.append(work));
  }
  FactorKernels::for_each([&]<class Kernel>() {
    Launch& launch = launches_[FactorKernels::kId<Kernel>];
    std::vector<Entry> entries;
    for (const Ref<FactorWork> work : works) {
      const std::int64_t blocks = Kernel::blocks(table[work]);
      if (blocks > 0)
        entries.push_back({std::exchange(launch.blocks, launch.blocks + blocks), {work.offset}});
    }
    launch.entries = table.append(std::span<const Entry>(entries));
  });

  const auto blocks =
      static_cast<std::size_t>(launches_[FactorKernels::kId<Factored<DirectionSquares>>].blocks);
  std::byte* const memory =
      memory_.emplace(queue, table.bytes() + 2 * blocks * sizeof(double)).data();
  auto* sums = reinterpret_cast<double*>(memory + table.bytes());
  for (const Ref<FactorWork> work : works) {
    table[work].block_sums = std::exchange(sums, sums + 2 * table[work].pack_blocks);
  }
  for (Launch& launch : launches_) launch.table = memory;
  runtime().upload(queue, memory, table.data(), table.bytes());
}

template <class... Parts>
void FactorPasses::launch() const {
  TypeList<Factored<Parts>...>::for_each([&]<class Kernel>() {
    const Launch& own = launches_[FactorKernels::kId<Kernel>];
    if (own.blocks > 0) runtime().launch(queue_, Singles::kId<Kernel>, own);
  });
}

void FactorPasses::run(plan::FactorPass pass) const {
  switch (pass) {
    case plan::FactorPass::sum: return launch<RowSums, BandSums, ColumnSums>();
    case plan::FactorPass::blend: return launch<LineBlends, LineScales>();
    case plan::FactorPass::scale: return launch<LineScales>();
    case plan::FactorPass::measure: return launch<DirectionSquares, DirectionTotals>();
    case plan::FactorPass::move: return launch<FactoredMove>();
  }
}

}  // namespace stepwell::cuda
