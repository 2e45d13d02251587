// The update kernels. A thread loads a few adjacent elements, a pack, of each operand before it
// uses any, so that the loads overlap. The packs of one crew of threads make a unit.
#pragma once

#include "cuda/pack.h"

namespace stepwell::cuda {

/// A Shape says what a kernel is compiled for. This one is one rule on contiguous tensors, in
/// formats that are known at compile time.
template <class Rule, class Formats>
struct FusedShape {
  template <class F>
  using Only = std::conditional_t<std::is_void_v<F>, Choice<false>, Choice<false, F>>;

  using Value = float;
  using Rules = TypeList<Rule>;
  using Weight = Only<typename Formats::Weight>;
  using Grad = Only<typename Formats::Grad>;
  template <std::size_t kIndex>
  using Moment = Only<format::MomentFormat<Rule, typename Formats::Moment, kIndex>>;
  static constexpr bool kGeneral = false;
  static constexpr int kWidth =
      std::is_same_v<Formats, format::Fused<format::F32, format::F32, format::F32>> ? 4 : 8;
};

/// Any rule, format, strides or rows, chosen at run time.
template <class T>
struct GeneralShape;

template <>
struct GeneralShape<float> {
  template <class... Formats>
  using Any = Choice<true, format::F32, format::Stochastic<format::Bf16>, Formats...>;
  using Bf16 = format::Bf16;
  using Fp16 = format::Fp16;

  using Value = float;
  using Rules = rule::All;
  using Weight = Any<format::Nearest<Bf16>, format::Nearest<Fp16>, format::Stochastic<Fp16>,
                     format::Mastered<Bf16>, format::Mastered<Fp16>, format::Tracked<Bf16>,
                     format::Tracked<Fp16>, format::Split>;
  using Grad = Choice<true, format::F32, format::Nearest<Bf16>, format::Nearest<Fp16>>;
  template <std::size_t>
  using Moment = Any<format::Block8<false>, format::Block8<true>>;
  static constexpr bool kGeneral = true;
  static constexpr int kWidth = 8;
};

template <>
struct GeneralShape<double> {
  using Value = double;
  using Rules = rule::All;
  using Weight = Choice<false, format::F64>;
  using Grad = Weight;
  template <std::size_t>
  using Moment = Choice<true, format::F64>;
  static constexpr bool kGeneral = true;
  static constexpr int kWidth = 2;
};

/// Any rule and formats, on contiguous tensors. All threads of a block take the same branches.
template <class T>
struct ContiguousShape : GeneralShape<T> {
  static constexpr bool kGeneral = false;
};

template <class Shape>
class Update {
 public:
  using Shared = NoSharedMemory;
  static constexpr int kWidth = Shape::kWidth;
  static constexpr std::int64_t kUnit = kCrew * kWidth;  // The elements of one crew.
  static constexpr bool kHasOneRule = Shape::Rules::kSize == 1;
  // With 8-bit moments, or with choices to make, the instructions take about as long as the memory.
  // So whole tiles have a path of their own, which also prefetches the next.
  static constexpr bool kHasUsualPath =
      !Shape::kGeneral && (!kHasOneRule || Shape::template Moment<0>::kScaled);
  static constexpr std::int64_t kLongestRun = (kHasUsualPath ? 2 : 1) * cuda::kLongestRun;

  /// The most units that one row can touch.
  STEPWELL_INLINE static std::int64_t units_per_row(const Sparse& sparse) {
    return sparse.width % kUnit == 0 ? sparse.width / kUnit
                                     : (sparse.width + kUnit - 2) / kUnit + 1;
  }

  /// A lazy job has work for the rows of its gradient, however large the weight.
  static std::int64_t tiles(const Job& job, const Sparse* sparse) {
    const std::int64_t units = sparse && sparse->lazy && job.size > 0
                                   ? sparse->count * units_per_row(*sparse)
                                   : (job.size + kUnit - 1) / kUnit;
    return (units + kCrews - 1) / kCrews;
  }

  template <class Block>
  STEPWELL_INLINE static void run(const Launch& launch, Shared&, Block& block) {
    if (launch.control().skipped) return;
    const auto visit = [&](const Job& job, std::int64_t at, std::int64_t end)
                           STEPWELL_INLINE_LAMBDA { run_tiles(launch, job, at, end, block); };
    for_each_piece(launch, block.index(), visit);
  }

