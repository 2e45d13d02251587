// The other values of all of an optimizer's weights, in one call each: masters, moving averages and
// schedule-free's two points.
//
// `contents` is the Contents of python/stepwell/optim/_contents.py. Where a parameter or its state
// is not as a step leaves it, as after a cast, these call `ask(contents, member)` for that one.
#include "stepwell/internal/weights.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "../gil.h"
#include "stepwell/error.h"
#include "stepwell/step.h"
#include "viewer.h"

namespace stepwell::python {
namespace torch {
namespace {

using namespace nb::literals;
using detail::WeightValue;

using Objects = nb::typed<nb::list, nb::any>;
using ByObject = nb::typed<nb::dict, nb::any, nb::any>;

constexpr const char* kRemainder = "master_remainder";
constexpr const char* kWholeMaster = "master_weight";
constexpr const char* kChecksum = "master_checksum";

struct Member {
  std::size_t id, group;
  nb::object param;
  nb::dict settings, state;  // The latter is empty before the first step.

  nb::object address() const { return nb::steal(PyLong_FromVoidPtr(param.ptr())); }

  bool has_average() const {
    const nb::handle decay = item(settings, "ema_decay");
    return decay && !decay.is_none();
  }

  /// The key of the master that its group keeps for a weight of this type, or null.
  const char* master_key(const TensorView& weight) const {
    const nb::handle keeps = item(settings, "master_weights");
    if (!is_narrow(weight) || (keeps && !nb::bool_(keeps))) return nullptr;
    return weight.dtype() == DType::bfloat16 ? kRemainder : kWholeMaster;
  }

  std::size_t count_of(std::initializer_list<const char*> keys) const {
    const auto has = [&](const char* name) { return item(state, name).is_valid(); };
    return static_cast<std::size_t>(std::ranges::count_if(keys, has));
  }

