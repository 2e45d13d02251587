// Views the arrays of any Python library that speaks DLPack, without copying them.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <functional>
#include <memory_resource>
#include <string>
#include <vector>

#include "keys.h"
#include "module.h"
#include "stepwell/context.h"
#include "stepwell/tensor.h"

namespace stepwell::python {

/// Keeps the arrays of one call alive, with copies of their shapes, so that the views stay valid
/// while the GIL is released. Use and destroy it with the GIL held.
class Importer {
 public:
  Importer() = default;
  explicit Importer(std::size_t expected_arrays) { held_.reserve(expected_arrays); }
  Importer(const Importer&) = delete;
  Importer& operator=(const Importer&) = delete;
  ~Importer();

  /// Returns false, with a Python error set, if the object is not a dense array. The view of a
  /// PyTorch tensor is safe to use only after the checks of torch/tensors.h.
  bool try_view(nb::handle array, TensorView& view);

  /// The address at which the last array that was viewed keeps its own shape. It is only a hint.
  const std::int64_t* last_shape() const { return last_shape_; }

  /// With the streams that the arrays' own library is using, on each GPU that holds any.
  Context context(Workspace* workspace = nullptr) const {
    return {.workspace = workspace, .streams = streams_};
  }

  bool is_torch(nb::handle array) { return producer_of(array).is_torch; }

  /// Views a plain dense array, or None as an absent tensor. Other errors start with name().
  template <class Name>
  TensorView view(nb::handle array, Name name) {
    TensorView result;
    if (array.is_none()) return result;
    if (!try_view(array, result)) refuse(array, name);
    if (const char* fault = fault_of(array, result))
      throw nb::value_error((name() + fault).c_str());
    return result;
  }

  /// An array, or a stepwell.ops.RowSparse.
  template <class Name>
  Gradient gradient(nb::handle value, Name name) {
    if (!nb::isinstance<nb::tuple>(value) || !nb::hasattr(value, "rows")) return view(value, name);
    const RowSparse sparse{view(value.attr("rows"), name), view(value.attr("values"), name)};
    if (!sparse.rows) throw nb::type_error((name() + " must have rows, got None").c_str());
    return sparse;
  }

  /// A number or an array.
  template <class Name>
  Scalar scalar(nb::handle value, Name name) {
    const bool is_number = PyFloat_CheckExact(value.ptr()) || PyBool_Check(value.ptr());
    if (!is_number && nb::hasattr(value.type(), key("__dlpack__"))) return view(value, name);
    return number(value, name);
  }

  /// Anything that float() takes, but for text.
  template <class Name>
  static double number(nb::handle value, Name name) {
    const double result = PyFloat_AsDouble(value.ptr());
    if (result == -1 && PyErr_Occurred()) refuse_number(value, name);
    return result;
  }

 private:
  /// What is known of a type of array.
  struct Producer {
    PyTypeObject* type;
    DLPackDLTensorFromPyObjectNoSync export_view;  // Null without an exchange table.
    DLPackCurrentWorkStream current_stream;
    bool is_torch;
    bool is_paddle;
    bool names_stream;  // Through __cuda_array_interface__, as CuPy does.
  };

  /// Naming may run Python code, so it has to wait until the pending error has been taken.
  using LateName = std::function<std::string()>;
  [[noreturn]] static void refuse(nb::handle array, const LateName& name);
  [[noreturn]] static void refuse_number(nb::handle value, const LateName& name);

  /// Why the view of `array` cannot be used, or null if it can.
  const char* fault_of(nb::handle array, const TensorView& view);

  /// The reference is valid until the next call.
  const Producer& producer_of(nb::handle array) {
    for (const Producer& known : producers_) {
      if (known.type == Py_TYPE(array.ptr())) return known;
    }
    return add_producer(array);
  }
  const Producer& add_producer(nb::handle array);
  bool view_exported(const Producer& producer, nb::handle array, TensorView& view);
  bool view_capsule(const Producer& producer, nb::handle array, TensorView& view);
  bool note_stream(const Producer& producer, nb::handle array, int device);

  const std::int64_t* last_shape_ = nullptr;
  std::vector<PyObject*> held_;
  std::vector<Producer> producers_;
  std::vector<std::pair<PyTypeObject*, int>> asked_for_stream_;
  std::vector<void*> streams_;  // By device.
  std::int64_t first_shapes_[128];
  std::pmr::monotonic_buffer_resource shapes_{first_shapes_, sizeof first_shapes_};
};

}  // namespace stepwell::python
