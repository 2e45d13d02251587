// Table's methods, apart from those for files. Each checks its arguments, takes the lock, and calls
// the store.
#include "stepwell/table.h"

#include <algorithm>
#include <cmath>

#include "base/checks.h"
#include "cpu/isa.h"
#include "rules/select.h"
#include "stepwell/internal/settings.h"
#include "table/pass/gradients.h"
#include "table/rows/eviction.h"

namespace stepwell {
namespace {

using namespace table;
using base::Call;

void check_size(const Call& call, const char* name, std::size_t size, Table::Keys keys,
                std::int64_t width) {
  if (size != keys.size() * static_cast<std::size_t>(width)) {
    call.refuse({name}, "must have ", width, " numbers for each of ", keys.size(), " keys, got ",
                size);
  }
}

void check_finite(const Call& call, const char* name, std::span<const float> values,
                  Table::Keys keys) {
  const auto bad = std::ranges::find_if(values, [](float x) { return !std::isfinite(x); });
  if (bad == values.end()) return;
  const std::size_t row =
      static_cast<std::size_t>(bad - values.begin()) / (values.size() / keys.size());
  call.refuse({name}, "must be finite, got ", *bad, " in row ", row, ", for key ", keys[row]);
}

void check_assignment(Table::Keys keys, std::span<const float> rows, std::int64_t dim) {
  const Call call{"Table.assign", nullptr};
  check_size(call, "rows", rows.size(), keys, dim);
  check_finite(call, "rows", rows, keys);
}

/// Writes rows [begin, end) of `out`. Row i is the one at slots[places ? places[i] : i].
void copy_rows(const Store& store, const Slot* slots, const std::uint32_t* places,
               std::size_t begin, std::size_t end, float* out) {
  cpu::row_kernels().pool({store.rows.weights(), store.dim, slots, places, nullptr, nullptr,
                           static_cast<std::int64_t>(begin), static_cast<std::int64_t>(end), out,
                           store.dim});
}

/// For a rate that a user has chosen. A schedule down to 0 may end a rounding error below it.
void check_lr(double lr) {
  const Call call{"Table", nullptr};
  if (!std::isfinite(lr)) call.refuse({"lr"}, "must be finite and not negative, got ", lr);
  if (lr <= -1e-12) call.refuse({"lr"}, "must not be negative, got ", lr);
}

void check_nesterov(const Rule& rule) {
  const auto* const sgd = std::get_if<rules::SGD>(&rule);
  if (sgd && sgd->nesterov && sgd->momentum == 0) {
    Call{"Table", nullptr}.refuse({"nesterov"}, "needs a momentum");
  }
}

/// The rule's learning rate. Throws if the table has no rule, or one without a rate.
double& lr_in(Store& store, const char* operation) {
  double* lr = store.options.rule ? rule::lr_of(*store.options.rule) : nullptr;
  if (!lr) {
    throw InvalidArgument(
        base::join(operation, ": ",
                   store.options.rule ? "Sum has no learning rate" : "the table has no rule yet"));
  }
  return *lr;
}

}  // namespace

Table::Table(std::int64_t dim, const TableOptions& options)
    : store_(std::make_unique<Store>(dim, options)) {
  if (options.rule) check_nesterov(*options.rule);
}
Table::Table(std::unique_ptr<Store> store) : store_(std::move(store)) {}
Table::Table(Table&&) noexcept = default;
Table& Table::operator=(Table&&) noexcept = default;
Table::~Table() = default;

// These two make no pass, whose allocations would take longer than finding a few keys.
void Table::pull(Keys keys, std::span<float> rows) {
  const cpu::DefaultFloatMode mode;
  check_size({"Table.pull", nullptr}, "rows", rows.size(), keys, dim());
  Batch batch(keys, dim());
  const auto lock = store_->lock_to_write();
  if (keys.empty()) return;
  Evictor evictor = store_->plan_pull(batch);
  store_->pull(batch, evictor);
  for_each_range(keys.size(), work_of(keys.size(), dim()), [&](std::size_t begin, std::size_t end) {
    copy_rows(*store_, batch.slots.get(), batch.places.get(), begin, end, rows.data());
  });
}

void Table::lookup(Keys keys, std::span<float> rows) const {
  const cpu::DefaultFloatMode mode;
  check_size({"Table.lookup", nullptr}, "rows", rows.size(), keys, dim());
  const auto lock = store_->lock_to_read();
  for_each_range(keys.size(), work_of(keys.size(), dim()), [&](std::size_t begin, std::size_t end) {
    Slot slots[4096];
    for (; begin < end; begin += std::size(slots)) {
      const auto count = static_cast<std::uint32_t>(std::min(std::size(slots), end - begin));
      store_->index.find_each(&keys[begin], 0, count,
                              [&](std::uint32_t i, Entry entry) { slots[i] = entry.slot(); });
      copy_rows(*store_, slots, nullptr, 0, count, &rows[begin * static_cast<std::size_t>(dim())]);
    }
  });
}

void Table::push(Keys keys, std::span<const float> grads, Duplicates duplicates) {
  const cpu::DefaultFloatMode mode;
  const Call call{"Table.push", nullptr};
  check_size(call, "grads", grads.size(), keys, dim());
  const detail::ForwardPass forward_pass = detail::pass_for(keys, dim());
  forward_pass->tables[0]->split_if_large();  // Otherwise the sums would split a copy.
  Gradients gradients({{forward_pass, grads}}, 0);
  if (!std::isfinite(gradients.sum_squares(false))) {
    check_finite(call, "grads", grads, keys);
    if (duplicates != Duplicates::sequential)
      call.refuse({"grads"}, "of one key overflow when summed");
  }

  Table* const self = this;
  Stores stores({&self, 1}, *forward_pass);
  stores.writing([&] {
    check_can_update(call.operation, *store_);
    gradients.apply(stores, duplicates, 1);
  });
}

void Table::assign(Keys keys, std::span<const float> rows) {
  check_assignment(keys, rows, dim());
  Batch batch(keys, dim());
  const auto lock = store_->lock_to_write();
  Evictor evictor = store_->plan_assign(batch);
  store_->assign(batch, rows.data(), evictor);
}

void Table::configure(const TableChanges& changes) {
  const auto lock = store_->lock_to_write();
  Evictor evictor = store_->plan_configure(changes);
  store_->configure(changes, evictor);
}

void Table::reset_state(const std::optional<Rule>& rule) {
  detail::prepare_reset(*this, rule).apply();
}

std::int64_t Table::erase(Keys keys) {
  const auto lock = store_->lock_to_write();
  return erase_keys(*store_, keys);
}

std::int64_t Table::evict(std::int64_t unseen) {
  if (unseen < 0)
    Call{"Table.evict", nullptr}.refuse({"unseen"}, "must not be negative, got ", unseen);
  const auto lock = store_->lock_to_write();
  return evict_unseen(*store_,
                      static_cast<std::uint32_t>(std::min<std::int64_t>(unseen, UINT32_MAX)));
}

double Table::lr() const {
  const auto lock = store_->lock_to_read();
  return lr_in(*store_, "Table.lr");
}

void Table::set_lr(double lr) {
  check_lr(lr);
  const auto lock = store_->lock_to_write();
  lr_in(*store_, "Table.lr") = lr;
}

void Table::set_row_lr(Keys keys, std::span<const float> factors) {
  const Call call{"Table.set_row_lr", nullptr};
  check_size(call, "factors", factors.size(), keys, 1);
  const auto lock = store_->lock_to_write();
  if (store_->options.rule) lr_in(*store_, call.operation);
  for (std::size_t i = 0; i < keys.size(); ++i) {
    base::check_range(call, {"factors", i}, factors[i], base::Range::non_negative);
    if (!store_->index.find(keys[i]).has_row()) call.refuse({"keys", i}, "has no row: ", keys[i]);
  }
  store_->add_factors();
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const Entry entry = store_->index.find(keys[i]);
    entry.flags() |= kChanged;
    store_->rows.write(store_->rows.columns().back(), entry.slot(), &factors[i]);
  }
}

