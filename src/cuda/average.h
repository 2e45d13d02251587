// The kernel that moves the averages of the weights, after their update. It reads each weight
// again, so that the update kernels need no registers for an option that most steps lack.
#pragma once

#include "cuda/pack.h"

namespace stepwell::cuda {

class Average {
 public:
  using Shared = NoSharedMemory;

  static std::int64_t tiles(const Job& job) { return (job.size + kTile - 1) / kTile; }

  template <class Block>
  STEPWELL_INLINE static void run(const Launch& launch, Shared&, Block& block) {
    using namespace format;
    using Floats = Choice<true, F32, Split, Tracked<Fp16>, Stochastic<Bf16>, Stochastic<Fp16>>;
    if (launch.control().skipped) return;
    block.threads([&](int thread) {
      for_each_piece(launch, block.index(), [&](const Job& job, std::int64_t at, std::int64_t end) {
        STEPWELL_KEEP_LOOP
        for (; at < end; ++at) {
          const Place place =
              Place::within<kWidth>(at * kTile + thread * kWidth, 0, job.size, job.size);
          if (job.formats[kWeight] == kId<F64>) {
            move<Choice<false, F64>, double>(launch, job, place);
          } else {
            move<Floats, float>(launch, job, place);
          }
        }
      });
    });
  }

 private:
  static constexpr int kWidth = 8;
  static constexpr std::int64_t kTile = kWidth * kThreads;

  template <class Formats, class T>
  STEPWELL_INLINE static void move(const Launch& launch, const Job& job, const Place& place) {
    using Plain = format::Exact<T>;
    Array weights{job.streams.of[kWeight], job.formats[kWeight], {}, {}};
    Array averages{{job.average}, format::kId<Plain>, {}, {}};
    if (job.paths.offset) {
      const Paths& paths = launch[job.paths];
      weights.main = Path::of(launch, paths.main[kWeight]);
      weights.extra = Path::of(launch, paths.master);
      averages.main = Path::of(launch, paths.average);
    }
    Pack<Formats, T, kWidth> weight;
    Pack<Choice<false, Plain>, T, kWidth> average;
    weight.fetch(weights, place);
    average.fetch(averages, place);
    T p[kWidth] = {}, mean[kWidth] = {};
    weight.decode(weights.format, p);
    average.decode(averages.format, mean);
    const auto gain = static_cast<T>(launch[job.schedule].average_gain);
    STEPWELL_UNROLL
    for (int i = 0; i < kWidth; ++i) mean[i] = rule::averaged(mean[i], p[i], gain);
    average.store(averages, mean, 0, place, kWeight, 0);
  }
};

}  // namespace stepwell::cuda
