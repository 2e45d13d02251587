// The two elementwise parts of Muon. step/matrices/ runs the first, makes its result orthogonal,
// and then runs the second.
#pragma once

#include "rules/rule.h"

namespace stepwell::rule {

/// Updates the momentum. Its "weight" is scratch memory, which gets the direction of the step.
struct MuonDirection {
  static constexpr const char* kVariant = "";
  static constexpr Clock kClock = Clock::none;
  static constexpr std::array kState{Buffer{"momentum_buffer"}};

  /// The last two are MuonMove's. They are here so that their range is checked before any write.
  template <class T>
  struct Coefficients {
    T mu, gain, nesterov, lr, decay;
  };

  STEPWELL_INLINE static bool serves(const rules::Muon&) { return true; }
  static bool counts_steps(const rules::Muon&) { return false; }

  STEPWELL_INLINE static Coefficients<double> coefficients(const rules::Muon& o, std::int64_t) {
    return {.mu = o.momentum,
            .gain = 1 - o.momentum,
            .nesterov = o.nesterov ? 1.0 : 0.0,
            .lr = o.lr,
            .decay = o.lr * o.weight_decay};
  }

  template <class T, class L>
  STEPWELL_INLINE static void update(const Coefficients<T>& c, L& direction, L g, L* state) {
    L& buffer = state[0];
    buffer = buffer + c.gain * (g - buffer);
    direction = c.nesterov != 0 ? g + c.mu * (buffer - g) : buffer;
  }
};

/// Moves the weight. Its "gradient" is the orthogonal direction.
struct MuonMove {
  static constexpr const char* kVariant = "";
  static constexpr Clock kClock = Clock::none;
  static constexpr std::array<Buffer, 0> kState{};

  template <class T>
  struct Coefficients {
    T lr, shrink;
  };

  STEPWELL_INLINE static bool serves(const rules::Muon&) { return false; }
  static bool counts_steps(const rules::Muon&) { return false; }

  STEPWELL_INLINE static Coefficients<double> coefficients(const rules::Muon& o, std::int64_t) {
    return {.lr = o.lr, .shrink = 1 - o.lr * o.weight_decay};
  }

  template <class T, class L>
  STEPWELL_INLINE static void update(const Coefficients<T>& c, L& p, L g, L*) {
    p = c.shrink * p - c.lr * g;
  }
};

TypeList<MuonDirection, MuonMove> serving(rules::Muon);

}  // namespace stepwell::rule
