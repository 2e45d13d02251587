// Sorting a table's keys by hash, a partition at a time, and packing their rows.
#include "table/snapshot/table_scan.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/isa.h"
#include "cpu/threads.h"
#include "table/rows/store.h"
#include "table/snapshot/segment.h"

namespace stepwell::table {
namespace {

/// Sorts the items of one partition into `sorted`. Hashes are uniform, so a counting sort on the
/// bits below the partition's leaves only a few tiny groups to be sorted by comparison.
void sort_by_hash(ExportItems items, std::vector<ExportItem>& sorted) {
  const auto groups = static_cast<std::uint32_t>(4 * items.size() + 1);
  const auto group_of = [&](ExportItem item) {
    return home_of(item.hash << kPartitionBits, groups);
  };
  std::vector<std::uint32_t> next(groups + std::size_t{1});
  for (const ExportItem item : items) ++next[group_of(item) + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  sorted.resize(items.size());
  for (const ExportItem item : items) sorted[next[group_of(item)]++] = item;
  for (std::size_t i = 1; i < sorted.size(); ++i) {
    if (sorted[i - 1].hash < sorted[i].hash) continue;
    const std::uint32_t group = group_of(sorted[i]), begin = group == 0 ? 0 : next[group - 1];
    std::ranges::sort(sorted.begin() + begin, sorted.begin() + next[group], {}, &ExportItem::hash);
  }
}

}  // namespace

TableScan::TableScan(const Store& store, const ExportManifest& format)
    : store_(store),
      dtype_(format.dtype),
      row_bytes_(format.row_bytes()),
      loops_(cpu::packed_loops(format.dtype)),
      weights_(static_cast<std::size_t>(store.dim)) {}

std::uint64_t TableScan::rows() const { return static_cast<std::uint64_t>(store_.rows.size()); }

std::size_t TableScan::batch_size() const {
  return io::kBufferBytes / (row_bytes_ + sizeof(ExportItem));
}

/// The index is split into partitions by the top bits of the hash that exports are sorted by.
void TableScan::for_each_batch(const ItemVisitor& visit) const {
  std::vector<ExportItem> items, sorted;
  for (const Partition& partition : store_.index.partitions) {
    items.clear();
    partition.for_each([&](Entry entry) {
      if (entry.has_row()) items.push_back({export_hash(entry.key()), entry.slot()});
    });
    sort_by_hash(items, sorted);
    for (ExportItems rest = sorted; !rest.empty();) {
      const ExportItems batch = rest.first(std::min(rest.size(), batch_size()));
      if (!visit(batch)) return;
      rest = rest.subspan(batch.size());
    }
  }
}

ExportItem TableScan::find(std::uint64_t hash) const {
  const Entry entry = store_.index.find(key_of(hash));
  return {hash, entry.has_row() ? entry.slot() : ExportItem::kErased};
}

const std::byte* TableScan::stored_weights(std::uint32_t slot) const {
  return store_.rows.at(store_.rows.columns()[0], slot);
}

const float* TableScan::weights_at(std::uint32_t slot) {
  store_.rows.read(store_.rows.columns()[0], slot, weights_.data());
  return weights_.data();
}

io::Bytes TableScan::pack(ExportItems items) {
  constexpr std::size_t kBurst = 32;
  const std::size_t prefetched = std::min<std::size_t>(store_.rows.columns()[0].bytes(), 256);
  const cpu::DefaultFloatMode mode;
  packed_.resize(std::max(packed_.size(), items.size() * row_bytes_));
  std::byte* out = packed_.data();
  for (std::size_t first = 0; first < items.size(); first += kBurst) {
    const ExportItems burst = items.subspan(first, std::min(kBurst, items.size() - first));
    for (const ExportItem item : burst) {
      for (std::size_t i = 0; item.slot != ExportItem::kErased && i < prefetched; i += 64) {
        __builtin_prefetch(stored_weights(item.slot) + i);
      }
    }
    for (const ExportItem item : burst) {
      if (item.slot == ExportItem::kErased) continue;
      if (!loops_.pack(weights_at(item.slot), store_.dim, out)) refuse(item);
      out += row_bytes_;
    }
  }
  return {packed_.data(), out};
}

void TableScan::refuse(ExportItem item) const {
  const float worst =
      std::ranges::max(weights_, {}, [](float x) { return lane::to_bits(std::abs(x)); });
  const std::uint64_t key = key_of(item.hash);
  const auto as_signed = static_cast<std::int64_t>(key);
  throw InvalidArgument(base::join(
      "Table.export: the row of key ", key, as_signed < 0 ? base::join(" (", as_signed, ")") : "",
      " has the weight ", worst, ", which ",
      std::isfinite(worst) ? base::join(base::name_of(dtype_), " cannot hold") : "is not finite"));
}

}  // namespace stepwell::table