 private:
  using T = typename Shape::Value;
  static constexpr std::int64_t kAnyRow = -1;
  template <class Record, bool kHasRoom>
  using Held = std::conditional_t<kHasRoom, Record, const Record&>;
  using GradPack = Pack<typename Shape::Grad, T, kWidth>;
  using WeightPack = Pack<typename Shape::Weight, T, kWidth>;
  template <std::size_t kIndex>
  using MomentPack = Pack<typename Shape::template Moment<kIndex>, T, kWidth>;

  struct State {
    static constexpr bool kHasPeaks = Shape::template Moment<0>::kScaled;

    T weights[kWidth];
    T moments[kMaxMoments][kWidth];
    format::Peaks peaks[kMaxMoments];
    std::uint32_t old_tops[kMaxMoments];
  };

  template <class Block>
  STEPWELL_INLINE static void run_tiles(const Launch& launch, const Job& found, std::int64_t at,
                                        std::int64_t end, Block& block) {
    // In registers where there is room: a load of these would queue behind the elements' loads.
    const Held<Job, kHasOneRule> job = found;
    const Held<Prepared, kHasOneRule> prepared = launch.control().prepared[job.number];
    std::uint32_t terms = 0;  // Of the checksum.
    [[maybe_unused]] const std::int64_t usual =
        kHasUsualPath ? clamped<std::int64_t>(whole_tiles(job), 0, end) : 0;
    STEPWELL_KEEP_LOOP
    for (; at < end; ++at) {
      block.template crews<!Shape::kGeneral>([&](auto& crew) STEPWELL_INLINE_LAMBDA {
        const std::int64_t slot = at * kCrews + crew.index();
        if constexpr (Shape::kGeneral) {
          run_general(launch, job, prepared, slot, crew, terms);
        } else {
          if constexpr (kHasUsualPath) {
            const bool has_next = at + 1 < usual;
            if (at < usual && try_usual_unit(launch, job, prepared, slot, has_next, crew, terms))
              return;
          }
          run_unit(launch, job, prepared, slot, 0, job.size, kAnyRow, crew, terms);
        }
      });
    }
    if constexpr (Shape::Weight::kMayBeSplit) {
      const bool is_lazy = Shape::kGeneral && job.sparse.offset && launch[job.sparse].lazy;
      if (job.checksum && !is_lazy) block.add(job.checksum, terms);
    }
  }

  /// Under a lazy gradient, a unit belongs to the first row that touches it. Its crew takes those
  /// rows one after the other, as the CPU does, which matters to the bits of 8-bit moments.
  template <class Crew>
  STEPWELL_INLINE static void run_general(const Launch& launch, const Job& job,
                                          const Prepared& prepared, std::int64_t slot, Crew& crew,
                                          std::uint32_t& terms) {
    const Sparse* const lazy =
        job.sparse.offset && launch[job.sparse].lazy ? &launch[job.sparse] : nullptr;
    const auto start_of = [&](std::int64_t at) {
      return at < lazy->count ? static_cast<std::int64_t>(lazy->sorted_rows[at]) * lazy->width
                              : job.size;
    };
    std::int64_t unit = slot, at = 0, from = 0, length = job.size;
    if (lazy) {
      at = slot / units_per_row(*lazy);
      from = start_of(at);
      length = lazy->width;
      unit = from / kUnit + slot % units_per_row(*lazy);
      if (at >= lazy->count || (at > 0 && start_of(at - 1) + length > unit * kUnit)) return;
    }
    if (from + length <= unit * kUnit) return;
    STEPWELL_KEEP_LOOP
    while (from < job.size && from < (unit + 1) * kUnit) {
      run_unit(launch, job, prepared, unit, from, from + length, lazy ? at : kAnyRow, crew, terms);
      if (!lazy || from + length >= (unit + 1) * kUnit) return;
      at = find_row(*lazy, lazy->sorted_rows[at] + 1);
      from = start_of(at);
    }
  }

  STEPWELL_INLINE static Array array(const Launch& launch, const Job& job, int operand) {
    if constexpr (Shape::kGeneral) {
      Array result = Array::of(launch, job, operand);
      result.main.uses_cursor = result.extra.uses_cursor = true;
      return result;
    } else {
      return {job.streams.of[operand], job.formats[operand], {}, {}};
    }
  }

