// Binds the forward pass of table modules, from stepwell/internal/embedding.h.
#include <algorithm>

#include "arrays.h"
#include "stepwell/internal/shards.h"
#include "torch/features.h"

namespace stepwell::python {
namespace {

using namespace nb::literals;
using detail::Ids;
using detail::Layout;
using Indices = std::vector<std::size_t>;

constexpr const char* kOperation = "forward";

/// Each table is (dim, name, lr_scale).
using Shapes = std::vector<std::tuple<std::int64_t, std::string, double>>;

std::vector<Layout::TableShape> shapes_of(const Shapes& tables) {
  std::vector<Layout::TableShape> shapes;
  shapes.reserve(tables.size());
  for (const auto& [dim, name, lr_scale] : tables) shapes.push_back({dim, name, lr_scale});
  return shapes;
}

/// Each feature is (name, table, mean, padding).
void make_layout(
    Layout* self, const Shapes& tables,
    const std::vector<std::tuple<std::string, std::size_t, bool, std::optional<std::int64_t>>>&
        features) {
  std::vector<Layout::Feature> all;
  all.reserve(features.size());
  for (const auto& [name, table, mean, padding] : features) {
    all.push_back({name, table, mean, padding});
  }
  new (self) Layout(shapes_of(tables), std::move(all));
}

/// `ids` is [samples, features] or [samples, features, keys in a bag].
ForwardPass group_columns(const Layout& layout, const KeyArray& ids) {
  const std::size_t samples = ids.shape(0), width = ids.ndim() == 3 ? ids.shape(2) : 1;
  std::vector<Ids> inputs(ids.shape(1));
  for (std::size_t f = 0; f < inputs.size(); ++f) {
    inputs[f].keys = {keys_of(ids).data() + (samples > 0 ? f * width : 0), samples * width};
    inputs[f].samples = samples;
    inputs[f].stride = inputs.size() * width;
  }
  return {detail::group_ids(kOperation, layout, inputs)};
}

/// `lengths` is [features, samples], and row i is that of feature order[i]. The values and the
/// weights are in the same order. Python has checked that the lengths add up.
ForwardPass group_jagged(const Layout& layout, const KeyArray& values, const KeyArray& lengths,
                         const std::optional<Floats>& weights, const Indices& order,
                         const Indices& sizes, bool needs_weight_gradients) {
  std::vector<Ids> inputs(order.size());
  const std::size_t samples = lengths.shape(1);
  for (std::size_t i = 0, first = 0; i < order.size(); first += sizes[i++]) {
    Ids& ids = inputs.at(order[i]);
    ids.keys = keys_of(values).subspan(first, sizes.at(i));
    ids.lengths = span_of(lengths).subspan(i * samples, samples);
    if (weights) ids.weights = span_of(*weights).subspan(first, sizes[i]);
    ids.needs_weight_gradients = needs_weight_gradients;
    ids.samples = samples;
  }
  return {detail::group_ids(kOperation, layout, inputs)};
}

/// For a layout of one feature. Without lengths, the bags are of equal length.
ForwardPass group_bags(const Layout& layout, const KeyArray& keys, std::size_t samples,
                       const std::optional<KeyArray>& lengths,
                       const std::optional<Floats>& weights) {
  Ids ids{{.keys = keys_of(keys)}, samples};
  if (lengths) ids.lengths = span_of(*lengths);
  if (weights) ids.weights = span_of(*weights);
  return {detail::group_ids(kOperation, layout, {&ids, 1})};
}

ForwardPass group_features(const Layout& layout, const nb::tuple& inputs,
                           const Indices& differentiated, nb::handle conform) {
  torch::FeatureReader reader(conform);
  std::vector<Ids> ids;
  ids.reserve(inputs.size());
  for (const nb::handle input : inputs) ids.push_back(reader.read(ids.size(), input));
  for (const std::size_t f : differentiated) ids.at(f).needs_weight_gradients = true;
  return without_gil([&] { return ForwardPass{detail::group_ids(kOperation, layout, ids)}; });
}

/// For a layout of one feature, with a bag for each id of a tensor of any shape.
ForwardPass group_each(const Layout& layout, nb::handle tensor, nb::handle conform) {
  torch::FeatureReader reader(conform);
  const Table::Keys keys = reader.read_all(tensor);
  const Ids ids{{.keys = keys}, keys.size()};
  return without_gil([&] { return ForwardPass{detail::group_ids(kOperation, layout, {&ids, 1})}; });
}

std::vector<Table::Keys> keys_of_each(const std::vector<KeyArray>& arrays) {
  std::vector<Table::Keys> keys(arrays.size());
  std::ranges::transform(arrays, keys.begin(), keys_of);
  return keys;
}

void bind_forward_pass(nb::module_& module) {
  nb::class_<ForwardPass>(module, "ForwardPass",
                          "A forward pass: its keys, and which of them had a row.")
      .def_prop_ro("output_size", [](const ForwardPass& t) { return detail::output_size(t.pass); })
      .def("select",
           [](const ForwardPass& t, const Indices& tables) {
             return ForwardPass{detail::select_tables(t.pass, tables)};
           })
      .def("with_keys",
           [](const ForwardPass& t, const std::vector<KeyArray>& keys,
              const std::vector<std::int64_t>& dropped) {
             return ForwardPass{detail::pass_like(t.pass, keys_of_each(keys), dropped)};
           })
      .def("hold_rows_of",
           [](const ForwardPass& t, const std::vector<ForwardPass>& others) {
             std::vector<detail::ForwardPass> passes(others.size());
             std::ranges::transform(others, passes.begin(), &ForwardPass::pass);
             detail::hold_rows_of(t.pass, passes);
           })
      .def("is_same_pass",
           [](const ForwardPass& a, const ForwardPass& b) {
             return detail::is_same_pass(a.pass, b.pass);
           })
      .def("keys_with_rows",
           [](const ForwardPass& t) {
             return adopt<std::int64_t>([&] { return detail::keys_with_rows(t.pass); });
           })
      .def("has_keys_without_rows",
           [](const ForwardPass& t) { return detail::has_keys_without_rows(t.pass); })
      .def(
          "weight_gradients",
          [](const ForwardPass& t, const Floats& grad, const Indices& features,
             const Array<float>& out) {
            detail::weight_gradients({t.pass, span_of(grad)}, features, span_of(out));
          },
          "grad"_a, "features"_a, "out"_a.noconvert(), Unlocked());
}

}  // namespace

void bind_forward(nb::module_& module) {
  bind_forward_pass(module);
  nb::class_<Layout>(module, "Layout")
      .def("__init__", make_layout, "tables"_a, "features"_a)
      .def_ro("dim", &Layout::dim)
      .def("group_columns", group_columns, "ids"_a, Unlocked())
      .def("group_jagged", group_jagged, "values"_a, "lengths"_a, "weights"_a.none(), "order"_a,
           "sizes"_a, "needs_weight_gradients"_a, Unlocked())
      .def("group_bags", group_bags, "keys"_a, "samples"_a, "lengths"_a.none(), "weights"_a.none(),
           Unlocked())
      .def("group_each", group_each, "ids"_a.none(), "conform"_a)
      .def("group_features", group_features, "inputs"_a, "differentiated"_a, "conform"_a);
  module.def(
      "pass_for",
      [](const std::vector<KeyArray>& arrays, const Shapes& tables) {
        return ForwardPass{detail::pass_for(keys_of_each(arrays), shapes_of(tables))};
      },
      "keys"_a, "tables"_a, Unlocked());
  module.def(
      "embed",
      [](const Tables& tables, const ForwardPass& forward_pass, bool counts,
         const Array<float>& out) {
        detail::embed(tables, forward_pass.pass, counts, span_of(out));
      },
      "tables"_a, "forward_pass"_a, "counts"_a, "out"_a.noconvert(), Unlocked());
  module.def(
      "embed_at",
      [](const Tables& tables, const ForwardPass& forward_pass, bool counts,
         std::uintptr_t address) {
        auto* const out = reinterpret_cast<float*>(address);
        detail::embed(tables, forward_pass.pass, counts,
                      {out, detail::output_size(forward_pass.pass)});
      },
      "tables"_a, "forward_pass"_a, "counts"_a, "address"_a, Unlocked());
}

}  // namespace stepwell::python
