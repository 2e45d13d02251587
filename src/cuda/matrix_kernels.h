// The kernels of cuda/matrices.h.
#pragma once

#include "cuda/norm.h"
#include "plan/matrices.h"

namespace stepwell::cuda {

/// The subject of each of these kernels. A block takes one of a matrix's `pieces`.
struct MatrixWork {
  plan::Matrices matrices;
  double number;  // The floor of the norm, or what to add to the diagonals.
  std::byte* to = nullptr;
  std::int64_t pieces = 1;
  SquareSum* sums = nullptr;  // Scratch memory, with one for each block.

  /// Calls visit(index) for each of a thread's elements.
  template <class Visit>
  STEPWELL_INLINE void for_each_element(std::int64_t block, int thread, Visit visit) const {
    const std::int64_t size = matrices.size_of_each(), first = block / pieces * size;
    for (std::int64_t at = block % pieces * kThreads + thread; at < size; at += pieces * kThreads) {
      visit(first + at);
    }
  }
};

struct MatrixSquares {
  using Shared = ThreadSums;

  template <class Block>
  STEPWELL_INLINE static void run(const Launch& launch, Shared& shared, Block& block) {
    const MatrixWork work = launch[Ref<MatrixWork>{launch.subject}];
    sum_over_threads(block, shared, work.sums[block.index()], [&](int thread) {
      SquareSum sum = SquareSum::empty();
      work.matrices.with_format([&]<class F>() {
        work.for_each_element(block.index(), thread, [&](std::int64_t at) {
          const double x = plan::load_element<F>(work.matrices.data, at);
          sum.medium += x * x;
        });
      });
      return sum;
    });
  }
};

/// It follows MatrixSquares. A matrix has at most kThreads pieces.
struct MatrixScale {
  struct Shared {
    ThreadSums sums;
    SquareSum total;
  };

  template <class Block>
  STEPWELL_INLINE static void run(const Launch& launch, Shared& shared, Block& block) {
    const MatrixWork work = launch[Ref<MatrixWork>{launch.subject}];
    const SquareSum* const own = work.sums + block.index() / work.pieces * work.pieces;
    sum_over_threads(block, shared.sums, shared.total, [&](int thread) {
      return thread < work.pieces ? own[thread] : SquareSum::empty();
    });
    block.threads([&](int thread) {
      const double factor = plan::normalizing_factor(shared.total.medium, work.number);
      work.matrices.with_format([&]<class F>() {
        work.for_each_element(block.index(), thread, [&](std::int64_t at) {
          const double x = plan::load_element<F>(work.matrices.data, at) * factor;
          plan::store_element<F>(work.to, at, static_cast<typename F::Value>(x));
        });
      });
    });
  }
};

struct MatrixDiagonals {
  using Shared = NoSharedMemory;

  template <class Block>
  STEPWELL_INLINE static void run(const Launch& launch, Shared&, Block& block) {
    const MatrixWork work = launch[Ref<MatrixWork>{launch.subject}];
    block.threads([&](int thread) {
      const std::int64_t index = block.index() * kThreads + thread;
      if (index < work.matrices.count * work.matrices.rows) {
        plan::add_to_diagonal_element(work.matrices, index, work.number);
      }
    });
  }
};

}  // namespace stepwell::cuda
