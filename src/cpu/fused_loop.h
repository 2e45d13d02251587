// The dense update: one pass that decodes, applies the rule and encodes again. It is part of
// cpu/kernels.cpp, and so compiled for each instruction set.
//
// A rule has a loop for fp32, one for fp64, one for masters, and one for all the usual mixtures of
// formats. In the last two, each block branches to the code for its gradient, weight and moments.
// The processor predicts those branches, so that is as fast as a loop for each mixture, with far
// less code.
#pragma once

#include "cpu/split_block.h"
#include "cpu/state_blocks.h"

namespace stepwell::cpu::STEPWELL_ISA {

template <class Number>
struct PlainFormats {
  using T = Number;
  using Weights = TypeList<format::Exact<T>>;
  using Grads = Weights;
  using Moments = Weights;
  static constexpr Order kLoopOrder = Order::memory;
  static constexpr int kBatch = 1;  // The segments of one turn of the loop.
  /// The elements that it updates before it moves their average, if there is one.
  static constexpr std::int64_t kAverageStretch = 2 * kBlock;
  static constexpr bool kLags = false, kSharesCode = false;
};

/// Stochastic rounding takes many instructions, which would fill the processor's queues while they
/// wait for a root or a division. So a whole block is computed before any of it is encoded.
struct MixedFormats {
  using T = float;
  using Weights = TrainedFloats;
  using Grads = FloatGradients;
  /// Block8<false> stands for both kinds of 8-bit moment.
  using Moments = TypeList<format::Block8<false>, format::Stochastic<format::Bf16>, format::F32>;
  static constexpr Order kLoopOrder = Order::even_odd;
  static constexpr int kBatch = kSegments<float>;
  static constexpr std::int64_t kAverageStretch = 8 * kBlock;
  /// With enough registers, the weights wait for one more turn.
  static constexpr bool kLags = kVectorBytes == 64;
  /// Where a block takes so long that a call does not show, all rules share the code that decodes
  /// gradients and weights, and that encodes weights.
  static constexpr bool kSharesCode = kVectorBytes == 16;
};

/// The default for bf16 weights. With AVX2, moving its fp32 moments between lanes as MixedFormats
/// does would cost 4%.
struct SplitFormats : PlainFormats<float> {
  using Weights = TypeList<format::Split>;
  using Grads = TypeList<format::Nearest<format::Bf16>>;
};

/// Whole fp32 masters beside fp32 moments. Nothing is rounded at random, so no element changes
/// lanes.
struct MasterFormats : PlainFormats<float> {
  using Weights = TypeList<format::Tracked<format::Bf16>, format::Tracked<format::Fp16>,
                           format::Mastered<format::Bf16>, format::Mastered<format::Fp16>>;
  using Grads = FloatGradients;
};

template <class Rule, class Formats>
using MomentFamilies =
    std::conditional_t<(rule::kFirstCompact<Rule> < rule::kBufferCount<Rule>),
                       typename Formats::Moments, TypeList<format::Exact<typename Formats::T>>>;

/// The narrowest vectors have too many segments to a block for unrolling to pay.
inline constexpr int kUnroll = kVectorBytes == 16 ? 1 : 4;

/// Moves an average towards the weights, as they are stored.
template <class Format>
[[gnu::noinline]] void average(Stream weights, std::int64_t count, Stream averages,
                               double exact_gain) {
  using T = typename Format::Value;
  const auto gain = static_cast<T>(exact_gain);
  for (std::int64_t first = 0; first < count; first += kBlock) {
    prefetch_block<format::Exact<T>>(averages, first + kUpdateLookahead);
    const Block<Format, T> weight(weights, first);
    Block<format::Exact<T>, T, kOrder<Format>> mean(averages, first);
    for (int s = 0; s < kSegments<T>; ++s) {
      const Segment<T> a = mean.get(s), p = weight.get(s);
      mean.put(s, {rule::averaged(a.left, p.left, gain), rule::averaged(a.right, p.right, gain)},
               0);
    }
  }
}

template <auto kFunction, class... Arguments>
[[gnu::noinline]] void call_shared_copy(Arguments... arguments) {
  kFunction(arguments...);
}

/// The parts of a loop that do not depend on the rule.
template <class Formats>
struct LoopParts {
  using T = typename Formats::T;
  static constexpr int kBatch = Formats::kBatch, kCount = kBatch * Segment<T>::kSize;

  struct Turn {
    Segment<T> weights[kBatch];
    Words noise[kBatch];
  };

  template <auto kPart>
  STEPWELL_INLINE static void call(auto... arguments) {
    if constexpr (Formats::kSharesCode) {
      call_shared_copy<kPart>(arguments...);
    } else {
      kPart(arguments...);
    }
  }

  template <class List>
  STEPWELL_INLINE static void read(format::Id id, const Stream* at, const Stream* ahead,
                                   std::int64_t first, Segment<T>* values) {
    with_format(List{}, id, [&]<class Format>() __attribute__((always_inline)) {
      prefetch_block<Format, kCount>(*ahead, first);
      const Block<Format, T, Formats::kLoopOrder> block(*at, first);
#pragma GCC unroll kUnroll
      for (int s = 0; s < kBatch; ++s) values[s] = block.get(s);
    });
  }

  STEPWELL_INLINE static void write(format::Id id, Stream at, std::int64_t first, const Turn* turn,
                                    Words* checksums) {
    with_format(typename Formats::Weights{}, id, [&]<class W>() __attribute__((always_inline)) {
      Block<W, T, Formats::kLoopOrder> block(at, first);
#pragma GCC unroll kUnroll
      for (int s = 0; s < kBatch; ++s) {
        block.put(s, turn->weights[s], format::draw(turn->noise[s], kWeight));
      }
      if constexpr (std::is_same_v<W, format::Split>) *checksums = *checksums + block.checksum();
    });
  }

