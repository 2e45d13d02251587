#include "viewer.h"

#include <array>
#include <cmath>

#include "private.h"

namespace stepwell::python::torch {
namespace {

/// What making a tensor takes. It is looked up once, and stays alive until the process ends.
struct Factory {
  Factory() {
    constexpr std::array kNames{"float16",    "bfloat16", "float32", "float64", "complex64",
                                "complex128", "int8",     "int16",   "int32",   "int64"};
    static_assert(kNames.size() == static_cast<std::size_t>(DType::int64));
    for (const char* name : kNames) dtypes.emplace_back(module.attr(name));
  }

  nb::handle dtype(DType own) const { return dtypes.at(static_cast<std::size_t>(own) - 1); }

  nb::object module = nb::module_::import_("torch");
  nb::object empty_like = module.attr("empty_like");
  nb::object row_major = module.attr("contiguous_format");
  nb::tuple keywords = nb::make_tuple(key("dtype"));
  nb::tuple keywords_with_layout = nb::make_tuple(key("dtype"), key("memory_format"));
  std::vector<nb::object> dtypes;
};

/// The GIL guards it. A function-local static would have a lock of its own, and could deadlock.
const Factory& factory() {
  static const Factory* found = nullptr;
  if (!found) found = new Factory;
  return *found;
}

nb::object result_of_call(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

}  // namespace

bool is_dtensor(nb::handle tensor) {
  return !is_ordinary(tensor) && nb::hasattr(tensor.type(), key("placements"));
}

nb::object Viewer::local(nb::handle tensor) {
  return is_dtensor(tensor) ? local_part(tensor) : nb::borrow(tensor);
}

TensorView Viewer::exported(nb::handle tensor) {
  TensorView view;
  if (!importer_.is_torch(tensor)) return {};
  if (importer_.try_view(tensor, view)) return has_storage(tensor, view) ? view : TensorView();
  if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();  // Ctrl-C.
  PyErr_Clear();
  return {};
}

TensorView Viewer::plain(nb::handle tensor) {
  // The handle of a table refuses most questions.
  if (!tensor || (!is_ordinary(tensor) && nb::hasattr(tensor, key("_stepwell_link")))) return {};
  const nb::object own = local(tensor);
  const TensorView view = exported(own);
  return view && is_plain(own, view) ? view : TensorView();
}

bool Viewer::is_same(nb::handle tensor, const TensorView& view) {
  const nb::object own = local(tensor);
  const TensorView found = exported(own);
  return found.data() == view.data() && is_like(found, view.dtype(), view) &&
         std::ranges::equal(found.strides(), view.strides()) && is_plain(own, found);
}

Viewer::Made Viewer::made(nb::object tensor) {
  constexpr std::int64_t kHugePage = 1 << 21;
  const TensorView view = exported(local(tensor));
  if (view && is_on_cpu(view) && bytes_of(view) >= kHugePage) {
    prefer_huge_pages(view.data(), static_cast<std::size_t>(bytes_of(view)));
  }
  return {std::move(tensor), view};
}

Viewer::Made Viewer::empty_like(nb::handle param, DType dtype) {
  const Factory& own = factory();
  const std::array arguments{param.ptr(), own.dtype(dtype).ptr(), own.row_major.ptr()};
  const nb::tuple& keywords = dtype == DType::int8 ? own.keywords_with_layout : own.keywords;
  return made(result_of_call(
      PyObject_Vectorcall(own.empty_like.ptr(), arguments.data(), 1, keywords.ptr())));
}

Viewer::Made Viewer::empty(nb::handle param, std::span<const std::int64_t> shape, DType dtype) {
  nb::list sizes;
  for (const std::int64_t size : shape) sizes.append(size);
  const std::array arguments{param.ptr(), sizes.ptr(), factory().dtype(dtype).ptr()};
  return made(result_of_call(PyObject_VectorcallMethod(key("new_empty").ptr(), arguments.data(), 2,
                                                       factory().keywords.ptr())));
}

bool is_surely_set(const TensorView& values) {
  if (values.size() == 0) return true;
  if (!is_on_cpu(values)) return false;
  if (values.dtype() == DType::float32) return !std::isnan(*static_cast<float*>(values.data()));
  return values.dtype() == DType::float64 && !std::isnan(*static_cast<double*>(values.data()));
}

}  // namespace stepwell::python::torch
