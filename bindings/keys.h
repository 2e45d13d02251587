// Python strings for the names that each step looks up.
#pragma once

#include <unordered_map>

#include "module.h"

namespace stepwell::python {

/// The interned string of `name`, which must be a constant. Making and hashing a new string takes
/// several times as long as the lookup that it is for. The GIL guards the table.
inline nb::handle key(const char* name) {
  static auto& known = *new std::unordered_map<const char*, PyObject*>;
  PyObject*& text = known[name];
  if (!text) text = PyUnicode_InternFromString(name);
  if (!text) throw nb::python_error();
  return text;
}

}  // namespace stepwell::python
