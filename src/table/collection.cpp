#include "stepwell/collection.h"

#include <algorithm>
#include <cmath>

#include "stepwell/internal/table_step.h"
#include "table/pass/gradients.h"

namespace stepwell {

struct TableCollection::Parts {
  detail::Layout layout;
  std::vector<Table*> tables;  // They keep their addresses when the collection is moved.

  detail::ForwardPass read(const char* operation, std::size_t samples, std::span<const Bags> inputs,
                           std::span<float> out, Only only, bool counts) const {
    detail::ForwardPass forward_pass = detail::group_ids(operation, layout, samples, inputs, only);
    forward_pass->check_size(operation, "out", out.size());
    detail::embed(tables, forward_pass, counts, out);
    return forward_pass;
  }

  std::vector<detail::PassGradient> sources(const char* operation,
                                            std::span<const Gradient> gradients) const {
    std::vector<detail::PassGradient> all;
    for (const auto& [pass, grad] : gradients) {
      if (pass.owner_.get() != this) {
        base::Call{operation, nullptr}.refuse({"a pass"}, "is not from this collection's pull()");
      }
      pass.pass_->check_size(operation, "grad", grad.size());
      all.push_back({pass.pass_, grad});
    }
    return all;
  }
};

TableCollection::TableCollection(std::vector<Table> tables, std::vector<Feature> features)
    : tables_(std::move(tables)) {
  std::vector<std::int64_t> dims;
  std::vector<Table*> addresses;
  for (Table& table : tables_) {
    dims.push_back(table.dim());
    addresses.push_back(&table);
  }
  parts_ = std::make_shared<Parts>(
      Parts{detail::Layout::of_collection(dims, std::move(features)), std::move(addresses)});
}

std::int64_t TableCollection::dim() const { return parts_->layout.dim; }

std::int64_t TableCollection::column(std::size_t feature) const {
  return parts_->layout.column("TableCollection.column", feature);
}

TableCollection::Pass TableCollection::pull(std::size_t samples, std::span<const Bags> inputs,
                                            std::span<float> out, Only only) {
  Pass pass;
  pass.only_.assign(only.begin(), only.end());
  pass.owner_ = parts_;
  pass.pass_ = parts_->read("TableCollection.pull", samples, inputs, out, only, true);
  return pass;
}

void TableCollection::lookup(std::size_t samples, std::span<const Bags> inputs,
                             std::span<float> out, Only only) const {
  parts_->read("TableCollection.lookup", samples, inputs, out, only, false);
}

TableCollection::Pass TableCollection::pull_rows(std::size_t feature, Table::Keys keys,
                                                 std::span<float> out, bool count) {
  const Bags bags{keys};
  Pass pass;
  pass.owner_ = parts_;
  pass.pass_ =
      parts_->read("TableCollection.pull_rows", keys.size(), {&bags, 1}, out, {&feature, 1}, count);
  return pass;
}

void TableCollection::lookup_rows(std::size_t feature, Table::Keys keys,
                                  std::span<float> out) const {
  const Bags bags{keys};
  parts_->read("TableCollection.lookup_rows", keys.size(), {&bags, 1}, out, {&feature, 1}, false);
}

void TableCollection::push(std::span<const Gradient> gradients, double factor) {
  const cpu::DefaultFloatMode mode;
  const base::Call call{"TableCollection.push", nullptr};
  if (!std::isfinite(static_cast<float>(factor))) {
    call.refuse({"factor"}, "must be a finite float, got ", factor);
  }
  if (gradients.empty()) return;
  table::Gradients sums(parts_->sources(call.operation, gradients), 0);
  const double norm = std::sqrt(sums.sum_squares(std::abs(factor) > 1));
  if (!std::isfinite(norm)) {
    call.refuse({"grad"}, "must be finite, also when it is summed by key, and is not for table ",
                sums.first_nonfinite());
  }
  if (std::abs(factor) > 1 && !std::isfinite(static_cast<float>(norm * factor))) {
    call.refuse({"factor"}, "makes the gradients overflow: it is ", factor, ", and their norm ",
                norm);
  }
  table::Stores stores(parts_->tables, *gradients[0].pass.pass_);
  stores.writing([&] {
    for (std::size_t t = 0; t < stores.size(); ++t) {
      table::check_can_update(call.operation, stores[t], t, parts_->layout.tables[t].lr_scale);
    }
    sums.apply(stores, Duplicates::sum, factor);
  });
}

void TableCollection::push(const Pass& pass, std::span<const float> grad, double factor) {
  const Gradient gradient{pass, grad};
  push({&gradient, 1}, factor);
}

double TableCollection::squared_norm(std::span<const Gradient> gradients) const {
  const cpu::DefaultFloatMode mode;
  if (gradients.empty()) return 0;
  return table::Gradients(parts_->sources("TableCollection.squared_norm", gradients), 0)
      .sum_squares(true);
}

std::unique_ptr<TableUpdate> TableCollection::update(std::span<const Gradient> gradients) {
  if (gradients.empty()) return nullptr;
  return detail::local_update(parts_->tables, parts_->sources("TableCollection.update", gradients));
}

const std::string& TableCollection::table_name(std::size_t index) const {
  return parts_->layout.features[parts_->layout.readers.at(index)[0]].name;
}

void TableCollection::Pass::weight_gradients(std::size_t feature, std::span<const float> grad,
                                             std::span<float> out) const {
  if (!pass_) throw InvalidArgument("weight_gradients: the pass is not from a pull()");
  if (!only_.empty()) {
    const auto place = std::ranges::find(only_, feature);
    if (place == only_.end()) throw InvalidArgument("weight_gradients: the pass lacks the feature");
    feature = static_cast<std::size_t>(place - only_.begin());
  }
  detail::weight_gradients({pass_, grad}, {&feature, 1}, out);
}

}  // namespace stepwell
