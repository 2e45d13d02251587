// The settings of each update rule, for dense tensors and for table rows alike. They are plain
// values: copy them freely.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string_view>
#include <variant>

namespace stepwell {

namespace detail {
/// The values that a setting may take. A rule's `fields` lists its settings with their ranges, so
/// that checks and bindings are written once for all rules; it is not part of the public API.
enum class Range : unsigned char {
  any,
  finite,
  non_negative,   // And finite.
  positive,       // And finite.
  below_one,      // [0, 1)
  up_to_one,      // [0, 1]
  power,          // [0, 1): a power of a beta.
  count,          // A whole number below 2^53.
  float32_count,  // A whole number below 2^24.
};

/// Rules that the host takes part in at each step, as it keeps their progress or has their matrices
/// multiplied. So they suit neither tables, nor settings on a GPU, nor CUDA graphs.
template <class Settings>
concept NeedsHost = Settings::kNeedsHost;

}  // namespace detail

/// The most buffers of state that any rule keeps for each element of a weight.
inline constexpr std::size_t kMaxMoments = 3;

/// Where torch.optim has the rule, its names, defaults and formulas apply.
namespace rules {

struct SGD {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;  ///< L2: added to the gradient.
  bool nesterov = false;
  bool maximize = false;

  static constexpr const char* kName = "SGD";
  static void fields(auto& self, auto&& visit) {
    using enum detail::Range;
    visit("lr", self.lr, finite);
    visit("momentum", self.momentum, non_negative);
    visit("dampening", self.dampening, up_to_one);
    visit("weight_decay", self.weight_decay, non_negative);
    visit("nesterov", self.nesterov, up_to_one);
    visit("maximize", self.maximize, up_to_one);
  }
};

struct Adam {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;  ///< L2: added to the gradient.
  bool amsgrad = false;
  bool maximize = false;
  /// For tables only: one second moment per row, of the mean of g * g.
  bool rowwise = false;

  static constexpr const char* kName = "Adam";
  static void fields(auto& self, auto&& visit) {
    using enum detail::Range;
    visit("lr", self.lr, finite);
    visit("beta1", self.beta1, below_one);
    visit("beta2", self.beta2, below_one);
    visit("eps", self.eps, non_negative);
    visit("weight_decay", self.weight_decay, non_negative);
    visit("amsgrad", self.amsgrad, up_to_one);
    visit("maximize", self.maximize, up_to_one);
    visit("rowwise", self.rowwise, up_to_one);
  }
};

struct AdamW {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;  ///< Decoupled: the weight shrinks by lr * weight_decay.
  bool amsgrad = false;
  bool maximize = false;
  bool rowwise = false;

  static constexpr const char* kName = "AdamW";
  static void fields(auto& self, auto&& visit) { Adam::fields(self, visit); }
};

struct Adagrad {
  double lr = 1e-2;
  double lr_decay = 0;
  double weight_decay = 0;  ///< L2: added to the gradient.
  double initial_accumulator_value = 0;
  double eps = 1e-10;
  bool maximize = false;
  /// For tables only: one accumulator per row, of the mean of g * g, as in FBGEMM.
  bool rowwise = false;

  static constexpr const char* kName = "Adagrad";
  static void fields(auto& self, auto&& visit) {
    using enum detail::Range;
    visit("lr", self.lr, finite);
    visit("lr_decay", self.lr_decay, non_negative);
    visit("weight_decay", self.weight_decay, non_negative);
    visit("initial_accumulator_value", self.initial_accumulator_value, non_negative);
    visit("eps", self.eps, non_negative);
    visit("maximize", self.maximize, up_to_one);
    visit("rowwise", self.rowwise, up_to_one);
  }
};

/// p = p + x, where x is a difference of weights and not a gradient. It has no learning rate.
struct Sum {
  static constexpr bool maximize = false;

  static constexpr const char* kName = "Sum";
  static void fields(auto&, auto&&) {}
};

/// Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023.
struct Lion {
  double lr = 1e-4;
  double beta1 = 0.9;
  double beta2 = 0.99;
  double weight_decay = 0;  ///< Decoupled: the weight shrinks by lr * weight_decay.
  bool maximize = false;

