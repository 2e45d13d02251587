#include "reader.h"

#include <nanobind/stl/string.h>

#include <algorithm>

#include "tensors.h"

namespace stepwell::python::torch {
namespace {

/// The most tensors that a parameter keeps: weight, step count, master, checksum, average, and
/// moments with their scales.
constexpr std::size_t kMaxKept = 5 + 2 * kMaxMoments;

nb::object interned(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }

bool has_same_keys(const StateSpec& a, const StateSpec& b) {
  const auto same = [](const MomentSpec& x, const MomentSpec& y) {
    return x.name == y.name && x.dtype == y.dtype;
  };
  return a.master_dtype == b.master_dtype && a.counts_steps == b.counts_steps &&
         a.average_dtype == b.average_dtype && std::ranges::equal(a.moments, b.moments, same);
}

}  // namespace

Reader::Reader(ReaderCache& cache, nb::handle state, nb::handle call, nb::handle ranks)
    : cache_(cache),
      state_(state),
      call_(call),
      ranks_(ranks),
      importer_(2 * kMaxKept * cache.parameters.size()) {
  cache.prefetcher.rewind();
  weight_lines_.reserve(cache.parameters.size());
}

void Reader::read(const Group& group, std::size_t group_index, nb::handle params) {
  keys_ = nullptr;
  // A copy, as Python code that runs meanwhile may change the list.
  for (const nb::handle param : nb::tuple(params)) {
    read_parameter(group, group_index, param);
    ++id_;
  }
}

void Reader::read_one(const Group& group, std::size_t group_index, std::uint32_t id,
                      nb::handle param) {
  id_ = id;
  checks_ = id * kMaxKept;
  read_parameter(group, group_index, param);
}

const nb::list& Reader::mark_updated() {
  cache_.left_at.merge(to_leave_at_);
  for (const auto& [from, to] : weight_lines_) cache_.prefetcher.revisit(from, to);
  return updated_;
}

std::string Reader::name_of(std::size_t id) const {
  return nb::cast<std::string>(call_.attr("name")(id));
}

bool Reader::is_dtensor(nb::handle tensor) {
  if (Py_TYPE(tensor.ptr()) == last_plain_type_) return false;
  if (nb::hasattr(tensor.type(), "placements")) return true;
  last_plain_type_ = Py_TYPE(tensor.ptr());
  return false;
}

/// Returns whether `tensor` is dense and has storage.
bool Reader::view(nb::handle tensor, TensorView& view) {
  if (!importer_.try_view(tensor, view)) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();  // Ctrl-C.
    PyErr_Clear();
    return false;
  }
  if (!importer_.is_torch(tensor)) return false;
  record_export(cache_.prefetcher, tensor.ptr(), importer_.last_shape());
  return has_storage(tensor, view);
}

/// Views a weight or some state, which mostly stay from step to step. Returns whether it is plain.
bool Reader::view_kept(nb::handle given, TensorView& out, bool is_weight) {
  const nb::object local = sharded_ && is_dtensor(given) ? local_part(given) : nb::object();
  const nb::handle tensor = local ? nb::handle(local) : given;
  if (checks_ >= cache_.checked.size()) cache_.checked.resize(checks_ + 1);
  ReaderCache::Checked& last = cache_.checked[checks_++];
  if (!view(tensor, out)) return false;
  const bool is_same = last.object == tensor.ptr() && last.data == out.data();
  // Asking takes as long as the rest of the reading. State that keeps its object and its address
  // can gain a sign only by `.data = data.conj()`, or through PyTorch's private functions.
  const bool may_have_sign = !is_same || is_weight || is_complex(out);
  if (may_have_sign && has_lazy_sign(tensor, out)) return false;
  if (is_same) return true;
  found_new_tensor_ = true;
  if (!fits_its_storage(tensor, out)) return false;
  last = {tensor.ptr(), out.data()};
  return true;
}

