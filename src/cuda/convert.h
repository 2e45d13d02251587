// Copies between formats of float: a master in and out, and changing a moment's encoding.
#pragma once

#include "cuda/update.h"

namespace stepwell::cuda {

class Convert {
 public:
  using Shared = NoSharedMemory;
  static constexpr int kWidth = 8;

  template <class Block>
  STEPWELL_INLINE static void run(const Launch& launch, Shared&, Block& block) {
    const Conversion& conversion = launch[Ref<Conversion>{launch.subject}];
    const auto array_of = [&](const Side& side) {
      return Array{side.stream, side.format, Path::of(launch, side.main),
                   Path::of(launch, side.extra)};
    };
    const Array from = array_of(conversion.from), to = array_of(conversion.to);
    const int role = conversion.role;
    block.template crews<true>([&](auto& crew) {
      const auto place_of = [&](int member) {
        const std::int64_t thread = block.index() * kThreads + crew.index() * kCrew + member;
        return Place::within<kWidth>(thread * kWidth, 0, conversion.size, conversion.size);
      };
      crew.exchange(
          [&](int member) {
            Source source;
            source.fetch(from, place_of(member));
            State state{};
            source.decode(from.format, state.values);
            STEPWELL_UNROLL
            for (float& x : state.values) x = role >= kFirstMoment ? lane::flush_subnormal(x) : x;
            state.peaks[0] = Target::peaks(to.format, state.values, 0, place_of(member), role);
            return state;
          },
          [&](int member, const State& state) {
            Target::store(to, state.values, 0, place_of(member), role, state.peaks[0].top);
          });
    });
  }

 private:
  using Source = Pack<GeneralShape<float>::Any<format::Block8<false>, format::Block8<true>,
                                               format::Stochastic<format::Fp16>,
                                               format::Tracked<format::Fp16>, format::Split>,
                      float, kWidth>;
  using Target = Source;

  struct State {
    static constexpr bool kHasPeaks = true;

    float values[kWidth];
    format::Peaks peaks[1];
  };
};

}  // namespace stepwell::cuda
