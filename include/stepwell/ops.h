// PaddlePaddle's merged operators. They keep nothing between calls, update in place, and check
// everything before they write: memory that a call writes may not be shared with any other tensor.
//
// Weights are float32, float64, complex, float16 or bfloat16. State has the weight's type, or
// float32 for 16-bit weights, whose gradients may be float32 too. With a float32 `master_param`,
// the master is updated and the weight becomes its nearest 16-bit value; without one, the weight
// is widened, updated and rounded to nearest. A wider weight's master is ignored. On the CPU, state
// that would be float32 may be bfloat16 or float16 instead, and is then rounded to nearest too.
//
// `max_grad_norm` first multiplies all gradients by limit / max(norm, limit), as Paddle's
// ClipGradByGlobalNorm does, at the cost of one more pass over them. 0 is off.
//
// The caller owns all tensors. A call makes one pass over their memory, and calls on separate
// tensors and workspaces may run concurrently.
//
// On a GPU, a call only queues work. Numbers in tensors may be on the host or on that GPU.
#pragma once

#include <span>

#include "stepwell/context.h"
#include "stepwell/step.h"
#include "stepwell/tensor.h"

namespace stepwell {

/// One weight, with its gradient, state and settings. `master_param` may be absent.
struct MomentumTensor {
  TensorView param;
  Gradient grad;
  TensorView velocity;
  TensorView master_param;
  Scalar lr = 1e-3;
  double l2 = 0;
};

struct MomentumOptions {
  double mu = 0.9;
  double rescale_grad = 1;
  bool nesterov = false;
  Scalar skip_update = 0.0;  ///< If it is not zero, nothing changes.
  double max_grad_norm = 0;  ///< The norm is taken before `rescale_grad`.
};

///     g = grad * rescale_grad + l2 * p
///     u = mu * u + g
///     p = p - lr * u          Nesterov: p - lr * (g + mu * u)
void merged_momentum(std::span<const MomentumTensor> tensors, const MomentumOptions& options = {},
                     const Context& context = {});

struct AdamTensor {
  TensorView param;
  Gradient grad;
  TensorView moment1;
  TensorView moment2;
  TensorView beta1_pow;  ///< One float32 or float64, which the caller starts at beta1.
  TensorView beta2_pow;
  TensorView master_param;
  Scalar lr = 1e-3;
  TensorView moment2_max = {};  ///< For amsgrad: the largest v so far, which the step then uses.
};

/// An AdamTensor with decoupled weight decay.
struct AdamWTensor {
  TensorView param;
  Gradient grad;
  TensorView moment1;
  TensorView moment2;
  TensorView beta1_pow;
  TensorView beta2_pow;
  TensorView master_param;
  Scalar lr = 1e-3;
  double coeff = 0.01;
  double lr_ratio = 1;
  bool with_decay = true;
  TensorView moment2_max = {};
};

struct AdamOptions {
  Scalar beta1 = 0.9;
  Scalar beta2 = 0.999;
  Scalar epsilon = 1e-8;
  bool use_global_beta_pow = false;  ///< The powers are only read, so tensors may share them.
  Scalar skip_update = 0.0;          ///< If it is not zero, nothing changes.
  bool lazy_mode = false;            ///< A row-sparse gradient changes only its own rows.
  double max_grad_norm = 0;
};

///     m = beta1 * m + (1 - beta1) * g
///     v = beta2 * v + (1 - beta2) * g * g
///     s = sqrt(1 - beta2_pow)
///     p = p - (lr * s / (1 - beta1_pow)) * m / (sqrt(v) + epsilon * s)
///     beta1_pow *= beta1,  beta2_pow *= beta2
void merged_adam(std::span<const AdamTensor> tensors, const AdamOptions& options = {},
                 const Context& context = {});

/// merged_adam with lr * lr_ratio for lr, after p = p * (1 - lr * coeff) where `with_decay`.
void merged_adamw(std::span<const AdamWTensor> tensors, const AdamOptions& options = {},
                  const Context& context = {});

/// Settings that some of merged_step()'s parameters share.
struct MergedGroup {
  Rule rule;  ///< SGD, Adam or AdamW.
  double rescale_grad = 1;
  bool lazy_mode = false;
};

/// A weight with the operators' state. Under SGD, it has momentum if it has a first moment.
///
/// With a `step` count, which keys the draws, 16-bit weights without a master and bfloat16 moments
/// are rounded stochastically, and moments may be int8.
struct MergedParameter {
  Parameter tensors;
  TensorView beta1_pow, beta2_pow;  ///< For Adam and AdamW.
};

/// The step of Paddle's optimizer classes: the operators' update for weights, and step()'s for
/// tables, under one norm. Of the options it reads `max_grad_norm`, `seed` and `name_of`.
/// Where a master no longer rounds to its weight, the step starts from the weight.
void merged_step(std::span<const MergedParameter> parameters,
                 std::span<const TableParameter> tables, std::span<const MergedGroup> groups,
                 const StepOptions& options = {}, const Context& context = {});

}  // namespace stepwell
