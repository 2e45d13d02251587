#include "groups.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <string_view>

#include "../keys.h"
#include "stepwell/internal/settings.h"

namespace stepwell::python::torch {
namespace {

constexpr const char* kSquares = "grad_squares";

std::string repr_of(nb::handle value) { return nb::repr(value).c_str(); }

/// A group may lack the key of any option that torch.optim does not have.
nb::object value_or_default(nb::handle group, const char* name) {
  if (PyObject* const given = PyDict_GetItem(group.ptr(), key(name).ptr()))
    return nb::borrow(given);
  const std::string_view text = name;
  if (text == "seed") return nb::int_(0);
  if (text == "master_weights") return nb::bool_(true);
  return nb::none();
}

/// Text is refused, as "false" would count as true.
bool flag(const char* name, nb::handle value) {
  if (value && nb::isinstance<nb::str>(value)) {
    throw nb::type_error((std::string(name) + " must be a bool, got " + repr_of(value)).c_str());
  }
  return value && static_cast<bool>(nb::bool_(value));
}

/// Python has one pair for the two betas, and one for Adafactor's two epsilons.
nb::object setting(const nb::dict& values, const char* name) {
  const std::string_view text = name;
  if (text == "rowwise" || text == "stacked" || text == "maximize") {
    return value_or_default(values, name);
  }
  if (text == "lr" && flag("relative_step", value_or_default(values, "relative_step")) &&
      values["lr"].is_none()) {
    return nb::float_(0.0);
  }
  const bool is_beta = text == "beta1" || text == "beta2";
  if (!is_beta && text != "eps1" && text != "eps2") return values[key(name)];
  const char* const both = is_beta ? "betas" : "eps";
  const nb::object pair = values[key(both)];
  const auto fault = [&] { return std::string(both) + " must be a pair, got " + repr_of(pair); };
  if (!nb::hasattr(pair, key("__len__"))) throw nb::type_error(fault().c_str());
  if (nb::len(pair) != 2) throw nb::value_error(fault().c_str());
  return pair[text.ends_with('1') ? 0 : 1];
}

/// Where the library takes a tensor for this setting, or null if it takes only a number.
TensorView* live_setting(LiveSettings& live, std::string_view name) {
  if (name == "lr") return &live.lr;
  if (name == "beta1") return &live.beta1;
  if (name == "beta2") return &live.beta2;
  if (name == "eps") return &live.eps;
  return name == "weight_decay" ? &live.weight_decay : nullptr;
}

template <class T>
T option(const nb::dict& group, const char* name, const char* expected) {
  T value{};
  if (const nb::object given = value_or_default(group, name); !nb::try_cast(given, value)) {
    throw nb::type_error(
        (std::string(name) + " must be " + expected + ", got " + repr_of(given)).c_str());
  }
  return value;
}

void check_agreement(const nb::list& groups, const char* name) {
  const nb::object first = value_or_default(groups[0], name);
  for (std::size_t i = 1; i < groups.size(); ++i) {
    const nb::object own = value_or_default(groups[i], name);
    if (own.is(first) || own.equal(first)) continue;
    throw nb::value_error((std::string(name) + " applies to all groups together, but it is " +
                           repr_of(first) + " in group 0 and " + repr_of(own) + " in group " +
                           std::to_string(i))
                              .c_str());
  }
}

std::size_t parameter_count(nb::handle group) { return nb::len(nb::object(group["params"])); }

/// The two settings of Muon that are neither a number nor a flag.
void read_the_rest(const nb::dict& values, rules::Muon& muon) {
  using enum rules::Muon::LrRatio;
  muon.ns_coefficients = option<std::array<double, 3>>(values, "ns_coefficients", "three numbers");
  const nb::object given = values["adjust_lr_fn"];
  const auto is = [&](const char* name) { return given.equal(nb::str(name)); };
  if (is("match_rms_adamw")) {
    muon.adjust_lr_fn = match_rms_adamw;
  } else if (is("spectral_unclamped")) {
    muon.adjust_lr_fn = spectral_unclamped;
  } else if (!given.is_none() && !is("original")) {
    throw nb::value_error(("Adjust learning rate function " + std::string(nb::str(given).c_str()) +
                           " is not supported")
                              .c_str());
  }
}

}  // namespace

Group read_group(const nb::dict& values, const std::string& rule, const nb::dict& state_dtypes,
                 Importer& importer, std::vector<double>& state) {
  if (flag("differentiable", PyDict_GetItem(values.ptr(), key("differentiable").ptr()))) {
    throw nb::value_error(
        "differentiable=True is not supported: autograd cannot see into the step");
  }
  Group group;
  const auto defaults = detail::settings_named<Rule>(rule, [](const char*, auto&) {});
  if (!defaults) throw nb::value_error(("unknown rule: " + rule).c_str());
  const bool takes_tensors =
      std::visit([]<class S>(const S&) { return !detail::NeedsHost<S>; }, *defaults);
  const auto read = [&]<class T>(const char* name, T& field) {
    const nb::object given = setting(values, name);
    const auto full_name = [&] { return rule + ": " + name; };
    if constexpr (std::is_same_v<T, bool>) {
      field = flag(name, given);
    } else if (PyFloat_CheckExact(given.ptr()) || PyLong_CheckExact(given.ptr()) ||
               !takes_tensors || !live_setting(group.live, name) || !importer.is_torch(given)) {
      field = Importer::number(given, full_name);
    } else {
      *live_setting(group.live, name) = importer.view(given, full_name);
    }
  };
  group.rule = detail::settings_named<Rule>(rule, read).value_or(*defaults);
  if (auto* const muon = std::get_if<rules::Muon>(&group.rule)) read_the_rest(values, *muon);
  if (auto* const adafactor = std::get_if<rules::Adafactor>(&group.rule)) {
    const nb::object eps1 = setting(values, "eps1");
    if (!eps1.is_none()) adafactor->eps1 = Importer::number(eps1, [&] { return rule + ": eps1"; });
  }
  if (auto* const adafactor = std::get_if<rules::AdafactorTransformers>(&group.rule)) {
    adafactor->beta1 = option<std::optional<double>>(values, "beta1", "a number or None");
  }

  const nb::object asked = value_or_default(values, "state_dtype");
  const nb::handle state_dtype = PyDict_GetItem(state_dtypes.ptr(), asked.ptr());
  if (!state_dtype) {
    throw nb::value_error(
        ("state_dtype must be None, torch.bfloat16 or torch.int8, got " + repr_of(asked)).c_str());
  }
  group.state_dtype = nb::cast<DType>(state_dtype);
  group.master_weights = flag("master_weights", value_or_default(values, "master_weights"));
  group.lazy = flag("lazy", value_or_default(values, "lazy"));
  group.ema_decay = option<std::optional<double>>(values, "ema_decay", "a number or None");
  group.ema_warmup = flag("ema_warmup", value_or_default(values, "ema_warmup"));
  state.clear();
  for (const GroupNumber& number : group_numbers(group)) {
    const nb::object given = value_or_default(values, number.name);
    const auto name = [&] { return rule + ": " + number.name; };
    state.push_back(given.is_none() ? number.initial : Importer::number(given, name));
  }
  group.state = state;
  return group;
}

StepOptions read_options(const nb::list& groups) {
  for (const char* name : {"max_grad_norm", "skip_nonfinite", "loss_scale", "seed"}) {
    if (groups.size() > 1) check_agreement(groups, name);
  }
  const auto group = nb::cast<nb::dict>(groups[0]);
  StepOptions options{
      .max_grad_norm = option<std::optional<double>>(group, "max_grad_norm", "a number or None"),
      .skip_nonfinite = option<std::optional<bool>>(group, "skip_nonfinite", "a bool or None")};

  using Dynamic = std::pair<double, std::int64_t>;
  const auto scale = option<std::optional<std::variant<double, Dynamic>>>(
      group, "loss_scale", "a number, a DynamicLossScale or None");
  if (const Dynamic* dynamic = scale ? std::get_if<Dynamic>(&*scale) : nullptr) {
    options.loss_scale = DynamicLossScale{dynamic->first, dynamic->second};
  } else if (scale) {
    options.loss_scale = std::get<double>(*scale);
  }

  const nb::object seed = value_or_default(group, "seed");
  options.seed = PyLong_AsUnsignedLongLongMask(seed.ptr());
  if (PyErr_Occurred()) {
    PyErr_Clear();
    throw nb::type_error(("seed must be an int, got " + repr_of(seed)).c_str());
  }
  return options;
}

void adopt_carried(const nb::dict& group, StepStatus& status) {
  for_each_carried(status, [&]<class T>(const char* name, T& own) {
    nb::object given = nb::borrow(PyDict_GetItem(group.ptr(), key(name).ptr()));
    if (given && !PyFloat_Check(given.ptr()) && !PyLong_Check(given.ptr()) &&
        nb::hasattr(given, "is_cuda")) {  // From a status on a GPU, where all are float64.
      given = std::is_integral_v<T> ? nb::object(nb::int_(given)) : nb::float_(given);
    }
    own = given ? nb::cast<T>(given) : T{0};
  });
}

void publish_carried(const StepStatus& status, const nb::list& groups) {
  if (groups.size() == 0) return;
  const nb::object first = groups[0], scale = value_or_default(first, "loss_scale");
  const bool is_dynamic = PyTuple_Check(scale.ptr()) || PyList_Check(scale.ptr());
  for_each_carried(status, [&](const char* name, auto own) {
    const bool matters = own != 0 && (is_dynamic || std::string_view(name).starts_with("skipped"));
    if (!matters && !PyDict_GetItem(first.ptr(), key(name).ptr())) return;
    const nb::object value = nb::cast(own);
    for (const nb::handle group : groups) group[key(name)] = value;
  });
}

void publish_group_state(std::span<const Group> stepped, const nb::list& groups) {
  for (std::size_t i = 0; i < std::min(stepped.size(), groups.size()); ++i) {
    const nb::object group = groups[i];
    const double* value = stepped[i].state.data();
    for (const GroupNumber& number : group_numbers(stepped[i])) {
      group[key(number.name)] =
          number.is_count ? nb::cast(static_cast<std::int64_t>(*value)) : nb::cast(*value);
      ++value;
    }
  }
}

std::vector<std::int64_t> read_sizes(const nb::list& groups) {
  std::vector<std::int64_t> sizes;
  for (const nb::handle group : groups) {
    for (const nb::handle param : nb::object(group["params"])) {
      const bool trains = nb::cast<bool>(param.attr("requires_grad"));
      sizes.push_back(trains ? nb::cast<std::int64_t>(param.attr("numel")()) : 0);
    }
  }
  return sizes;
}

std::vector<double> read_squares(const nb::list& groups) {
  std::vector<double> all;
  for (const nb::handle group : groups) {
    const std::size_t count = parameter_count(group);
    std::vector<double> own;
    if (PyDict_GetItem(group.ptr(), key(kSquares).ptr())) {
      own = option<std::vector<double>>(nb::cast<nb::dict>(group), kSquares, "a list of numbers");
    }
    if (own.size() != count) own.assign(count, 0);
    all.insert(all.end(), own.begin(), own.end());
  }
  return all;
}

void publish_squares(std::span<const double> squares, const nb::list& groups) {
  for (const nb::handle group : groups) {
    const auto own = squares.first(std::min(parameter_count(group), squares.size()));
    group[kSquares] = std::vector(own.begin(), own.end());
    squares = squares.subspan(own.size());
  }
}

}  // namespace stepwell::python::torch
