#include "tensors.h"

#include "../keys.h"

namespace stepwell::python::torch {
namespace {

/// A method of a class of PyTorch that takes no arguments. Some run for each tensor of each step,
/// so they are looked up once, and not through each object. They stay alive until the process ends.
class Method {
 public:
  explicit Method(const char* name, const char* type = "Tensor")
      : function_(nb::object(nb::module_::import_("torch").attr(type).attr(name)).release().ptr()) {
  }

  nb::object operator()(nb::handle tensor) const {
    PyObject* const argument = tensor.ptr();
    PyObject* const result = PyObject_Vectorcall(function_, &argument, 1, nullptr);
    if (!result) throw nb::python_error();
    return nb::steal(result);
  }

 private:
  PyObject* function_;
};

struct Methods {
  Method is_neg{"is_neg"}, is_conj{"is_conj"}, storage_offset{"storage_offset"};
  nb::object type = nb::module_::import_("torch").attr("Tensor");
  nb::object parameter_type = nb::module_::import_("torch.nn").attr("Parameter");
  Method element_size{"element_size"}, storage{"untyped_storage"};
  Method nbytes{"nbytes", "UntypedStorage"};
};

/// The GIL guards it. A function-local static would have a lock of its own, and could deadlock.
const Methods& methods() {
  static const Methods* found = nullptr;
  if (!found) found = new Methods;
  return *found;
}

std::int64_t offset_in_bytes(nb::handle tensor) {
  const auto offset = nb::cast<std::int64_t>(methods().storage_offset(tensor));
  return offset == 0 ? 0 : offset * nb::cast<std::int64_t>(methods().element_size(tensor));
}

}  // namespace

nb::handle tensor_type() { return methods().type; }

bool is_ordinary(nb::handle tensor) {
  return tensor.type().is(methods().type) || tensor.type().is(methods().parameter_type);
}

/// Without storage, the exported address is the tensor's offset from zero. Memory mostly lies far
/// above any offset, so only a low address needs the question.
bool has_storage(nb::handle tensor, const TensorView& view) {
  constexpr std::intptr_t kAboveAnyOffset = std::intptr_t{1} << 44;
  const auto address = reinterpret_cast<std::intptr_t>(view.data());
  return address >= kAboveAnyOffset || view.size() == 0 ||
         (address != 0 && address != offset_in_bytes(tensor));
}

bool fits_its_storage(nb::handle tensor, const TensorView& view) {
  if (view.size() == 0) return true;
  std::int64_t elements = view.strides().empty() ? view.size() : 1;
  for (std::size_t dim = 0; dim < view.strides().size(); ++dim) {
    elements += (view.shape()[dim] - 1) * view.strides()[dim];
  }
  const std::int64_t width = view.dtype() == DType::other
                                 ? nb::cast<std::int64_t>(methods().element_size(tensor))
                                 : bytes_of(view.dtype());
  return offset_in_bytes(tensor) + elements * width <=
         nb::cast<std::int64_t>(methods().nbytes(methods().storage(tensor)));
}

bool has_lazy_sign(nb::handle tensor, const TensorView& view) {
  return methods().is_neg(tensor).is(Py_True) ||
         (is_complex(view) && methods().is_conj(tensor).is(Py_True));
}

}  // namespace stepwell::python::torch
