// The sum of the squared gradients: one partial sum per block, and then their total. Both add in an
// order that depends on the tensors' sizes alone.
#pragma once

#include "cuda/pack.h"

namespace stepwell::cuda {

using rule::SquareSum;

struct ThreadSums {
  SquareSum of[kThreads];
};

/// Writes the sum of each thread's `term(thread)` to `total`.
template <class Block, class Term>
STEPWELL_INLINE void sum_over_threads(Block& block, ThreadSums& sums, SquareSum& total, Term term) {
  block.threads([&](int thread) { sums.of[thread] = term(thread); });
  for (int half = kThreads / 2; half > 0; half /= 2) {
    block.threads([&](int thread) {
      if (thread < half) sums.of[thread] += sums.of[thread + half];
      if (thread == 0 && half == 1) total = sums.of[0];
    });
  }
}

class Norm {
 public:
  using Shared = ThreadSums;

  static std::int64_t tiles(const Job& job, const Sparse* sparse) {
    const std::int64_t bytes = size_of(job, sparse) * format::kSizes[job.formats[kGrad]].main;
    return (bytes + kTileBytes - 1) / kTileBytes;
  }

  template <class Block>
  STEPWELL_INLINE static void run(const Launch& launch, Shared& shared, Block& block) {
    using namespace format;
    // Backwards, so that the update finds its first gradients in the cache.
    const std::int64_t index = launch.blocks - 1 - block.index();
    sum_over_threads(block, shared, launch.control().partial_sums[index], [&](int thread) {
      SquareSum sum = SquareSum::empty();
      for_each_piece(launch, index, [&](const Job& job, std::int64_t at, std::int64_t end) {
        Choice<true, F32, F64, Nearest<Bf16>, Nearest<Fp16>>::dispatch(
            job.formats[kGrad], [&]<class F>() {
              STEPWELL_KEEP_LOOP
              for (; at < end; ++at) add_tile<F>(launch, job, at, thread, sum);
            });
      });
      return sum;
    });
  }

 private:
  static constexpr int kPacks = 4;  // In flight for each thread.
  static constexpr std::int64_t kTileBytes = 16 * kPacks * kThreads;

  STEPWELL_INLINE static std::int64_t size_of(const Job& job, const Sparse* sparse) {
    return sparse ? sparse->count * sparse->width : job.size;
  }

  STEPWELL_INLINE static void add_exactly(double x, SquareSum& sum) {
    const double magnitude = x < 0 ? -x : x;
    if (magnitude < 0x1p-450) {
      sum.small += x * SquareSum::kShift * (x * SquareSum::kShift);
    } else if (magnitude < 0x1p450) {
      sum.medium += x * x;
    } else {
      sum.large += x * (1 / SquareSum::kShift) * (x * (1 / SquareSum::kShift));
    }
  }

  template <class F>
  STEPWELL_INLINE static void add_tile(const Launch& launch, const Job& job, std::int64_t tile,
                                       int thread, SquareSum& sum) {
    using T = typename F::Value;
    constexpr int kWidth = 16 / sizeof(typename F::Stored);
    const std::int64_t size = size_of(job, job.sparse.offset ? &launch[job.sparse] : nullptr);
    Array grad{job.streams.of[kGrad], job.formats[kGrad], {}, {}};
    if (job.paths.offset) grad.main = Path::of(launch, launch[job.paths].main[kGrad]);

    Pack<Choice<false, F>, T, kWidth> packs[kPacks];
    constexpr int kTile = kPacks * kThreads * kWidth;
    const auto fetch = [&](auto place_at) {
      STEPWELL_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        packs[p].fetch(grad, place_at(tile * kTile + (p * kThreads + thread) * kWidth));
      }
    };
    if (grad.main.contiguous() && (tile + 1) * kTile <= size &&
        reinterpret_cast<std::uintptr_t>(grad.stream.main) % 16 == 0) {
      fetch([&](std::int64_t first) { return Place::whole<kWidth>(first); });
    } else {
      fetch([&](std::int64_t first) { return Place::within<kWidth>(first, 0, size, size); });
    }
    STEPWELL_UNROLL
    for (const auto& pack : packs) {
      T values[kWidth];
      pack.decode(grad.format, values);
      // Most GPUs are slow in fp64, so it takes over only where fp32 overflows or underflows.
      T plain = 0;
      STEPWELL_UNROLL
      for (const T x : values) plain += x * x;
      if (plain > T{0x1p-100f} && plain < T{0x1p127f}) {
        sum.medium += plain;
      } else if (!pack.is_zero()) {  // As most of an embedding's gradient is.
        STEPWELL_UNROLL
        for (const T x : values) add_exactly(x, sum);
        if (!sum.finite()) sum.note_nonfinite(job.id);
      }
    }
  }
};

/// One block.
struct Total {
  using Shared = ThreadSums;

  template <class Block>
  STEPWELL_INLINE static void run(const Launch& launch, Shared& shared, Block& block) {
    const Control& control = launch.control();
    sum_over_threads(block, shared, *control.shared_squares, [&](int thread) {
      SquareSum sum = SquareSum::empty();
      for (std::int64_t i = thread; i < control.partial_count; i += kThreads) {
        sum += control.partial_sums[i];
      }
      return sum;
    });
  }
};

}  // namespace stepwell::cuda
