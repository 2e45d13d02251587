// What an update rule consists of. A rule is written once, and every back end compiles it into its
// own loops: dense tensors on each instruction set, table rows, and the GPU.
//
// A rule is a struct with these members, where `o` is a struct of stepwell::rules:
//
//   kVariant            what messages add to the name of `o`, such as " with momentum"
//   kState              a std::array that declares each buffer of state; see rules/state.h
//   kClock              what each row of a table stores to know its step; see rules/state.h
//   Coefficients<T>     its scalars for one tensor and one step: up to kMaxCoefficients of type T
//   serves(o)           whether it is the rule for these settings
//   counts_steps(o)     whether a dense tensor stores a step count under these settings
//   coefficients(o, t)  the scalars of step t, from 1, in fp64; a back end rounds them once
//   update(c, p, g, s)  the arithmetic, on one lane each of the weight, gradient and buffers
//
// A rule may have rests(o), which says that a gradient of zero leaves the weight and the state as
// they are. A step then passes over the rows that a sparse gradient lacks.
//
// A rule that keeps numbers for a whole group declares them as kGroupState. Its coefficients(o, t,
// numbers) gets a copy of them, and its advance(o, numbers) counts a step in them.
//
// Functions that a loop or a GPU calls are marked STEPWELL_INLINE. After the struct, declare an
// overload of serving(settings), whose return type lists the rules that may serve those settings.
// It is never defined. A rule with state for each row is listed by serving_only_rows(). Its
// update_row(c, mean of g * g, s) advances that state, and returns the coefficients of ForElements,
// the rule that then runs on the row's elements.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "lane/lane.h"
#include "lane/type_list.h"
#include "rules/state.h"
#include "stepwell/rules.h"

namespace stepwell::rule {

using namespace lane;

inline constexpr std::size_t kMaxCoefficients = 8;

/// By repeated squaring: std::pow differs between C libraries.
STEPWELL_INLINE double power(double base, std::int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent >>= 1) {
    if (exponent & 1) result *= base;
    base *= base;
  }
  return result;
}

/// By squares and square roots, which unlike std::pow give the same bits everywhere.
STEPWELL_INLINE double real_power(double base, double exponent) {
  const double magnitude = smaller(larger(exponent, -exponent), 0x1p62);
  const auto whole = static_cast<std::int64_t>(magnitude);
  double result = power(base, whole);
  for (double rest = magnitude - static_cast<double>(whole); rest > 0;) {
    base = root(base);
    rest *= 2;
    if (rest < 1) continue;
    result *= base;
    rest -= 1;
  }
  return exponent < 0 ? 1 / result : result;
}

/// An array with the layout of a rule's coefficients, for code that treats them all alike.
template <class T, class Coefficients>
struct Numbers {
  static constexpr std::size_t kCount = sizeof(Coefficients) / sizeof(T);
  static_assert(kCount <= kMaxCoefficients);

  T at[kCount];
};

/// The coefficients in the precision of the loop that uses them.
template <class T, template <class> class Coefficients>
STEPWELL_INLINE Coefficients<T> rounded(const Coefficients<double>& exact) {
  using From = Numbers<double, Coefficients<double>>;
  const auto from = __builtin_bit_cast(From, exact);
  Numbers<T, Coefficients<T>> to;
  for (std::size_t i = 0; i < From::kCount; ++i) to.at[i] = static_cast<T>(from.at[i]);
  return __builtin_bit_cast(Coefficients<T>, to);
}

/// The gradient with its L2 term. Without the test, an infinite weight would make it NaN even where
/// there is no such term.
template <class T, class L>
STEPWELL_INLINE L with_l2(T l2, L p, L g) {
  return l2 != 0 ? g + l2 * p : g;
}

/// Calls `visit.template operator()<k>()` for each k below kCount, unrolled.
template <std::size_t kCount, class Visit>
STEPWELL_INLINE constexpr void for_each_constant([[maybe_unused]] const Visit& visit) {
  if constexpr (kCount > 0) {
    for_each_constant<kCount - 1>(visit);
    visit.template operator()<kCount - 1>();
  }
}

template <class R>
inline constexpr std::size_t kBufferCount = R::kState.size();

template <class R, std::size_t k>
inline constexpr bool kStartsAsWeight = R::kState[k].start.as_weight;

template <class R>
concept HasGroupState = requires { R::kGroupState; };

/// The scalars of step t under any rule.
template <class R, class Settings>
STEPWELL_INLINE auto coefficients_of(const Settings& settings, std::int64_t step,
                                     [[maybe_unused]] const GroupState& numbers) {
  if constexpr (HasGroupState<R>) return R::coefficients(settings, step, numbers);
  if constexpr (!HasGroupState<R>) return R::coefficients(settings, step);
}

/// One step of rule R on one lane. This is what the back ends call.
template <class R, std::size_t k = 0, class Coefficients, class L>
STEPWELL_INLINE void advance(const Coefficients& c, L& p, L g, L* state) {
  if constexpr (k == kBufferCount<R>) {
    R::update(c, p, g, state);
  } else {
    if constexpr (kStartsAsWeight<R, k>) state[k] = c.is_first_step != 0 ? p : state[k];
    advance<R, k + 1>(c, p, g, state);
  }
}

}  // namespace stepwell::rule
