// The step of stepwell.optim: it reads the optimizer, calls the library, and commits the outcome.
//
// Python runs a signal's handler, and so raises KeyboardInterrupt, only while it runs Python code.
// None runs from the library's first write to the end of the commit, which is why a step is whole
// or absent whenever a signal comes.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "groups.h"
#include "private.h"
#include "reader.h"
#include "tensors.h"

namespace stepwell::python {
namespace torch {
namespace {

using namespace nb::literals;

/// The ranks that share the norm, as python/stepwell/optim/_ranks.py reaches them.
class Ranks : public detail::Peers {
 public:
  Ranks(nb::handle ranks, nb::handle status) : ranks_(ranks), status_(status) {
    have_tables = !ranks.is_none() && nb::cast<bool>(ranks.attr("has_tables"));
  }

  void add_up(std::span<double, 3> sums) override {
    const nb::gil_scoped_acquire locked;
    const nb::object totals = ranks_.attr("add_numbers")(sums[0], sums[1], sums[2]);
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = nb::cast<double>(totals[i]);
  }

  void add_up_on_device() override {
    const nb::gil_scoped_acquire locked;
    ranks_.attr("add_up")(status_.attr("on_device").attr("narrow")(0, kSharedSums, 3));
  }

 private:
  nb::handle ranks_;
  nb::handle status_;
};

auto named(const char* name) {
  return [name] { return std::string("step: ") + name; };
}

/// A copy for the library to work on, so that other threads never see a status that is half
/// written.
StepStatus working_copy(nb::handle status, Importer& importer) {
  StepStatus copy = nb::cast<const StepStatus&>(status);
  copy.on_device = importer.view(status.attr("on_device"), named("the status"));
  return copy;
}

void store(StepStatus copy, StepStatus& status) {
  copy.on_device = {};
  status = copy;
}

/// One for each optimizer. `status` is the Status of python/stepwell/optim/_status.py.
class Stepper {
 public:
  explicit Stepper(nb::dict state_dtypes) : state_dtypes_(std::move(state_dtypes)) {}

  /// `rules` names the rule of each group. `limit` clips as `max_grad_norm` does, on top of it.
  /// Returns whether there was any gradient.
  bool step(const nb::list& group_dicts, const std::vector<std::string>& rules, nb::handle state,
            nb::handle status, nb::handle call, std::optional<double> limit) {
    if (!PyDict_Check(state.ptr())) throw nb::type_error("an optimizer's state must be a dict");
    if (busy_) throw std::runtime_error("step() is already running on this optimizer");
    busy_ = true;
    const std::unique_ptr<bool, void (*)(bool*)> release(&busy_, [](bool* busy) { *busy = false; });

    auto& own_status = nb::cast<StepStatus&>(status);
    if (adopt_carried(nb::cast<nb::dict>(group_dicts[0]), own_status))
      status.attr("send_to_device")();
    StepOptions options = read_options(group_dicts);
    if (limit) options.max_grad_norm = std::min(options.max_grad_norm.value_or(*limit), *limit);

    const nb::object ranks = call.attr("ranks");
    Reader reader(cache_, state, call, ranks);
    Importer& importer = reader.importer();
    groups_.clear();
    for (const std::string& rule : rules) {
      const auto values = nb::cast<nb::dict>(group_dicts[groups_.size()]);
      groups_.push_back(read_group(values, rule, state_dtypes_, importer));
      reader.read(groups_.back(), groups_.size() - 1, values["params"]);
    }
    if (const nb::object scaler = call.attr("grad_scaler"); !scaler.is_none()) {
      options.skip = importer.scalar(scaler.attr("found_inf"), named("found_inf"));
      options.grad_scale = importer.scalar(scaler.attr("grad_scale"), named("grad_scale"));
      if (nb::cast<bool>(scaler.attr("has_unchecked_tables"))) options.skip_nonfinite = true;
    }
    options.name_of = [&reader](std::size_t id) {
      const nb::gil_scoped_acquire locked;
      return reader.name_of(id);
    };
    if (reader.gpu_parameter()) status.attr("move_to")(reader.gpu_parameter());

    Ranks peers(ranks, status);
    const detail::StepExtras extras{reader.tables(), ranks.is_none() ? nullptr : &peers,
                                    reader.outside_norm()};
    const auto pending = nb::cast<nb::list>(call.attr("pending_writes"));
    StepStatus next = working_copy(status, importer);
    {
      const nb::gil_scoped_release unlocked;
      detail::step(reader.parameters(), groups_, options, next, importer.context(&workspace_),
                   extras);
    }

    // Commit. On a GPU the host does not know yet whether the step was skipped.
    const bool wrote = !next.skipped || next.on_device;
    store(next, own_status);
    publish_carried(own_status, group_dicts);
    for (const nb::handle write : pending) write();
    if (wrote) bump_versions_(reader.prefetch_updated());
    return !reader.parameters().empty() || !reader.tables().empty();
  }

