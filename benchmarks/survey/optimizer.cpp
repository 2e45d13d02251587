// The C++ Optimizer behind C functions, so that interfaces.py can time it in turn with other loops.
#include "stepwell/optimizer.h"

#include <cstdint>
#include <string_view>

using stepwell::DType;
using stepwell::Optimizer;

namespace {

/// The rule of this name, with its default settings.
template <std::size_t kIndex = 0>
stepwell::Rule rule_named(std::string_view name) {
  using Settings = std::variant_alternative_t<kIndex, stepwell::Rule>;
  if constexpr (kIndex + 1 < std::variant_size_v<stepwell::Rule>) {
    if (name != Settings::kName) return rule_named<kIndex + 1>(name);
  }
  return Settings{};
}

}  // namespace

extern "C" {

/// The caller passes the result to `optimizer_delete` in the end.
Optimizer* optimizer_new(const char* rule, int master_weights, int state_dtype) {
  return new Optimizer(stepwell::Group{.rule = rule_named(rule),
                                       .master_weights = master_weights != 0,
                                       .state_dtype = static_cast<DType>(state_dtype)});
}

void optimizer_add(Optimizer* optimizer, void* weight, const void* grad, std::int64_t dtype,
                   std::int64_t size, bool has_own_group) {
  const auto type = static_cast<DType>(dtype);
  const std::size_t group =
      has_own_group ? optimizer->add_group(stepwell::Group(optimizer->group())) : 0;
  optimizer->add({weight, type, size}, stepwell::TensorView(grad, type, size), group);
}

void optimizer_step(Optimizer* optimizer) { optimizer->step(); }

void optimizer_delete(Optimizer* optimizer) { delete optimizer; }

}  // extern "C"