  [[gnu::noinline]] static void move_average(const UpdateArgs& args, std::int64_t begin,
                                             std::int64_t end) {
    with_format(typename Formats::Weights{}, args.formats[kWeight], [&]<class W>() {
      const Stream at = args.at.of[kWeight];
      constexpr format::Sizes kSizes = format::kSizesOf<W>;
      average<W>({at.main + begin * kSizes.main, at.extra + begin * kSizes.extra}, end - begin,
                 {args.average.main + begin * std::int64_t{sizeof(T)}}, 1 - args.scalars->decay);
    });
  }
};

/// Takes one turn's weights through the rule, and updates the state where it lies.
template <class Rule, class State, class T, int kBatch>
STEPWELL_INLINE void advance_turn(const auto& coefficients, const Segment<T> (&g)[kBatch],
                                  T grad_factor, auto& turn, const Streams& at,
                                  std::int64_t first) {
  State state(at, first);
  SegmentState<T> buffers[kBatch];
#pragma GCC unroll kUnroll
  for (int s = 0; s < kBatch; ++s) {
    Segment<T>& p = turn.weights[s];
    state.get(s, buffers[s]);
    rule::advance<Rule>(coefficients, p.left, g[s].left * grad_factor, buffers[s].left);
    rule::advance<Rule>(coefficients, p.right, g[s].right * grad_factor, buffers[s].right);
  }
#pragma GCC unroll kUnroll
  for (int s = 0; s < kBatch; ++s) state.put(s, buffers[s], turn.noise[s]);
  if (state.find_tops()) [[unlikely]] {
    bool has_cut = false;
    state.template cut<false>(has_cut);
    state.template cut<true>(has_cut);
  }
  state.finish();
}

template <class Rule, class Formats>
std::uint32_t update(const UpdateArgs& args) {
  using T = typename Formats::T;
  using Parts = LoopParts<Formats>;
  using Moments = MomentFamilies<Rule, Formats>;
  constexpr int kCount = Parts::kCount, kLag = Formats::kLags ? kCount : 0;

  // Copies, because a store through std::byte could change `args` for all the compiler knows.
  const Streams at = args.at, ahead = args.ahead;
  const std::int64_t count = args.count;
  const std::int64_t stretch = args.average.main ? Formats::kAverageStretch : count;
  const format::Id grad_format = args.formats[kGrad], weight_format = args.formats[kWeight];
  const format::Id family = format::family_of(
      args.formats[kFirstMoment + (Moments::kSize > 1 ? rule::kFirstCompact<Rule> : 0)]);
  const Draws draws = args.draws;
  typename Rule::template Coefficients<double> exact;
  __builtin_memcpy(&exact, args.scalars->coefficients, sizeof exact);
  const auto coefficients = rule::rounded<T>(exact);
  const auto grad_factor = static_cast<T>(args.scalars->grad_factor * args.grad_factor);
  Words checksums(0);
  typename Parts::Turn turn{};

  for (std::int64_t begin = 0; begin < count; begin += stretch) {
    const std::int64_t end = begin + stretch < count ? begin + stretch : count;
    for (std::int64_t first = begin; first < end + kLag; first += kCount) {
      const typename Parts::Turn last = turn;
      if (kLag == 0 || first < end) [[likely]] {
        Segment<T> g[Formats::kBatch];
#pragma GCC unroll kUnroll
        for (int s = 0; s < Formats::kBatch; ++s) turn.noise[s] = noise_at(draws, first, s);
        Parts::template call<Parts::template read<typename Formats::Grads>>(
            grad_format, &at.of[kGrad], &ahead.of[kGrad], first, g);
        Parts::template call<Parts::template read<typename Formats::Weights>>(
            weight_format, &at.of[kWeight], &ahead.of[kWeight], first, turn.weights);
        with_format(Moments{}, family, [&]<class Family>() __attribute__((always_inline)) {
          using State = StateBlocks<Rule, Family, Formats::kLoopOrder>;
          State::template prefetch<kCount>(ahead, first);
          advance_turn<Rule, State>(coefficients, g, grad_factor, turn, at, first);
        });
      }
      if (kLag == 0 || first > begin) [[likely]] {
        Parts::template call<Parts::write>(weight_format, at.of[kWeight], first - kLag,
                                           Formats::kLags ? &last : &turn, &checksums);
      }
    }
    if (args.average.main) Parts::move_average(args, begin, end);
  }
  return sum_of_lanes(checksums);
}

template <class... Formats>
constexpr std::uint16_t bits_of(TypeList<Formats...>) {
  return ((1u << format::kId<Formats>) | ...);
}

/// Writes an entry for each family of moments, and moves `entries` past them.
template <class Rule, class Formats>
constexpr void list_loop(FusedUpdate*& entries) {
  MomentFamilies<Rule, Formats>::for_each([&]<class Family>() {
    FusedUpdate& entry = *entries++;
    entry = {update<Rule, Formats>,
             {bits_of(typename Formats::Grads{}), bits_of(typename Formats::Weights{})}};
    rule::for_each_constant<rule::kBufferCount<Rule>>([&]<std::size_t k>() {
      entry.formats[kFirstMoment + k] = bits_of(TypeList<StateFormat<Rule, Family, k>>{});
    });
  });
}

}  // namespace stepwell::cpu::STEPWELL_ISA
