// The rules, precisions and sizes that every back end is tested on.
#pragma once

#include "stepwell/stepwell.h"

namespace stepwell::test {

struct Precision {
  const char* name;
  DType weight;
  DType grad;
  bool master;
  DType state;
  double tolerance;  // Of the error's norm, as a share of the distance that the weights moved.
};

using enum DType;
inline constexpr Precision kPrecisions[] = {
    {"fp32", float32, float32, true, none, 1e-5},
    {"fp64", float64, float64, true, none, 1e-13},
    {"bf16", bfloat16, bfloat16, true, none, 1e-5},
    {"bf16_fp32_grads", bfloat16, float32, true, none, 1e-5},
    {"fp16", float16, float16, true, none, 1e-5},
    {"fp16_no_master", float16, float32, false, none, 0.005},
    {"bf16_no_master", bfloat16, bfloat16, false, none, 0.03},
    {"bf16_bf16_moments", bfloat16, bfloat16, false, bfloat16, 0.03},
    {"bf16_int8_moments", bfloat16, bfloat16, false, int8, 0.15},
    {"fp32_bf16_moments", float32, float32, true, bfloat16, 0.01},
    {"fp32_int8_moments", float32, float32, true, int8, 0.15},
};

inline const Rule kRules[] = {
    rules::SGD{.lr = 0.1, .weight_decay = 0.01},
    rules::SGD{.lr = 0.1, .momentum = 0.9, .dampening = 0.3, .maximize = true},
    rules::SGD{.lr = 0.1, .momentum = 0.8, .weight_decay = 0.1, .nesterov = true},
    rules::Adam{.lr = 0.02, .eps = 1e-3, .weight_decay = 0.1},
    rules::Adam{.lr = 0.02, .beta2 = 0.7, .amsgrad = true, .maximize = true},
    rules::AdamW{.lr = 0.02, .weight_decay = 0.3},
    rules::Adagrad{.lr = 0.1, .lr_decay = 0.1, .initial_accumulator_value = 0.01},
    // With round betas, 16-bit gradients cancel exactly, and rounding decides the sign.
    rules::Lion{.lr = 0.02, .beta1 = 0.8731, .beta2 = 0.9617, .weight_decay = 0.3},
    rules::RMSprop{.lr = 0.01, .alpha = 0.9, .eps = 1e-3, .weight_decay = 0.1},
    rules::RMSprop{.lr = 0.01, .alpha = 0.8, .eps = 1e-3, .momentum = 0.7, .centered = true},
    rules::FTRL{.lr = 0.3, .beta = 0.5, .l1 = 0.2, .l2 = 0.4, .maximize = true},
    rules::AdamWScheduleFree{
        .lr = 0.03, .eps = 1e-3, .weight_decay = 0.1, .warmup_steps = 2, .r = 0.5},
};

/// Whether the rule can run in this precision. FTRL refuses compact state.
inline bool suits(const Rule& rule, const Precision& precision) {
  return precision.state == none || !std::holds_alternative<rules::FTRL>(rule);
}

/// Two of kRules keep an average too.
inline Group group_of(const Rule& rule, const Precision& precision, bool lazy = false) {
  Group group{rule, precision.master, precision.state, lazy};
  const auto* const sgd = std::get_if<rules::SGD>(&rule);
  if (!lazy && ((sgd && sgd->nesterov) || std::holds_alternative<rules::AdamWScheduleFree>(rule))) {
    group.ema_decay = 0.7;
  }
  return group;
}

inline constexpr std::int64_t kSizes[] = {0,  1,  3,  4,   5,   7,   8,    9,    15,    16, 17,
                                          63, 64, 65, 511, 512, 513, 1023, 1088, 49153, 2};

}  // namespace stepwell::test
