// The step of stepwell.optim: it reads the optimizer, calls the library, and commits the outcome.
//
// Python runs a signal's handler, and so raises KeyboardInterrupt, only while it runs Python code.
// None runs from the library's first write to the end of the commit, which is why a step is whole
// or absent whenever a signal comes. Muon's products are the exception: the caller holds signals
// back.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "../gil.h"
#include "../keys.h"
#include "groups.h"
#include "matrices.h"
#include "private.h"
#include "reader.h"
#include "stepwell/backward_step.h"
#include "tensors.h"

namespace stepwell::python {
namespace torch {
namespace {

using namespace nb::literals;

/// The ranks that share the norm, as python/stepwell/optim/_ranks.py reaches them. The result
/// holds no reference to either argument. A GPU leaves its sums in `holder.on_device`.
Peers peers_of(nb::handle ranks, nb::handle holder) {
  if (ranks.is_none()) return {};
  const auto add_up = [ranks](std::span<double, 3> sums) {
    const WithGil locked;
    const nb::object totals = ranks.attr("add_numbers")(sums[0], sums[1], sums[2]);
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = nb::cast<double>(totals[i]);
  };
  const auto add_up_on_device = [ranks, holder] {
    const WithGil locked;
    ranks.attr("add_up")(holder.attr("on_device").attr("narrow")(0, Peers::kSharedSums, 3));
  };
  return {add_up, add_up_on_device, nb::cast<bool>(ranks.attr("has_tables"))};
}

auto named(const char* name) {
  return [name] { return std::string("step: ") + name; };
}

/// A copy for the library to work on, so that other threads never see a status that is half
/// written.
StepStatus working_copy(nb::handle status, Importer& importer) {
  StepStatus copy = nb::cast<const StepStatus&>(status);
  copy.on_device = importer.view(status.attr(key("on_device")), named("the status"));
  return copy;
}

void store(StepStatus copy, StepStatus& status) {
  copy.on_device = {};
  status = copy;
}

/// The options of the next step. It first takes over any numbers that were loaded into the groups.
StepOptions options_for(const nb::list& groups, nb::handle status, std::optional<double> limit) {
  if (status.attr(key("on_device")).is_none()) {
    adopt_carried(nb::cast<nb::dict>(groups[0]), nb::cast<StepStatus&>(status));
  } else {
    status.attr("follow")(groups);
  }
  StepOptions options = read_options(groups);
  const double own = options.max_grad_norm.value_or(0);  // 0 is off, for both.
  if (limit && *limit != 0) options.max_grad_norm = own == 0 ? *limit : std::min(own, *limit);
  return options;
}

/// The result holds no reference to `call`, so it must be replaced before any later use.
auto name_through(nb::handle call) {
  return [call](std::size_t id) {
    const WithGil locked;
    return nb::cast<std::string>(call.attr("name")(id));
  };
}

/// Sets a flag if an exception leaves its scope after a write: one that the library was making, as
/// `library_tore()` tells, or one that it has made.
template <class LibraryTore>
class TearGuard {
 public:
  TearGuard(bool& torn, LibraryTore library_tore) : torn_(torn), library_tore_(library_tore) {}
  TearGuard(const TearGuard&) = delete;
  TearGuard& operator=(const TearGuard&) = delete;
  ~TearGuard() {
    if (std::uncaught_exceptions() > exceptions_ && (has_written || library_tore_())) torn_ = true;
  }

  bool has_written = false;

 private:
  bool& torn_;
  LibraryTore library_tore_;
  int exceptions_ = std::uncaught_exceptions();
};

/// One for each optimizer. `status` is the Status of python/stepwell/optim/_status.py.
class Stepper {
 public:
  explicit Stepper(nb::dict state_dtypes) : state_dtypes_(std::move(state_dtypes)) {}

