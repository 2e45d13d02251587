// Pooling features over exports.
#include "stepwell/collection.h"
#include "stepwell/internal/snapshot.h"
#include "table/pass/pass.h"

namespace stepwell {

SnapshotCollection::SnapshotCollection(std::vector<Snapshot> snapshots,
                                       std::vector<Feature> features)
    : snapshots_(std::move(snapshots)) {
  std::vector<std::int64_t> dims(snapshots_.size());
  std::ranges::transform(snapshots_, dims.begin(), &Snapshot::dim);
  layout_ =
      std::make_shared<detail::Layout>(detail::Layout::of_collection(dims, std::move(features)));
}

std::int64_t SnapshotCollection::dim() const { return layout_->dim; }

std::int64_t SnapshotCollection::column(std::size_t feature) const {
  return layout_->column("SnapshotCollection.column", feature);
}

void SnapshotCollection::lookup(std::size_t samples, std::span<const Bags> inputs,
                                std::span<float> out, TableCollection::Only only) const {
  const char* const operation = "SnapshotCollection.lookup";
  const detail::ForwardPass forward_pass =
      detail::group_ids(operation, *layout_, samples, inputs, only);
  forward_pass->check_size(operation, "out", out.size());
  std::vector<const Snapshot*> addresses;
  addresses.reserve(snapshots_.size());
  for (const Snapshot& own : snapshots_) addresses.push_back(&own);
  detail::embed(addresses, forward_pass, out);
}

void SnapshotCollection::lookup_rows(std::size_t feature, Table::Keys keys,
                                     std::span<float> out) const {
  const Bags bags{keys};
  lookup(keys.size(), {&bags, 1}, out, {&feature, 1});
}

}  // namespace stepwell
