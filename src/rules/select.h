// From the settings that a user gives, at run time, to the type of the rule that serves them.
#pragma once

#include <variant>

#include "rules/registry.h"

namespace stepwell::rule {

template <template <class> class Candidates, class Visit>
void select(const Rule& rule, Visit visit) {
  std::visit(
      [&]<class Settings>(const Settings& settings) {
        bool found = false;
        Candidates<Settings>::for_each([&]<class R>() {
          if (found || !R::serves(settings)) return;
          found = true;
          visit.template operator()<R>(settings);
        });
      },
      rule);
}

/// Each calls `visit.template operator()<R>(settings)` once, with the rule R that serves `rule`.
template <class Visit>
void select_for_tensors(const Rule& rule, Visit visit) {
  select<ForTensors>(rule, visit);
}

template <class Visit>
void select_for_rows(const Rule& rule, Visit visit) {
  select<ForRows>(rule, visit);
}

/// The rule's name if it is one of NeedsHost, and otherwise null.
inline const char* name_if_it_needs_host(const Rule& rule) {
  return std::visit([]<class S>(const S&) { return NeedsHost<S> ? S::kName : nullptr; }, rule);
}

/// The learning rate within `rule`, or null for a rule that has none.
inline double* lr_of(Rule& rule) {
  return std::visit(
      [](auto& settings) -> double* {
        if constexpr (requires { settings.lr; }) return &settings.lr;
        return nullptr;
      },
      rule);
}

}  // namespace stepwell::rule
