// Every use that the extension makes of a private part of PyTorch. If a release changes one, the
// step raises or gets slower; none can make it wrong.
#pragma once

#include <cstdint>
#include <utility>

#include "../importer.h"
#include "../keys.h"
#include "prefetcher.h"

namespace stepwell::python::torch {

/// This rank's part of a DTensor, in the same memory.
inline nb::object local_part(nb::handle dtensor) { return dtensor.attr("_local_tensor"); }

/// The indices and values of a COO tensor. The public accessors refuse one with duplicates.
inline std::pair<nb::object, nb::object> sparse_parts(nb::handle tensor) {
  return {tensor.attr(key("_indices"))(), tensor.attr(key("_values"))()};
}

/// Returns the function that advances the version counters of a list of tensors. The public one
/// wraps it in Python code, where a signal handler could run between the update and the counters.
inline nb::object version_bumper() {
  return nb::module_::import_("torch._C").attr("_increment_version");
}

/// Each write in place advances it, except one through `.data` or another library.
inline std::int64_t version_of(nb::handle tensor) {
  return nb::cast<std::int64_t>(tensor.attr(key("_version")));
}

/// Records the memory that exporting `tensor` has touched. `shape` is the export's, which lies
/// inside the TensorImpl, and so tells which of the Python object's first words points to that. The
/// TensorImpl in turn starts with pointers to its storage, autograd record and version counter. If
/// PyTorch moves these, the guess only prefetches in vain. With cold caches, as after a backward
/// pass, a step over 1,000 tiny tensors takes half as long again without it.
inline void record_export(ObjectPrefetcher& prefetcher, PyObject* tensor,
                          const std::int64_t* shape) {
  const auto* const fields = reinterpret_cast<const std::uintptr_t*>(tensor + 1);
  const auto holds_shape = [&](std::uintptr_t impl) {
    const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(shape) - impl;
    return offset >= 48 && offset < 256;
  };
  const std::uintptr_t impl = holds_shape(fields[0]) ? fields[0] : fields[1];
  prefetcher.visit<24>(tensor);
  if (!holds_shape(impl)) return;
  const auto* const members = reinterpret_cast<const std::uintptr_t*>(impl);
  prefetcher.visit<192>(impl);
  prefetcher.visit<56>(members[2] + 16);
  if (members[3] != 0) {
    prefetcher.visit<1>(members[3]);
    prefetcher.visit<1>(members[3] + 40);
    prefetcher.visit<1>(members[5] + 16);
  }
}

}  // namespace stepwell::python::torch
