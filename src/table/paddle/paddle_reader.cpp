// Table::load_paddle: reading PaddlePaddle's older text format, one block after the other.
#include <fcntl.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <map>
#include <utility>

#include "io/text.h"
#include "rules/select.h"
#include "store/locked_folder.h"
#include "table/checkpoint/part.h"
#include "table/paddle/paddle_files.h"
#include "table/paddle/paddle_format.h"
#include "table/paddle/paddle_lines.h"
#include "table/paddle/paddle_parts.h"

namespace stepwell {
namespace {

using namespace table;
using namespace table::paddle;
namespace fs = std::filesystem;

/// Reads one block's .txt file into a store.
class BlockReader {
 public:
  BlockReader(Store& store, const Meta& meta, const io::Source& source, ProgressMeter& meter)
      : store_(store),
        meta_(meta),
        columns_(store.rows.columns()),
        lines_(source, (floats_per_line() + 4) * kMaxBytesPerNumber + 1024),
        meter_(meter) {
    admitted_.records.columns.resize(columns_.size());
  }

  /// Reads block number `block` of `blocks`. Returns how many rows have lost their second moment.
  std::int64_t read(std::uint64_t block, std::uint64_t blocks, KeySpacing& spacing) {
    std::uint64_t count = 0, metered = 0;
    while (const auto line = lines_.next()) {
      const std::uint64_t key = read_line(*line);
      if (key % blocks != block) {
        lines_.refuse("key ", key, " belongs in block ", key % blocks, " of ", blocks,
                      "; is the last block missing?");
      }
      spacing.add(key, block);
      ++count;
      if (lines_.bytes_read() > metered) {
        flush();
        meter_.advance(lines_.bytes_read() - std::exchange(metered, lines_.bytes_read()));
      }
    }
    flush();
    if (meta_.lines && count != *meta_.lines) {
      io::refuse(lines_.name(), "it has ", count,
                 " lines, but its meta file says count=", *meta_.lines, "; is it truncated?");
    }
    return lost_moments_;
  }

 private:
  std::size_t floats_per_line() const {
    std::size_t floats = 0;
    for (const Column& column : columns_) floats += column.width;
    return floats;
  }

  std::uint64_t read_line(std::string_view line) {
    io::split(line, '\t', cells_);
    // The oldest form of the format has only the key and the floats.
    const bool oldest = cells_.size() == 2;
    if (!oldest && cells_.size() != 5) {
      lines_.refuse("expected 5 columns between tabs, or 2, got ", cells_.size());
    }
    const std::uint64_t key = read_key(lines_, cells_[0]);
    if (!oldest && cells_[3] != "0" && cells_[3] != "1") {
      lines_.refuse("admitted must be 0 or 1, got ", io::excerpt(cells_[3]));
    }
    const bool admitted = oldest || cells_[3] == "1";
    ParsedLines& parsed = admitted ? admitted_ : pending_;
    parsed.line_numbers.push_back(lines_.line_number());
    parsed.records.keys.push_back(key);
    parsed.records.counts.push_back(
        oldest ? 0 : whole_number<std::uint32_t>(lines_, cells_[1], "the count"));
    parsed.records.ages.push_back(
        oldest ? 0 : whole_number<std::uint32_t>(lines_, cells_[2], "days unseen"));
    read_floats(cells_.back(), admitted);
    // The meta file's count shows whether lines are lost, but not whether the last number is whole.
    if (!meta_.lines || (admitted && !line.ends_with(','))) require_ending(lines_);
    return key;
  }

  void read_floats(std::string_view text, bool admitted) {
    if (text.ends_with(',')) text.remove_suffix(1);
    io::split(text, ',', cells_);
    if (cells_.size() != floats_per_line()) {
      lines_.refuse("expected ", floats_per_line(), " numbers between commas, got ", cells_.size());
    }
    auto cell = cells_.begin();
    for (const std::size_t c : meta_.columns) {
      for (std::uint32_t i = 0; i < columns_[c].width; ++i) {
        const float value = read_float(lines_, *cell++, columns_[c]);
        if (admitted) admitted_.records.columns[c].push_back(value);
      }
    }
    // Our own files have every digit.
    if (admitted && !meta_.export_id && std::holds_alternative<rules::Adam>(meta_.rule))
      restore_lost_moments();
  }

  /// Under a steady gradient the two moments, less their bias, are g and g * g. With that second
  /// moment, the first moves its weight by no more than the learning rate in a step.
  void restore_lost_moments() {
    auto& columns = admitted_.records.columns;
    const auto dim = static_cast<std::size_t>(store_.dim);
    const auto first = std::span(columns[1]).last(dim), second = std::span(columns[2]).last(dim);
    const double bias1 = 1.0 - columns[3].back(), bias2 = 1.0 - columns[4].back();
    const double ratio = bias1 > 0 && bias2 > 0 ? bias2 / (bias1 * bias1) : 1;
    bool lost = false;
    for (std::size_t i = 0; i < dim; ++i) {
      if (first[i] == 0 || second[i] != 0) continue;
      second[i] = static_cast<float>(std::min<double>(ratio * first[i] * first[i], FLT_MAX));
      lost = true;
    }
    lost_moments_ += lost ? 1 : 0;
  }

