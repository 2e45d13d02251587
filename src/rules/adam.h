// Adam and AdamW divide a running mean of the gradient by the root of a running mean of its square.
#pragma once

#include "rules/rule.h"

namespace stepwell::rule {

template <class O>
concept AdamSettings = std::same_as<O, rules::Adam> || std::same_as<O, rules::AdamW>;

/// The two differ only in the coefficient that takes the weight decay.
template <bool kAmsgrad>
struct AdamFamily {
  static constexpr const char* kVariant = kAmsgrad ? " with amsgrad" : "";
  static constexpr Clock kClock = Clock::powers;

  static constexpr auto kState = [] {
    constexpr Buffer m{"exp_avg"}, v{"exp_avg_sq", Range::non_negative};
    if constexpr (kAmsgrad) {
      return std::array{
          m, v, Buffer{.name = "max_exp_avg_sq", .values = v.values, .may_start_late = true}};
    } else {
      return std::array{m, v};
    }
  }();

  template <class T>
  struct Coefficients {
    T l2, shrink, beta1, gain1, beta2, gain2, step_size, eps;
  };

  STEPWELL_INLINE static bool serves(const AdamSettings auto& o) { return o.amsgrad == kAmsgrad; }
  static bool counts_steps(const AdamSettings auto&) { return true; }

  /// Both bias corrections go into the scalars, which leaves one division per element.
  template <AdamSettings O>
  STEPWELL_INLINE static Coefficients<double> from_powers(const O& o, double power1,
                                                          double power2) {
    constexpr bool kDecoupled = std::same_as<O, rules::AdamW>;
    const double s = root(1 - power2);
    return {.l2 = kDecoupled ? 0 : o.weight_decay,
            .shrink = kDecoupled ? 1 - o.lr * o.weight_decay : 1,
            .beta1 = o.beta1,
            .gain1 = 1 - o.beta1,
            .beta2 = o.beta2,
            .gain2 = 1 - o.beta2,
            .step_size = o.lr * s / (1 - power1),
            .eps = o.eps * s};
  }

  template <AdamSettings O>
  STEPWELL_INLINE static Coefficients<double> coefficients(const O& o, std::int64_t step) {
    return from_powers(o, power(o.beta1, step), power(o.beta2, step));
  }

  template <class T, class L>
  STEPWELL_INLINE static void update(const Coefficients<T>& c, L& p, L g, L* state) {
    L& m = state[0];
    L& v = state[1];
    g = with_l2(c.l2, p, g);
    m = c.beta1 * m + c.gain1 * g;
    v = c.beta2 * v + c.gain2 * g * g;
    if constexpr (kAmsgrad) state[2] = larger(state[2], v);
    p = c.shrink * p - c.step_size * (m / (root(kAmsgrad ? state[2] : v) + c.eps));
  }
};

using Adam = AdamFamily<false>;
using Amsgrad = AdamFamily<true>;

/// What row-wise Adam does to each element. The row's second moment is in `step_size`.
struct FirstMoment {
  static constexpr std::array kState{Adam::kState[0]};

  template <class T>
  struct Coefficients {
    T l2, shrink, beta1, gain1, step_size;
  };

  template <class T, class L>
  STEPWELL_INLINE static void update(const Coefficients<T>& c, L& p, L g, L* state) {
    state[0] = c.beta1 * state[0] + c.gain1 * with_l2(c.l2, p, g);
    p = c.shrink * p - c.step_size * state[0];
  }
};

/// For tables: one second moment for a whole row, of the mean of g * g.
template <bool kAmsgrad>
struct RowwiseAdam : AdamFamily<kAmsgrad> {
  using ForElements = FirstMoment;

  static constexpr const char* kVariant = kAmsgrad ? " with amsgrad and rowwise" : " with rowwise";
  static constexpr auto kState = [] {
    constexpr Buffer m = FirstMoment::kState[0];
    constexpr Buffer v{"row_exp_avg_sq", Range::non_negative, Extent::row, Precision::full};
    if constexpr (kAmsgrad) {
      return std::array{m, v, Buffer{"row_max_exp_avg_sq", v.values, v.extent, v.precision}};
    } else {
      return std::array{m, v};
    }
  }();

  STEPWELL_INLINE static bool serves(const AdamSettings auto& o) {
    return o.rowwise && o.amsgrad == kAmsgrad;
  }

  STEPWELL_INLINE static FirstMoment::Coefficients<float> update_row(const auto& c,
                                                                     float mean_square,
                                                                     float* state) {
    float v = c.beta2 * state[0] + c.gain2 * mean_square;
    state[0] = flush_subnormal(v);
    if constexpr (kAmsgrad) state[1] = flush_subnormal(v = larger(state[1], v));
    return {c.l2, c.shrink, c.beta1, c.gain1, c.step_size / (root(v) + c.eps)};
  }
};

TypeList<Adam, Amsgrad> serving(AdamSettings auto);
TypeList<RowwiseAdam<false>, RowwiseAdam<true>> serving_only_rows(AdamSettings auto);

}  // namespace stepwell::rule
