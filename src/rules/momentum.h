// Stochastic gradient descent, with and without momentum.
#pragma once

#include "rules/rule.h"

namespace stepwell::rule {

/// SGD without momentum, and Sum. Neither keeps state.
struct Descent {
  static constexpr const char* kVariant = "";
  static constexpr Clock kClock = Clock::none;
  static constexpr std::array<Buffer, 0> kState{};

  template <class T>
  struct Coefficients {
    T lr, l2;
  };

  STEPWELL_INLINE static bool serves(const rules::SGD& o) { return o.momentum == 0; }
  static bool counts_steps(const rules::SGD&) { return false; }
  static bool rests(const rules::SGD& o) { return o.weight_decay == 0; }

  STEPWELL_INLINE static Coefficients<double> coefficients(const rules::SGD& o, std::int64_t) {
    return {.lr = o.lr, .l2 = o.weight_decay};
  }

  STEPWELL_INLINE static bool serves(const rules::Sum&) { return true; }
  static bool counts_steps(const rules::Sum&) { return false; }
  static bool rests(const rules::Sum&) { return true; }

  STEPWELL_INLINE static Coefficients<double> coefficients(const rules::Sum&, std::int64_t) {
    return {.lr = -1, .l2 = 0};
  }

  template <class T, class L>
  STEPWELL_INLINE static void update(const Coefficients<T>& c, L& p, L g, L*) {
    p = p - c.lr * with_l2(c.l2, p, g);
  }
};

struct Momentum {
  static constexpr const char* kVariant = " with momentum";
  static constexpr Clock kClock = Clock::steps;
  static constexpr std::array kState{Buffer{.name = "momentum_buffer", .may_start_late = true}};

  template <class T>
  struct Coefficients {
    T lr, l2, mu, gain, nesterov;
  };

  STEPWELL_INLINE static bool serves(const rules::SGD& o) { return o.momentum != 0; }
  static bool counts_steps(const rules::SGD& o) { return o.dampening != 0; }

  /// As in PyTorch, the first gradient is not dampened.
  STEPWELL_INLINE static Coefficients<double> coefficients(const rules::SGD& o, std::int64_t step) {
    return {.lr = o.lr,
            .l2 = o.weight_decay,
            .mu = o.momentum,
            .gain = step == 1 ? 1 : 1 - o.dampening,
            .nesterov = o.nesterov ? 1.0 : 0.0};
  }

  template <class T, class L>
  STEPWELL_INLINE static void update(const Coefficients<T>& c, L& p, L g, L* state) {
    L& u = state[0];
    g = with_l2(c.l2, p, g);
    u = c.mu * u + c.gain * g;
    p = p - c.lr * (c.nesterov != 0 ? g + c.mu * u : u);
  }
};

TypeList<Descent, Momentum> serving(rules::SGD);
TypeList<Descent> serving(rules::Sum);

}  // namespace stepwell::rule