void Reader::read_parameter(const Group& group, std::size_t group_index, nb::handle param) {
  static PyObject* const kGrad = PyUnicode_InternFromString("grad");
  static PyObject* const kLink = PyUnicode_InternFromString("_stepwell_link");
  static PyObject* const kAverage = PyUnicode_InternFromString("ema");
  nb::object state = nb::borrow(next_state(state_, state_cursor_, param));
  // The handle of a table module has a class of its own. The call keeps the updates alive.
  if (Py_TYPE(param.ptr()) != last_dense_type_ && nb::hasattr(param, kLink)) {
    for (const nb::handle update : call_.attr("table_updates")(id_, param)) {
      tables_.push_back({id_, group_index, nb::cast<TableUpdate*>(update)});
    }
    return;
  }
  last_dense_type_ = Py_TYPE(param.ptr());

  nb::object grad = nb::getattr(param, kGrad);
  if (grad.is_none()) {
    if (!group.ema_decay) return;
    if (!state) state = nb::borrow(find_state(state_, param));
    if (!state || !PyDict_GetItem(state.ptr(), kAverage)) return;
  }

  if (count_ == cache_.parameters.size()) cache_.parameters.emplace_back();
  Parameter& parameter = cache_.parameters[count_];
  const std::size_t first_line = cache_.prefetcher.position();
  sharded_ = is_dtensor(param);
  found_new_tensor_ = false;
  if (!view_kept(param, parameter.weight, true)) {
    parameter.weight = importer_.view(call_.attr("stand_in_for_weight")(id_, param),
                                      [&] { return "step: the weight of " + name_of(id_); });
  }
  ++count_;
  parameter.id = id_;
  parameter.group = group_index;
  parameter.outside_norm = !ranks_.is_none() && !nb::cast<bool>(ranks_.attr("adds_to_norm")(param));
  if (grad.is_none()) return read_average(group, param, state, parameter);

  weight_lines_.emplace_back(first_line, cache_.prefetcher.position());
  updated_.append(param);
  if (sharded_) grad = call_.attr("local_gradient")(param);
  read_gradient(group, grad, found_new_tensor_, parameter.grad);
  read_state(group, param, state, parameter);
  parameter.is_untouched = is_untouched(param, parameter);
}

/// A write that no version shows leaves the checksum wrong, so that reading the master raises.
bool Reader::is_untouched(nb::handle param, const Parameter& parameter) {
  const auto left = cache_.left_at.extract(id_);
  if (!parameter.grad.rows || !parameter.master_checksum || sharded_ ||
      parameter.weight.device().type != DeviceType::cpu)
    return false;
  const std::int64_t version = version_of(param);
  to_leave_at_[id_] = version + 1;
  return left && left.mapped() == version && !found_new_tensor_;
}

/// For a parameter without a gradient. It may lack all other state.
void Reader::read_average(const Group& group, nb::handle param, nb::handle state,
                          Parameter& parameter) {
  parameter = {.weight = parameter.weight, .group = parameter.group, .id = id_};
  find_keys(group, parameter.weight);
  for (const StateKeys::Entry& entry : keys_->entries) {
    const TensorView* const place = &entry.in(parameter);
    const bool is_needed =
        place == &parameter.average ||
        (place == &parameter.master && PyDict_GetItem(state.ptr(), entry.key.ptr()));
    if (is_needed && !view_state(state, entry, parameter)) {
      return read_state(group, param, state, parameter);  // The weight has been moved or cast.
    }
  }
}

/// Returns whether `grad`, a COO tensor, is sparse in its first dimension alone and has plain
/// parts.
bool Reader::view_rows(nb::handle grad, Gradient& out) {
  if (!grad.type().is(tensor_type())) return false;
  const auto [indices, values] = sparse_parts(grad);
  TensorView rows;
  if (!view(indices, rows) || !is_plain(indices, rows) || !view(values, out.values) ||
      !is_plain(values, out.values) || rows.shape()[0] != 1 || !rows.strides().empty()) {
    return false;
  }
  out.rows = {rows.data(), rows.dtype(), rows.size(), rows.device()};
  return true;
}