  nb::object given_to(nb::handle ask, nb::handle contents) const {
    return ask(contents, contents.attr(key("member"))(id, group, param));
  }
};

/// All but the handles of tables.
std::vector<Member> dense_members(nb::handle contents) {
  const auto states = nb::cast<nb::dict>(contents.attr(key("state")));
  const nb::dict none;
  std::vector<Member> members;
  std::size_t id = 0, index = 0;
  Py_ssize_t cursor = 0;
  PyTypeObject* dense_type = nullptr;  // A handle has a class of its own.
  for (const nb::handle group : nb::object(contents.attr(key("groups")))) {
    for (const nb::handle param : nb::object(group[key("params")])) {
      if (Py_TYPE(param.ptr()) == dense_type || !nb::hasattr(param, key("_stepwell_link"))) {
        dense_type = Py_TYPE(param.ptr());
        nb::handle state = next_state(states, cursor, param);
        if (!state) state = find_state(states, param);
        members.push_back({id, index, nb::borrow(param), nb::cast<nb::dict>(group),
                           state ? nb::cast<nb::dict>(state) : none});
      }
      ++id;
    }
    ++index;
  }
  return members;
}

/// The Member of python/stepwell/optim/_contents.py for `param`, or None.
nb::object member_for(nb::handle contents, nb::handle param) {
  std::size_t id = 0, index = 0;
  for (const nb::handle group : nb::object(contents.attr(key("groups")))) {
    for (const nb::handle own : nb::list(nb::object(group[key("params")]))) {
      if (own.is(param)) return contents.attr(key("member"))(id, index, param);
      ++id;
    }
    ++index;
  }
  return nb::none();
}

/// Returns whether the state has the master under `name` as a step leaves it, and no other.
bool view_master(Viewer& viewer, const Member& member, const char* name, WeightValue& out) {
  const bool is_split = name == kRemainder;
  out.master = viewer.plain(item(member.state, name));
  if (is_split) out.master_checksum = viewer.plain(item(member.state, kChecksum));
  return member.count_of({kRemainder, kWholeMaster}) == 1 &&
         is_like(out.master, is_split ? DType::int16 : DType::float32, out.weight) &&
         (!is_split || has_form(out.master_checksum, DType::int64, {}, out.weight));
}

// Values out and in.

/// By id() of each parameter that is in `wanted`: its value in 32 bits or more, or with `averaged`
/// its moving average if it has one. A weight that has all its bits is not copied.
ByObject fp32_weights(nb::handle contents, nb::handle wanted, bool averaged, nb::handle ask) {
  Viewer viewer;
  ByObject result;
  std::vector<WeightValue> copies;
  std::vector<const Member*> owners;
  const std::vector<Member> members = dense_members(contents);
  const auto value_of = [&](const Member& member) {
    WeightValue copy{viewer.plain(member.param)};
    const TensorView weight = copy.weight;
    const bool has_master = member.count_of({kRemainder, kWholeMaster}) > 0;
    const char* const master_key = member.master_key(weight);
    bool is_usual = is_like(weight, weight.dtype(), weight);
    if (const nb::handle average = item(member.state, "ema");
        averaged && average && member.has_average()) {
      copy.weight = viewer.plain(average);
      is_usual = wide_dtype(weight) == DType::float32 &&
                 is_like(copy.weight, DType::float32, weight) && is_surely_set(copy.weight);
    } else if (!is_narrow(weight)) {
      const bool is_wide = weight || nb::cast<int>(member.param.attr(key("element_size"))()) > 2;
      if (is_wide && !has_master) return member.param.attr(key("detach"))();
      is_usual = false;
    } else if (master_key && has_master) {
      is_usual = is_usual && view_master(viewer, member, master_key, copy);
    }
    auto [value, view] =
        is_usual ? viewer.empty_like(member.param, DType::float32) : Viewer::Made();
    if (!view) return member.given_to(ask, contents);
    copy.value = view;
    copies.push_back(copy);
    owners.push_back(&member);
    return value;
  };
  for (const Member& member : members) {
    const nb::object address = member.address();
    if (wanted.is_none() || PySequence_Contains(wanted.ptr(), address.ptr()) == 1) {
      result[address] = value_of(member);
    }
  }
  const std::vector<bool> is_stale = [&] {
    const WithoutGil unlocked;
    return detail::read_weights(copies, viewer.context());
  }();
  for (std::size_t i = 0; i < owners.size(); ++i) {
    if (is_stale[i]) result[owners[i]->address()] = owners[i]->given_to(ask, contents);
  }
  return result;
}

/// For each value, whether it surely fits its entry: both are plain and whole, have one shape, and
/// no number is too large for the entry's type.
std::vector<bool> surely_fit(const Objects& values, const Objects& entries) {
  Viewer viewer;
  const auto whole = [&](nb::handle tensor) {
    return is_dtensor(tensor) ? TensorView() : viewer.plain(tensor);
  };
  std::vector<WeightValue> pairs;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const WeightValue pair{whole(entries[i]), whole(values[i])};
    const bool is_alike =
        pair.weight && pair.value && std::ranges::equal(pair.weight.shape(), pair.value.shape());
    pairs.push_back(is_alike ? pair : WeightValue());
  }
  const WithoutGil unlocked;
  std::vector<bool> result = detail::may_overflow(pairs, viewer.context());
  for (std::size_t i = 0; i < pairs.size(); ++i) result[i] = pairs[i].weight && !result[i];
  return result;
}

/// Sets weights and their masters in place, from `values`, which are by id() of the parameter. It
/// leaves the version counters alone.
void store_weights(nb::handle contents, const nb::dict& values, nb::handle ask) {
  Viewer viewer;
  std::vector<WeightValue> copies;
  std::vector<const Member*> owners, others;
  const std::vector<Member> members = dense_members(contents);
  for (const Member& member : members) {
    const nb::handle value = PyDict_GetItem(values.ptr(), member.address().ptr());
    if (!value) continue;
    WeightValue copy{viewer.plain(member.param), viewer.plain(value)};
    const std::size_t of_masters = member.count_of({kRemainder, kWholeMaster, kChecksum});
    const char* const master_key = member.master_key(copy.weight);
    const bool is_ready = master_key ? member.state.size() > of_masters &&
                                           view_master(viewer, member, master_key, copy)
                                     : of_masters == 0 && copy.weight.dtype() == DType::float32;
    const bool is_usual = is_ready && is_like(copy.value, DType::float32, copy.weight);
    (is_usual ? owners : others).push_back(&member);
    if (is_usual) copies.push_back(copy);
  }
  try {
    const WithoutGil unlocked;
    detail::write_weights(copies, viewer.context());
  } catch (const InvalidArgument&) {  // A value may be the very master that it is for.
    others.insert(others.end(), owners.begin(), owners.end());
  }
  for (const Member* member : others) member->given_to(ask, contents);
}

// Switches.

/// Views the arguments of one of the library's switches, and names them as that does.
class Switch {
 public:
  explicit Switch(const char* name) : name_(name) {}

  TensorView view(nb::handle tensor, const char* what, std::size_t index) {
    return viewer.required(tensor, [&] {
      return std::string(name_) + ": " + what + "[" + std::to_string(index) + "]";
    });
  }

