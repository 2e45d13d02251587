// The extension's entry point, and the translation of the library's errors into Python's.
#include "module.h"

#include <nanobind/stl/string_view.h>

#include "gil.h"
#include "stepwell/context.h"
#include "stepwell/error.h"
#include "stepwell/internal/testing.h"

namespace {

/// A message may quote a path, which need not be UTF-8.
nanobind::object text_of(const std::exception& error) {
  return nanobind::steal(PyUnicode_DecodeFSDefault(error.what()));
}

}  // namespace

NB_MODULE(_native, module) {
  using namespace stepwell;
  using namespace nanobind::literals;

  // A traceback or an autograd graph that outlives the interpreter is no leak of ours.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    if (!thrown) python::sleep_until_exit();  // No C++ exception: CPython is ending this thread.
    try {
      std::rethrow_exception(thrown);
    } catch (const InvalidArgument& error) {
      PyErr_SetObject(PyExc_ValueError, text_of(error).ptr());
    } catch (const FileError& error) {
      PyErr_SetObject(PyExc_OSError, nanobind::make_tuple(error.code(), text_of(error)).ptr());
    }
  });

  module.def("version", version);
  module.def("instruction_set", instruction_set);
  module.def("has_cuda", has_cuda);
  module.def("_use_cuda_runtime", [](std::uintptr_t address) {
    detail::use_cuda_runtime(reinterpret_cast<cuda::Runtime*>(address));
  });
  module.def("num_threads", num_threads);
  module.def("set_num_threads", set_num_threads, "threads"_a);

  python::bind_hash_keys(module);
  python::bind_ops(module);
  python::bind_state(module);
  python::bind_states(module);
  python::bind_stepper(module);
  python::bind_weights(module);
  python::bind_table(module);
  python::bind_forward(module);
  python::bind_table_queries(module);
  python::bind_table_step(module);
  stepwell::python::bind_table_floats(module);
  python::bind_paddle(module);
  python::bind_shards(module);
  python::bind_snapshot(module);
  python::bind_checkpoints(module);
  python::bind_model_checkpoints(module);
}
