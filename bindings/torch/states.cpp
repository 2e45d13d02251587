// Makes a parameter's state, from nothing or from state of the same form. Any other form is
// converted by python/stepwell/optim/_state.py.
#include <nanobind/stl/optional.h>

#include <cstring>
#include <fstream>
#include <limits>

#include "stepwell/state.h"
#include "viewer.h"

namespace stepwell::python {
namespace torch {
namespace {

using namespace nb::literals;

/// Whether it is row-major, and too small to be worth threads or huge pages.
bool is_small_block(const TensorView& view) {
  return view && view.strides().empty() && view.size() > 0 && bytes_of(view) <= 1 << 17;
}

/// A StateSpec with the keys of its tensors.
class StateForm : public StateSpec {
 public:
  explicit StateForm(const StateSpec& spec) : StateSpec(spec) {
    for (const StateTensor& each : state_tensors(spec)) {
      entries_.push_back({each, nb::steal(PyUnicode_InternFromString(each.name.c_str()))});
    }
    for (const MomentSpec& moment : in_use()) moment_names.add(key(moment.name));
  }

  /// The state `given`, or the first state if that is empty. Tensors are copied, except those in
  /// `own`. It returns nothing unless each is plain and as the step needs it.
  std::optional<nb::dict> filled(nb::handle param, const nb::dict& given,
                                 const nb::dict& own) const {
    Viewer viewer;
    const TensorView weight = is_dtensor(param) ? TensorView() : viewer.plain(param);
    if (!is_like(weight, weight.dtype(), weight)) return {};
    std::vector<Part> parts;
    if (!find_parts(viewer, weight, given, parts)) return {};

    nb::dict state;
    for (const Part& part : parts) {
      const nb::handle name = part.entry->key, held = PyDict_GetItem(own.ptr(), name.ptr());
      if (part.given && held && viewer.is_same(held, part.source)) {
        state[name] = held;
        continue;
      }
      state[name] = new_tensor(viewer, param, weight, part);
    }
    return state;
  }

  nb::typed<nb::set, nb::str> moment_names;

 private:
  struct Entry : StateTensor {
    nb::object key;
  };

  struct Part {
    const Entry* entry;
    DType dtype;
    std::vector<std::int64_t> shape;  // Unless it is the weight's.
    nb::object given;
    TensorView source;
  };

  static nb::object new_tensor(Viewer& viewer, nb::handle param, const TensorView& weight,
                               const Part& part) {
    const bool is_like_weight = part.entry->extent == StateExtent::element;
    // PyTorch clones a small tensor in less time than it takes to make an empty one of a given
    // type.
    if (is_small_block(part.source) && (!is_like_weight || weight.strides().empty()) &&
        part.given.type().is(tensor_type()) && !nb::bool_(part.given.attr(key("requires_grad")))) {
      return part.given.attr(key("clone"))();
    }
    const auto [tensor, view] = is_like_weight ? viewer.empty_like(param, part.dtype)
                                               : viewer.empty(param, part.shape, part.dtype);
    if (part.given) {
      tensor.attr(key("copy_"))(part.given.attr(key("detach"))());
    } else if (is_small_block(view) && is_on_cpu(view)) {
      // Zero has no set bit in any encoding.
      std::memset(view.data(), 0, static_cast<std::size_t>(bytes_of(view)));
    } else {
      tensor.attr(key("zero_"))();
    }
    return tensor;
  }

  std::span<const MomentSpec> in_use() const { return {moments.data(), moment_count}; }

  std::vector<std::int64_t> own_shape(StateExtent extent, const TensorView& weight) const {
    if (extent == StateExtent::element || extent == StateExtent::tensor) return {};
    if (extent == StateExtent::block) {
      return {(weight.size() + kElementsPerScale - 1) / kElementsPerScale};
    }
    return moment_shape(*std::ranges::find(in_use(), extent, &MomentSpec::extent), weight.shape());
  }

