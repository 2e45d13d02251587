#include "cuda/matrices.h"

#include <algorithm>

#include "cuda/batch.h"
#include "cuda/kernels.h"

namespace stepwell::cuda {
namespace {

/// Sends `work` to the GPU, with its scratch memory, and queues the kernels in turn.
template <class... Kernels>
void launch_on_matrices(Queue queue, const MatrixWork& work, std::int64_t blocks) {
  DescriptorTable table;
  const Ref<MatrixWork> subject = table.append(work);
  const Scratch memory(queue, table.bytes() + static_cast<std::size_t>(blocks) * sizeof(SquareSum));
  table[subject].sums = reinterpret_cast<SquareSum*>(memory.data() + table.bytes());
  runtime().upload(queue, memory.data(), table.data(), table.bytes());
  const Launch launch{memory.data(), blocks, 1, {}, subject.offset};
  (runtime().launch(queue, Singles::kId<Kernels>, launch), ...);
}

}  // namespace

void normalize(Queue queue, const plan::Matrices& from, std::byte* to, double floor) {
  constexpr std::int64_t kPerThread = 16;
  const auto pieces =
      std::clamp<std::int64_t>(from.size_of_each() / (kPerThread * kThreads), 1, kThreads);
  launch_on_matrices<MatrixSquares, MatrixScale>(queue, {from, floor, to, pieces},
                                                 from.count * pieces);
}

void add_to_diagonals(Queue queue, const plan::Matrices& matrices, double amount) {
  launch_on_matrices<MatrixDiagonals>(queue, {matrices, amount},
                                      blocks_for(matrices.count * matrices.rows));
}

}  // namespace stepwell::cuda
