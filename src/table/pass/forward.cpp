// Finding a pass's rows and pooling them into bags, and the gradients of the bags' weights.
#include "table/pass/forward.h"

#include <algorithm>

#include "cpu/isa.h"

namespace stepwell::table {
namespace {

/// Pools the bags [begin, end) of a segment.
void pool_bags(const cpu::PlaneView& weights, const TablePass& pass, const Segment& segment,
               std::int64_t begin, std::int64_t end, float* out) {
  const Slot* const slots = pass.slots.get() + (pass.places ? 0 : segment.first_position);
  const std::uint32_t* const places =
      pass.places ? pass.places.get() + segment.first_position : nullptr;
  const std::uint32_t* const starts = segment.starts.get();
  const cpu::RowKernels& loops = cpu::row_kernels();
  loops.pool({weights, pass.dim, slots, places, segment.scales.get(), starts, begin, end,
              out + segment.offset, segment.stride});
  if (!segment.rows) return;
  loops.pool({weights, pass.dim, slots, places, nullptr, nullptr, starts ? starts[begin] : begin,
              starts ? starts[end] : end, segment.rows.get(), pass.dim});
}

/// In a fixed order, with partial sums that the compiler can keep in a vector.
float dot(const float* a, const float* b, std::int64_t size) {
  constexpr std::int64_t kSums = 8;
  float sums[kSums] = {}, total = 0;
  std::int64_t at = 0;
  for (; at + kSums <= size; at += kSums) {
    for (std::int64_t i = 0; i < kSums; ++i) sums[i] += a[at + i] * b[at + i];
  }
  for (; at < size; ++at) total += a[at] * b[at];
  for (const float sum : sums) total += sum;
  return total;
}

void write_weight_gradients(const Segment& segment, std::int64_t dim, const float* grad,
                            float* out) {
  std::fill_n(out, segment.weight_count, 0.0f);
  for (std::uint32_t i = 0; i < segment.size; ++i) {
    const float* const of_bag =
        grad + segment.offset + (segment.bags ? segment.bags[i] : i) * segment.stride;
    out[segment.origins ? segment.origins[i] : i] =
        segment.shares[i] * dot(segment.rows.get() + i * dim, of_bag, dim);
  }
}

}  // namespace

void pool_rows(const cpu::PlaneView& weights, const TablePass& pass, float* out) {
  for (const Segment& segment : pass.segments) {
    const std::int64_t work =
        pass.is_large ? work_of(segment.size + segment.bag_count, pass.dim) : 0;
    for_each_range(segment.bag_count, work, [&](std::size_t begin, std::size_t end) {
      pool_bags(weights, pass, segment, static_cast<std::int64_t>(begin),
                static_cast<std::int64_t>(end), out);
    });
  }
}

void look_up(const Store& store, TablePass& pass) {
  const std::int64_t work = pass.is_large ? work_of(pass.size, 0) : 0;
  for_each_range(pass.size, work, [&](std::size_t begin, std::size_t end) {
    store.look_up(pass, {static_cast<std::uint32_t>(begin), static_cast<std::uint32_t>(end)});
  });
}

Pulls plan_pulls(const Stores& stores, const Pass& pass) {
  Pulls evictors(stores.size());
  for (std::size_t t = 0; t < stores.size(); ++t) {
    if (pass.tables[t]->is_frozen() || pass.tables[t]->size == 0) continue;
    pass.tables[t]->split_if_large();
    try {
      evictors[t].emplace(stores[t].plan_pull(*pass.tables[t]));
    } catch (const InvalidArgument& error) {
      if (pass.tables[t]->name.empty()) throw;
      throw InvalidArgument(base::join(error.what(), ", in table ", pass.tables[t]->name));
    }
    if (!stores[t].options.max_rows) continue;
    const std::uint64_t* const keys = pass.tables[t]->keys.get();
    pass.tables[t]->hold = stores[t].holds->add({keys, keys + pass.tables[t]->size});
  }
  return evictors;
}

}  // namespace stepwell::table

namespace stepwell::detail {

void embed(Tables tables, const ForwardPass& forward_pass, bool counts, std::span<float> out) {
  using namespace table;
  const Pass& pass = *forward_pass;
  pass.check_size(counts ? "Table.pull" : "Table.lookup", "rows", out.size());
  Stores stores(tables, pass);
  Pulls pulls;
  const auto read = [&] {
    if (counts) pulls = plan_pulls(stores, pass);
    for_each_table(pass, [&](std::size_t t) {
      TablePass& table = *pass.tables[t];
      std::optional<Evictor>* const pull = counts ? &pulls[t] : nullptr;
      pull && *pull ? stores[t].pull(table, **pull) : look_up(stores[t], table);
      pool_rows(stores[t].rows.weights(), table, out.data());
    });
  };
  counts ? stores.writing(read) : stores.reading(read);
}

void weight_gradients(const PassGradient& gradient, std::span<const std::size_t> features,
                      std::span<float> out) {
  using namespace table;
  const base::Call call{"weight_gradients", nullptr};
  const Pass& pass = *gradient.forward_pass;
  pass.check_size(call.operation, "grad", gradient.grad.size());
  struct Job {
    const Segment* segment;
    std::int64_t dim;
    std::size_t first;  // In `out`.
  };
  std::vector<Job> jobs;
  std::size_t size = 0;
  std::int64_t work = 0;
  for (const std::size_t feature : features) {
    Job job{nullptr, 0, size};
    for (const auto& own : pass.tables) {
      const auto found = std::ranges::find(own->segments, feature, &Segment::feature);
      if (found != own->segments.end() && found->rows) job = {&*found, own->dim, size};
    }
    if (!job.segment) call.refuse({"features", feature}, "had no needs_weight_gradients");
    jobs.push_back(job);
    size += job.segment->weight_count;
    work += work_of(job.segment->size, job.dim);
  }
  if (out.size() != size) call.refuse({"out"}, "must have ", size, " numbers, got ", out.size());
  cpu::parallel_in_stretches(cpu::threads_for(work, 0), jobs.size(), [&](std::size_t j) {
    write_weight_gradients(*jobs[j].segment, jobs[j].dim, gradient.grad.data(),
                           out.data() + jobs[j].first);
  });
}

}  // namespace stepwell::detail
