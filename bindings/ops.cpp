// The merged operators. Each takes the arguments of its namesake in python/stepwell/ops.py as a
// dict, and returns the weights as a tuple.
#include "stepwell/ops.h"

#include <nanobind/stl/string.h>

#include "gil.h"
#include "importer.h"

namespace stepwell::python {
namespace {

using namespace nb::literals;

/// How an argument gives a value for each tensor.
enum class Form : std::uint8_t {
  list,
  optional,     // A list, or None.
  one_or_each,  // Also as a vector. A single value, alone or in a list, serves all tensors.
  in_place,     // The same, but the library reads an array of one element itself, perhaps on a GPU.
};

bool is_plain_list(nb::handle value) {
  return PyList_CheckExact(value.ptr()) || PyTuple_CheckExact(value.ptr());
}

/// Any iterable that is no array, text or mapping.
bool is_list(nb::handle value) {
  if (is_plain_list(value)) return true;
  if (!Py_TYPE(value.ptr())->tp_iter || nb::hasattr(value, key("__dlpack__"))) return false;
  return !nb::isinstance<nb::str>(value) && !nb::isinstance<nb::bytes>(value) &&
         !nb::isinstance(value, nb::module_::import_("collections.abc").attr("Mapping"));
}

/// Whether a one-or-each argument is an array that must be taken apart.
bool is_vector(nb::handle value, Form form) {
  if (!nb::hasattr(value, key("shape"))) return false;
  const nb::object shape = value.attr(key("shape"));
  return nb::len(shape) == 1 && (form != Form::in_place || nb::cast<std::int64_t>(shape[0]) != 1);
}

class Arguments {
 public:
  /// `as_gradient` is None, or converts each gradient first.
  Arguments(const char* operation, nb::dict values, nb::handle as_gradient)
      : operation_(operation),
        values_(std::move(values)),
        as_gradient_(as_gradient),
        params_(listed("params", value("params"))) {}

  const nb::tuple& params() const { return params_; }

  Context context() const { return importer_.context(); }

  double number(const char* name) const { return Importer::number(value(name), namer(name)); }
  bool flag(const char* name) const { return number(name) != 0; }
  Scalar scalar(const char* name) { return importer_.scalar(value(name), namer(name)); }

  Scalar skip_update() { return value("skip_update").is_none() ? 0.0 : scalar("skip_update"); }
  double max_grad_norm() const {
    return value("max_grad_norm").is_none() ? 0 : number("max_grad_norm");
  }

  /// Fills one member of every tensor's struct.
  template <class Tensor, class Member>
  void read(const char* name, std::vector<Tensor>& tensors, Member Tensor::* member,
            Form form = Form::list) {
    const nb::object given = value(name);
    if (form == Form::optional && given.is_none()) return;
    const bool may_be_one = form == Form::one_or_each || form == Form::in_place;
    const nb::tuple list = !may_be_one                                ? listed(name, given)
                           : is_list(given) || is_vector(given, form) ? nb::tuple(given)
                                                                      : nb::make_tuple(given);
    const bool is_one = may_be_one && list.size() == 1;
    if (!is_one && list.size() != tensors.size()) {
      throw nb::value_error((namer(name)() + " has " + std::to_string(list.size()) +
                             " entries, but params has " + std::to_string(tensors.size()))
                                .c_str());
    }
    fill(name, list, tensors, member);
  }

  /// `list` has a value for each tensor, or one for all.
  template <class Tensor, class Member>
  void fill(const char* name, const nb::tuple& list, std::vector<Tensor>& tensors,
            Member Tensor::* member) {
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const auto name_of_entry = [&] { return namer(name)() + "[" + std::to_string(i) + "]"; };
      if (i < list.size()) {
        convert(list[i], name_of_entry, tensors[i].*member);
      } else {
        tensors[i].*member = tensors[0].*member;
      }
    }
  }

 private:
  struct Namer {
    const char* operation;
    const char* name;
    std::string operator()() const { return std::string(operation) + ": " + name; }
  };
  Namer namer(const char* name) const { return {operation_, name}; }

  nb::object value(const char* name) const { return values_[key(name)]; }

  nb::tuple listed(const char* name, nb::handle given) const {
    if (!is_plain_list(given) && (!is_list(given) || nb::hasattr(given, key("rows")))) {
      throw nb::type_error((namer(name)() + " must be a list with an entry for each tensor, got " +
                            nb::cast<std::string>(given.type().attr("__name__")))
                               .c_str());
    }
    return nb::tuple(given);
  }