  /// Waits for the GPU that holds the status, and brings the status up to date.
  void fetch_status(nb::handle status) {
    Importer importer;
    StepStatus next = working_copy(status, importer);
    stepwell::fetch_status(next, {.workspace = &workspace_});
    store(next, nb::cast<StepStatus&>(status));
  }

  /// Raises what a GPU has reported so far. It neither waits nor disturbs a step that is running.
  void raise_gpu_fault() {
    StepStatus unused;
    stepwell::fetch_status(unused, {.workspace = &workspace_});
  }

  /// Has the library judge the settings, by a step over no parameters.
  void check(const nb::list& group_dicts, const std::vector<std::string>& rules) const {
    Importer importer;
    std::vector<Group> groups;
    groups.reserve(rules.size());
    for (const std::string& rule : rules) {
      groups.push_back(read_group(nb::cast<nb::dict>(group_dicts[groups.size()]), rule,
                                  state_dtypes_, importer));
    }
    StepStatus status;
    adopt_carried(nb::cast<nb::dict>(group_dicts[0]), status);
    Workspace workspace;
    stepwell::step({}, groups, read_options(group_dicts), status, importer.context(&workspace));
  }

  StateSpec state_spec(const nb::dict& group, const std::string& rule, DType weight) const {
    Importer importer;
    return stepwell::state_spec(read_group(group, rule, state_dtypes_, importer), weight);
  }

  bool busy() const { return busy_; }

 private:
  nb::dict state_dtypes_;
  nb::object bump_versions_ = version_bumper();
  Workspace workspace_;
  ReaderCache cache_;
  std::vector<Group> groups_;
  bool busy_ = false;
};

/// Whether a tensor is dense, and its values are what lies in its memory.
bool is_plain_tensor(nb::handle tensor) {
  Importer importer;
  TensorView view;
  if (importer.try_view(tensor, view)) return is_plain(tensor, view);
  if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
  PyErr_Clear();
  return false;
}

}  // namespace
}  // namespace torch

void bind_stepper(nb::module_& module) {
  using namespace torch;
  nb::class_<StepStatus>(module, "StepStatus")
      .def(nb::init<>())
      .def_ro("dynamic_scale", &StepStatus::dynamic_scale)
      .def_ro("finite_streak", &StepStatus::finite_streak)
      .def_ro("skipped_steps", &StepStatus::skipped_steps)
      .def_ro("skipped_streak", &StepStatus::skipped_streak)
      .def_ro("skipped", &StepStatus::skipped)
      .def_ro("grad_norm", &StepStatus::grad_norm)
      .def_ro("first_nonfinite", &StepStatus::first_nonfinite)
      .def("adopt",
           [](StepStatus& status, const nb::dict& group) { return adopt_carried(group, status); })
      .def("publish", publish_carried)
      .def("loss_scale", [](const StepStatus& status, const nb::list& groups) {
        return loss_scale(read_options(groups), status);
      });
  module.attr("DEVICE_STATUS_SIZE") = kDeviceStatusSize;
  module.def("is_plain_tensor", is_plain_tensor, "tensor"_a);

  nb::class_<Stepper>(module, "Stepper")
      .def(nb::init<nb::dict>(), "state_dtypes"_a)
      .def("step", &Stepper::step, "groups"_a, "rules"_a, "state"_a, "status"_a, "call"_a,
           "limit"_a.none())
      .def("fetch_status", &Stepper::fetch_status, "status"_a)
      .def("raise_gpu_fault", &Stepper::raise_gpu_fault)
      .def("check", &Stepper::check, "groups"_a, "rules"_a)
      .def("state_spec", &Stepper::state_spec, "group"_a, "rule"_a, "weight"_a)
      .def_prop_ro("busy", &Stepper::busy);
}

}  // namespace stepwell::python
