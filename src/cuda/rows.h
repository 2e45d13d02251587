// Summing the duplicate rows of a sparse gradient: list the rows, sort them, and add up each run in
// the order in which it came.
#pragma once

#include "cuda/pack.h"

namespace stepwell::cuda {

/// Calls visit(sparse, i) for each i below count(sparse), spread over the grid.
template <class Block, class Count, class Visit>
STEPWELL_INLINE void for_each_index(const Launch& launch, Block& block, Count count, Visit visit) {
  const Sparse& sparse = launch[Ref<Sparse>{launch.subject}];
  block.threads([&](int thread) {
    for (std::int64_t i = block.index() * kThreads + thread; i < count(sparse);
         i += launch.blocks * kThreads) {
      visit(sparse, i);
    }
  });
}

struct ListRows {
  using Shared = NoSharedMemory;

  template <class Block>
  STEPWELL_INLINE static void run(const Launch& launch, Shared&, Block& block) {
    for_each_index(
        launch, block, [](const Sparse& sparse) { return sparse.count; },
        [](const Sparse& sparse, std::int64_t i) {
          const double row =
              format::load_number(sparse.rows + i * sparse.row_step, sparse.rows_dtype);
          const auto height = static_cast<double>(sparse.height);
          sparse.given_rows[i] =
              static_cast<std::uint64_t>(row >= 0 && row < height ? row : height);
          sparse.given_positions[i] = static_cast<std::uint64_t>(i);
        });
  }
};

/// Adjacent threads take adjacent columns of one sorted row.
class SumRows {
 public:
  using Shared = NoSharedMemory;

  /// How many the work can use.
  STEPWELL_INLINE static std::int64_t threads(const Sparse& sparse) {
    return sparse.width == 0 ? 0 : sparse.count << lane_bits(sparse);
  }

  template <class Block>
  STEPWELL_INLINE static void run(const Launch& launch, Shared&, Block& block) {
    using namespace format;
    const int bits = lane_bits(launch[Ref<Sparse>{launch.subject}]);
    for_each_index(
        launch, block, [&](const Sparse& sparse) { return sparse.count << bits; },
        [&](const Sparse& sparse, std::int64_t i) {
          const std::int64_t first = i >> bits, lanes = std::int64_t{1} << bits;
          Choice<true, F32, F64, Nearest<Bf16>, Nearest<Fp16>>::dispatch(
              sparse.format, [&]<class F>() {
                auto* const sums = in_global_memory<typename F::Value>(sparse.sums);
                STEPWELL_KEEP_LOOP
                for (std::int64_t column = i & (lanes - 1); column < sparse.width;
                     column += lanes) {
                  sums[first * sparse.width + column] = sum<F>(launch, sparse, first, column);
                }
              });
        });
  }

 private:
  static constexpr int kInFlight = 16;

  /// A row has two to this power of threads, so that none has to divide to find its place.
  STEPWELL_INLINE static int lane_bits(const Sparse& sparse) {
    int bits = 0;
    while (bits < 12 && std::int64_t{1} << bits < sparse.width) ++bits;
    return bits;
  }

  /// The CPU's bits need the CPU's order, so duplicates are added one after the other. But a row
  /// that comes often has many of their loads in flight at once, and it is those that take time.
  template <class F>
  STEPWELL_INLINE static auto sum(const Launch& launch, const Sparse& sparse, std::int64_t first,
                                  std::int64_t column) {
    using Bits = decltype(lane::to_bits(typename F::Value{}));
    const auto* const values = in_global_memory<typename F::Stored>(sparse.values);
    const Path path = Path::of(launch, sparse.path);
    const std::uint64_t row = sparse.sorted_rows[first];
    const auto is_same_row = [&](std::int64_t at) {
      return at < sparse.count && sparse.sorted_rows[at] == row;
    };
    const auto element = [&](std::int64_t at) {
      return static_cast<std::int64_t>(sparse.sorted_positions[at]) * sparse.width + column;
    };
    typename F::Value total = 0;
    if (first > 0 && is_same_row(first - 1)) return total;
    std::int64_t at = first;
    STEPWELL_KEEP_LOOP
    for (; path.contiguous() && is_same_row(at + kInFlight - 1); at += kInFlight) {
      Bits loaded[kInFlight];
      STEPWELL_UNROLL
      for (int i = 0; i < kInFlight; ++i) loaded[i] = values[element(at + i)];
      STEPWELL_UNROLL
      for (const Bits bits : loaded) total += F::decode(bits, bits);
    }
    STEPWELL_KEEP_LOOP
    for (; is_same_row(at); ++at) {
      const Bits bits = values[path.offset_of(element(at))];
      total += F::decode(bits, bits);
    }
    return total;
  }
};

}  // namespace stepwell::cuda
