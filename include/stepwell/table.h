// An embedding table for any 64-bit keys, which holds and applies its own optimizer state.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "stepwell/rules.h"
#include "stepwell/tensor.h"

namespace stepwell {

namespace table {
struct Store;
}

/// The distributions that a new row's weights are drawn from. The draw depends on the table's seed
/// and the key alone, so it is the same whenever and on whichever shard the row is made.
namespace init {

struct Constant {
  double value = 0;

  static constexpr const char* kName = "Constant";
  static void fields(auto& self, auto&& visit) {
    visit("value", self.value, detail::Range::finite);
  }
};

struct Uniform {
  double low = -0.01;
  double high = 0.01;

  static constexpr const char* kName = "Uniform";
  static void fields(auto& self, auto&& visit) {
    visit("low", self.low, detail::Range::finite);
    visit("high", self.high, detail::Range::finite);
  }
};

struct Normal {
  double mean = 0;
  double std = 0.01;

  static constexpr const char* kName = "Normal";
  static void fields(auto& self, auto&& visit) {
    visit("mean", self.mean, detail::Range::finite);
    visit("std", self.std, detail::Range::non_negative);
  }
};

/// Normal, drawn again wherever it lies more than 2 * std from the mean.
struct TruncatedNormal {
  double mean = 0;
  double std = 0.01;

  static constexpr const char* kName = "TruncatedNormal";
  static void fields(auto& self, auto&& visit) { Normal::fields(self, visit); }
};

}  // namespace init

using Initializer =
    std::variant<init::Constant, init::Uniform, init::Normal, init::TruncatedNormal>;

struct TableOptions {
  /// How push() updates a row. Without a rule, push() throws; a framework's optimizer gives the
  /// table its own rule at its first step.
  std::optional<Rule> rule;
  Initializer init = init::Normal{};
  std::uint64_t seed = 0;  ///< For new rows and for admission.
  /// A key is admitted, and gets a row, once it has been pulled at least `min_count` times and a
  /// draw with `admit_probability` has succeeded. There is one draw per call, which depends on the
  /// seed, the key and its count. Until then the key is pending: counted, but with no row.
  std::int64_t min_count = 1;
  double admit_probability = 1;
  /// When a call takes the table past this many rows, about a sixteenth of them are evicted: those
  /// unseen for the longest, and among these the least counted. The call's own rows are spared,
  /// as are those of a TableCollection's living passes since the last update.
  /// Pending keys are limited in the same way, to twice this number.
  std::optional<std::int64_t> max_rows;
  /// How weights and moments are stored: float32, or bfloat16 in half the memory. An update rounds
  /// to bfloat16 stochastically, so that small ones add up. Arrays pass in and out as floats.
  DType dtype = DType::float32;
};

/// New values for Table::configure(). An option that is left empty keeps its value.
struct TableChanges {
  static constexpr std::int64_t kNoLimit = INT64_MAX;