  /// `rules` names the rule of each group. `limit` clips as `max_grad_norm` does, on top of it.
  /// `begun` is null, or the step inside backward that this finishes. Returns whether there was any
  /// gradient.
  bool step(const nb::list& group_dicts, const std::vector<std::string>& rules, nb::handle state,
            nb::handle status, nb::handle call, std::optional<double> limit, BackwardStep* begun) {
    const auto release = occupy(state);
    auto& own_status = nb::cast<StepStatus&>(status);
    StepOptions own_options = options_for(group_dicts, status, limit);
    StepOptions& options = begun ? begun->options() : own_options;

    const nb::object ranks = call.attr(key("ranks"));
    Reader reader(cache_, state, call, ranks);
    Importer& importer = reader.importer();
    groups_.clear();
    group_states_.resize(rules.size());
    for (const std::string& rule : rules) {
      const auto values = nb::cast<nb::dict>(group_dicts[groups_.size()]);
      groups_.push_back(
          read_group(values, rule, state_dtypes_, importer, group_states_[groups_.size()]));
      reader.read(groups_.back(), groups_.size() - 1, values[key("params")]);
    }
    if (const nb::object scaler = call.attr(key("grad_scaler")); !scaler.is_none()) {
      options.skip = importer.scalar(scaler.attr("found_inf"), named("found_inf"));
      options.grad_scale = importer.scalar(scaler.attr("grad_scale"), named("grad_scale"));
      if (nb::cast<bool>(scaler.attr("must_check"))) options.skip_nonfinite = true;
    }
    options.name_of = name_through(call);
    if (reader.gpu_parameter() && !begun) {
      status.attr("move_to")(reader.gpu_parameter(), group_dicts);
    }

    options.peers = peers_of(ranks, status);
    if (begun) begun->share_sums_in({});
    Matrices matrices(call.attr(key("matrix_worker")));
    options.products = matrices.products();
    const auto pending = nb::cast<nb::list>(call.attr(key("pending_writes")));
    StepStatus next = working_copy(status, importer);
    TearGuard guard(is_torn, [&] { return begun ? begun->torn() : next.torn; });
    {
      const WithoutGil unlocked;
      const Context context = importer.context(&workspace_);
      if (begun) {
        begun->finish(reader.parameters(), reader.tables(), groups_, next, context);
      } else {
        stepwell::step(reader.parameters(), reader.tables(), groups_, options, next, context);
      }
    }

    // Commit. On a GPU the host does not know yet whether the step was skipped.
    const bool wrote = !next.skipped || next.on_device;
    guard.has_written = wrote;
    store(next, own_status);
    if (!next.on_device) publish_carried(own_status, group_dicts);
    if (!next.skipped) publish_group_state(groups_, group_dicts);
    if (begun && begun->measures()) publish_squares(begun->squares(), group_dicts);
    for (const nb::handle write : pending) write();
    if (wrote) bump_versions_(reader.mark_updated());
    return reader.found_a_gradient();
  }

  /// Starts a step inside backward. It reads the options now, and the groups' settings later.
  BackwardStep begin(const nb::list& group_dicts, nb::handle status,
                     std::optional<double> limit) const {
    StepOptions options = options_for(group_dicts, status, limit);
    const std::vector<double> squares = read_squares(group_dicts);
    const bool is_first =
        options.max_grad_norm && std::ranges::all_of(squares, [](double x) { return x == 0; });
    return {squares, is_first ? read_sizes(group_dicts) : std::vector<std::int64_t>(),
            std::move(options), nb::cast<const StepStatus&>(status)};
  }