  /// A pack of a sparse gradient comes row by row from the sums, and so usually in one piece.
  STEPWELL_INLINE static void fetch_gradient(const Launch& launch, const Job& job,
                                             const Place& place, std::int64_t sorted_row,
                                             GradPack& grad) {
    const Array whole = array(launch, job, kGrad);
    STEPWELL_KEEP_LOOP
    for (Place piece = place; piece.begin < place.end; piece.begin = piece.end) {
      Array source = whole;
      if (job.sparse.offset) {
        const Sparse& sparse = launch[job.sparse];
        std::int64_t at = sorted_row, row = 0;
        if (sorted_row == kAnyRow) {
          row = (place.first + piece.begin) / sparse.width;
          at = find_row(sparse, static_cast<std::uint64_t>(row));
          const std::int64_t row_end = (row + 1) * sparse.width - place.first;
          piece.end = static_cast<int>(clamped<std::int64_t>(row_end, 0, place.end));
          if (at == sparse.count || sparse.sorted_rows[at] != static_cast<std::uint64_t>(row))
            continue;
        } else {
          row = static_cast<std::int64_t>(sparse.sorted_rows[at]);
        }
        source.stream.main += (at - row) * sparse.width * std::int64_t{sizeof(T)};
      }
      grad.fetch(source, piece);
    }
  }

  /// A pack for each buffer from number k on, in that buffer's own formats.
  template <std::size_t k = 0, bool kIsLast = k + 1 == kMaxMoments>
  struct MomentPacks {
    MomentPack<k> pack;
    std::conditional_t<kIsLast, std::monostate, MomentPacks<k + 1>> rest;

    template <class Visit>
    STEPWELL_INLINE void for_each(const Visit& visit) {
      visit(k, pack);
      if constexpr (!kIsLast) rest.for_each(visit);
    }
  };

  /// Updates the unit's share of the elements [from, to). If those are one row of a sparse
  /// gradient, `sorted_row` may give its position among the sorted ones.
  template <class Crew>
  STEPWELL_INLINE static void run_unit(const Launch& launch, const Job& job,
                                       const Prepared& prepared, std::int64_t unit,
                                       std::int64_t from, std::int64_t to, std::int64_t sorted_row,
                                       Crew& crew, std::uint32_t& terms) {
    const std::uint32_t key = prepared.draw_key;
    const auto place_of = [&](int member) {
      return Place::within<kWidth>(unit * kUnit + member * kWidth, from, to, job.size);
    };
    crew.exchange(
        [&](int member) {
          return compute<false>(launch, job, prepared, place_of(member), sorted_row);
        },
        [&](int member, const State& state) {
          std::uint32_t tops[kMaxMoments];
          find_tops(job, state, tops);
          terms += store<false>(launch, job, state, tops, key, place_of(member));
        });
  }

  /// How many of a job's first tiles have only whole packs.
  STEPWELL_INLINE static std::int64_t whole_tiles(const Job& job) {
    auto bits = reinterpret_cast<std::uintptr_t>(job.streams.of[kWeight].extra);
    STEPWELL_UNROLL
    for (const Stream& stream : job.streams.of)
      bits |= reinterpret_cast<std::uintptr_t>(stream.main);
    return bits % 16 == 0 ? job.size / (kUnit * kCrews) : 0;
  }

  STEPWELL_INLINE static bool has_nan(const T (&values)[kWidth]) {
    bool found = false;
    STEPWELL_UNROLL
    for (const T x : values) found |= std::isnan(x);
    return found;
  }

  /// run_unit() for a whole unit that has no NaN, and no element to cut down. That spares it the
  /// bounds, the search for the second largest element, and much of the rounding. Otherwise it
  /// returns false, and has written nothing.
  template <class Crew>
  STEPWELL_INLINE static bool try_usual_unit(const Launch& launch, const Job& job,
                                             const Prepared& prepared, std::int64_t unit,
                                             bool has_next, Crew& crew, std::uint32_t& terms) {
    const auto place_of = [&](int member) {
      return Place::whole<kWidth>(unit * kUnit + member * kWidth, has_next, kUnit * kCrews);
    };
    return crew.try_exchange(
        [&](int member) { return compute<true>(launch, job, prepared, place_of(member), kAnyRow); },
        [&](const State& state) {
          bool is_unusual = has_nan(state.weights);
          rule::for_each_constant<kMaxMoments>([&]<std::size_t k>() {
            is_unusual |= has_nan(state.moments[k]);
            is_unusual |= MomentPack<k>::may_cut(job.formats[kFirstMoment + k], state.peaks[k].top,
                                                 state.old_tops[k]);
          });
          return is_unusual;
        },
        [&](int member, const State& state) {
          std::uint32_t tops[kMaxMoments];
          STEPWELL_UNROLL
          for (std::size_t k = 0; k < kMaxMoments; ++k) tops[k] = state.peaks[k].top;
          terms += store<true>(launch, job, state, tops, prepared.draw_key, place_of(member));
        });
  }

