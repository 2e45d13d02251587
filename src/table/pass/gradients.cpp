#include "table/pass/gradients.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <numeric>
#include <utility>

#include "base/checks.h"
#include "cpu/isa.h"
#include "cpu/job.h"
#include "rules/select.h"

namespace stepwell::table {
namespace {

/// Writes each sum of the window times `factor` to its slot in `out`. `slots` is by group.
void write_window(KeySums::Window window, std::int64_t dim, const Slot* slots,
                  const cpu::PlaneView& out, float factor) {
  for (std::uint32_t i = 0; i < window.count; ++i) {
    const float* const sum = window.sums + i * dim;
    std::transform(sum, sum + dim, out.at(slots[window.first + i]),
                   [factor](float x) { return x * factor; });
  }
}

/// The occurrences in a task whose group has no row.
std::int64_t count_without_row(const Batch& batch, const KeyGroups& groups) {
  std::int64_t count = 0;
  for (std::uint32_t place = groups.task().begin; place < groups.task().end; ++place) {
    count += groups.slots()[groups.group_at(place)] < kFirstRow ? batch.occurrences(place) : 0;
  }
  return count;
}

double norm_of(std::span<const float> values, int threads) {
  cpu::Job job{};
  job.streams.of[cpu::kGrad].main = reinterpret_cast<std::byte*>(const_cast<float*>(values.data()));
  job.formats[cpu::kGrad] = format::kId<format::F32>;
  job.size = std::ssize(values);
  cpu::WorkLine line;
  return cpu::sum_squares({&job, 1}, line, threads).root_over(1);
}

}  // namespace

bool has_float32_factors(const Rule& rule) {
  bool fits = true;
  rule::select_for_rows(rule, [&]<class R>(const auto& settings) {
    const auto first = R::coefficients(settings, 1);
    for (const double c : std::bit_cast<rule::Numbers<double, decltype(first)>>(first).at) {
      fits &= std::abs(c) <= FLT_MAX;
    }
  });
  return fits;
}

Rule scaled(Rule rule, double lr_scale) {
  if (double* const lr = rule::lr_of(rule)) *lr *= lr_scale;
  return rule;
}

void check_can_update(const char* operation, const Store& store, std::optional<std::size_t> number,
                      double lr_scale) {
  if (lr_scale == 0) return;
  const base::Call call{operation, nullptr};
  if (!store.options.rule) {
    const std::string name = number ? base::join("table ", *number) : "the table";
    call.refuse({name.c_str()}, "has no rule yet");
  }
  Rule rule = scaled(*store.options.rule, lr_scale);
  if (lr_scale != 1 && !rule::lr_of(rule)) call.refuse({"lr_scale"}, "needs a rule with an lr");
  if (!has_float32_factors(rule)) {
    call.refuse({"the rule's settings"}, "give factors that float32 cannot hold");
  }
}

Gradients::Gradients(std::vector<detail::PassGradient> sources, int threads)
    : threads_(cpu::threads_for(INT64_MAX, threads)), sources_(std::move(sources)) {
  const Pass& first = *sources_.at(0).forward_pass;
  for (const auto& [forward_pass, grad] : sources_) {
    if (grad.size() != forward_pass->output_size) {
      throw InvalidArgument(base::join("needs a gradient of ", forward_pass->output_size,
                                       " numbers, got ", grad.size()));
    }
    const auto dim = [](const auto& table) { return table->dim; };
    if (!std::ranges::equal(forward_pass->tables, first.tables, {}, dim, dim)) {
      throw InvalidArgument("has gradients from passes over different tables");
    }
  }

  // Several sources are split as one pass with all their keys would be, so the norm is summed in
  // the same order.
  tables_.resize(first.tables.size());
  std::int64_t work = 0;
  for (std::size_t t = 0; t < tables_.size(); ++t) {
    tables_[t] = KeySums(sources_, t);
    work += work_of(tables_[t].size(), tables_[t].dim());
  }
  const auto merging = [&](std::size_t t) {
    const Share share = plan_share(tables_[t].size(), tables_[t].dim(), work);
    return tables_[t].needs_merging(share.is_large) ? share : Share{0, false};
  };
  table::for_each_table(tables_.size(), merging, threads_, [&](std::size_t t) {
    const bool is_large = merging(t).is_large;
    if (tables_[t].needs_merging(is_large)) tables_[t].merge(is_large, threads_);
  });

  threads_ = cpu::threads_for(work, threads_);
  workspaces_.reserve(static_cast<std::size_t>(threads_));
  for (int thread = 0; thread < threads_; ++thread) workspaces_.emplace_back(tables_);
}

template <class Run>
void Gradients::for_each_table(Run run) {
  const auto share = [&](std::size_t t) { return tables_[t].share(); };
  table::for_each_table(tables_.size(), share, threads_, run);
}

template <class Run>
void Gradients::for_each_task(const KeySums& table, Run run) {
  table.batch().for_each_task(table.dim(), threads_, [&](std::size_t number, Task task) {
    KeySums::Workspace& workspace = workspaces_[cpu::worker_number()];
    workspace.groups.group_rows(table.batch(), task);
    run(number, workspace);
  });
}

bool Gradients::is_bounded() const {
  double bound = 0;
  for (const auto& [forward_pass, grad] : sources_) {
    double terms = 1;  // Bounds the sum of the scales of any one key.
    for (const auto& table : forward_pass->tables) {
      for (const Segment& segment : table->segments) terms += segment.largest_scale * segment.size;
    }
    bound += norm_of(grad, threads_) * terms;
  }
  return bound < 1e38;
}

double Gradients::sum_squares(bool exact) {
  if (!exact && is_bounded()) return 0;
  const cpu::RowKernels& loops = cpu::row_kernels();
  squares_.resize(tables_.size());
  for_each_table([&](std::size_t t) {
    const KeySums& table = tables_[t];
    double by_task[kPartitions];
    for_each_task(table, [&](std::size_t number, const KeySums::Workspace& workspace) {
      double squares = 0;
      table.for_each_window(workspace, [&](KeySums::Window window) {
        squares += loops.sum_squares(window.sums, window.count * table.dim());
      });
      by_task[number] = squares;
    });
    squares_[t] = std::accumulate(by_task, by_task + table.batch().task_count, 0.0);
  });
  return std::accumulate(squares_.begin(), squares_.end(), 0.0);
}

std::string Gradients::first_nonfinite() const {
  for (std::size_t t = 0; t < squares_.size(); ++t) {
    if (!std::isfinite(squares_[t])) return sources_[0].forward_pass->tables[t]->name;
  }
  return {};
}

void Gradients::apply(const Stores& stores, Duplicates duplicates, double grad_factor) {
  for_each_table([&](std::size_t t) {
    const TablePass& pass = *sources_[0].forward_pass->tables[t];
    if (pass.is_frozen()) return;
    const Rule& rule = *stores[t].options.rule;  // NOLINT(bugprone-unchecked-optional-access)
    apply(tables_[t], stores[t], scaled(rule, pass.lr_scale), duplicates, grad_factor);
  });
}

void Gradients::apply(const KeySums& table, Store& store, const Rule& rule, Duplicates duplicates,
                      double grad_factor) {
  if (store.options.max_rows) store.holds->clear();
  const Batch& batch = table.batch();
  const cpu::RowPlanes planes = store.rows.planes();
  const auto loop = cpu::row_kernels().update[rule.index()];
  const void* settings = std::visit([](const auto& own) -> const void* { return &own; }, rule);
  if (store.options.dtype == DType::bfloat16) ++store.updates;
  if (table.size() == 0) return void(store.dropped_gradients += table.dropped());
  const std::uint64_t seed = format::mix(format::mix(store.options.seed + 3) + store.updates);
  const auto update = [&](const Slot* slots, const std::uint64_t* keys, const float* grads,
                          const std::uint32_t* divisors, std::int64_t rows) {
    loop({planes, slots, grads, divisors, rows, settings, grad_factor, keys, seed});
  };

  const bool is_stale = batch.generation != store.generation;
  std::atomic<std::int64_t> dropped = table.dropped();
  for_each_task(table, [&](std::size_t, KeySums::Workspace& workspace) {
    KeyGroups& groups = workspace.groups;
    Slot* const slots = groups.slots();
    bool lacks_rows = groups.has_left_out();
    if (is_stale) {
      store.index.find_each(groups.keys(), 1, groups.end(), [&](std::uint32_t group, Entry entry) {
        slots[group] = entry.slot();
        entry.has_row() ? void(entry.flags() |= kChanged) : void(lacks_rows = true);
      });
    }
    if (lacks_rows) dropped += count_without_row(batch, groups);

    if (duplicates == Duplicates::sequential) {
      return table.for_each_window_of_places(workspace, [&](KeySums::Window window) {
        constexpr std::uint32_t kRun = 256;
        Slot by_place[kRun];
        std::uint64_t keys[kRun];  // Varied by place, so that a key's updates are rounded apart.
        for (std::uint32_t done = 0; done < window.count; done += kRun) {
          const std::uint32_t first = window.first + done;
          const std::uint32_t rows = std::min(kRun, window.count - done);
          for (std::uint32_t i = 0; i < rows; ++i) {
            by_place[i] = slots[groups.group_at(first + i)];
            keys[i] = batch.keys[first + i] ^ format::mix(first + i);
          }
          update(by_place, keys, window.sums + done * store.dim, nullptr, rows);
        }
      });
    }
    const bool takes_mean = duplicates == Duplicates::mean;
    if (takes_mean) groups.count_occurrences(batch);
    table.for_each_window(workspace, [&](KeySums::Window window) {
      update(slots + window.first, groups.keys() + window.first, window.sums,
             takes_mean ? groups.occurrences() + window.first : nullptr, window.count);
    });
  });
  store.dropped_gradients += dropped;
}

detail::RowsByShard Gradients::pack(std::size_t t, std::int64_t shards, float factor) {
  const KeySums& table = tables_.at(t);
  const Batch& batch = table.batch();
  const std::vector<KeyGroups> tasks = group_tasks(batch, true);
  detail::RowsByShard packed{.dim = table.dim(), .dropped = table.dropped()};
  std::size_t rows = 0;
  for (const KeyGroups& groups : tasks) {
    rows += groups.size();
    if (groups.has_left_out()) packed.dropped += count_without_row(batch, groups);
  }

  // Each group's slot becomes the place of its sum in the message.
  packed.keys.resize(rows);
  using Item = std::pair<Slot*, std::uint64_t>;
  const auto for_each_key = [&](auto visit) {
    for_each_group(tasks, [&](const KeyGroups& groups, std::uint32_t group) {
      visit(Item{groups.slots() + group, groups.keys()[group]}, groups.keys()[group]);
    });
  };
  packed.sizes = sort_by_shard(shards, for_each_key, [&](Item item, std::size_t place) {
    *item.first = FlatRows::slot_of(place);
    packed.keys[place] = item.second;
  });
  packed.grads = scratch<float>(rows * static_cast<std::size_t>(table.dim()));
  const FlatRows out(packed.grads.get(), table.dim(), table.dim());
  for_each_task(table, [&](std::size_t number, const KeySums::Workspace& workspace) {
    table.for_each_window(workspace, [&](KeySums::Window window) {
      write_window(window, table.dim(), tasks[number].slots(), out.view(), factor);
    });
  });
  return packed;
}

void Gradients::write_sums(const cpu::PlaneView& out, float factor) {
  for_each_table([&](std::size_t t) {
    for_each_task(tables_[t], [&](std::size_t, const KeySums::Workspace& workspace) {
      tables_[t].for_each_window(workspace, [&](KeySums::Window window) {
        write_window(window, tables_[t].dim(), workspace.groups.slots(), out, factor);
      });
    });
  });
}

}  // namespace stepwell::table
