// A table's options, admission, and the changes that add keys.
#include "table/rows/store.h"

#include <algorithm>

#include "base/checks.h"
#include "table/index/key_groups.h"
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

/// It stops at the largest count that an entry holds.
std::uint32_t count_after(Entry entry, std::uint32_t occurrences) {
  const std::uint32_t sum = entry.count() + occurrences;
  return sum < occurrences ? UINT32_MAX : sum;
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

void Store::reserve(const Batch& batch, bool with_rows) {
  index.reserve(batch.size);
  if (with_rows) rows.reserve(batch.size);
}

bool Store::admits(std::uint64_t key, Entry entry, std::uint32_t occurrences) const {
  const std::uint32_t count = count_after(entry, occurrences);
  if (count < options.min_count) return false;
  if (options.admit_probability == 1) return true;
  using format::mix;
  const std::uint64_t draw = mix(mix(mix(options.seed + 2) + key) + count);
  return static_cast<double>(draw >> 11) * 0x1p-53 < options.admit_probability;
}

void Store::look_up(Batch& batch, Task places) const {
  index.find_each(batch.keys.get(), places.begin, places.end,
                  [slots = batch.slots.get()](std::uint32_t place, Entry entry) {
                    slots[place] = entry.slot();
                  });
}

void Store::preview_pull(Batch& batch) const {
  batch.for_each_task(0, 0, [&](std::size_t, Task task) {
    look_up(batch, task);
    if (!batch.lacks_rows(task)) return;
    KeyGroups groups(task.size());
    groups.group_all(batch, task);
    groups.count_occurrences(batch);
    for (std::uint32_t place = task.begin; place < task.end; ++place) {
      if (batch.slots[place] >= kFirstRow) continue;
      const std::uint64_t key = batch.keys[place];
      const std::uint32_t occurrences = groups.occurrences()[groups.group_at(place)];
      batch.slots[place] = admits(key, index.find(key), occurrences) ? kPending : kVacant;
    }
  });
}

Evictor Store::plan_pull(const Batch& batch) {
  reserve(batch, true);
  return {*this, batch, [this](std::uint64_t key, Entry entry, std::uint32_t occurrences) {
            return admits(key, entry, occurrences);
          }};
}

void Store::pull(Batch& batch, Evictor& evictor) {
  reserve(batch, true);  // It allocates only if the table has changed since the plan.
  const auto fill = [&](Entry entry) {
    entry.set_round(rounds[1]);
    rows.initialize_weights(entry.slot(), entry.key());
    rows.initialize_state(entry.slot());
  };
  const auto pull_by = [&](auto occurrences_at) {
    const auto touch = [=, now = epoch, round = rounds](std::uint32_t place, Entry entry, bool) {
      const std::uint32_t own_round = entry.has_row() ? round[1] : round[0];
      entry.count() = count_after(entry, occurrences_at(place));
      entry.stamp(now, own_round);
    };
    upsert(
        batch, touch, [&](Entry entry) { return admits(entry.key(), entry, 0); }, fill,
        [](Task) {});
  };
  if (batch.repeats) {
    pull_by([&](std::uint32_t place) { return batch.occurrences(place); });
  } else {
    pull_by([](std::uint32_t) { return 1u; });
  }
  evictor.make_room();
  batch.generation = generation;  // Eviction spared the batch's rows, so its slots still hold.
}

Evictor Store::plan_assign(const Batch& batch) {
  reserve(batch, true);
  return {*this, batch, [](std::uint64_t, Entry, std::uint32_t) { return true; }};
}

void Store::assign(Batch& batch, const float* weights, Evictor& evictor) {
  reserve(batch, true);
  upsert(
      batch, [&](std::uint32_t, Entry entry, bool) { entry.stamp(epoch, rounds[1]); },
      [](Entry) { return true; }, [&](Entry entry) { rows.initialize_state(entry.slot()); },
      [&](Task task) {
        for (std::uint32_t place = task.begin; place < task.end; ++place) {
          rows.write(rows.columns()[0], batch.slots[place],
                     weights + batch.position_of(place) * dim);
        }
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
                               ", and cannot be trained by ", describe(rule),
                               "; to drop that state, call the table's reset_state()"));
  }
}

void Store::set_rule(const Rule& rule) {
  check_rule(rule);
  rows.set_columns(rows.plan_columns(columns_of(dim, rule, rows.has_factors(), options.dtype)));
  if (!options.rule) changes.needs_full_save = true;
  options.rule = rule;
}

RowStore::Layout Store::plan_reset(const std::optional<Rule>& rule) const {
  if (steps > 0) throw Error("Table.reset_state: an optimizer is in the middle of a step with it");
  return rows.plan_columns(columns_of(dim, rule, rows.has_factors(), options.dtype), true);
}

void Store::reset_state(const std::optional<Rule>& rule, RowStore::Layout planned) {
  rows.set_columns(steps == 0 && rows.fits(planned) ? std::move(planned) : plan_reset(rule));
  options.rule = rule;
  changes.needs_full_save = true;
}

void Store::add_factors() {
  if (rows.has_factors()) return;
  rows.set_columns(rows.plan_columns(columns_of(dim, options.rule, true, options.dtype)));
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
