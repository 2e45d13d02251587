// A table's options, admission, and the changes that add keys.
#include "table/rows/store.h"

#include <algorithm>

#include "base/checks.h"
#include "table/rows/eviction.h"

namespace stepwell::table {
namespace {

using base::join;

/// Returns `options` if they are valid.
TableOptions checked(const char* operation, std::int64_t dim, const TableOptions& options,
                     Shard shard) {
  const base::Call call{operation, nullptr};
  const auto check_count = [&](const char* name, std::int64_t value, std::int64_t most) {
    if (value < 1 || value > most) call.refuse({name}, "must be from 1 to ", most, ", got ", value);
  };
  check_count("dim", dim, Table::kMaxDim);
  check_count("min_count", options.min_count, UINT32_MAX);
  check_count("max_rows", options.max_rows.value_or(1), UINT32_MAX);
  base::check_range(call, {"admit_probability"}, options.admit_probability, base::Range::up_to_one);
  if (options.dtype != DType::float32 && options.dtype != DType::bfloat16) {
    call.refuse({"dtype"}, "must be float32 or bfloat16, got ", base::name_of(options.dtype));
  }
  base::check_settings(call, options.init);
  if (options.rule) check_row_rule(call, *options.rule);
  check_shard(shard);
  if (options.max_rows && *options.max_rows < shard.count) {
    call.refuse({"max_rows"}, "must leave a row for each of ", shard.count, " shards");
  }
  return options;
}

TableOptions with_changes(TableOptions options, const TableChanges& changes) {
  options.min_count = changes.min_count.value_or(options.min_count);
  options.admit_probability = changes.admit_probability.value_or(options.admit_probability);
  if (changes.max_rows) options.max_rows = changes.max_rows;
  if (changes.max_rows == TableChanges::kNoLimit) options.max_rows.reset();
  return options;
}

/// The key's count after a pull of the batch. It stops at the largest that an entry holds.
std::uint32_t count_after(const Batch& batch, std::uint32_t group, Entry entry) {
  return static_cast<std::uint32_t>(std::min<std::int64_t>(
      std::int64_t{entry.count()} + batch.groups.occurrences(group), UINT32_MAX));
}

}  // namespace

Store::Store(std::int64_t row_dim, const TableOptions& table_options, Shard own_shard)
    : dim(row_dim),
      shard(own_shard),
      options(checked("Table", row_dim, table_options, own_shard)),
      rows(row_dim, table_options) {
  next_generation();
}

/// Generations are unique among all tables, so one table's batch is never current in another.
void Store::next_generation() {
  static std::atomic<std::uint64_t> generations = 0;
  generation = ++generations;
}

void Store::reserve(const KeyGroups& groups, bool with_rows) {
  index.reserve(groups.most_in_a_partition());
  if (with_rows) rows.reserve(groups.distinct());
}

bool Store::admits(std::uint64_t key, std::uint32_t count) const {
  if (count < options.min_count) return false;
  if (options.admit_probability == 1) return true;
  using format::mix;
  const std::uint64_t draw = mix(mix(mix(options.seed + 2) + key) + count);
  return static_cast<double>(draw >> 11) * 0x1p-53 < options.admit_probability;
}

void Store::look_up(Batch& batch, int threads) const {
  batch.groups.for_each_task(0, threads, [&](std::size_t, KeyGroups::Task task) {
    probe(batch.groups, task,
          [&](std::uint32_t group, Entry entry) { batch.slots[group] = entry.slot(); });
  });
}

void Store::preview_pull(Batch& batch) const {
  const KeyGroups& groups = batch.groups;
  groups.for_each_task(0, 0, [&](std::size_t, KeyGroups::Task task) {
    probe(groups, task, [&](std::uint32_t group, Entry entry) {
      batch.slots[group] = entry.slot();
      if (entry.has_row()) return;
      const bool gets_row = admits(groups.key(group), count_after(batch, group, entry));
      batch.slots[group] = gets_row ? kPending : kVacant;
    });
  });
}

Evictor Store::plan_pull(const Batch& batch) {
  reserve(batch.groups, true);
  return {*this, batch.groups, [&](std::uint32_t group, Entry entry) {
            return admits(batch.groups.key(group), count_after(batch, group, entry));
          }};
}

void Store::pull(Batch& batch, Evictor& evictor) {
  const KeyGroups& groups = batch.groups;
  upsert(
      batch,
      [&](std::uint32_t group, Entry entry, bool) {
        entry.count() = count_after(batch, group, entry);
        entry.seen() = epoch;
        const bool with_row = entry.has_row() || admits(entry.key(), entry.count());
        entry.set_round(rounds[with_row]);
        return with_row;
      },
      [&](std::uint32_t group, Slot slot, bool is_new) {
        if (!is_new) return;
        rows.initialize_weights(slot, groups.key(group));
        rows.initialize_state(slot);
      });
  evictor.make_room();
  batch.generation = generation;  // Eviction spared the batch's rows, so its slots still hold.
}

Evictor Store::plan_assign(const Batch& batch) {
  reserve(batch.groups, true);
  return {*this, batch.groups, [](std::uint32_t, Entry) { return true; }};
}

void Store::assign(Batch& batch, const float* weights, const std::uint32_t* row_of_group,
                   Evictor& evictor) {
  upsert(
      batch,
      [&](std::uint32_t, Entry entry, bool) {
        entry.seen() = epoch;
        entry.set_round(rounds[1]);
        return true;
      },
      [&](std::uint32_t group, Slot slot, bool is_new) {
        rows.write(rows.columns()[0], slot, weights + row_of_group[group] * dim);
        if (is_new) rows.initialize_state(slot);
      });
  evictor.make_room();
}

Evictor Store::plan_configure(const TableChanges& settings) {
  const TableOptions next = checked("Table.configure", dim, with_changes(options, settings), shard);
  return {*this, settings.max_rows ? next.max_rows : std::nullopt};
}

void Store::configure(const TableChanges& settings, Evictor& evictor) {
  options = with_changes(options, settings);
  evictor.make_room();
}

bool Store::is_ready_for(const Rule& rule) const {
  return options.rule && have_same_columns(*options.rule, rule);
}

void Store::check_rule(const Rule& rule) const {
  if (options.rule && describe(*options.rule) != describe(rule)) {
    throw InvalidArgument(join("holds the state of ", describe(*options.rule),
                               ", and cannot be trained by ", describe(rule)));
  }
}

void Store::set_rule(const Rule& rule) {
  check_rule(rule);
  rows.set_columns(columns_of(dim, rule, rows.has_factors(), options.dtype));
  if (!options.rule) changes.needs_full_save = true;
  options.rule = rule;
}

void Store::add_factors() {
  if (rows.has_factors()) return;
  rows.set_columns(columns_of(dim, options.rule, true, options.dtype));
  changes.needs_full_save = true;
}

}  // namespace stepwell::table

stepwell::Table stepwell::detail::make_shard(std::int64_t dim, const TableOptions& options,
                                             Shard shard) {
  return table::Store::wrap(std::make_unique<table::Store>(dim, options, shard));
}

void stepwell::detail::set_rule(Table& table, const Rule& rule) {
  table::Store& store = table::Store::of(table);
  table::check_row_rule({"Table", nullptr}, rule);
  const auto lock = store.lock_to_write();
  store.set_rule(rule);
}