  /// Returns whether `given` has this form and no other keys, or is empty and zeros are the start.
  bool find_parts(Viewer& viewer, const TensorView& weight, const nb::dict& given,
                  std::vector<Part>& parts) const {
    const bool is_first = given.size() == 0;
    if (is_first && std::ranges::any_of(in_use(), &MomentSpec::initial)) return false;
    parts.reserve(entries_.size());
    for (const Entry& entry : entries_) {
      const nb::handle value = PyDict_GetItem(given.ptr(), entry.key.ptr());
      const bool is_count = entry.name == "step", is_average = entry.name == "ema";
      if (is_average && !value) continue;  // The next step starts it.
      // On a GPU the host cannot see when float32 can count no further.
      const DType count_dtype = is_on_cpu(weight) ? DType::float32 : DType::float64;
      const Part& part = parts.emplace_back(Part{&entry, is_count ? count_dtype : entry.dtype,
                                                 own_shape(entry.extent, weight), nb::borrow(value),
                                                 viewer.plain(value)});
      if (is_first) continue;
      const bool is_like_weight = entry.extent == StateExtent::element;
      if (!has_form(part.source, part.dtype, is_like_weight ? weight.shape() : part.shape,
                    weight) ||
          is_dtensor(value) || (is_average && !is_surely_set(part.source)) ||
          (is_count && !can_count(part.source))) {
        return false;
      }
    }
    return is_first || parts.size() == given.size();
  }

  std::vector<Entry> entries_;
};

/// Says which of a checkpoint's tensors may become the optimizer's state without a copy. It serves
/// one load.
class Adoption {
 public:
  /// A tensor from `torch.load(mmap=True)` would change, or crash the process, once its file is
  /// written again. Only the kernel can tell which memory that is: its mapping has an inode.
  Adoption() {
    std::ifstream maps("/proc/self/maps");
    std::uintptr_t begin = 0, end = 0;
    char dash = 0;
    std::string skipped, inode;
    while (maps >> std::hex >> begin >> dash >> end >> skipped >> skipped >> skipped >> inode) {
      if (inode != "0") edges_.insert(edges_.end(), {begin, end});
      maps.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
    }
    if (!maps.eof() || edges_.empty()) edges_ = {0};  // Any memory may then be a file's.
  }

  /// Those that are laid out as the step would lay them out.
  nb::dict of(const nb::dict& given, nb::handle param) const {
    Viewer viewer;
    const TensorView weight = viewer.plain(param);
    nb::dict result;
    for (const auto [name, value] : given) {
      const TensorView own = viewer.plain(value);
      if (!own || !weight || is_dtensor(value) != is_dtensor(param) || is_in_a_file(own) ||
          nb::bool_(value.attr(key("requires_grad"))) ||
          nb::bool_(value.attr(key("is_inference"))())) {
        continue;
      }
      const bool is_flat =
          own.dtype() == DType::int8 || !std::ranges::equal(own.shape(), weight.shape());
      if (is_flat ? own.strides().empty() : std::ranges::equal(own.strides(), weight.strides())) {
        result[name] = value;
      }
    }
    return result;
  }

 private:
  bool is_in_a_file(const TensorView& view) const {
    const auto address = reinterpret_cast<std::uintptr_t>(view.data());
    return is_on_cpu(view) && (std::ranges::upper_bound(edges_, address) - edges_.begin()) % 2 == 1;
  }

  std::vector<std::uintptr_t> edges_;  // Of the mappings of files, in ascending order.
};

}  // namespace
}  // namespace torch

void bind_states(nb::module_& module) {
  using namespace torch;
  nb::class_<StateForm, StateSpec>(module, "StateForm")
      .def(nb::init<const StateSpec&>(), "spec"_a)
      .def_ro("moment_names", &StateForm::moment_names)
      .def("filled", &StateForm::filled, "param"_a, "given"_a, "own"_a);
  nb::class_<Adoption>(module, "Adoption")
      .def(nb::init<>())
      .def("of", &Adoption::of, "given"_a, "param"_a);
  module.def(
      "empty_like",
      [](nb::handle param, DType dtype) { return Viewer().empty_like(param, dtype).tensor; },
      "param"_a, "dtype"_a, nb::sig("def empty_like(param: object, dtype: DType) -> typing.Any"));
  // Whether `values` is the very tensor that the parameter has, which then needs no copy.
  module.def(
      "is_own",
      [](nb::handle values, nb::handle own, DType dtype) {
        Viewer viewer;
        const TensorView given = viewer.plain(values);
        return given.dtype() == dtype && viewer.is_same(own, given);
      },
      "values"_a.none(), "own"_a.none(), "dtype"_a);
}

}  // namespace stepwell::python
