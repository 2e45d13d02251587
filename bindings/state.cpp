// The description of a parameter's state, and the conversions between its encodings.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "importer.h"
#include "stepwell/step.h"

namespace stepwell::python {
namespace {

using namespace nb::literals;

auto named(const char* name) {
  return [name] { return std::string(name); };
}

void bind_dtypes(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("none", DType::none)
      .value("float16", DType::float16)
      .value("bfloat16", DType::bfloat16)
      .value("float32", DType::float32)
      .value("float64", DType::float64)
      .value("complex64", DType::complex64)
      .value("complex128", DType::complex128)
      .value("int8", DType::int8)
      .value("int16", DType::int16);
}

}  // namespace

void bind_state(nb::module_& module) {
  bind_dtypes(module);
  module.attr("ELEMENTS_PER_SCALE") = kElementsPerScale;

  nb::class_<MomentSpec>(module, "MomentSpec")
      .def_ro("name", &MomentSpec::name)
      .def_ro("initial", &MomentSpec::initial)
      .def_ro("dtype", &MomentSpec::dtype)
      .def_ro("may_start_late", &MomentSpec::may_start_late)
      .def_prop_ro("is_like_weight",
                   [](const MomentSpec& spec) { return spec.extent == StateExtent::element; })
      .def(
          "shape",
          [](const MomentSpec& spec, const std::vector<std::int64_t>& weight) {
            return moment_shape(spec, weight);
          },
          "weight"_a);

  nb::class_<StateSpec>(module, "StateSpec")
      .def_prop_ro("moments",
                   [](const StateSpec& spec) {
                     return std::vector(spec.moments.data(),
                                        spec.moments.data() + spec.moment_count);
                   })
      .def_ro("master_dtype", &StateSpec::master_dtype)
      .def_ro("counts_steps", &StateSpec::counts_steps)
      .def_ro("count_may_start_late", &StateSpec::count_may_start_late);

  module.def("moment_named", moment_named, "name"_a);
  module.def(
      "master_checksum",
      [](nb::handle weight, nb::handle remainder) {
        Importer importer;
        const TensorView views[] = {importer.view(weight, named("the weight")),
                                    importer.view(remainder, named("the remainder"))};
        return master_checksum(views[0], views[1], importer.context());
      },
      "weight"_a, "remainder"_a);
  module.def(
      "read_master",
      [](nb::handle weight, nb::handle master, nb::handle out) {
        Importer importer;
        const TensorView views[] = {importer.view(weight, named("the weight")),
                                    importer.view(master, named("the master")),
                                    importer.view(out, named("out"))};
        read_master(views[0], views[1], views[2], importer.context());
      },
      "weight"_a, "master"_a.none(), "out"_a);
  module.def(
      "split_master",
      [](nb::handle value, nb::handle weight, nb::handle master) {
        Importer importer;
        const TensorView views[] = {importer.view(value, named("the value")),
                                    importer.view(weight, named("the weight")),
                                    importer.view(master, named("the master"))};
        write_master(views[0], views[1], views[2], importer.context());
      },
      "value"_a, "weight"_a, "master"_a);
  module.def(
      "interpolate",
      [](nb::handle value, nb::handle end, double share) {
        Importer importer;
        const TensorView views[] = {importer.view(value, named("the value")),
                                    importer.view(end, named("the end"))};
        interpolate(views[0], views[1], share, importer.context());
      },
      "value"_a, "end"_a, "share"_a);

  module.def(
      "convert_moment",
      [](const MomentSpec& spec, nb::handle values, nb::handle scales, nb::handle to_values,
         nb::handle to_scales) {
        Importer importer;
        const auto view = [&](nb::handle array) { return importer.view(array, named(spec.name)); };
        const Moment from{view(values), view(scales)}, to{view(to_values), view(to_scales)};
        convert_moment(spec, from, to, importer.context());
      },
      "spec"_a, "values"_a, "scales"_a.none(), "to_values"_a, "to_scales"_a.none());

  module.def(
      "prefer_huge_pages",
      [](std::uintptr_t address, std::size_t bytes) {
        prefer_huge_pages(reinterpret_cast<void*>(address), bytes);
      },
      "address"_a, "bytes"_a);
}

}  // namespace stepwell::python