  std::optional<std::int64_t> max_rows;  ///< kNoLimit lifts the limit.
  std::optional<std::int64_t> min_count;
  std::optional<double> admit_probability;
};

/// What push() does with the gradients of a key that occurs more than once: add them up, average
/// them, or update the row once for each, in order.
enum class Duplicates : std::uint8_t { sum, mean, sequential };

struct TableStats {
  std::int64_t rows = 0;
  std::int64_t pending = 0;            ///< Keys that are counted but not admitted.
  std::int64_t dropped_gradients = 0;  ///< Gradients pushed so far for keys without a row.
  std::int64_t evicted = 0;            ///< Rows removed so far by evict() and `max_rows`.
  std::int64_t bytes = 0;              ///< Memory held.
};

/// Receives the share of a save or a load that is done, from 0 to 1. It is called on the caller's
/// thread about once per megabyte, and also while the operation waits for a lock.
///
/// It may throw, which abandons the operation; it is never called once a save has committed. It may
/// call the table's const methods. The other methods throw Error, as does a save to the folder in
/// use. It must not wait for another thread that uses the table.
using Progress = std::function<void(double)>;

struct SaveOptions {
  /// Adds only what has changed to the folder's checkpoint, which this table must have saved or
  /// been loaded from. It first reads and checks that one's files. If there is none, if it is
  /// damaged, or if the table has since been saved elsewhere, the save is a full one.
  bool delta = false;
  Progress progress;
};

struct ExportOptions {
  /// float32, float16, bfloat16, or int8 with a scale for each row. Left empty, a delta keeps the
  /// folder's type, and a full export is float32.
  std::optional<DType> dtype;
  /// Adds only the rows that differ from the folder's export, and the keys that are gone. Where
  /// that is impossible, or the deltas have grown too many or too large, the export is a full one.
  bool delta = false;
  Progress progress;
};

struct PaddleSaveOptions {
  std::string name = "table";  ///< Unless the path itself ends in "<name>.shard".
  std::int64_t servers = 1;
  Progress progress;
};

struct PaddleLoadOptions {
  /// For the present format, which records neither. Give the rule only where the number of columns
  /// leaves it open: "naive", "adagrad", "std_adagrad", "adam" or "shared_adam".
  std::optional<std::int64_t> dim;
  std::optional<std::string> saved_by;
  /// How many files of rows there should be. By default, the keys must not suggest that some are
  /// missing.
  std::optional<std::int64_t> blocks;
};

struct PaddleImport;
class TableItems;

/// Holds a row of `dim` floats, with its optimizer state, for any 64-bit key.
///
///     Table table(16, {.rule = rules::Adam{}});
///     table.pull(keys, rows);    // Creates missing rows, and copies all out.
///     table.push(keys, grads);   // One Adam update for each distinct key.
///
/// Ownership: the table owns its rows. Arrays pass in and out in row-major order, one row for each
/// key, and are only borrowed during the call. A table that has been moved from can only be
/// assigned to or destroyed.
///
/// Thread safety: any thread may call any method at any time, and each call is atomic. Const
/// methods run side by side; the others run alone. Results do not depend on num_threads().
///
/// Errors: a call that throws, std::bad_alloc included, has changed nothing.
///
/// Cost: unless a method says otherwise, its time is proportional to the number of keys passed
/// times `dim`, whatever the table's size. A call that crosses `max_rows` also scans all keys once.
/// A key takes up to 39 bytes of index, beside its row and state. Erased rows are reused, but their
/// memory returns to the system only with the table.
class Table {
 public:
  using Keys = std::span<const std::uint64_t>;

  static constexpr std::int64_t kMaxDim = 65536;

  explicit Table(std::int64_t dim, const TableOptions& options = {});
  Table(Table&&) noexcept;
  Table& operator=(Table&&) noexcept;
  ~Table();

  /// The read for training. It adds each key's occurrences to its count, resets its age, admits the
  /// keys that qualify, and copies out the rows. Pending keys read as zeros. Throws if the call
  /// alone needs more than `max_rows` rows.
  void pull(Keys keys, std::span<float> rows);

  /// The read for inference, which changes nothing. Keys without a row read as zeros.
  void lookup(Keys keys, std::span<float> rows) const;

  /// Updates each key's row by the rule. Gradients of keys without a row are dropped, and counted
  /// in stats(). Throws if a gradient is not finite.
  void push(Keys keys, std::span<const float> grads, Duplicates duplicates = Duplicates::sum);

  /// Creates rows, or overwrites their weights and keeps their state. The last duplicate wins.
  void assign(Keys keys, std::span<const float> rows);

  /// Forgets keys, with their counts and state. Returns how many had a row.
  std::int64_t erase(Keys keys);

  /// Adds 1 to every key's age, and erases the keys that are then older than `unseen`. pull() and
  /// assign() reset a key's age to 0. Returns how many had a row. It scans all keys.
  std::int64_t evict(std::int64_t unseen);

  /// Changes the options for admission and size. A `max_rows` below the table's size evicts down to
  /// it at once, which scans all keys. Rows that exist stay admitted, and pending keys meet the new
  /// `min_count` and `admit_probability` at their next pull.
  void configure(const TableChanges& changes);

  /// Drops the optimizer's state of all rows, and takes `rule` in place of the table's own. Without
  /// one, the next optimizer brings its own. Weights, counts, ages and the rows' factors stay, and
  /// the next save is a full one. Throws while another thread's optimizer steps the table.
  void reset_state(const std::optional<Rule>& rule = {});