  template <class Weight>
  void run(void (*work)(std::span<const Weight>, const Context&),
           const std::vector<Weight>& weights) const {
    const WithoutGil unlocked;
    work(weights, viewer.context());
  }

  Viewer viewer;

 private:
  const char* name_;
};

/// Puts in each moving average, and then appends its parameter to `params` and a copy of the old
/// weight to `copies`. `ask` answers with an average or None.
void swap_in(nb::handle contents, nb::handle ask, Objects params, Objects copies) {
  Switch call("swap_in_average");
  nb::list swapped, made;
  std::vector<AveragedWeight> weights;
  for (const Member& member : dense_members(contents)) {
    const nb::handle held = item(member.state, "ema");
    if (!held || !member.has_average()) continue;
    TensorView weight = call.viewer.plain(member.param), average = call.viewer.plain(held);
    if (!is_like(average, wide_dtype(weight), weight) || !is_surely_set(average)) {
      const nb::object given = member.given_to(ask, contents);
      if (given.is_none()) continue;
      weight = call.view(member.param, "weight", weights.size());
      average = call.view(given, "average", weights.size());
    }
    const auto [copy, kept] = call.viewer.empty_like(member.param, weight.dtype());
    weights.push_back({weight, average, kept});
    swapped.append(member.param);
    made.append(copy);
  }
  call.run(swap_in_average, weights);
  params.extend(swapped);
  copies.extend(made);
}

void swap_out(const Objects& params, const Objects& copies) {
  Switch call("swap_back");
  std::vector<AveragedWeight> weights(params.size());
  for (std::size_t i = 0; i < weights.size(); ++i) {
    weights[i].weight = call.view(params[i], "weight", i);
    weights[i].kept = call.view(copies[i], "kept", i);
  }
  call.run(swap_back, weights);
}

/// Switches the schedule-free weights that have stepped, in the groups whose numbers are in `due`.
/// Returns their states by parameter: new dicts, so that a `state_dict()` from eval mode keeps its
/// y. If `ask` is not None, it supplies each state.
ByObject switch_mode(nb::handle contents, const nb::set& due, bool train, nb::handle ask) {
  Switch call(train ? "show_training_point" : "show_average");
  ByObject states;
  std::vector<ScheduleFreeWeight> weights;
  for (const Member& member : dense_members(contents)) {
    if (!item(member.state, "z") || !due.contains(member.group)) continue;
    if (const nb::handle count = item(member.state, "step");
        count && !(static_cast<double>(nb::float_(count)) > 0)) {
      continue;
    }
    const nb::object given =
        ask.is_none() ? nb::object(member.state) : member.given_to(ask, contents);
    const auto state = nb::steal<nb::dict>(PyDict_Copy(given.ptr()));
    if (!state.is_valid()) throw nb::python_error();
    const auto view = [&](const char* name, const char* what) {
      return call.view(nb::object(state[key(name)]), what, weights.size());
    };
    ScheduleFreeWeight own{.weight = call.view(member.param, "weight", weights.size())};
    const char* const master_key = member.master_key(own.weight);
    if (master_key) own.master = view(master_key, "master");
    if (master_key == kRemainder) own.master_checksum = view(kChecksum, kChecksum);
    own.z = view("z", "z");
    if (!train) {
      const auto [y, place] = call.viewer.empty_like(member.param, wide_dtype(own.weight));
      state[key("y")] = y;
      own.y = place;
    } else if (item(state, "y")) {
      own.y = view("y", "y");
      nb::del(state[key("y")]);
    }
    own.beta1 = Importer::number(nb::object(member.settings[key("betas")][0]),
                                 [] { return std::string("beta1"); });
    weights.push_back(own);
    states[member.param] = state;
  }
  call.run(train ? show_training_point : show_average, weights);
  return states;
}

}  // namespace
}  // namespace torch

void bind_weights(nb::module_& module) {
  using namespace torch;
  module.def("fp32_weights", fp32_weights, "contents"_a, "wanted"_a.none(), "averaged"_a, "ask"_a);
  module.def("member_for", member_for, "contents"_a, "param"_a.none(),
             nb::sig("def member_for(contents: object, param: object) -> typing.Any"));
  module.def("surely_fit", surely_fit, "values"_a, "entries"_a);
  module.def("store_weights", store_weights, "contents"_a, "values"_a, "ask"_a);
  module.def("swap_in_average", swap_in, "contents"_a, "ask"_a, "params"_a, "copies"_a);
  module.def("swap_back", swap_out, "params"_a, "copies"_a);
  module.def("switch_mode", switch_mode, "contents"_a, "due"_a, "train"_a, "ask"_a.none());
}

}  // namespace stepwell::python
