// Adagrad divides each gradient by the root of the sum of all its squares so far.
#pragma once

#include <cfloat>

#include "rules/momentum.h"

namespace stepwell::rule {

struct Adagrad {
  static constexpr const char* kVariant = "";
  static constexpr Clock kClock = Clock::steps;
  static constexpr Start kStart{.setting = "initial_accumulator_value"};
  static constexpr std::array kState{
      Buffer{.name = "sum", .values = Range::non_negative, .start = kStart}};

  template <class T>
  struct Coefficients {
    T lr, l2, eps;
  };

  STEPWELL_INLINE static bool serves(const rules::Adagrad&) { return true; }
  static bool counts_steps(const rules::Adagrad&) { return true; }
  /// Without an eps, an element that has never had a gradient would get 0 / 0.
  static bool rests(const rules::Adagrad& o) { return o.weight_decay == 0 && o.eps >= FLT_MIN; }

  STEPWELL_INLINE static Coefficients<double> coefficients(const rules::Adagrad& o,
                                                           std::int64_t step) {
    // A table does this for each row, so the usual case is spared the division.
    return {.lr = o.lr_decay == 0 ? o.lr : o.lr / (1 + static_cast<double>(step - 1) * o.lr_decay),
            .l2 = o.weight_decay,
            .eps = o.eps};
  }

  template <class T, class L>
  STEPWELL_INLINE static void update(const Coefficients<T>& c, L& p, L g, L* state) {
    L& sum = state[0];
    g = with_l2(c.l2, p, g);
    sum = sum + g * g;
    p = p - c.lr * (g / (root(sum) + c.eps));
  }
};

/// For tables: one sum for a whole row, of the mean of g * g.
struct RowwiseAdagrad : Adagrad {
  using ForElements = Descent;

  static constexpr const char* kVariant = " with rowwise";
  static constexpr std::array kState{
      Buffer{"row_sum", Range::non_negative, Extent::row, Precision::full, kStart}};

  STEPWELL_INLINE static bool serves(const rules::Adagrad& o) { return o.rowwise; }

  STEPWELL_INLINE static Descent::Coefficients<float> update_row(const Coefficients<float>& c,
                                                                 float mean_square, float* state) {
    const float sum = state[0] + mean_square;
    state[0] = flush_subnormal(sum);
    return {.lr = c.lr / (root(sum) + c.eps), .l2 = c.l2};
  }
};

TypeList<Adagrad> serving(rules::Adagrad);
TypeList<RowwiseAdagrad> serving_only_rows(rules::Adagrad);

}  // namespace stepwell::rule
