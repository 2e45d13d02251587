// Making passes, and questions about them.
#include "table/pass/pass.h"

#include <algorithm>

#include "table/index/key_groups.h"

namespace stepwell::table {

detail::ForwardPass make_pass(std::span<const detail::Layout::TableShape> shapes,
                              std::span<const std::size_t> keys, std::size_t output_size,
                              const std::function<void(std::size_t, TablePass&)>& fill) {
  std::int64_t all_work = 0;
  for (std::size_t t = 0; t < shapes.size(); ++t) {
    Batch::check_size(keys[t]);
    all_work += work_of(keys[t], shapes[t].dim);
  }
  const auto share = [&](std::size_t t) { return plan_share(keys[t], shapes[t].dim, all_work); };

  auto pass = std::make_shared<Pass>();
  pass->tables.resize(shapes.size());
  pass->output_size = output_size;
  for_each_table(shapes.size(), share, 0, [&](std::size_t t) {
    TablePass& table = *(pass->tables[t] = std::make_shared<TablePass>(keys[t], shapes[t]));
    table.is_large = share(t).is_large;
    fill(t, table);
  });
  return pass;
}

}  // namespace stepwell::table

namespace stepwell::detail {

/// Every key is taken to have a row. The pass has no generation, so an update looks each one up.
ForwardPass pass_for(std::span<const Table::Keys> keys,
                     std::span<const Layout::TableShape> shapes) {
  using namespace table;
  if (keys.size() != shapes.size()) throw InvalidArgument("needs keys for each table");
  std::vector<std::size_t> sizes, offsets{0};
  for (std::size_t t = 0; t < keys.size(); ++t) {
    sizes.push_back(keys[t].size());
    offsets.push_back(offsets.back() + sizes[t] * static_cast<std::size_t>(shapes[t].dim));
  }
  return make_pass(shapes, sizes, offsets.back(), [&](std::size_t t, TablePass& table) {
    table.segments.push_back(segment_of_rows(0, sizes[t], offsets[t], table.dim));
    std::ranges::copy(keys[t], table.keys.get());
    std::fill_n(table.slots.get(), table.size, kFirstRow);
  });
}

ForwardPass pass_for(Table::Keys keys, std::int64_t dim) {
  const Layout::TableShape shape{dim, ""};
  return pass_for({&keys, 1}, {&shape, 1});
}

ForwardPass pass_like(const ForwardPass& like, std::span<const Table::Keys> keys,
                      std::span<const std::int64_t> dropped) {
  std::vector<Layout::TableShape> shapes(like->tables.size());
  std::ranges::transform(like->tables, shapes.begin(), &table::TablePass::shape);
  ForwardPass forward_pass = pass_for(keys, shapes);
  if (dropped.size() != keys.size()) throw InvalidArgument("needs a count for each table");
  for (std::size_t t = 0; t < keys.size(); ++t) forward_pass->tables[t]->dropped = dropped[t];
  return forward_pass;
}

void hold_rows_of(const ForwardPass& forward_pass, std::span<const ForwardPass> others) {
  for (std::size_t t = 0; t < forward_pass->tables.size(); ++t) {
    std::shared_ptr<const table::Hold>& own = forward_pass->tables[t]->hold;
    std::vector<std::uint64_t> keys;
    for (const ForwardPass& other : others) {
      const auto& hold = other->tables.at(t)->hold;
      if (!hold) continue;
      own = hold;
      if (others.size() > 1) keys.insert(keys.end(), hold->keys.begin(), hold->keys.end());
    }
    if (keys.empty()) continue;
    std::ranges::sort(keys);
    keys.erase(std::ranges::unique(keys).begin(), keys.end());
    own = own->table->add(std::move(keys));
  }
}

ForwardPass select_tables(const ForwardPass& forward_pass, std::span<const std::size_t> tables) {
  auto pass = std::make_shared<table::Pass>();
  for (const std::size_t t : tables) pass->tables.push_back(forward_pass->tables.at(t));
  pass->output_size = forward_pass->output_size;
  return pass;
}

bool is_same_pass(const ForwardPass& a, const ForwardPass& b) { return a->tables == b->tables; }

std::vector<std::uint64_t> keys_with_rows(const ForwardPass& forward_pass) {
  std::vector<std::uint64_t> keys;
  for (const auto& own : forward_pass->tables) {
    table::for_each_group(table::group_tasks(*own, true), [&](const auto& groups, std::uint32_t g) {
      keys.push_back(groups.keys()[g]);
    });
  }
  return keys;
}

bool has_keys_without_rows(const ForwardPass& forward_pass) {
  return std::ranges::any_of(
      forward_pass->tables, [](const auto& own) { return !own->is_frozen() && own->lacks_rows(); });
}

}  // namespace stepwell::detail
