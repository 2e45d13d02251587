// Whether a PyTorch tensor's DLPack export can be trusted. PyTorch also exports tensors whose
// values are not what lies at that address: those with no storage, and those that a flag negates.
#pragma once

#include "../module.h"
#include "stepwell/tensor.h"

namespace stepwell::python::torch {

/// torch.Tensor itself. A subclass may only stand for its values.
nb::handle tensor_type();

/// Whether the storage is there at all. It costs next to nothing for the usual tensor.
bool has_storage(nb::handle tensor, const TensorView& view);

/// Whether the storage is also large enough, which `resize_` on it can undo. It calls PyTorch four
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

}  // namespace stepwell::python::torch