  void convert(nb::handle from, auto name, TensorView& to) { to = importer_.view(from, name); }
  void convert(nb::handle from, auto name, Scalar& to) { to = importer_.scalar(from, name); }
  void convert(nb::handle from, auto name, double& to) { to = Importer::number(from, name); }
  void convert(nb::handle from, auto name, bool& to) { to = Importer::number(from, name) != 0; }
  void convert(nb::handle from, auto name, Gradient& to) {
    to = importer_.gradient(as_gradient_.is_none() ? nb::borrow(from) : as_gradient_(from), name);
  }

  const char* operation_;
  nb::dict values_;
  nb::handle as_gradient_;
  nb::tuple params_;
  Importer importer_;
};

template <class Tensor>
std::vector<Tensor> read_common(Arguments& arguments) {
  std::vector<Tensor> tensors(arguments.params().size());
  arguments.fill("params", arguments.params(), tensors, &Tensor::param);
  arguments.read("grads", tensors, &Tensor::grad);
  arguments.read("master_params", tensors, &Tensor::master_param, Form::optional);
  arguments.read("lr", tensors, &Tensor::lr, Form::in_place);
  return tensors;
}

nb::tuple momentum(nb::dict values, nb::handle as_gradient) {
  Arguments arguments("merged_momentum", std::move(values), as_gradient);
  auto tensors = read_common<MomentumTensor>(arguments);
  arguments.read("velocities", tensors, &MomentumTensor::velocity);
  arguments.read("l2", tensors, &MomentumTensor::l2, Form::one_or_each);
  const MomentumOptions options{.mu = arguments.number("mu"),
                                .rescale_grad = arguments.number("rescale_grad"),
                                .nesterov = arguments.flag("nesterov"),
                                .skip_update = arguments.skip_update(),
                                .max_grad_norm = arguments.max_grad_norm()};
  without_gil([&] { merged_momentum(tensors, options, arguments.context()); });
  return arguments.params();
}

template <class Tensor, auto kOperator>
nb::tuple adam(nb::dict values, nb::handle as_gradient) {
  constexpr bool kDecays = std::is_same_v<Tensor, AdamWTensor>;
  Arguments arguments(kDecays ? "merged_adamw" : "merged_adam", std::move(values), as_gradient);
  auto tensors = read_common<Tensor>(arguments);
  arguments.read("moments1", tensors, &Tensor::moment1);
  arguments.read("moments2", tensors, &Tensor::moment2);
  arguments.read("moments2_max", tensors, &Tensor::moment2_max, Form::optional);
  const bool shares_powers = arguments.flag("use_global_beta_pow");
  const Form of_powers = shares_powers ? Form::in_place : Form::list;
  arguments.read("beta1_pows", tensors, &Tensor::beta1_pow, of_powers);
  arguments.read("beta2_pows", tensors, &Tensor::beta2_pow, of_powers);
  if constexpr (kDecays) {
    arguments.read("coeff", tensors, &Tensor::coeff, Form::one_or_each);
    arguments.read("lr_ratio", tensors, &Tensor::lr_ratio, Form::one_or_each);
    arguments.read("with_decay", tensors, &Tensor::with_decay, Form::one_or_each);
  }
  const AdamOptions options{.beta1 = arguments.scalar("beta1"),
                            .beta2 = arguments.scalar("beta2"),
                            .epsilon = arguments.scalar("epsilon"),
                            .use_global_beta_pow = shares_powers,
                            .skip_update = arguments.skip_update(),
                            .lazy_mode = arguments.flag("lazy_mode"),
                            .max_grad_norm = arguments.max_grad_norm()};
  without_gil([&] { kOperator(tensors, options, arguments.context()); });
  return arguments.params();
}

}  // namespace

void bind_ops(nb::module_& module) {
  module.def("merged_momentum", momentum, "values"_a, "as_gradient"_a.none());
  module.def("merged_adam", adam<AdamTensor, merged_adam>, "values"_a, "as_gradient"_a.none());
  module.def("merged_adamw", adam<AdamWTensor, merged_adamw>, "values"_a, "as_gradient"_a.none());
}

}  // namespace stepwell::python
