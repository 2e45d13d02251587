// How kernels share out work. A kernel is a struct with
//
//   Shared                      its shared memory
//   run(launch, shared, block)  the work of one block
//
// `block` hides whether this is a GPU or the tests' simulation of one. It has
//
//   index()          the block's number
//   threads(f)       calls f(thread) for each of kThreads threads, and then waits for them all
//   crews<kAll>(f)   calls f(crew) for each crew of kCrew threads. With kAll, every crew makes the
//                    same number of exchanges
//   add(total, sum)  adds to the low word of `total`, atomically. All threads call it, outside f.
//                    `sum` is a local variable to which f has added: a GPU has one for each thread
//
// A crew has index(), and exchange(first, second): each member computes `state = first(member)`,
// the members replace each of `state.peaks` by the whole crew's, and each calls
// `second(member, state)`. try_exchange(first, gives_up, second), with kAll only, shares just the
// peaks' tops. If `gives_up(state)` holds for any member, or on a GPU for any thread of the warp,
// it returns false and does not call `second`.
#pragma once

#include "cuda/descriptors.h"

#ifdef __CUDA_ARCH__
#define STEPWELL_UNROLL _Pragma("unroll")
#define STEPWELL_KEEP_LOOP _Pragma("unroll 1")
#define STEPWELL_INLINE_LAMBDA __attribute__((always_inline))
#else
#define STEPWELL_UNROLL
#define STEPWELL_KEEP_LOOP
#define STEPWELL_INLINE_LAMBDA
#endif

namespace stepwell::cuda {

inline constexpr int kCrew = 8;
inline constexpr int kCrews = kThreads / kCrew;

/// A block's most tiles: enough to pay for finding its job, and few enough that no block runs on
/// long after the others.
inline constexpr std::int64_t kLongestRun = 4;

struct NoSharedMemory {};

constexpr std::int64_t blocks_for(std::int64_t threads) {
  return (threads + kThreads - 1) / kThreads;
}

template <class T>
STEPWELL_INLINE T clamped(T x, T low, T high) {
  return x < low ? low : x > high ? high : x;
}

/// The first index below `count` where `before` is false.
template <class Before>
STEPWELL_INLINE std::int64_t partition_point(std::int64_t count, Before before) {
  std::int64_t low = 0;
  while (low < count) {
    const std::int64_t middle = (low + count) >> 1;
    if (before(middle)) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

/// Calls visit(job, begin, end) for each job's share of the block's run of tiles.
template <class Visit>
STEPWELL_INLINE void for_each_piece(const Launch& launch, std::int64_t block, Visit visit) {
  const Entry* entry = launch.address(launch.entries.first);
  const std::int64_t begin = block * launch.tiles_per_block;
  const std::int64_t end = clamped<std::int64_t>(begin + launch.tiles_per_block, 0,
                                                 entry[launch.entries.count].first_tile);
  entry += partition_point(launch.entries.count,
                           [&](std::int64_t i) { return entry[i + 1].first_tile <= begin; });
  STEPWELL_KEEP_LOOP
  for (; entry->first_tile < end; ++entry) {
    const std::int64_t first = entry->first_tile, count = entry[1].first_tile - first;
    visit(launch[entry->job], clamped<std::int64_t>(begin - first, 0, count),
          clamped<std::int64_t>(end - first, 0, count));
  }
}

}  // namespace stepwell::cuda
