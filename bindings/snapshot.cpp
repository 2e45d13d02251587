// Binds exports and Snapshot.
#include "stepwell/internal/snapshot.h"

#include "arrays.h"
#include "signals.h"
#include "torch/tensors.h"

namespace stepwell::python {
namespace {

using namespace nb::literals;
using TypeName = std::optional<std::string>;

ExportOptions export_options(const TypeName& dtype, bool delta, const Progress& progress = {}) {
  return {dtype ? std::optional(detail::export_dtype(*dtype)) : std::nullopt, delta,
          checking_signals(progress)};
}

void bind_exports(nb::module_& module) {
  using detail::ExportWriter;
  module.def(
      "export_table",
      [](const Table& table, const Path& folder, const TypeName& dtype, bool delta,
         const Progress& progress) {
        table.export_to(folder, export_options(dtype, delta, progress));
      },
      "table"_a, "folder"_a, "dtype"_a.none(), "delta"_a, "progress"_a.none() = nb::none(),
      Unlocked());
  module.def(
      "export_shard",
      [](const Table& table, const Path& folder, const TypeName& dtype, bool delta) {
        return detail::export_shard(table, folder, export_options(dtype, delta));
      },
      "table"_a, "folder"_a, "dtype"_a.none(), "delta"_a, Unlocked());

  nb::class_<ExportWriter>(module, "ExportWriter")
      .def("__init__",
           [](ExportWriter* self, const Path& folder) {
             const WithoutGil unlocked;
             new (self) ExportWriter(folder, checking_signals());
           })
      .def(
          "commit",
          [](ExportWriter& writer, const std::vector<std::string>& reports) {
            writer.commit(reports, checking_signals());
          },
          Unlocked())
      .def(
          "close", [](ExportWriter& writer) { const ExportWriter last(std::move(writer)); },
          Unlocked());
}

/// The memory of a PyTorch tensor, if it is contiguous int64 on the CPU.
std::optional<std::span<std::int64_t>> integers_in(Importer& importer, nb::handle tensor) {
  TensorView view;
  if (!importer.try_view(tensor, view)) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
    PyErr_Clear();
    return std::nullopt;
  }
  bool fits = view.dtype() == DType::int64 && view.device().type == DeviceType::cpu &&
              reinterpret_cast<std::uintptr_t>(view.data()) % alignof(std::int64_t) == 0;
  std::int64_t size = 1;
  for (std::size_t dim = view.strides().size(); dim-- > 0; size *= view.shape()[dim]) {
    fits &= view.shape()[dim] == 1 || view.strides()[dim] == size;
  }
  if (!fits || !torch::has_storage(tensor, view)) return std::nullopt;
  return std::span(static_cast<std::int64_t*>(view.data()), static_cast<std::size_t>(view.size()));
}

/// The keys are `count` entries of `tree`, from `first` on. Returns false if it cannot read them.
bool find_in_tree(nb::handle tree, std::size_t first, std::size_t count, nb::handle ids,
                  std::optional<std::int64_t> padding, nb::handle places) {
  Importer importer(3);
  const auto entries = integers_in(importer, tree), wanted = integers_in(importer, ids),
             out = integers_in(importer, places);
  if (!entries || !wanted || !out) return false;
  if (first + count > entries->size() || wanted->size() != out->size()) return false;
  const WithoutGil unlocked;
  detail::find_sorted(entries->subspan(first, count), *wanted, padding, out->data());
  return true;
}

}  // namespace

void bind_snapshot(nb::module_& module) {
  module.def("find_in_tree", find_in_tree, "tree"_a, "first"_a, "count"_a, "ids"_a,
             "padding"_a.none(), "places"_a);
  bind_exports(module);
  nb::class_<Snapshot>(module, "Snapshot")
      .def("__init__",
           [](Snapshot* self, const Path& folder) {
             const WithoutGil unlocked;
             new (self) Snapshot(folder);
           })
      .def("copy", [](const Snapshot& s) { return s; })
      .def(
          "lookup",
          [](const Snapshot& s, const KeyArray& keys) {
            return new_rows(keys, s.dim(), std::bind_front(&Snapshot::lookup, &s));
          },
          nb::sig("def lookup(self, keys: NDArray[numpy.int64], /) -> NDArray[numpy.float32]"))
      .def(
          "contains",
          [](const Snapshot& s, const KeyArray& keys, const Array<bool>& found) {
            s.contains(keys_of(keys), span_of(found));
          },
          "keys"_a, "found"_a.noconvert(), Unlocked())
      .def(
          "refresh", [](Snapshot& s) { return s.refresh(checking_signals()); }, Unlocked())
      .def("dim", &Snapshot::dim)
      .def("dtype", detail::dtype_name)
      .def("size", &Snapshot::size)
      .def("keys", [](const Snapshot& s) { return adopt<std::int64_t>([&] { return s.keys(); }); })
      .def("items", &Snapshot::items, Unlocked())
      .def(
          "inspect",
          [](const Snapshot& s, const Progress& progress) {
            const auto [shards, deltas, bytes] = detail::inspect(s, progress);
            return std::tuple(shards, deltas, bytes);
          },
          Unlocked());
  module.def(
      "embed_snapshots",
      [](const std::vector<const Snapshot*>& snapshots, const ForwardPass& forward_pass,
         const Array<float>& out) { detail::embed(snapshots, forward_pass.pass, span_of(out)); },
      "snapshots"_a, "forward_pass"_a, "out"_a.noconvert(), Unlocked());
}

}  // namespace stepwell::python
