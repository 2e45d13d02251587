// Releasing and taking the GIL. Use these in place of nanobind's guards.
//
// Once the interpreter is shutting down, CPython before 3.14 ends any daemon thread that asks for
// the GIL, with pthread_exit(). That unwinds the stack, which aborts the process when it reaches a
// destructor or a handler of C++. Here such a thread sleeps until the process ends, as in 3.14.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <unistd.h>

#include <utility>

namespace stepwell::python {

[[noreturn]] inline void sleep_until_exit() {
  for (;;) pause();
}

namespace gil {

/// The state of this thread, within a WithoutGil.
inline thread_local PyThreadState* released = nullptr;

inline void take_back(PyThreadState* state) noexcept {
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    sleep_until_exit();
  }
}

}  // namespace gil

/// Releases the GIL while it lives.
class WithoutGil {
 public:
  WithoutGil() : outer_(std::exchange(gil::released, PyEval_SaveThread())) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() { gil::take_back(std::exchange(gil::released, outer_)); }

 private:
  PyThreadState* outer_;
};

template <class Make>
auto without_gil(Make make) {
  const WithoutGil unlocked;
  return make();
}

/// Holds the GIL while it lives, for a callback on the thread that has called us.
class WithGil {
 public:
  WithGil() : was_released_(gil::released && gil::released != _PyThreadState_UncheckedGet()) {
    if (was_released_) gil::take_back(gil::released);
    state_ = PyThreadState_Get();
  }
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() {
    // The thread has lost the GIL only if CPython is ending it from within the callback.
    if (_PyThreadState_UncheckedGet() != state_) sleep_until_exit();
    if (was_released_) PyEval_SaveThread();
  }

 private:
  bool was_released_;
  PyThreadState* state_;
};

}  // namespace stepwell::python

/// A progress callback that takes the GIL through WithGil. It borrows Python's function, so it is
/// valid only during the call that it is passed to.
template <>
struct nanobind::detail::type_caster<std::function<void(double)>> {
  NB_TYPE_CASTER(std::function<void(double)>,
                 const_name("collections.abc.Callable[[float], object]"))

  bool from_python(handle function, std::uint32_t, cleanup_list*) noexcept {
    if (function.is_none()) return true;
    value = [function](double share) {
      const stepwell::python::WithGil locked;
      function(share);
    };
    return PyCallable_Check(function.ptr()) != 0;
  }
};
