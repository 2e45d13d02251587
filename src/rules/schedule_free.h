// Schedule-free AdamW. The buffer z takes Adam's steps, without momentum. x is a running mean of z,
// and is what one evaluates. The weight is y, a point between them, so x needs no memory.
#pragma once

#include "rules/rule.h"

namespace stepwell::rule {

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

struct ScheduleFree {
  static constexpr const char* kVariant = "";
  static constexpr Clock kClock = Clock::none;
  static constexpr std::array kState{
      Buffer{"exp_avg_sq", Range::non_negative},
      Buffer{.name = "z", .precision = Precision::full, .start = {.as_weight = true}}};

  template <class T>
  struct Coefficients {
    T beta2, gain2, eps, decay, share, y_rate, z_rate, is_first_step;
  };

  STEPWELL_INLINE static bool serves(const rules::AdamWScheduleFree&) { return true; }
  /// Only to know a tensor's first step. The formulas use the group's count, as the package does.
  static bool counts_steps(const rules::AdamWScheduleFree&) { return true; }

  /// Counts the next step in the progress, and returns that step's share in the mean x.
  STEPWELL_INLINE static double advance(rules::AdamWScheduleFree& o) {
    o.scheduled_lr = o.k < o.warmup_steps ? o.lr * ((o.k + 1) / o.warmup_steps) : o.lr;
    o.lr_max = larger(o.scheduled_lr, o.lr_max);
    o.k += 1;
    const double weight = real_power(o.k, o.r) * real_power(o.lr_max, o.weight_lr_power);
    o.weight_sum += weight;
    if (!base::is_finite(o.weight_sum)) return INFINITY;  // The step refuses that.
    return o.weight_sum == 0 ? 0 : weight / o.weight_sum;
  }

  /// The bias correction goes into the scalars, as in rules/adam.h.
  STEPWELL_INLINE static Coefficients<double> coefficients(rules::AdamWScheduleFree o,
                                                           std::int64_t step) {
    const double share = advance(o);
    const double s = root(1 - power(o.beta2, static_cast<std::int64_t>(o.k)));
    return {.beta2 = o.beta2,
            .gain2 = 1 - o.beta2,
            .eps = o.eps * s,
            .decay = o.weight_decay / s,
            .share = share,
            .y_rate = o.scheduled_lr * s * (1 - o.beta1 * (1 - share)),
            .z_rate = o.scheduled_lr * s,
            .is_first_step = step == 1 ? 1.0 : 0.0};
  }

  template <class T, class L>
  STEPWELL_INLINE static void update(const Coefficients<T>& c, L& y, L g, L* state) {
    L& v = state[0];
    L& z = state[1];
    v = c.beta2 * v + c.gain2 * g * g;
    const L direction = with_l2(c.decay, y, g / (root(v) + c.eps));
    y = y + (c.share * (z - y) - c.y_rate * direction);
    z = z - c.z_rate * direction;
  }
};

TypeList<ScheduleFree> serving(rules::AdamWScheduleFree);

}  // namespace stepwell::rule
