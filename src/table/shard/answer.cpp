// The shard's side of a sharded pass: reading requests, and answering them with rows.
#include <algorithm>
#include <numeric>

#include "table/pass/forward.h"
#include "table/shard/messages.h"

namespace stepwell::detail {
namespace {

using namespace table;

std::int64_t status_floats(const Pass& pass) {
  std::int64_t unit = 0;
  for (const auto& table : pass.tables) unit = std::gcd(unit, table->dim);
  return unit;
}

/// Zeros the status of each answer, which ends where its first table's rows start.
void clear_statuses(const Pass& pass, float* rows) {
  const std::int64_t size = status_floats(pass);
  for (const Segment& segment : pass.tables[0]->segments) {
    std::fill_n(rows + segment.offset - size, size, 0.0f);
  }
}

/// Calls visit(place, row) for each row of the answers whose key has a slot below kFirstRow.
void for_each_empty_row(const TablePass& table, float* rows, auto visit) {
  if (!table.lacks_rows()) return;
  for (const Segment& segment : table.segments) {
    const std::int64_t work = table.is_large ? work_of(segment.size, table.dim) : 0;
    for_each_range(segment.size, work, [&](std::size_t begin, std::size_t end) {
      for (auto i = static_cast<std::uint32_t>(begin); i < end; ++i) {
        const std::uint32_t place = table.place_of(segment.first_position + i);
        if (table.slots[place] < kFirstRow)
          visit(place, rows + segment.offset + i * segment.stride);
      }
    });
  }
}

}  // namespace

ForwardPass read_requests(std::span<const std::uint32_t> words, std::span<const std::int64_t> dims,
                          const ForwardPass& named_as) {
  const std::size_t tables = dims.size();
  if (tables == 0) throw InvalidArgument("a request needs a table");
  std::vector<Layout::TableShape> shapes;
  std::int64_t unit = 0;
  for (const std::int64_t dim : dims) {
    shapes.push_back(named_as ? named_as->tables.at(shapes.size())->shape() : Layout::TableShape{});
    shapes.back().dim = dim;
    unit = std::gcd(unit, dim);
  }

  // Each request gives each table one segment.
  std::vector<std::vector<Segment>> segments(tables);
  std::vector<std::vector<const std::uint32_t*>> records(tables);
  std::vector<std::size_t> sizes(tables);
  std::size_t floats = 0;
  const auto take = [&](std::size_t count) {
    if (count > words.size()) throw InvalidArgument("a request to a shard is cut short");
    return std::exchange(words, words.subspan(count)).data();
  };
  while (!words.empty()) {
    const std::uint32_t* const counts = take(tables);
    floats += static_cast<std::size_t>(unit);
    for (std::size_t t = 0; t < tables; ++t) {
      records[t].push_back(take(counts[t] * Request::kWordsPerKey));
      segments[t].push_back(segment_of_rows(sizes[t], counts[t], floats, dims[t]));
      sizes[t] += counts[t];
      floats += counts[t] * static_cast<std::size_t>(dims[t]);
    }
  }

  return make_pass(shapes, sizes, floats, [&](std::size_t t, TablePass& table) {
    table.segments = std::move(segments[t]);
    table.repeats = scratch<std::uint32_t>(sizes[t]);
    for (std::size_t request = 0, next = 0; request < table.segments.size(); ++request) {
      const std::uint32_t* record = records[t][request];
      for (const std::size_t end = next + table.segments[request].size; next < end; ++next) {
        table.keys[next] = record[0] | std::uint64_t{record[1]} << 32;
        table.repeats[next] = record[2];
        record += Request::kWordsPerKey;
      }
    }
  });
}

std::size_t output_size(const ForwardPass& forward_pass) { return forward_pass->output_size; }

void answer(Tables tables, const ForwardPass& requests, bool counts, std::span<float> rows) {
  embed(tables, requests, counts, rows);
  clear_statuses(*requests, rows.data());
  for_each_table(*requests, [&](std::size_t t) {
    for_each_empty_row(*requests->tables[t], rows.data(),
                       [](std::uint32_t, float* row) { mark_as_missing(row); });
  });
}

PreparedChange prepare_answer(Tables tables, const ForwardPass& requests, std::span<float> rows) {
  const Pass& pass = *requests;
  pass.check_size("Table.pull", "rows", rows.size());
  const auto stores = std::make_shared<Stores>(tables, pass);
  const auto evictors = std::make_shared<Pulls>();
  clear_statuses(pass, rows.data());
  stores->writing([&] {
    *evictors = plan_pulls(*stores, pass);
    for_each_table(pass, [&](std::size_t t) {
      const Store& store = (*stores)[t];
      TablePass& table = *pass.tables[t];
      const bool pulls = (*evictors)[t].has_value();
      pulls ? store.preview_pull(table) : look_up(store, table);
      pool_rows(store.rows.weights(), table, rows.data());
      // A new row depends on its key alone, so it can be sent before it exists.
      for_each_empty_row(table, rows.data(), [&](std::uint32_t place, float* row) {
        if (!pulls || table.slots[place] == kVacant) return mark_as_missing(row);
        store.rows.draw_weights(table.keys[place], row);
      });
    });
  });
  return {[stores, requests, evictors] {
    stores->writing([&] {
      for_each_table(*requests, [&](std::size_t t) {
        if (auto& evictor = (*evictors)[t]) (*stores)[t].pull(*requests->tables[t], *evictor);
      });
    });
  }};
}

void count_dropped(Table& table, std::int64_t occurrences) {
  Store& store = Store::of(table);
  const auto lock = store.lock_to_write();
  store.dropped_gradients += occurrences;
}

}  // namespace stepwell::detail