  /// Returns the checksum's terms.
  template <bool kIsUsual>
  STEPWELL_INLINE static std::uint32_t store(const Launch& launch, const Job& job,
                                             const State& state,
                                             const std::uint32_t (&tops)[kMaxMoments],
                                             std::uint32_t key, const Place& place) {
    const std::uint32_t terms = WeightPack::template store<kIsUsual>(
        array(launch, job, kWeight), state.weights, key, place, kWeight, 0);
    rule::for_each_constant<kMaxMoments>([&]<std::size_t k>() {
      MomentPack<k>::template store<kIsUsual>(array(launch, job, kFirstMoment + k),
                                              state.moments[k], key, place, kFirstMoment + k,
                                              tops[k]);
    });
    return terms;
  }

  STEPWELL_INLINE static void find_tops(const Job& job, const State& state,
                                        std::uint32_t (&tops)[kMaxMoments]) {
    bool has_cut = false;
    rule::for_each_constant<2 * kMaxMoments>([&]<std::size_t turn>() {
      constexpr std::size_t k = turn % kMaxMoments;
      if constexpr (turn == k) tops[k] = state.old_tops[k];
      MomentPack<k>::template move_top<turn != k>(job.formats[kFirstMoment + k], state.peaks[k],
                                                  tops[k], has_cut);
    });
  }

  template <bool kIsUsual>
  STEPWELL_INLINE static State compute(const Launch& launch, const Job& found,
                                       const Prepared& prepared, const Place& place,
                                       [[maybe_unused]] std::int64_t sorted_row) {
    const Held<Job, !Shape::kGeneral> job = found;  // So that it is loaded before the elements.
    GradPack grad;
    WeightPack weight;
    MomentPacks<> moments;
    if constexpr (Shape::kGeneral) {
      fetch_gradient(launch, job, place, sorted_row, grad);
    } else {
      grad.fetch(array(launch, job, kGrad), place);
    }
    weight.fetch(array(launch, job, kWeight), place);
    moments.for_each(
        [&](int k, auto& pack) { pack.fetch(array(launch, job, kFirstMoment + k), place); });

    State state{};
    T grads[kWidth] = {};
    grad.decode(job.formats[kGrad], grads);
    weight.decode(job.formats[kWeight], state.weights);
    moments.for_each([&](int k, auto& pack) {
      pack.decode(job.formats[kFirstMoment + k], state.moments[k]);
      state.old_tops[k] = pack.old_top();
    });

    Shape::Rules::for_each([&]<class Rule>() {
      if (kHasOneRule || job.rule == rule::All::kId<Rule>) {
        apply<Rule>(prepared, grads, place, state);
      }
    });
    rule::for_each_constant<kMaxMoments>([&]<std::size_t k>() {
      state.peaks[k] =
          MomentPack<k>::template peaks<kIsUsual>(job.formats[kFirstMoment + k], state.moments[k],
                                                  prepared.draw_key, place, kFirstMoment + k);
    });
    return state;
  }

  template <class Rule>
  STEPWELL_INLINE static void apply(const Prepared& prepared, const T (&grads)[kWidth],
                                    const Place& place, State& state) {
    using Coefficients = typename Rule::template Coefficients<T>;
    const auto scalar = [&](std::size_t i) -> T {
      if constexpr (sizeof(T) == 8) return prepared.wide[i];
      if constexpr (sizeof(T) == 4) return prepared.narrow[i];
    };
    rule::Numbers<T, Coefficients> numbers;
    STEPWELL_UNROLL
    for (std::size_t i = 0; i < numbers.kCount; ++i) numbers.at[i] = scalar(i);
    const auto coefficients = __builtin_bit_cast(Coefficients, numbers);
    const T grad_factor = scalar(rule::kMaxCoefficients);

    STEPWELL_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      T moments[kMaxMoments];
      STEPWELL_UNROLL
      for (std::size_t k = 0; k < kMaxMoments; ++k) moments[k] = state.moments[k][i];
      rule::advance<Rule>(coefficients, state.weights[i], grads[i] * grad_factor, moments);
      // Other rows that share a scale are stored again, with the values that they had.
      if (Shape::kGeneral && !place.has(i)) continue;
      STEPWELL_UNROLL
      for (std::size_t k = 0; k < kMaxMoments; ++k) {
        state.moments[k][i] = lane::flush_subnormal(moments[k]);
      }
    }
  }
};

}  // namespace stepwell::cuda
