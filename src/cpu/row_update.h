// The loop that updates rows by a rule. It is part of row_kernels.cpp.
#pragma once

#include "cpu/row_access.h"
#include "formats/random.h"

namespace stepwell::cpu::STEPWELL_ISA {

using lane::flush_subnormal;

/// The mean of a row's squared gradient. It has 16 partial sums, whatever the width of a vector.
template <class Element>
STEPWELL_INLINE float mean_square(const Element* p, const float* g, float factor, float l2,
                                  std::int64_t dim) {
  constexpr int kVectors = 16 / kLanes;
  Floats sums[kVectors];
  for (Floats& sum : sums) sum = 0;
  along_row(dim, [&](std::int64_t at, int lanes) __attribute__((always_inline)) {
    const Floats x =
        rule::with_l2(l2, load_row(p + at, lanes), load_floats(g + at, lanes) * factor);
    Floats& sum = sums[static_cast<std::uint64_t>(at) / kLanes % kVectors];
    sum = sum + x * x;
  });
  return sum_in_halves(sums) / static_cast<float>(dim);
}

/// Where one row's data is.
struct Row {
  void* weights;
  std::byte* state;
};

/// Advances the row's clock, and returns its coefficients for this step.
template <class R, class Settings>
STEPWELL_INLINE auto row_coefficients(Settings settings, const float* lr_factor, float* scalars) {
  if constexpr (requires { settings.lr; }) {
    if (lr_factor) settings.lr *= *lr_factor;
  }
  if constexpr (R::kClock == rule::Clock::powers) {
    float* const powers = scalars;
    const double power1 = powers[0] * settings.beta1, power2 = powers[1] * settings.beta2;
    powers[0] = flush_subnormal(static_cast<float>(power1));
    powers[1] = flush_subnormal(static_cast<float>(power2));
    return rule::rounded<float>(R::from_powers(settings, power1, power2));
  } else if constexpr (R::kClock == rule::Clock::steps) {
    std::uint32_t& step = *reinterpret_cast<std::uint32_t*>(scalars);
    if (step != UINT32_MAX) ++step;
    return rule::rounded<float>(R::coefficients(settings, step));
  } else {
    return rule::rounded<float>(R::coefficients(settings, 1));
  }
}

/// Applies rule R to each element of one row. `draw_key` is for stochastic rounding.
template <class R, class Element>
STEPWELL_INLINE void apply(const typename R::template Coefficients<float>& coefficients,
                           const Row row, std::int64_t dim, const float* grad, float factor,
                           std::uint32_t draw_key) {
  constexpr int kMoments = rule::kBufferCount<R>;
  auto* const weights = static_cast<Element*>(row.weights);
  auto* const stored = reinterpret_cast<Element*>(row.state);
  along_row(dim, [&](std::int64_t at, int lanes) __attribute__((always_inline)) {
    Floats p = load_row(weights + at, lanes), moments[kMoments + 1];
    for (int m = 0; m < kMoments; ++m) moments[m] = load_row(stored + m * dim + at, lanes);
    rule::advance<R>(coefficients, p, load_floats(grad + at, lanes) * factor, moments);
    const Words noise = format::element_noise(draw_key, at, Words::lane_numbers());
    store_row(p, format::draw(noise, 0), weights + at, lanes);
#pragma GCC unroll 4
    for (int m = 0; m < kMoments; ++m) {
      store_row(flush_subnormal(moments[m]), format::draw(noise, m + 1), stored + m * dim + at,
                lanes);
    }
  });
}

/// Whether R keeps some of its state by the row.
template <class R>
constexpr bool kKeepsRowState = requires { typename R::ForElements; };

/// What is left to do for each element once a row's own state has advanced.
template <class R>
typename R::ForElements element_rule_of(R*);
template <class R>
R element_rule_of(const R*);
template <class R>
using ElementRule = decltype(element_rule_of(static_cast<R*>(nullptr)));

/// Advances all that a row keeps once, and returns the coefficients of its ElementRule.
template <class R, class Element, class Settings>
STEPWELL_INLINE auto advance_row(const Settings& settings, const float* lr_factor, const Row row,
                                 std::int64_t dim, const float* grad, float factor) {
  const std::size_t moments = rule::kBufferCount<ElementRule<R>> * static_cast<std::size_t>(dim);
  float* const scalars = reinterpret_cast<float*>(
      row.state + scalars_after(static_cast<std::uint32_t>(moments * sizeof(Element))));
  const auto coefficients = row_coefficients<R>(settings, lr_factor, scalars);
  if constexpr (kKeepsRowState<R>) {
    constexpr std::size_t kClockWords = rule::row_buffers_of(R::kClock).size();
    const float mean =
        mean_square(static_cast<Element*>(row.weights), grad, factor, coefficients.l2, dim);
    return R::update_row(coefficients, mean, scalars + kClockWords);
  } else {
    return coefficients;
  }
}

template <class R, class Element, int kVectors, class Settings>
void update_by_rule(const RowUpdate a, const Settings settings) {
  const RowPlanes& planes = a.planes;
  const std::int64_t dim = kVectors > 0 ? kVectors * kLanes : planes.dim;
  const auto factor = static_cast<float>(settings.maximize ? -a.grad_factor : a.grad_factor);
  const auto factor_of = [&](std::int64_t i) __attribute__((always_inline)) {
    return a.divisors ? factor / static_cast<float>(a.divisors[i]) : factor;
  };

  constexpr bool kHasState = R::kClock != rule::Clock::none || !R::kState.empty();
  const std::int64_t weight_bytes = std::int64_t{sizeof(Element)} * dim;
  const RecordPrefetcher prefetch_weights(weight_bytes), prefetch_state(planes.state.bytes);
  constexpr std::size_t kRing = 128;
  Row rows[kRing];
  const auto locate = [&](std::int64_t i) __attribute__((always_inline)) {
    if (i >= a.rows) return;
    Row& row = rows[static_cast<std::size_t>(i) % kRing];
    const Slot slot = a.slots[i];
    prefetch_weights(row.weights = planes.weights.at(slot));
    if constexpr (kHasState) prefetch_state(row.state = planes.state.at<std::byte>(slot));
  };

  // A row's coefficients and its update are each a long chain of roots and divisions. So the
  // coefficients of several rows are made first, and their chains overlap. Those that depend on the
  // weights cannot be, since a row may come twice.
  constexpr std::int64_t kBurst = 8;
  std::int64_t burst = kBurst;
  if constexpr (kKeepsRowState<R>) burst = R::coefficients(settings, 1).l2 == 0 ? burst : 1;
  const std::int64_t ahead =
      kBurst + RecordPrefetcher(weight_bytes + planes.state.bytes).distance() / 2;
  static_assert(2 * kBurst + RecordPrefetcher::kLongest / 2 <= kRing);
  for (std::int64_t i = 0; i < ahead; ++i) locate(i);
  for (std::int64_t first = 0; first < a.rows; first += burst) {
    const std::int64_t size = a.rows - first < burst ? a.rows - first : burst;
    // Back to back, so that their misses in the TLB overlap.
    for (std::int64_t j = 0; j < size; ++j) locate(first + j + ahead);
    typename ElementRule<R>::template Coefficients<float> coefficients[kBurst];
    for (std::int64_t j = 0, i = first; j < size; ++j, ++i) {
      if (a.slots[i] < kFirstRow) continue;
      const float* const lr_factor = planes.factors.bytes ? planes.factors.at(a.slots[i]) : nullptr;
      coefficients[j] =
          advance_row<R, Element>(settings, lr_factor, rows[static_cast<std::size_t>(i) % kRing],
                                  dim, a.grads + i * dim, factor_of(i));
    }
    for (std::int64_t j = 0, i = first; j < size; ++j, ++i) {
      if (a.slots[i] < kFirstRow) continue;
      const auto draw_key =
          static_cast<std::uint32_t>(format::mix(a.rounding_seed + a.keys[i]) >> 32);
      apply<ElementRule<R>, Element>(coefficients[j], rows[static_cast<std::size_t>(i) % kRing],
                                     dim, a.grads + i * dim, factor_of(i), draw_key);
    }
  }
}

template <class Settings>
void update(const RowUpdate& args) {
  const Settings& settings = *static_cast<const Settings*>(args.settings);
  bool done = false;
  rule::ForRows<Settings>::for_each([&]<class R>() {
    if (done || !R::serves(settings)) return;
    with_element(args.planes.weights, [&]<class Element>() {
      const auto loop = [&]<int kVectors>() {
        update_by_rule<R, Element, kVectors>(args, settings);
      };
      // Only a rule with so little work for each element gains from a loop for each width.
      if constexpr (kKeepsRowState<R>) {
        with_width(args.planes.dim, loop);
      } else {
        loop.template operator()<0>();
      }
    });
    done = true;
  });
}

}  // namespace stepwell::cpu::STEPWELL_ISA
