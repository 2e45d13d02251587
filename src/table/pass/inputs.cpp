// From the features' inputs to a pass: checking them, and noting each key's bag and its weight.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "table/pass/pass.h"

namespace stepwell::detail {
namespace {

using namespace table;

/// One feature's input, with the means to refuse it by name.
struct Input {
  const char* operation;
  const Layout::Feature& feature;
  const Ids& ids;

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    const std::string name = feature.name.empty() ? "the input" : "feature '" + feature.name + "'";
    base::Call{operation, nullptr}.refuse({name.c_str()}, parts...);
  }

  /// Of each bag, where there are no lengths.
  std::size_t width() const { return ids.samples == 0 ? 0 : ids.keys.size() / ids.samples; }
  bool has_gaps() const { return ids.stride != 0 && ids.stride != width(); }
};

void check_sizes(const Input& input, const Input& first) {
  const Ids& ids = input.ids;
  if (ids.samples != first.ids.samples) {
    input.refuse("has a batch of ", ids.samples, " samples, but feature '", first.feature.name,
                 "' has ", first.ids.samples);
  }
  if (ids.samples > UINT32_MAX) input.refuse("has more than ", UINT32_MAX, " samples");
  if (ids.lengths.empty() ? input.width() * ids.samples != ids.keys.size()
                          : ids.lengths.size() != ids.samples) {
    input.refuse("has ", ids.keys.size(), " ids and ", ids.lengths.size(), " lengths for ",
                 ids.samples, " samples");
  }
  if ((!ids.weights.empty() || ids.needs_weight_gradients) &&
      ids.weights.size() != ids.keys.size()) {
    input.refuse("has ", ids.weights.size(), " weights for ", ids.keys.size(), " ids");
  }
}

void copy_keys(const Input& input, std::uint64_t* out) {
  const Ids& ids = input.ids;
  if (!input.has_gaps()) {
    std::ranges::copy(ids.keys, out);
  } else if (const std::size_t width = input.width(), stride = ids.stride; width == 1) {
    const std::uint64_t* const keys = ids.keys.data();
    for (std::size_t bag = 0, end = ids.samples; bag < end; ++bag) out[bag] = keys[bag * stride];
  } else {
    for (std::size_t bag = 0; bag < ids.samples; ++bag) {
      std::copy_n(ids.keys.data() + bag * stride, width, out + bag * width);
    }
  }
}

/// Fills in `starts`, and refuses lengths that do not add up to the number of keys.
void cut_into_bags(const Input& input, Segment& segment) {
  const auto lengths = input.ids.lengths;
  const auto width = static_cast<std::int64_t>(input.width());
  if (lengths.empty() && width == 1) return;
  segment.starts = scratch<std::uint32_t>(segment.bag_count + 1);
  std::int64_t total = 0;
  bool one_each = true;
  for (std::size_t bag = 0; bag < segment.bag_count; ++bag) {
    const std::int64_t length = lengths.empty() ? width : lengths[bag];
    if (length < 0 || length > segment.size) {
      const auto negative = std::ranges::find_if(lengths, [](std::int64_t n) { return n < 0; });
      if (negative != lengths.end()) {
        input.refuse("has a length of ", *negative, " for sample ", negative - lengths.begin());
      }
      input.refuse("has a length of ", length, " for sample ", bag, ", and ", segment.size, " ids");
    }
    segment.starts[bag] = static_cast<std::uint32_t>(total);
    total += length;
    one_each &= length == 1;
  }
  if (total != segment.size) {
    input.refuse("has lengths that add up to ", total, ", but ", segment.size, " ids");
  }
  if (one_each) return segment.starts.reset();
  segment.starts[segment.bag_count] = segment.size;
}

/// Removes the padding from the segment's `keys`, so that no later loop has to know of it.
void drop_padding(const Input& input, std::uint64_t padding, std::uint64_t* keys,
                  Segment& segment) {
  if (std::find(keys, keys + segment.size, padding) == keys + segment.size) return;
  if (!segment.starts) {
    segment.starts = scratch<std::uint32_t>(segment.bag_count + 1);
    std::iota(segment.starts.get(), segment.starts.get() + segment.bag_count + 1, 0);
  }
  if (!input.ids.weights.empty()) segment.origins = scratch<std::uint32_t>(segment.size);
  std::uint32_t kept = 0, given = 0;
  for (std::size_t bag = 0; bag < segment.bag_count; ++bag) {
    for (const std::uint32_t end = segment.starts[bag + 1]; given < end; ++given) {
      if (segment.origins) segment.origins[kept] = given;
      keys[kept] = keys[given];
      kept += keys[given] != padding;
    }
    segment.starts[bag + 1] = kept;
  }
  segment.size = kept;
}

/// Fills in `bags`. Each bag's number is first written to a fixed run of positions, which the next
/// bags overwrite. So short bags of any length take no branch that could be mispredicted.
void number_bags(Segment& segment) {
  constexpr std::uint32_t kRun = 16;
  segment.bags = scratch<std::uint32_t>(std::size_t{segment.size} + kRun);
  for (std::uint32_t bag = 0; bag < segment.bag_count; ++bag) {
    const std::uint32_t end = segment.starts[bag + 1];
    std::uint32_t position = segment.starts[bag];
    do {
      std::fill_n(&segment.bags[position], kRun, bag);
    } while ((position += kRun) < end);
  }
}

/// Fills in each key's weight in its bag.
void weigh(const Input& input, std::int64_t dim, Segment& segment) {
  const auto weights = input.ids.weights;
  const bool takes_mean = input.feature.mean && segment.starts;
  if (input.ids.needs_weight_gradients) {
    segment.weight_count = static_cast<std::uint32_t>(weights.size());
    segment.shares = scratch<float>(segment.size);
    segment.rows = scratch<float>(segment.size * static_cast<std::size_t>(dim));
  }
  if (!takes_mean && weights.empty()) return;

  segment.scales = scratch<float>(segment.size);
  for (std::uint32_t bag = 0; bag < segment.bag_count; ++bag) {
    const std::uint32_t begin = segment.starts ? segment.starts[bag] : bag;
    const std::uint32_t end = segment.starts ? segment.starts[bag + 1] : bag + 1;
    const float share = takes_mean && end > begin ? 1 / static_cast<float>(end - begin) : 1;
    for (std::uint32_t i = begin; i < end; ++i) {
      const float weight = weights.empty() ? 1 : weights[segment.origins ? segment.origins[i] : i];
      segment.scales[i] = share * weight;
      if (segment.shares) segment.shares[i] = share;
      if (!(std::abs(weight) <= segment.largest_scale)) {
        segment.largest_scale = std::isnan(weight) ? INFINITY : std::abs(weight);
      }
    }
  }
}

/// Appends one feature's keys to those of its table.
void add_feature(const Input& input, Segment segment, TablePass& table) {
  std::uint64_t* const keys = table.keys.get() + table.size;
  segment.first_position = table.size;
  segment.size = static_cast<std::uint32_t>(input.ids.keys.size());
  segment.bag_count = input.ids.samples;
  copy_keys(input, keys);
  cut_into_bags(input, segment);
  if (input.feature.padding) drop_padding(input, *input.feature.padding, keys, segment);
  if (segment.starts) number_bags(segment);
  weigh(input, table.dim, segment);
  table.size += segment.size;
  table.segments.push_back(std::move(segment));
}

}  // namespace

