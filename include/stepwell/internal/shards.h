// The pieces from which stepwell.distributed builds a table that is spread over processes: routing
// keys and gradients to shards, changing all shards or none, and checkpoints that several write.
// The transport is the caller's. This header is not part of the public API.
//
// Functions that take a Table lock it as its methods do. The classes are not thread-safe.
#pragma once

#include <string>
#include <utility>

#include "stepwell/internal/embedding.h"

namespace stepwell::detail {

/// One of `count` shards. Which shard has a key depends on the key and `count` alone.
struct Shard {
  std::int64_t index = 0;
  std::int64_t count = 1;

  bool operator==(const Shard&) const = default;
};

/// Each makes a table that holds one shard's keys, within that shard's share of `max_rows`. The
/// source may have been saved by any number of shards. `new_seed` replaces the saved seed, and
/// `dtype` the saved type.
Table make_shard(std::int64_t dim, const TableOptions& options, Shard shard);
Table load_shard(const std::filesystem::path& path, Shard shard, const Progress& progress = {},
                 std::optional<DType> dtype = {});
Table deserialize_shard(std::span<const std::byte> bytes, Shard shard,
                        std::optional<std::uint64_t> new_seed, const Progress& progress = {},
                        std::optional<DType> dtype = {});

/// Makes one shard from what serialize() gave for each shard of a table, in their order. If there
/// were as many as now, this shard's own is enough.
Table deserialize_shards(std::vector<std::span<const std::byte>> sources, Shard shard,
                         const Progress& progress, std::optional<DType> dtype);

/// Table::serialize(), with reports of its progress.
std::vector<std::byte> serialize(const Table& table, const Progress& progress);

/// Changes the rule's settings, or gives the table its first rule. It takes the same settings as an
/// optimizer's step does.
void set_rule(Table& table, const Rule& rule);

/// Refuses what a step takes from a schedule but a user cannot mean when making a table: a plainly
/// negative lr, or Nesterov's method without a momentum.
void check_first_rule(const Rule& rule);

/// A change to one shard that has passed its checks and has its memory, but is not made yet. Shards
/// change all or none by each preparing, then agreeing that all have succeeded, and then applying.
struct PreparedChange {
  /// Call it at most once. It cannot fail if the table has not changed meanwhile. The table, and
  /// any rows that were passed, must still be alive.
  std::function<void()> apply;
};

PreparedChange prepare_assign(Table& table, Table::Keys keys, std::span<const float> rows);
PreparedChange prepare_configure(Table& table, const TableChanges& changes);
PreparedChange prepare_reset(Table& table, const std::optional<Rule>& rule);

/// The positions of a call's keys, sorted by shard.
struct Split {
  std::vector<std::int64_t> positions;  ///< Shard by shard, and ascending within each.
  std::vector<std::int64_t> sizes;      ///< The number of positions for each shard.
};

Split split_keys(Table::Keys keys, std::int64_t shards);

/// The asking side of a forward pass over any number of tables. It sends each shard its distinct
/// keys, as words(), and pools the rows that come back.
///
/// A request to one shard has each table's number of keys, and then each table's keys: the low
/// half, the high half, and the number of occurrences. The answer has a status, and then a row for
/// each of those keys. The message with their gradients is laid out like the answer. A status is a
/// few floats that are written as zeros, of which the transport may use the first.
class Request {
 public:
  static constexpr std::size_t kWordsPerKey = 3;

  struct Sizes {
    std::vector<std::int64_t> keys;    ///< By shard, as are the others.
    std::vector<std::int64_t> words;   ///< Of the request.
    std::vector<std::int64_t> floats;  ///< Of the answer.
  };

  Request(ForwardPass forward_pass, std::int64_t shards);

  /// The request for each shard in turn.
  std::span<const std::uint32_t> words() const { return words_; }
  const Sizes& sizes() const { return sizes_; }

  /// Pools `rows`, the shards' answers laid end to end, into `out`. Call it once.
  void finish(std::span<const float> rows, std::span<float> out);

  /// Writes the gradient of each key, summed and multiplied by `factor`, so that the keys need not
  /// travel again. `grad` is that of the output. Returns whether the sums are sure to stay finite
  /// when a shard adds up those of all ranks.
  bool write_gradients(std::span<const float> grad, double factor, std::span<float> out) const;

