// Views and makes PyTorch's tensors for the calls around the step.
#pragma once

#include <algorithm>

#include "../importer.h"
#include "tensors.h"

namespace stepwell::python::torch {

/// It serves one call, and keeps all that it has viewed alive.
class Viewer {
 public:
  /// This rank's part of a tensor. It is absent unless that is plain: dense, with its values in its
  /// own memory. `tensor` may be null, or any object.
  TensorView plain(nb::handle tensor);

  /// Whether `tensor` is plain, and is the very memory of `view`, in the same form.
  bool is_same(nb::handle tensor, const TensorView& view);

  /// Like plain(), but it throws an error that starts with name(). None is an absent tensor.
  template <class Name>
  TensorView required(nb::handle tensor, Name name) {
    return importer_.view(local(tensor), name);
  }

  /// A new tensor and its view, which is absent where a mode of PyTorch has made it without memory.
  struct Made {
    nb::object tensor;
    TensorView view;
  };

  /// Laid out and placed like `param`, except that int8 is row-major, as its blocks are.
  Made empty_like(nb::handle param, DType dtype);

  /// A contiguous tensor on the device of `param`.
  Made empty(nb::handle param, std::span<const std::int64_t> shape, DType dtype);

  Context context() const { return importer_.context(); }

 private:
  static nb::object local(nb::handle tensor);
  TensorView exported(nb::handle tensor);
  Made made(nb::object tensor);

  Importer importer_;
};

bool is_dtensor(nb::handle tensor);

inline bool is_on_cpu(const TensorView& view) { return view.device().type == DeviceType::cpu; }

inline bool is_narrow(const TensorView& view) {
  return view.dtype() == DType::bfloat16 || view.dtype() == DType::float16;
}

inline std::int64_t bytes_of(const TensorView& view) {
  return view.size() * bytes_of(view.dtype());
}

/// The type of a weight's arithmetic.
inline DType wide_dtype(const TensorView& weight) {
  return is_narrow(weight) ? DType::float32 : weight.dtype();
}

/// Whether `view` has this type and shape, and lies on the weight's device, which is one of ours.
inline bool has_form(const TensorView& view, DType dtype, std::span<const std::int64_t> shape,
                     const TensorView& weight) {
  const Device own = view.device(), wanted = weight.device();
  return view && view.dtype() == dtype && own.type == wanted.type && own.index == wanted.index &&
         own.type != DeviceType::other && std::ranges::equal(view.shape(), shape);
}

inline bool is_like(const TensorView& view, DType dtype, const TensorView& weight) {
  return has_form(view, dtype, weight.shape(), weight);
}

/// NaN throughout marks a copy of the weight that only holds a place in a state dict. This rules
/// that out by the first element, unless reading it would wait for a GPU.
bool is_surely_set(const TensorView& values);

/// A borrowed reference, or null if the dict lacks the key. `name` must be a constant.
inline nb::handle item(nb::handle dict, const char* name) {
  return PyDict_GetItem(dict.ptr(), key(name).ptr());
}

}  // namespace stepwell::python::torch