  static constexpr const char* kName = "Lion";
  static void fields(auto& self, auto&& visit) {
    using enum detail::Range;
    visit("lr", self.lr, finite);
    visit("beta1", self.beta1, below_one);
    visit("beta2", self.beta2, below_one);
    visit("weight_decay", self.weight_decay, non_negative);
    visit("maximize", self.maximize, up_to_one);
  }
};

struct RMSprop {
  double lr = 1e-2;
  double alpha = 0.99;  ///< How slowly the mean of g * g forgets.
  double eps = 1e-8;
  double weight_decay = 0;  ///< L2: added to the gradient.
  double momentum = 0;
  bool centered = false;  ///< Divides by the gradient's deviation, not its root mean square.
  bool maximize = false;

  static constexpr const char* kName = "RMSprop";
  static void fields(auto& self, auto&& visit) {
    using enum detail::Range;
    visit("lr", self.lr, finite);
    visit("alpha", self.alpha, up_to_one);
    visit("eps", self.eps, non_negative);
    visit("weight_decay", self.weight_decay, non_negative);
    visit("momentum", self.momentum, non_negative);
    visit("centered", self.centered, up_to_one);
    visit("maximize", self.maximize, up_to_one);
  }
};

/// FTRL-Proximal: McMahan et al., "Ad Click Prediction: a View from the Trenches", 2013. Each step
/// solves for the weight anew and discards most of its first value, so start weights at zero.
struct FTRL {
  double lr = 0.05;  ///< The paper's alpha. A step with 0 changes nothing.
  double beta = 1;
  double l1 = 0;  ///< A weight is exactly zero while its summed gradient is within this.
  double l2 = 0;
  bool maximize = false;

  static constexpr const char* kName = "FTRL";
  static void fields(auto& self, auto&& visit) {
    using enum detail::Range;
    visit("lr", self.lr, finite);
    visit("beta", self.beta, non_negative);
    visit("l1", self.l1, non_negative);
    visit("l2", self.l2, non_negative);
    visit("maximize", self.maximize, up_to_one);
  }
};

/// Defazio et al., "The Road Less Scheduled", 2024, as in the schedulefree package. Not for tables.
/// Steps take the weight to be the point y, at which gradients are taken. To evaluate, call
/// Optimizer::eval() or show_average().
struct AdamWScheduleFree {
  double lr = 0.0025;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;  ///< Decoupled, and taken at y.
  double warmup_steps = 0;
  double r = 0;                ///< Step t counts in the average as t^r,
  double weight_lr_power = 2;  ///< times the highest rate so far to this power.
  bool maximize = false;

  static constexpr const char* kName = "AdamWScheduleFree";
  static constexpr bool kNeedsHost = true;
  static void fields(auto& self, auto&& visit) {
    using enum detail::Range;
    visit("lr", self.lr, non_negative);
    visit("beta1", self.beta1, below_one);
    visit("beta2", self.beta2, below_one);
    visit("eps", self.eps, non_negative);
    visit("weight_decay", self.weight_decay, non_negative);
    visit("warmup_steps", self.warmup_steps, non_negative);
    visit("r", self.r, finite);
    visit("weight_lr_power", self.weight_lr_power, non_negative);
    visit("maximize", self.maximize, up_to_one);
  }
};

/// Momentum, made orthogonal by a Newton-Schulz iteration. A step needs StepOptions::products. A
/// weight is one matrix, of its first dimension by all others. Not for tables.
struct Muon {
  /// What multiplies the rate, for a matrix of A rows and B columns.
  enum class LrRatio : unsigned char {
    original,            ///< sqrt(max(1, A / B))
    match_rms_adamw,     ///< 0.2 * sqrt(max(A, B))
    spectral_unclamped,  ///< sqrt(A / B)
  };

  double lr = 1e-3;
  double weight_decay = 0.1;  ///< Decoupled: the weight shrinks by lr * weight_decay.
  double momentum = 0.95;
  bool nesterov = true;
  std::array<double, 3> ns_coefficients = {3.4445, -4.7750, 2.0315};
  double eps = 1e-7;
  double ns_steps = 5;  ///< A whole number below 100.
  LrRatio adjust_lr_fn = LrRatio::original;
  bool stacked = false;  ///< Whether a weight of three dimensions is a stack of matrices.
  bool maximize = false;