  /// Updates some parameters of a step inside backward, and frees their gradients. Each is a tuple
  /// of its id, its group's index and itself, and is committed before the next is read.
  /// `sums.on_device` is None, or the tensor in which ranks add up their sums on a GPU.
  void update(BackwardStep& begun, const nb::list& members, const nb::list& group_dicts,
              const std::vector<std::string>& rules, nb::handle state, nb::handle sums,
              nb::handle call) {
    const auto release = occupy(state);
    const nb::object ranks = call.attr(key("ranks"));
    const auto pending = nb::cast<nb::list>(call.attr(key("pending_writes")));
    begun.options().name_of = name_through(call);
    begun.options().peers = peers_of(ranks, sums);
    Matrices matrices(call.attr(key("matrix_worker")));
    begun.options().products = matrices.products();
    Importer settings_importer;
    begun.share_sums_in(settings_importer.view(sums.attr(key("on_device")), named("the sums")));
    std::optional<std::size_t> read_index;
    Group group;
    std::vector<double> group_state;
    TearGuard guard(is_torn, [&] { return begun.torn(); });
    for (const nb::handle member : members) {
      const auto index = nb::cast<std::size_t>(member[1]);
      const nb::object param = member[2];
      if (read_index != index) {
        const auto values = nb::cast<nb::dict>(group_dicts[index]);
        group = read_group(values, rules.at(index), state_dtypes_, settings_importer, group_state);
        read_index = index;
      }
      Reader reader(single_cache_, state, call, ranks);
      const std::size_t first_write = pending.size();
      reader.read_one(group, index, nb::cast<std::uint32_t>(member[0]), param);
      if (reader.parameters().empty() || !reader.found_a_gradient()) continue;
      const Context context = reader.importer().context(&workspace_);
      bool wrote = false;
      {
        const WithoutGil unlocked;
        wrote = begun.update(reader.parameters()[0], group, context);
      }
      guard.has_written |= wrote;
      for (std::size_t i = first_write; i < pending.size(); ++i) pending[i]();
      if (wrote) bump_versions_(reader.mark_updated());
      param.attr("grad") = nb::none();
    }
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
    std::vector<std::vector<double>> states(rules.size());
    for (const std::string& rule : rules) {
      groups.push_back(read_group(nb::cast<nb::dict>(group_dicts[groups.size()]), rule,
                                  state_dtypes_, importer, states[groups.size()]));
    }
    StepStatus status;
    adopt_carried(nb::cast<nb::dict>(group_dicts[0]), status);
    Workspace workspace;
    stepwell::step({}, groups, read_options(group_dicts), status, importer.context(&workspace));
  }

  StateSpec state_spec(const nb::dict& group, const std::string& rule, DType weight,
                       std::size_t dimensions) const {
    Importer importer;
    std::vector<double> state;
    return stepwell::state_spec(read_group(group, rule, state_dtypes_, importer, state), weight,
                                dimensions);
  }

  bool busy() const { return busy_; }

  /// Set when step() or update() raises after a write of its own. Python refuses to go on, and
  /// clears it once state has been loaded.
  bool is_torn = false;

 private:
  /// Marks the stepper as busy while the result lives.
  std::unique_ptr<bool, void (*)(bool*)> occupy(nb::handle state) {
    if (!PyDict_Check(state.ptr())) throw nb::type_error("an optimizer's state must be a dict");
    if (busy_) throw std::runtime_error("step() is already running on this optimizer");
    busy_ = true;
    return {&busy_, [](bool* busy) { *busy = false; }};
  }

  nb::dict state_dtypes_;
  nb::object bump_versions_ = version_bumper();
  Workspace workspace_;
  ReaderCache cache_;
  ReaderCache single_cache_;  // For update(), which reads one parameter at a time.
  std::vector<Group> groups_;
  std::vector<std::vector<double>> group_states_;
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
      .def("adopt", [](StepStatus& status, const nb::dict& group) { adopt_carried(group, status); })
      .def("publish", publish_carried)
      .def("loss_scale", [](const StepStatus& status, const nb::list& groups) {
        return loss_scale(read_options(groups), status);
      });
  module.attr("DEVICE_STATUS_SIZE") = kDeviceStatusSize;
  module.def("is_plain_tensor", is_plain_tensor, "tensor"_a);

  nb::class_<BackwardStep>(module, "BackwardStep")
      .def_prop_ro("any_has_come", &BackwardStep::any_has_come)
      .def_prop_ro("measures", &BackwardStep::measures);

  nb::class_<Stepper>(module, "Stepper")
      .def(nb::init<nb::dict>(), "state_dtypes"_a)
      .def("step", &Stepper::step, "groups"_a, "rules"_a, "state"_a, "status"_a, "call"_a,
           "limit"_a.none(), "begun"_a.none())
      .def("begin", &Stepper::begin, "groups"_a, "status"_a, "limit"_a.none())
      .def("update", &Stepper::update, "begun"_a, "members"_a, "groups"_a, "rules"_a, "state"_a,
           "sums"_a, "call"_a)
      .def("fetch_status", &Stepper::fetch_status, "status"_a)
      .def("raise_gpu_fault", &Stepper::raise_gpu_fault)
      .def("check", &Stepper::check, "groups"_a, "rules"_a)
      .def("state_spec", &Stepper::state_spec, "group"_a, "rule"_a, "weight"_a, "dimensions"_a)
      .def_rw("is_torn", &Stepper::is_torn)
      .def_prop_ro("busy", &Stepper::busy);
}

}  // namespace stepwell::python