std::int64_t Table::dim() const { return store_->dim; }

TableOptions Table::options() const {
  const auto lock = store_->lock_to_read();
  return store_->options;
}

TableStats Table::stats() const {
  const Store& store = *store_;
  const auto lock = store.lock_to_read();
  const std::uint64_t bytes = sizeof store + store.index.bytes() + store.rows.bytes() +
                              store.changes.erased.capacity() * sizeof(std::uint64_t);
  return {store.rows.size(), store.pending, store.dropped_gradients, store.evicted,
          static_cast<std::int64_t>(bytes)};
}

std::vector<std::uint64_t> Table::keys() const {
  const auto lock = store_->lock_to_read();
  std::vector<std::uint64_t> keys;
  keys.reserve(static_cast<std::size_t>(store_->rows.size()));
  store_->index.for_each([&](Entry entry) {
    if (entry.has_row()) keys.push_back(entry.key());
  });
  return keys;
}

void detail::check_first_rule(const Rule& rule) {
  table::check_row_rule({"Table", nullptr}, rule);
  check_nesterov(rule);
  detail::list_settings(rule, [](std::string_view name, double value) {
    if (name == "lr") check_lr(value);
  });
}

detail::PreparedChange detail::prepare_assign(Table& table, Table::Keys keys,
                                              std::span<const float> rows) {
  Store& store = Store::of(table);
  check_assignment(keys, rows, store.dim);
  const auto batch = std::make_shared<Batch>(keys, store.dim);
  const auto lock = store.lock_to_write();
  const auto evictor = std::make_shared<Evictor>(store.plan_assign(*batch));
  return {[&store, batch, rows, evictor] {
    const auto later_lock = store.lock_to_write();
    store.assign(*batch, rows.data(), *evictor);
  }};
}

detail::PreparedChange detail::prepare_configure(Table& table, const TableChanges& changes) {
  Store& store = Store::of(table);
  const auto lock = store.lock_to_write();
  const auto evictor = std::make_shared<Evictor>(store.plan_configure(changes));
  return {[&store, changes, evictor] {
    const auto later_lock = store.lock_to_write();
    store.configure(changes, *evictor);
  }};
}

detail::PreparedChange detail::prepare_reset(Table& table, const std::optional<Rule>& rule) {
  if (rule) check_first_rule(*rule);
  Store& store = Store::of(table);
  const auto lock = store.lock_to_read();
  const auto layout = std::make_shared<RowStore::Layout>(store.plan_reset(rule));
  return {[&store, rule, layout] {
    const auto later_lock = store.lock_to_write();
    store.reset_state(rule, std::move(*layout));
  }};
}

}  // namespace stepwell
