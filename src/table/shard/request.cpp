// The asking side of a sharded pass: keys to the shards, rows back, and gradients to the shards.
#include <algorithm>
#include <numeric>

#include "table/pass/forward.h"
#include "table/pass/gradients.h"
#include "table/shard/messages.h"

namespace stepwell::detail {

using namespace table;

Split split_keys(Table::Keys keys, std::int64_t shards) {
  Split split{std::vector<std::int64_t>(keys.size()), {}};
  const auto for_each_key = [&](auto visit) {
    for (std::size_t i = 0; i < keys.size(); ++i) visit(i, keys[i]);
  };
  split.sizes = sort_by_shard(shards, for_each_key, [&](std::size_t i, std::size_t place) {
    split.positions[place] = static_cast<std::int64_t>(i);
  });
  return split;
}

/// Each key's slot becomes the place of its row in the answers.
Request::Request(ForwardPass forward_pass, std::int64_t shard_count)
    : forward_pass_(std::move(forward_pass)) {
  check_shard({0, shard_count});
  const Pass& pass = *forward_pass_;
  const std::size_t tables = pass.tables.size(), shards = static_cast<std::size_t>(shard_count);
  for (const auto& table : pass.tables) {
    unit_ = std::gcd(unit_, table->dim);
    widest_ = std::max(widest_, table->dim);
  }

  // For each table and shard: its number of keys, and where the next one and its row go.
  struct Cursor {
    std::size_t keys = 0, word = 0, unit = 0;
  };
  std::vector<std::vector<Cursor>> cursors(tables);
  std::vector<std::vector<KeyGroups>> distinct(tables);
  for_each_table(pass, [&](std::size_t t) {
    TablePass& table = *pass.tables[t];
    table.split_if_large();
    distinct[t] = group_tasks(table);
    table.for_each_task(0, 0,
                        [&](std::size_t i, Task) { distinct[t][i].count_occurrences(table); });
    cursors[t].resize(shards);
    for_each_group(distinct[t], [&](const KeyGroups& groups, std::uint32_t group) {
      const std::size_t shard = shard_of(groups.keys()[group], shard_count);
      groups.slots()[group] = static_cast<Slot>(shard);
      ++cursors[t][shard].keys;
    });
  });
  std::size_t words = 0, units = 0;
  for (std::size_t shard = 0; shard < shards; ++shard) {
    std::size_t keys = 0;
    const std::size_t first_word = std::exchange(words, words + tables), first_unit = units++;
    for (std::size_t t = 0; t < tables; ++t) {
      Cursor& cursor = cursors[t][shard];
      cursor.word = std::exchange(words, words + cursor.keys * kWordsPerKey);
      cursor.unit = std::exchange(
          units, units + cursor.keys * static_cast<std::size_t>(pass.tables[t]->dim / unit_));
      keys += cursor.keys;
    }
    sizes_.keys.push_back(static_cast<std::int64_t>(keys));
    sizes_.words.push_back(static_cast<std::int64_t>(words - first_word));
    sizes_.floats.push_back(static_cast<std::int64_t>(units - first_unit) * unit_);
  }
  if (units > FlatRows::kMaxUnits) {
    throw InvalidArgument(base::join("a pass over sharded tables can fetch ", FlatRows::kMaxUnits,
                                     " pieces of ", unit_, " floats, but this one needs ", units));
  }

  words_.resize(words);
  for (std::size_t shard = 0; shard < shards; ++shard) {
    std::uint32_t* const counts = &words_[cursors[0][shard].word - tables];
    for (std::size_t t = 0; t < tables; ++t) {
      counts[t] = static_cast<std::uint32_t>(cursors[t][shard].keys);
    }
  }
  for_each_table(pass, [&](std::size_t t) {
    TablePass& table = *pass.tables[t];
    const auto units_per_row = static_cast<std::size_t>(table.dim / unit_);
    for_each_group(distinct[t], [&](const KeyGroups& groups, std::uint32_t group) {
      Slot& slot = groups.slots()[group];
      Cursor& cursor = cursors[t][slot];
      slot = FlatRows::slot_of(std::exchange(cursor.unit, cursor.unit + units_per_row));
      words_[cursor.word++] = static_cast<std::uint32_t>(groups.keys()[group]);
      words_[cursor.word++] = static_cast<std::uint32_t>(groups.keys()[group] >> 32);
      words_[cursor.word++] = groups.occurrences()[group];
    });
    table.for_each_task(0, 0, [&](std::size_t i, Task) { distinct[t][i].spread_slots(table); });
  });
}

void Request::check_size(const char* array, std::size_t floats) const {
  const std::int64_t needed = std::reduce(sizes_.floats.begin(), sizes_.floats.end());
  if (std::cmp_not_equal(floats, needed)) {
    base::Call{"Request", nullptr}.refuse({array}, "must have ", needed, " numbers, got ", floats);
  }
}

void Request::finish(std::span<const float> rows, std::span<float> out) {
  if (is_finished_) throw InvalidArgument("Request: it is already finished");
  check_size("rows", rows.size());
  forward_pass_->check_size("Request", "out", out.size());
  const FlatRows flat(const_cast<float*>(rows.data()), unit_, widest_);
  for_each_table(*forward_pass_, [&](std::size_t t) {
    TablePass& table = *forward_pass_->tables[t];
    table.for_each_task(0, 0, [&](std::size_t, Task task) {
      for (Slot& slot : std::span(table.slots.get() + task.begin, task.size())) {
        if (is_marked_as_missing(flat.view().at(slot))) slot = kPending;
      }
    });
    pool_rows(flat.view(), table, out.data());
  });
  is_finished_ = true;
}

bool Request::write_gradients(std::span<const float> grad, double factor,
                              std::span<float> out) const {
  check_size("out", out.size());
  if (has_keys_without_rows(forward_pass_) ||
      std::ranges::any_of(forward_pass_->tables, &TablePass::is_frozen)) {
    std::ranges::fill(out, 0.0f);
  }
  float* status = out.data();
  for (const std::int64_t floats : sizes_.floats)
    std::fill_n(std::exchange(status, status + floats), unit_, 0.0f);
  Gradients gradients({{forward_pass_, grad}}, 0);
  gradients.write_sums(FlatRows(out.data(), unit_, widest_).view(), static_cast<float>(factor));
  return gradients.is_bounded();
}

std::vector<RowsByShard> pack_gradients(std::vector<PassGradient> gradients, std::int64_t shards,
                                        double factor) {
  const std::size_t tables = gradients.at(0).forward_pass->tables.size();
  Gradients sums(std::move(gradients), 0);
  std::vector<RowsByShard> packed;
  packed.reserve(tables);
  for (std::size_t t = 0; t < tables; ++t) {
    packed.push_back(sums.pack(t, shards, static_cast<float>(factor)));
  }
  return packed;
}

}  // namespace stepwell::detail