 private:
  void check_size(const char* array, std::size_t floats) const;

  ForwardPass forward_pass_;
  std::vector<std::uint32_t> words_;
  Sizes sizes_;
  std::int64_t unit_ = 0;    // The floats of a status. It divides every table's dim.
  std::int64_t widest_ = 0;  // The largest dim.
  bool is_finished_ = false;
};

/// The pass of a shard with tables of these dims, for any number of requests laid end to end. Its
/// output is their answers. The tables have the names and lr_scales of `named_as`, if it is given.
ForwardPass read_requests(std::span<const std::uint32_t> words, std::span<const std::int64_t> dims,
                          const ForwardPass& named_as = nullptr);

/// The number of floats in a pass's output.
std::size_t output_size(const ForwardPass& forward_pass);

/// Writes the answers: by a pull if `counts`, else by a lookup. Keys without a row get a mark that
/// only Request::finish() understands.
void answer(Tables tables, const ForwardPass& requests, bool counts, std::span<float> rows);

/// Writes what answer() would for a pull, but leaves the pull itself to the returned change.
PreparedChange prepare_answer(Tables tables, const ForwardPass& requests, std::span<float> rows);

/// Gradients summed by key and multiplied by `factor`, shard by shard.
struct RowsByShard {
  std::vector<std::uint64_t> keys;
  std::unique_ptr<float[]> grads;
  std::vector<std::int64_t> sizes;
  std::int64_t dim = 0;
  std::int64_t dropped = 0;  ///< Occurrences that had no row, and are left out.
};

/// For each table of the passes.
std::vector<RowsByShard> pack_gradients(std::vector<PassGradient> gradients, std::int64_t shards,
                                        double factor);

/// Adds to the table's `dropped_gradients` those that a sender has already left out.
void count_dropped(Table& table, std::int64_t occurrences);

/// What the writer of a checkpoint must know of a shard, to decide whether a delta is possible.
/// Checkpoints are named by the checksum of their manifest.
struct SaveState {
  std::optional<std::uint32_t> base;   ///< The checkpoint last saved or loaded.
  bool needs_full_save = true;         ///< Whether the changes since `base` no longer fit a delta.
  std::vector<std::uint32_t> earlier;  ///< The table's own checkpoints from before `base`.
};

SaveState save_state(const Table& table);

/// Coordinates one save of a sharded table, and keeps the folder locked meanwhile. One process
/// makes it; each shard then writes its part with write_shard(); commit() switches the folder to
/// all new parts at once; and confirm_save() tells each shard that its next delta may build on
/// them.
class CheckpointWriter {
 public:
  CheckpointWriter(const std::filesystem::path& folder, bool delta,
                   std::span<const SaveState> shards, const Progress& progress = {});
  CheckpointWriter(CheckpointWriter&&) noexcept;
  /// Without a commit, it removes the new parts.
  ~CheckpointWriter();

  /// The number of the first shard's part. The others' follow.
  std::uint64_t first_part() const;
  /// The checkpoint that the parts are deltas to, or nothing if they are to be whole.
  std::optional<std::uint32_t> base() const;

  /// Takes what write_shard() returned, in the order of the shards. Returns the new checksum. It
  /// calls `progress` once, at the last moment at which the save can be abandoned.
  std::uint32_t commit(std::span<const std::string> reports, const Progress& progress = {});

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// Writes this shard's part, and returns a report on it for CheckpointWriter::commit().
std::string write_shard(Table& table, const std::filesystem::path& folder, std::uint64_t first_part,
                        std::optional<std::uint32_t> base, const Progress& progress = {});
void confirm_save(Table& table, const std::string& report, std::uint32_t checksum);

/// Geo mode. `base` has the rule Sum, and both tables admit every key.
/// Returns d = (local - base) / workers for each distinct key that has a row, and adds it to
/// `base`.
RowsByShard take_differences(Table& local, Table& base, Table::Keys keys, std::int64_t workers);
/// local += shared - base, and base = shared.
void adopt_shared(Table& local, Table& base, Table::Keys keys, std::span<const float> shared);

}  // namespace stepwell::detail
