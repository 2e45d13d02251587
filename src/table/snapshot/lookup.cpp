// A snapshot's lookups. Keys go through in bursts: one loop finds their rows, and the next unpacks
// those.
#include <algorithm>
#include <numeric>

#include "cpu/isa.h"
#include "stepwell/internal/snapshot.h"
#include "table/index/key_groups.h"
#include "table/pass/forward.h"
#include "table/snapshot/export.h"

namespace stepwell {
namespace {

using namespace table;

constexpr std::size_t kBurstKeys = Export::kBurstKeys;

/// Writes the keys' rows to `out`, on the calling thread.
void read_rows(const Export& source, Table::Keys keys, float* out) {
  const cpu::PackedLoops loops = cpu::packed_loops(source.manifest.dtype);
  const std::int64_t dim = source.manifest.dim;
  const std::byte* rows[kBurstKeys];
  while (!keys.empty()) {
    const Table::Keys burst = keys.first(std::min(kBurstKeys, keys.size()));
    source.locate(burst, rows);
    loops.unpack(rows, std::ssize(burst), dim, out);
    keys = keys.subspan(burst.size());
    out += std::ssize(burst) * dim;
  }
}

/// Calls work(begin, end) for ranges that cover `keys`, on as many threads as are worth waking for
/// rows of `dim`.
void in_parallel(std::size_t keys, std::int64_t dim, const auto& work) {
  for_each_range(keys, static_cast<std::int64_t>(keys) * (dim + 48) / 4, work);
}

void check_room(const char* operation, std::size_t room, std::size_t needed) {
  if (room != needed) {
    base::Call{operation, nullptr}.refuse({"the output"}, "must have room for ", needed,
                                          " values, got ", room);
  }
}

/// Unpacks each distinct key's row once, and pools those rows with the loop that tables use.
void embed_table(const Export& source, TablePass& pass, float* out) {
  pass.split_if_large();
  const std::vector<KeyGroups> tasks = group_tasks(pass);
  const auto dim = static_cast<std::size_t>(pass.dim);
  std::vector<std::size_t> first_rows(1);  // By task.
  for (const KeyGroups& groups : tasks) first_rows.push_back(first_rows.back() + groups.size());
  const Scratch<float> rows = scratch<float>(first_rows.back() * dim);
  pass.for_each_task(pass.dim, 0, [&](std::size_t t, Task) {
    const KeyGroups& groups = tasks[t];
    read_rows(source, {groups.keys() + 1, groups.size()}, rows.get() + first_rows[t] * dim);
    std::iota(groups.slots() + 1, groups.slots() + groups.end(), FlatRows::slot_of(first_rows[t]));
    groups.spread_slots(pass);
  });
  pool_rows(FlatRows(rows.get(), pass.dim, pass.dim).view(), pass, out);
}

}  // namespace

void Snapshot::lookup(Keys keys, std::span<float> rows) const {
  const auto width = static_cast<std::size_t>(dim_);
  check_room("Snapshot.lookup", rows.size(), keys.size() * width);
  const auto source = Export::of(*this);
  in_parallel(keys.size(), dim_, [&](std::size_t begin, std::size_t end) {
    read_rows(*source, keys.subspan(begin, end - begin), rows.data() + begin * width);
  });
}

void Snapshot::contains(Keys keys, std::span<bool> out) const {
  check_room("Snapshot.contains", out.size(), keys.size());
  const auto source = Export::of(*this);
  in_parallel(keys.size(), 0, [&](std::size_t begin, std::size_t end) {
    const std::byte* rows[kBurstKeys];
    for (; begin < end; begin += kBurstKeys) {
      const Keys burst = keys.subspan(begin, std::min(kBurstKeys, end - begin));
      source->locate(burst, rows);
      for (std::size_t i = 0; i < burst.size(); ++i) {
        out[begin + i] = rows[i] != source->zeros.data();
      }
    }
  });
}

void detail::embed(std::span<const Snapshot* const> snapshots, const ForwardPass& forward_pass,
                   std::span<float> out) {
  const Pass& pass = *forward_pass;
  pass.check_size("Snapshot.lookup", "rows", out.size());
  const auto dim_of = [](const auto& own) { return own->dim; };
  if (!std::ranges::equal(snapshots, pass.tables, {}, &Snapshot::dim, dim_of)) {
    throw InvalidArgument("Snapshot.lookup: needs a snapshot with the dim of each table");
  }
  for_each_table(pass, [&](std::size_t t) {
    embed_table(*Export::of(*snapshots[t]), *pass.tables[t], out.data());
  });
}

}  // namespace stepwell
