// The arrays of a part, and moving them between a file and a store. docs/formats.md lists them.
#include "table/checkpoint/part.h"
#include "table/index/key_groups.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "cpu/strided.h"
#include "store/new_file.h"
#include "store/safetensors.h"
#include "table/checkpoint/checked_read.h"
#include "table/rows/eviction.h"

namespace stepwell::table {
namespace {

/// The arrays in the order of the file. The 64-bit ones come first, so that all are aligned.
enum Array : std::uint8_t {
  kErasedKeys,
  kKeys,
  kPendingKeys,
  kCounts,
  kPendingCounts,
  kAges,
  kPendingAges,
  kRoundsSeen,
  kPendingRoundsSeen,
  kFirstColumn,
};

std::vector<store::ArraySpec> arrays_of(const Part& part, const std::vector<Column>& columns) {
  std::vector<store::ArraySpec> arrays{{"erased_keys", "U64", 8, {part.erased}},
                                       {"keys", "U64", 8, {part.rows}},
                                       {"pending_keys", "U64", 8, {part.pending}}};
  for (const std::string name : {"counts", "ages", "rounds"}) {
    arrays.push_back({name, "U32", 4, {part.rows}});
    arrays.push_back({"pending_" + name, "U32", 4, {part.pending}});
  }
  for (const Column& column : columns) {
    const char* const dtype = column.dtype == DType::float32    ? "F32"
                              : column.dtype == DType::bfloat16 ? "BF16"
                                                                : "U32";
    arrays.push_back({column.name, dtype, column.bytes() / column.width, {part.rows}});
    if (column.is_vector) arrays.back().shape.push_back(column.width);
  }
  return arrays;
}

void decode_rows(const Column& column, io::Bytes stored, std::vector<float>& values) {
  const std::size_t rows = stored.size() / column.bytes();
  values.resize(rows * column.width);
  for (std::size_t row = 0; row < rows; ++row) {
    column.decode(&stored[row * column.bytes()], &values[row * column.width]);
  }
}

/// Drops the records of keys that belong to other shards.
void keep_own_keys(const Store& store, KeyRecords& records) {
  const auto filter = [&](auto& values, std::size_t width) {
    std::size_t kept = 0;
    for (std::size_t i = 0; i < records.keys.size(); ++i) {
      if (std::cmp_equal(shard_of(records.keys[i], store.shard.count), store.shard.index)) {
        std::memmove(&values[kept++ * width], &values[i * width], width * sizeof values[0]);
      }
    }
    values.resize(kept * width);
  };
  if (store.shard.count == 1) return;
  for (std::size_t c = 0; c < records.columns.size(); ++c) {
    filter(records.columns[c], store.rows.columns()[c].width);
  }
  for (auto* numbers : {&records.counts, &records.ages, &records.rounds}) filter(*numbers, 1);
  filter(records.keys, 1);
}

}  // namespace

void verify(const Part& part, const io::Source& source, ProgressMeter& meter) {
  if (source.size != part.bytes) {
    io::refuse(source.name, source.size < part.bytes ? "it is truncated" : "it is damaged",
               ": it has ", source.size, " bytes, and the manifest says ", part.bytes);
  }
  read_checked(source, 0, part.bytes, part.checksum, nullptr, meter);
}

std::optional<std::size_t> restore(Store& store, const KeyRecords& records, bool must_be_new) {
  Batch batch(records.keys, store.dim);
  const std::vector<KeyGroups> tasks = group_tasks(batch);
  std::mutex mutex;
  std::optional<std::size_t> repeated;
  const auto note_repeated = [&](std::uint32_t place) {
    const std::lock_guard lock(mutex);
    repeated = std::min<std::size_t>(repeated.value_or(SIZE_MAX), batch.position_of(place));
  };
  for (const KeyGroups& groups : tasks) {
    for (std::uint32_t place = groups.task().begin, next = 1; place < groups.task().end; ++place) {
      groups.group_at(place) == next ? void(++next) : note_repeated(place);
    }
  }

  const bool with_rows = !records.columns.empty();
  const auto touch = [&](std::uint32_t place, Entry entry, bool existed) {
    if (existed && (must_be_new || (!with_rows && entry.has_row()))) note_repeated(place);
    const std::size_t i = batch.position_of(place);
    entry.flags() |= kChanged;
    entry.count() = records.counts[i];
    entry.seen() = store.epoch - records.ages[i];
    if (!records.rounds.empty()) entry.set_round(records.rounds[i]);
  };
  const auto write_rows = [&](Task task) {
    for (std::uint32_t place = task.begin; place < task.end; ++place) {
      for (std::size_t c = 0; c < records.columns.size(); ++c) {
        const Column& column = store.rows.columns()[c];
        store.rows.write(column, batch.slots[place],
                         &records.columns[c][std::size_t{batch.position_of(place)} * column.width]);
      }
    }
  };
  store.reserve(batch, with_rows);
  store.upsert(batch, touch, [&](Entry) { return with_rows; }, [](Entry) {}, write_rows);
  return repeated;
}

Part write_part(const Store& store, bool changes_only, const std::function<void(io::Bytes)>& sink,
                const Progress& progress) {
  // The total is unknown until the keys have been counted. Until then, progress stays at 0.
  std::optional<ProgressMeter> meter(std::in_place, progress, 1);

  // Each array takes one scan of the index, so that the file is written in order. A scan may find
  // little to write, so it also reports by the number of keys that it has passed.
  constexpr std::uint64_t kKeysPerReport = 1 << 18;
  std::uint64_t scanned = 0;
  const auto scan = [&](bool rows, auto visit) {
    store.index.for_each([&](Entry entry) {
      if (entry.has_row() == rows && (!changes_only || (entry.flags() & kChanged))) visit(entry);
      if (++scanned % kKeysPerReport == 0) meter->advance(0);
    });
  };
  Part part{.epoch = store.epoch,
            .erased = changes_only ? store.changes.erased.size() : 0,
            .rounds = store.rounds,
            .shard = store.shard,
            .updates = store.updates};
  if (changes_only) {
    scan(true, [&](Entry) { ++part.rows; });
    scan(false, [&](Entry) { ++part.pending; });
  } else {
    part.rows = static_cast<std::uint64_t>(store.rows.size());
    part.pending = static_cast<std::uint64_t>(store.pending);
  }

  const std::vector<store::ArraySpec> arrays = arrays_of(part, store.rows.columns());
  std::uint64_t total = 0;
  for (const store::ArraySpec& array : arrays) total += array.rows() * array.row_bytes();
  meter.emplace(progress, total);
  store::Writer writer([&](io::Bytes bytes) {
    sink(bytes);
    meter->advance(bytes.size());
  });

  writer.write(store::safetensors_header(arrays, store::json::Form::canonical));
  writer.write(store.changes.erased.data(), part.erased * sizeof(std::uint64_t));
  const auto write_for_all_keys = [&](auto value_of) {
    for (const bool rows : {true, false}) {
      if ((rows ? part.rows : part.pending) == 0) continue;
      scan(rows, [&](Entry entry) {
        const auto value = value_of(entry);
        writer.write(&value, sizeof value);
      });
    }
  };
  write_for_all_keys([](Entry entry) { return entry.key(); });
  write_for_all_keys([](Entry entry) { return entry.count(); });
  write_for_all_keys([&](Entry entry) { return store.epoch - entry.seen(); });
  write_for_all_keys([](Entry entry) { return entry.round(); });
  for (const Column& column : store.rows.columns()) {
    // Each row is prefetched, and written only after the next kWaiting rows have been found.
    constexpr std::size_t kWaiting = 32;
    const std::byte* ring[kWaiting] = {};
    const auto bytes = static_cast<std::uint32_t>(column.bytes());
    std::size_t next = 0;
    const auto pass = [&](const std::byte* row) {
      if (row) cpu::prefetch_bytes(row, std::min<std::int64_t>(bytes, 256));
      if (const std::byte* due = std::exchange(ring[next++ % kWaiting], row))
        writer.write(due, bytes);
    };
    scan(true, [&](Entry entry) { pass(store.rows.at(column, entry.slot())); });
    for (std::size_t i = 0; i < kWaiting; ++i) pass(nullptr);
  }
  writer.flush();
  part.bytes = writer.size();
  part.checksum = writer.checksum();
  return part;
}

PartReader::PartReader(Store& store, const Manifest& manifest, const Progress& progress)
    : store_(store),
      parts_(manifest.parts),
      columns_(
          columns_of(store.dim, store.options.rule, manifest.has_factors, manifest.options.dtype)),
      rounds_(parts_, store.shard),
      meter_(progress, bytes_to_read()) {
  store.rounds = rounds_.counts();
}

bool PartReader::needs(const Part& part) const {
  return part.shard.count != store_.shard.count || part.shard.index == store_.shard.index;
}

/// Each part is read twice: for its checksum, and for its content.
std::uint64_t PartReader::bytes_to_read() const {
  std::uint64_t bytes = 0;
  for (const Part& part : parts_) bytes += needs(part) ? 2 * part.bytes : 0;
  return bytes;
}

void PartReader::read(std::size_t index, const io::Source& source) {
  Store& store = store_;
  const Part& part = parts_[index];
  const bool is_first = std::exchange(is_first_, false);
  verify(part, source, meter_);
  const std::vector<store::ArraySpec> arrays = arrays_of(part, columns_);
  const std::vector<std::uint64_t> starts = store::read_safetensors_header(source, arrays);

  // Calls read_chunk(read) for each chunk of keys. read(array, vector) fills the vector with that
  // chunk of the array.
  const auto in_chunks = [&](std::uint64_t rows, std::uint64_t row_bytes, auto read_chunk) {
    const std::uint64_t chunk =
        std::clamp<std::uint64_t>(4 * io::kBufferBytes / row_bytes, 1, 1 << 15);
    for (std::uint64_t first = 0; first < rows; first += chunk) {
      read_chunk([&](std::size_t array, auto& out) {
        const std::uint64_t bytes = std::min(chunk, rows - first) * arrays[array].row_bytes();
        out.resize(bytes / sizeof out[0]);
        source.read(starts[array] + first * arrays[array].row_bytes(),
                    std::as_writable_bytes(std::span(out)));
        meter_.advance(bytes);
      });
    }
  };

  store.epoch = part.epoch;
  if (store.options.dtype == DType::bfloat16) store.updates = std::max(store.updates, part.updates);
  KeyRecords records;
  std::vector<std::byte> halves;
  in_chunks(part.erased, sizeof(std::uint64_t), [&](auto read) {
    read(kErasedKeys, records.keys);
    erase_keys(store, records.keys);
  });
  for (const bool rows : {true, false}) {
    records.columns.resize(rows ? columns_.size() : 0);
    const std::uint64_t row_bytes = rows ? columns_.size() * columns_[0].width * sizeof(float) : 1;
    in_chunks(rows ? part.rows : part.pending, row_bytes, [&](auto read) {
      read(rows ? kKeys : kPendingKeys, records.keys);
      read(rows ? kCounts : kPendingCounts, records.counts);
      read(rows ? kAges : kPendingAges, records.ages);
      read(rows ? kRoundsSeen : kPendingRoundsSeen, records.rounds);
      for (std::size_t c = 0; c < records.columns.size(); ++c) {
        if (columns_[c].dtype == DType::bfloat16) {
          read(kFirstColumn + c, halves);
          decode_rows(columns_[c], halves, records.columns[c]);
        } else {
          read(kFirstColumn + c, records.columns[c]);
        }
      }
      if (part.shard != store.shard) keep_own_keys(store, records);
      rounds_.translate(index, rows, records.keys, records.rounds);
      if (const auto repeated = restore(store, records, is_first)) {
        io::refuse(source.name, "it has key ", records.keys[*repeated], " twice");
      }
    });
  }
}

}  // namespace stepwell::table
