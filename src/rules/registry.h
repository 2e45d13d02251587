// The lists of all rules. They follow from the alternatives of stepwell::Rule, which is the one
// place where a rule is registered.
#pragma once

#include "rule_headers.h"  // The build writes it. It includes each rule's header.
#include "rules/work.h"

namespace stepwell::rule {

/// Most settings have no rule that only tables can run.
TypeList<> serving_only_rows(auto);

using detail::NeedsHost;

/// The rules that may serve some settings, of which the first whose serves() agrees does.
template <class Settings>
using ForTensors = decltype(serving(Settings{}));
template <class Settings>
using ForRows = std::conditional_t<NeedsHost<Settings>, TypeList<>,
                                   decltype(serving_only_rows(Settings{}) | serving(Settings{}))>;

template <class... Settings>
TypeList<Settings...> alternatives_of(const std::variant<Settings...>&);

template <class... Settings>
auto rules_of(TypeList<Settings...>) -> decltype((TypeList<>{} | ... | ForTensors<Settings>{}));

using AllSettings = decltype(alternatives_of(Rule{}));

/// The rules for dense tensors. A rule's position in this list is its Id.
using All = decltype(rules_of(AllSettings{}));
using Id = std::uint8_t;

template <class... Rules>
constexpr bool state_fits(TypeList<Rules...>) {
  return ((kBufferCount<Rules> <= kMaxMoments) && ...);
}
static_assert(state_fits(All{}), "raise kMaxMoments; the loops of every back end follow it");

/// Whether each of R's buffers may be stored in a compact type.
template <class R>
inline constexpr bool kAllCompact = [] {
  for (const Buffer& buffer : R::kState) {
    if (buffer.precision != Precision::chosen) return false;
  }
  return true;
}();

/// The first buffer that may be, or the number of buffers if none may.
template <class R>
inline constexpr std::size_t kFirstCompact = [] {
  std::size_t k = 0;
  while (k < kBufferCount<R> && R::kState[k].precision != Precision::chosen) ++k;
  return k;
}();

}  // namespace stepwell::rule