Layout::Layout(std::vector<TableShape> table_shapes, std::vector<Feature> all_features)
    : tables(std::move(table_shapes)), features(std::move(all_features)), readers(tables.size()) {
  const base::Call call{"TableCollection", nullptr};
  if (features.empty()) call.refuse({"features"}, "must not be empty");
  for (std::size_t f = 0; f < features.size(); ++f) {
    const std::size_t t = features[f].table;
    if (t >= tables.size()) {
      call.refuse({"features", f}, "reads table ", t, ", but there are ", tables.size());
    }
    readers[t].push_back(f);
    columns.push_back(dim);
    dim += tables[t].dim;
  }
}

Layout Layout::of_collection(std::span<const std::int64_t> dims, std::vector<Feature> features) {
  const base::Call call{"TableCollection", nullptr};
  std::vector<TableShape> shapes;
  for (const std::int64_t dim : dims) shapes.push_back({dim, std::to_string(shapes.size())});
  Layout layout(std::move(shapes), std::move(features));
  for (std::size_t t = 0; t < dims.size(); ++t) {
    const std::vector<std::size_t>& own = layout.readers[t];
    if (own.empty()) call.refuse({"tables", t}, "has no feature; set a Feature's `table`");
    const double first = layout.tables[t].lr_scale = layout.features[own[0]].lr_scale;
    for (const std::size_t f : own) {
      const double scale = layout.features[f].lr_scale;
      if (!(scale >= 0 && std::isfinite(scale))) {
        call.refuse({"features", f}, "needs a finite lr_scale that is not negative, got ", scale);
      }
      if (scale != 1 && scale != first) {
        call.refuse({"features", f}, "shares a table, so give its lr_scale to feature ", own[0]);
      }
    }
  }
  return layout;
}

Layout Layout::select(const char* operation, TableCollection::Only only) const {
  std::vector<Feature> chosen;
  for (const std::size_t f : only) {
    column(operation, f);
    if (std::ranges::count(only, f) > 1) {
      base::Call{operation, nullptr}.refuse({"only"}, "has feature ", f, " twice");
    }
    chosen.push_back(features[f]);
  }
  return {tables, std::move(chosen)};
}

std::int64_t Layout::column(const char* operation, std::size_t feature) const {
  if (feature >= columns.size()) {
    base::Call{operation, nullptr}.refuse({"feature"}, "must be below ", columns.size(), ", got ",
                                          feature);
  }
  return columns[feature];
}

ForwardPass group_ids(const char* operation, const Layout& layout, std::size_t samples,
                      std::span<const TableCollection::Bags> inputs, TableCollection::Only only) {
  std::vector<Ids> ids;
  ids.reserve(inputs.size());
  for (const TableCollection::Bags& bags : inputs) ids.push_back({bags, samples});
  return only.empty() ? group_ids(operation, layout, ids)
                      : group_ids(operation, layout.select(operation, only), ids);
}

ForwardPass group_ids(const char* operation, const Layout& layout, std::span<const Ids> inputs) {
  const cpu::DefaultFloatMode mode;
  if (inputs.size() != layout.features.size()) {
    base::Call{operation, nullptr}.refuse({"inputs"}, "must be one for each of ",
                                          layout.features.size(), " features, got ", inputs.size());
  }
  std::vector<std::size_t> keys(layout.tables.size());
  for (std::size_t f = 0; f < inputs.size(); ++f) {
    check_sizes({operation, layout.features[f], inputs[f]},
                {operation, layout.features[0], inputs[0]});
    keys[layout.features[f].table] += inputs[f].keys.size();
  }
  const std::size_t output_size = inputs[0].samples * static_cast<std::size_t>(layout.dim);
  return make_pass(layout.tables, keys, output_size, [&](std::size_t t, TablePass& table) {
    table.size = 0;
    table.segments.reserve(layout.readers[t].size());
    for (const std::size_t f : layout.readers[t]) {
      add_feature({operation, layout.features[f], inputs[f]},
                  {.feature = f, .offset = layout.columns[f], .stride = layout.dim}, table);
    }
  });
}

}  // namespace stepwell::detail
