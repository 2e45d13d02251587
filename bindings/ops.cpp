// The merged operators. python/stepwell/_arguments.py has already made each argument a tuple.
#include "stepwell/ops.h"

#include <nanobind/stl/string.h>

#include "gil.h"
#include "importer.h"

namespace stepwell::python {
namespace {

using namespace nb::literals;

/// Reads an operator's arguments by name. Python has made each per-tensor one a list of one length.
class Arguments {
 public:
  Arguments(std::string operation, nb::kwargs values)
      : operation_(std::move(operation)), values_(std::move(values)) {}

  std::size_t tensors() const { return nb::cast<nb::tuple>(values_[key("params")]).size(); }

  Context context() const { return importer_.context(); }

  double number(const char* name) const {
    return Importer::number(values_[key(name)], namer(name));
  }
  bool flag(const char* name) const { return number(name) != 0; }
  Scalar scalar(const char* name) { return importer_.scalar(values_[key(name)], namer(name)); }

  /// Fills one member of every tensor's struct.
  template <class Tensor, class Member>
  void read(const char* name, std::vector<Tensor>& tensors, Member Tensor::* member) {
    const auto list = nb::cast<nb::tuple>(values_[key(name)]);
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      convert(
          list[i], [&] { return namer(name)() + "[" + std::to_string(i) + "]"; },
          tensors[i].*member);
    }
  }

 private:
  struct Namer {
    const std::string& operation;
    const char* name;
    std::string operator()() const { return operation + ": " + name; }
  };
  Namer namer(const char* name) const { return {operation_, name}; }

  void convert(nb::handle from, auto name, TensorView& to) { to = importer_.view(from, name); }
  void convert(nb::handle from, auto name, Scalar& to) { to = importer_.scalar(from, name); }
  void convert(nb::handle from, auto name, double& to) { to = Importer::number(from, name); }
  void convert(nb::handle from, auto name, bool& to) { to = Importer::number(from, name) != 0; }
  void convert(nb::handle from, auto name, Gradient& to) { to = importer_.gradient(from, name); }

  std::string operation_;
  nb::kwargs values_;
  Importer importer_;
};

template <class Tensor>
std::vector<Tensor> read_common(Arguments& arguments) {
  std::vector<Tensor> tensors(arguments.tensors());
  arguments.read("params", tensors, &Tensor::param);
  arguments.read("grads", tensors, &Tensor::grad);
  arguments.read("master_params", tensors, &Tensor::master_param);
  arguments.read("lr", tensors, &Tensor::lr);
  return tensors;
}

void momentum(nb::kwargs values) {
  Arguments arguments("merged_momentum", std::move(values));
  auto tensors = read_common<MomentumTensor>(arguments);
  arguments.read("velocities", tensors, &MomentumTensor::velocity);
  arguments.read("l2", tensors, &MomentumTensor::l2);
  const MomentumOptions options{.mu = arguments.number("mu"),
                                .rescale_grad = arguments.number("rescale_grad"),
                                .nesterov = arguments.flag("nesterov"),
                                .skip_update = arguments.scalar("skip_update"),
                                .max_grad_norm = arguments.number("max_grad_norm")};
  const WithoutGil unlocked;
  merged_momentum(tensors, options, arguments.context());
}

template <class Tensor, auto kOperator>
void adam(nb::kwargs values) {
  constexpr bool kDecays = std::is_same_v<Tensor, AdamWTensor>;
  Arguments arguments(kDecays ? "merged_adamw" : "merged_adam", std::move(values));
  auto tensors = read_common<Tensor>(arguments);
  arguments.read("moments1", tensors, &Tensor::moment1);
  arguments.read("moments2", tensors, &Tensor::moment2);
  arguments.read("moments2_max", tensors, &Tensor::moment2_max);
  arguments.read("beta1_pows", tensors, &Tensor::beta1_pow);
  arguments.read("beta2_pows", tensors, &Tensor::beta2_pow);
  if constexpr (kDecays) {
    arguments.read("coeff", tensors, &Tensor::coeff);
    arguments.read("lr_ratio", tensors, &Tensor::lr_ratio);
    arguments.read("with_decay", tensors, &Tensor::with_decay);
  }
  const AdamOptions options{.beta1 = arguments.scalar("beta1"),
                            .beta2 = arguments.scalar("beta2"),
                            .epsilon = arguments.scalar("epsilon"),
                            .use_global_beta_pow = arguments.flag("use_global_beta_pow"),
                            .skip_update = arguments.scalar("skip_update"),
                            .lazy_mode = arguments.flag("lazy_mode"),
                            .max_grad_norm = arguments.number("max_grad_norm")};
  const WithoutGil unlocked;
  kOperator(tensors, options, arguments.context());
}

}  // namespace

void bind_ops(nb::module_& module) {
  module.def("merged_momentum", momentum, nb::sig("def merged_momentum(**values: object) -> None"));
  module.def("merged_adam", adam<AdamTensor, merged_adam>,
             nb::sig("def merged_adam(**values: object) -> None"));
  module.def("merged_adamw", adam<AdamWTensor, merged_adamw>,
             nb::sig("def merged_adamw(**values: object) -> None"));
}

}  // namespace stepwell::python