  /// A row's learning rate is the table's lr times the row's own factor, which starts at 1.
  /// set_lr() refuses a negative rate, except a rounding error above -1e-12 such as a schedule may
  /// end on. The first set_row_lr() adds 4 bytes to every row.
  double lr() const;
  void set_lr(double lr);
  void set_row_lr(Keys keys, std::span<const float> factors);

  std::int64_t dim() const;
  TableOptions options() const;
  TableStats stats() const;

  /// The keys that have a row, in no particular order. It scans all keys.
  std::vector<std::uint64_t> keys() const;

  /// Writes whether each key has a row.
  void contains(Keys keys, std::span<bool> out) const;

  /// Writes how often each key has been pulled, with a row or not. It is 0 for an unknown key.
  void counts(Keys keys, std::span<std::int64_t> out) const;

  /// Starts a pass over all rows, at most `batch` at a time.
  TableItems items(std::int64_t batch = 65536) const;

  /// Writes a checkpoint folder through a fixed buffer, while other threads' calls wait. If it
  /// throws or the process is killed, the checkpoint that was there still loads. It never throws
  /// once the new one is in place. A delta writes only the changed rows, but scans all keys.
  void save(const std::filesystem::path& folder, const SaveOptions& options = {});

  /// With a `dtype` other than the saved one, weights and moments are converted to the nearest.
  /// In place of a folder, it takes the manifest of one table within a model's checkpoint.
  static Table load(const std::filesystem::path& folder, const Progress& progress = {},
                    std::optional<DType> dtype = {});

  /// Writes the weights alone, as a folder that a Snapshot serves. Calls that change the table wait
  /// meanwhile. It fails as save() does, and also throws if the type cannot hold a weight. A delta
  /// reads all rows, and the folder's export, to compare them.
  void export_to(const std::filesystem::path& folder, const ExportOptions& options = {}) const;

  /// A whole checkpoint in memory, which takes about as much again as the table.
  std::vector<std::byte> serialize() const;
  static Table deserialize(std::span<const std::byte> bytes, std::optional<DType> dtype = {});

  /// Writes PaddlePaddle's text format into `<path>/<name>.shard`. It scans all keys once for each
  /// server. Counts and ages above 2^31 - 1 are written as that, the most that Paddle reads.
  void save_paddle(const std::filesystem::path& path, const PaddleSaveOptions& options = {}) const;

  /// Reads either of PaddlePaddle's text formats. `options` must have no rule. The older format
  /// gives one, whose lr is the commonest rate of the rows; each row's factor is relative to that.
  /// The present format gives a table without a rule, and its files must not be compressed.
  static PaddleImport load_paddle(const std::filesystem::path& path,
                                  const TableOptions& options = {}, const Progress& progress = {},
                                  const PaddleLoadOptions& files = {});

 private:
  friend struct table::Store;
  explicit Table(std::unique_ptr<table::Store> store);

  std::unique_ptr<table::Store> store_;
};

/// A pass over a table's keys and rows, in no particular order. The table must outlive it.
///
///     for (TableItems items = table.items(); const auto batch = items.next();) use(*batch);
///
/// It holds no lock between batches, so the table may change meanwhile. Each batch is a copy from
/// one moment. No key comes twice, and every key that keeps its row throughout comes once; a key
/// that gains or loses its row may not come. Between batches it keeps about 1/256 of the keys. One
/// thread at a time may use it.
class TableItems {
 public:
  struct Batch {
    std::vector<std::uint64_t> keys;
    std::vector<float> rows;
  };

  /// The next batch, which is never empty, or nothing once the pass is over.
  std::optional<Batch> next() { return next_(batch_); }

 private:
  friend class Table;
  friend class Snapshot;

  /// Takes the most rows to return. If it throws, it may be called again.
  using Next = std::function<std::optional<Batch>(std::int64_t)>;
  TableItems(const char* operation, std::int64_t batch, Next next);

  std::int64_t batch_;
  Next next_;
};

/// A table from Paddle's files.
struct PaddleImport {
  Table table;
  /// Paddle writes six decimals, which can round a second moment to zero beside a first that is
  /// not. The next update would be far too large, so such an element gets the second moment of a
  /// steady gradient with that first one. This counts the rows that had any.
  std::int64_t rows_with_lost_moments = 0;
};

}  // namespace stepwell
