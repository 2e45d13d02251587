// Rules and initializers between Python, where they are a name and a dict, and C++.
#pragma once

#include <string>

#include "importer.h"
#include "stepwell/internal/settings.h"
#include "stepwell/rules.h"

namespace stepwell::python {

template <class Variant>
Variant read_settings(const std::string& name, const nb::dict& values) {
  const auto settings =
      detail::settings_named<Variant>(name, [&]<class T>(const char* field, T& value) {
        const nb::object given = values[key(field)];
        if constexpr (std::is_same_v<T, bool>) {
          value = static_cast<bool>(nb::bool_(given));
        } else {
          value = Importer::number(given, [&] { return name + ": " + field; });
        }
      });
  if (!settings) throw nb::value_error(("there is no " + name).c_str());
  return *settings;
}

using NamedSettings = std::pair<std::string, nb::dict>;

NamedSettings write_settings(const auto& variant) {
  nb::dict values;
  const char* name =
      detail::list_settings(variant, [&](const char* field, auto value) { values[field] = value; });
  return {name, values};
}

}  // namespace stepwell::python