  static constexpr const char* kName = "Muon";
  static constexpr bool kNeedsHost = true;
  static void fields(auto& self, auto&& visit) {
    using enum detail::Range;
    visit("lr", self.lr, finite);
    visit("weight_decay", self.weight_decay, non_negative);
    visit("momentum", self.momentum, non_negative);
    visit("nesterov", self.nesterov, up_to_one);
    visit("eps", self.eps, non_negative);
    visit("ns_steps", self.ns_steps, count);
    visit("stacked", self.stacked, up_to_one);
    visit("maximize", self.maximize, up_to_one);
  }
};

/// Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost", 2018, as in
/// torch.optim. It keeps a second moment for each row and each column of a weight's last two
/// dimensions, and for each element of a vector. Not for tables.
struct Adafactor {
  double lr = 1e-2;  ///< The rate is min(lr, 1 / sqrt(step)) times the weight's root mean square.
  double beta2_decay = -0.8;
  /// The least root of a second moment. By default the epsilon of float32, or of float64 weights.
  std::optional<double> eps1 = std::nullopt;
  double eps2 = 1e-3;       ///< The least root mean square that is taken for the weight.
  double d = 1;             ///< An update is scaled down to this root mean square.
  double weight_decay = 0;  ///< Decoupled: the weight shrinks by lr * weight_decay.
  bool maximize = false;

  static constexpr const char* kName = "Adafactor";
  static constexpr bool kNeedsHost = true;
  static void fields(auto& self, auto&& visit) {
    using enum detail::Range;
    visit("lr", self.lr, non_negative);
    visit("beta2_decay", self.beta2_decay, finite);
    visit("eps2", self.eps2, non_negative);
    visit("d", self.d, positive);
    visit("weight_decay", self.weight_decay, non_negative);
    visit("maximize", self.maximize, up_to_one);
  }
};

/// The same rule with the settings, formulas and state keys of transformers.Adafactor.
struct AdafactorTransformers {
  double lr = 1e-2;     ///< Ignored with `relative_step`.
  double eps1 = 1e-30;  ///< Added to each squared gradient.
  double eps2 = 1e-3;   ///< The least root mean square that is taken for the weight.
  double clip_threshold = 1;
  double decay_rate = -0.8;
  std::optional<double> beta1 = std::nullopt;  ///< With it, the updates have a momentum.
  double weight_decay = 0;      ///< Decoupled: the weight shrinks by the rate times this.
  bool scale_parameter = true;  ///< Multiplies the rate by the weight's root mean square.
  bool relative_step = true;    ///< The rate is min(1e-2, 1 / sqrt(step)),
  bool warmup_init = false;     ///< or with this too, min(1e-6 * step, 1 / sqrt(step)).
  bool maximize = false;

  static constexpr const char* kName = "AdafactorTransformers";
  static constexpr bool kNeedsHost = true;
  static void fields(auto& self, auto&& visit) {
    using enum detail::Range;
    visit("lr", self.lr, non_negative);
    visit("eps1", self.eps1, non_negative);
    visit("eps2", self.eps2, non_negative);
    visit("clip_threshold", self.clip_threshold, positive);
    visit("decay_rate", self.decay_rate, finite);
    visit("weight_decay", self.weight_decay, non_negative);
    visit("scale_parameter", self.scale_parameter, up_to_one);
    visit("relative_step", self.relative_step, up_to_one);
    visit("warmup_init", self.warmup_init, up_to_one);
    visit("maximize", self.maximize, up_to_one);
  }
};

}  // namespace rules

using Rule = std::variant<rules::SGD, rules::Adam, rules::AdamW, rules::Adagrad, rules::Sum,
                          rules::Lion, rules::RMSprop, rules::FTRL, rules::AdamWScheduleFree,
                          rules::Muon, rules::Adafactor, rules::AdafactorTransformers>;

}  // namespace stepwell
