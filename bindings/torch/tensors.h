// Whether a PyTorch tensor's DLPack export can be trusted. PyTorch also exports tensors whose
// values are not what lies at that address: those with no storage, and those that a flag negates.
#pragma once

#include "../module.h"
#include "stepwell/tensor.h"

namespace stepwell::python::torch {

/// torch.Tensor itself. A subclass may only stand for its values.
nb::handle tensor_type();

/// Whether its class is torch.Tensor or torch.nn.Parameter. Handles and DTensors have their own.
bool is_ordinary(nb::handle tensor);

/// Of one element. It does not know the size of DType::other.
inline std::int64_t bytes_of(DType dtype) {
  using enum DType;
  if (dtype == float32 || dtype == int32) return 4;
  if (dtype == float16 || dtype == bfloat16 || dtype == int16) return 2;
  if (dtype == float64 || dtype == int64 || dtype == complex64) return 8;
  return dtype == complex128 ? 16 : 1;
}

/// Whether the storage is there at all. It costs next to nothing for the usual tensor.
bool has_storage(nb::handle tensor, const TensorView& view);

/// Whether the storage is also large enough, which `resize_` on it can undo. It calls PyTorch three
/// times.
bool fits_its_storage(nb::handle tensor, const TensorView& view);

inline bool is_complex(const TensorView& view) {
  return view.dtype() == DType::complex64 || view.dtype() == DType::complex128;
}

/// Whether a flag negates or conjugates the values. DLPack does not carry it.
bool has_lazy_sign(nb::handle tensor, const TensorView& view);

inline bool is_plain(nb::handle tensor, const TensorView& view) {
  return has_storage(tensor, view) && fits_its_storage(tensor, view) &&
         !has_lazy_sign(tensor, view);
}

/// A parameter's entry in an optimizer's `state`, or null.
inline nb::handle find_state(nb::handle states, nb::handle param) {
  PyObject* const state = PyDict_GetItemWithError(states.ptr(), param.ptr());
  if (PyErr_Occurred()) throw nb::python_error();
  return state;
}

/// The same if it comes next after `cursor`, as it nearly always does, and otherwise null. Looking
/// it up would hash the tensor, which runs Python code.
inline nb::handle next_state(nb::handle states, Py_ssize_t& cursor, nb::handle param) {
  PyObject *key = nullptr, *value = nullptr;
  Py_ssize_t next = cursor;
  if (!PyDict_Next(states.ptr(), &next, &key, &value) || key != param.ptr()) return {};
  cursor = next;
  return value;
}

/// PyTorch counts steps in float32. Python widens a count that has reached the end of that.
inline bool can_count(const TensorView& step) {
  if (step.dtype() == DType::float32 && step.size() == 1 && step.device().type == DeviceType::cpu) {
    return *static_cast<const float*>(step.data()) < 0x1p24f;
  }
  return step.dtype() == DType::float64 || step.dtype() == DType::int64;
}

}  // namespace stepwell::python::torch
