// Conversions between NumPy arrays and the spans of the table's interface. The Python layer has
// already given each array its type and made it contiguous.
#pragma once

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "gil.h"
#include "settings.h"
#include "stepwell/internal/embedding.h"

namespace stepwell::python {

using Path = std::filesystem::path;
/// Releases the GIL during a call. Whatever takes a table's lock needs it: a save on another thread
/// may hold that lock while it waits for the GIL to report its progress.
using Unlocked = nb::call_guard<WithoutGil>;

template <class T>
using Array = nb::ndarray<T, nb::numpy, nb::c_contig, nb::device::cpu>;
using KeyArray = Array<const std::int64_t>;

template <class T>
std::span<T> span_of(const Array<T>& array) {
  return {array.data(), array.size()};
}

inline Table::Keys keys_of(const KeyArray& keys) {
  return {reinterpret_cast<const std::uint64_t*>(keys.data()), keys.size()};
}

/// Runs `make` without the GIL, and hands the vector that it returns to NumPy, without a copy.
template <class T, class Make>
Array<T> adopt(Make make) {
  using Vector = decltype(make());
  auto vector = std::make_unique<Vector>(without_gil(make));
  const nb::capsule owner(vector.get(), [](void* p) noexcept { delete static_cast<Vector*>(p); });
  Vector* const owned = vector.release();
  return Array<T>(owned->data(), {owned->size()}, owner);
}

using Floats = Array<const float>;

/// Returns a new NumPy array with a row for each key, which fill(keys, rows) writes without the
/// GIL.
template <class Fill>
nb::object new_rows(const KeyArray& keys, std::int64_t dim, Fill fill) {
  // Set under the GIL. A thread that waited for a static's initializer would hold it meanwhile.
  static nb::handle empty, float32;
  if (!empty) {
    const nb::module_ numpy = nb::module_::import_("numpy");
    float32 = numpy.attr("dtype")("float32").release();
    empty = nb::object(numpy.attr("empty")).release();
  }
  const auto rank = static_cast<Py_ssize_t>(keys.ndim());
  const nb::object shape = nb::steal(PyTuple_New(rank + 1));
  if (!shape) throw nb::python_error();
  for (Py_ssize_t i = 0; i <= rank; ++i) {
    const nb::int_ size(i < rank ? keys.shape_ptr()[i] : dim);
    PyTuple_SET_ITEM(shape.ptr(), i, size.inc_ref().ptr());
  }
  nb::object rows = empty(shape, float32);
  Py_buffer buffer;
  if (PyObject_GetBuffer(rows.ptr(), &buffer, PyBUF_WRITABLE) != 0) throw nb::python_error();
  const std::span out(static_cast<float*>(buffer.buf), keys.size() * static_cast<std::size_t>(dim));
  PyBuffer_Release(&buffer);  // Nobody else has the array yet.
  without_gil([&] { fill(keys_of(keys), out); });
  return rows;
}

/// Python's handle on a forward pass.
struct ForwardPass {
  detail::ForwardPass pass;
};

using Tables = std::vector<Table*>;

/// Each forward pass of a step, with the gradient of its output.
using Records = std::vector<std::pair<ForwardPass, Floats>>;

inline std::vector<detail::PassGradient> gradients_of(const Records& records) {
  std::vector<detail::PassGradient> gradients;
  gradients.reserve(records.size());
  for (const auto& [forward_pass, grad] : records)
    gradients.push_back({forward_pass.pass, span_of(grad)});
  return gradients;
}

/// The types of DType that a table's rows may have.
enum class RowType : std::uint8_t {
  float32 = static_cast<std::uint8_t>(DType::float32),
  bfloat16 = static_cast<std::uint8_t>(DType::bfloat16),
};

inline std::optional<DType> dtype_of(std::optional<RowType> type) {
  return type ? std::optional(static_cast<DType>(*type)) : std::nullopt;
}

}  // namespace stepwell::python