  /// Moves the parsed lines into the store.
  void flush() {
    admitted_.move_to(store_, lines_);
    pending_.move_to(store_, lines_);
  }

  Store& store_;
  const Meta& meta_;
  const std::vector<Column>& columns_;
  io::LineReader lines_;
  ProgressMeter& meter_;
  ParsedLines admitted_;
  ParsedLines pending_;
  std::vector<std::string_view> cells_;
  std::int64_t lost_moments_ = 0;
};

/// The rows' factors hold their whole rates so far. This makes the commonest rate the rule's, so
/// that new rows train as most old ones do.
void share_the_rate(Store& store, const fs::path& path) {
  const Column& column = store.rows.columns().back();
  const auto each_rate = [&](auto change) {
    // A store from which nothing has been erased has no gaps among its slots.
    for (std::int64_t row = 0; row < store.rows.size(); ++row) {
      const auto slot = static_cast<Slot>(cpu::kFirstRow + row);
      float rate = 0;
      store.rows.read(column, slot, &rate);
      rate = change(rate);
      store.rows.write(column, slot, &rate);
    }
  };
  std::map<float, std::int64_t> rows_at;
  each_rate([&](float rate) {
    if (rate != 0) ++rows_at[rate];
    return rate;
  });
  const auto commonest =
      std::ranges::max_element(rows_at, {}, [](const auto& entry) { return entry.second; });
  const float shared = rows_at.empty() ? static_cast<float>(rules::SGD{}.lr) : commonest->first;
  each_rate([&](float rate) {
    if (!is_valid(column, rate / shared)) {
      io::refuse(path.string(), "the rates ", rate, " and ", shared, " are too far apart");
    }
    return rate / shared;
  });

  // Through the shortest text, so that a rate that was written as 0.01 is that as a double too.
  char text[32];
  const char* const end = std::to_chars(text, text + sizeof text, shared).ptr;
  Rule rule = store.options.rule.value_or(Rule());
  if (double* const lr = rule::lr_of(rule)) std::from_chars(text, end, *lr);
  store.set_rule(rule);
}

PaddleImport load_blocks(const fs::path& path, const TableOptions& options,
                         const Progress& progress, const PaddleLoadOptions& files) {
  if (files.saved_by) io::refuse(path.string(), "it has the older format, which takes no saved_by");
  const store::LockedFolder locked(find_folder(path), false, poll_of(progress));
  const std::vector<BlockFiles> blocks = find_blocks(locked.path());

  std::vector<Meta> metas;
  std::uint64_t bytes = 0;
  for (const BlockFiles& block : blocks) {
    const io::File file(block.meta, O_RDONLY);
    const Meta& meta = metas.emplace_back(read_meta(io::Source::of(file)));
    if (meta.dim != metas[0].dim || meta.rule.index() != metas[0].rule.index()) {
      io::refuse(file.path().string(), "its fields differ from those of block 0");
    }
    if (meta.export_id != metas[0].export_id) {
      io::refuse(file.path().string(), "it is from another export than block 0");
    }
    if (meta.servers.value_or(blocks.size()) != blocks.size()) {
      io::refuse(file.path().string(), "it says servers=", meta.servers.value_or(0),
                 ", but there are ", blocks.size(), " blocks; is the last block missing?");
    }
    bytes += io::File(block.text, O_RDONLY).size();
  }

  if (files.dim && *files.dim != metas[0].dim) {
    io::refuse(path.string(), "its rows have a dim of ", metas[0].dim, ", not ", *files.dim);
  }
  TableOptions with_rule = options;
  with_rule.rule = metas[0].rule;
  PaddleImport result{Table(metas[0].dim, with_rule)};
  Store& store = Store::of(result.table);
  if (metas[0].has_factors) store.add_factors();
  ProgressMeter meter(progress, bytes);
  KeySpacing spacing;
  for (std::size_t b = 0; b < blocks.size(); ++b) {
    const io::File file(blocks[b].text, O_RDONLY);
    BlockReader reader(store, metas[b], io::Source::of(file), meter);
    result.rows_with_lost_moments += reader.read(b, blocks.size(), spacing);
  }
  if (files.blocks || !metas[0].servers) spacing.check(path, blocks.size(), files.blocks);
  if (metas[0].has_factors) share_the_rate(store, path);
  return result;
}

}  // namespace

PaddleImport Table::load_paddle(const fs::path& path, const TableOptions& options,
                                const Progress& progress, const PaddleLoadOptions& files) {
  if (options.rule) throw InvalidArgument("Table.load_paddle: the rule comes from the files");
  const std::optional<fs::path> parts = find_parts(path);
  PaddleImport result = parts ? load_parts(*parts, options, progress, files)
                              : load_blocks(path, options, progress, files);
  const std::int64_t rows = result.table.store_->rows.size();
  if (options.max_rows && rows > *options.max_rows) {
    io::refuse(path.string(), "it has ", rows, " rows, but max_rows is ", *options.max_rows);
  }
  return result;
}

}  // namespace stepwell