/// Gradients are new at each step, so the size of their storage is checked only along with a new
/// weight. Exporting a sparse gradient fails slowly, so once one has been met, `is_sparse` comes
/// first.
void Reader::read_gradient(const Group& group, nb::handle grad, bool is_new, Gradient& out) {
  out.rows = {};
  if (cache_.expects_sparse && nb::cast<bool>(grad.attr(key("is_sparse")))) {
    if (view_rows(grad, out)) return;
  } else {
    if (view(grad, out.values) && !has_lazy_sign(grad, out.values) &&
        (!is_new || fits_its_storage(grad, out.values))) {
      return;
    }
    cache_.expects_sparse |= nb::cast<bool>(grad.attr("is_sparse"));
  }
  const nb::object parts = call_.attr("unpack_gradient")(id_, grad, group.lazy);
  const auto name = [&] { return "step: the gradient of " + name_of(id_); };
  out.rows = importer_.view(parts[0], name);
  out.values = importer_.view(parts[1], name);
}

void Reader::read_state(const Group& group, nb::handle param, nb::handle state,
                        Parameter& parameter) {
  const TensorView& weight = parameter.weight;
  if (weight.device().type == DeviceType::other || weight.dtype() > DType::complex128) {
    // The step will refuse such a weight, so no state is made for it.
    parameter = {.weight = weight, .grad = parameter.grad, .group = parameter.group, .id = id_};
    return;
  }
  if (weight.device().type == DeviceType::cuda) gpu_parameter_ = param;
  find_keys(group, weight);
  if (!state && !keys_->entries.empty()) state = find_state(state_, param);
  const std::size_t first_check = checks_;
  if (try_state(state, parameter)) return;
  checks_ = first_check;
  if (!try_state(call_.attr("prepare_state")(id_, parameter.group, param), parameter)) {
    throw nb::value_error(("step: the new state of " + name_of(id_) +
                           " has no memory; a step cannot run under FakeTensorMode or a tracer")
                              .c_str());
  }
}

/// Returns whether `state` has this entry as a plain tensor of its type, on the weight's device.
bool Reader::view_state(nb::handle state, const StateKeys::Entry& entry, Parameter& parameter) {
  TensorView& out = entry.in(parameter);
  const Device device = parameter.weight.device();
  if (!state || !PyDict_Check(state.ptr())) return false;
  const nb::handle tensor = PyDict_GetItemWithError(state.ptr(), entry.key.ptr());
  if (!tensor && PyErr_Occurred()) throw nb::python_error();
  if (tensor && view_kept(tensor, out, false) && out.device().type == device.type &&
      out.device().index == device.index &&
      (&out == &parameter.step ? can_count(out) : out.dtype() == entry.dtype)) {
    return true;
  }
  out = {};
  return false;
}

/// Returns whether the state is complete, and in the form that the group asks for.
bool Reader::try_state(nb::handle state, Parameter& parameter) {
  parameter.step = parameter.master = parameter.master_checksum = parameter.average = {};
  cache_.prefetcher.visit<sizeof(PyDictObject)>(state.ptr());
  for (const StateKeys::Entry& entry : keys_->entries) {
    if (!view_state(state, entry, parameter) && !entry.is_optional) return false;
  }
  cache_.prefetcher.visit<1>(parameter.step.data());
  return true;
}

void Reader::find_keys(const Group& group, const TensorView& weight) {
  const std::size_t dimensions = weight.shape().size();
  if (keys_ && keys_dtype_ == weight.dtype() &&
      (!keys_depend_on_shape_ || keys_dimensions_ == dimensions))
    return;
  const StateSpec spec = state_spec(group, weight.dtype(), dimensions);
  std::vector<StateKeys>& known = cache_.keys;
  auto found = std::ranges::find_if(
      known, [&](const StateKeys& keys) { return has_same_keys(keys.spec, spec); });
  if (found == known.end()) {
    StateKeys keys{spec, {}};
    for (const StateTensor& tensor : state_tensors(spec)) {
      keys.entries.push_back({tensor, interned(tensor.name.c_str())});
    }
    found = known.insert(known.end(), std::move(keys));
  }
  keys_ = &*found;
  keys_dtype_ = weight.dtype();
  keys_dimensions_ = dimensions;
  keys_depend_on_shape_ = std::holds_alternative<rules::Adafactor>(group.rule) ||
                          std::holds_alternative<rules::AdafactorTransformers>(group.rule);
}

}  // namespace stepwell::python::torch
