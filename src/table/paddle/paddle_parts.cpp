// A line has, between spaces: the key; slot, days unseen, score, shows and clicks; the first weight
// and its state; and, unless the score is too low, the other weights and their state.
#include "table/paddle/paddle_parts.h"

#include <fcntl.h>

#include <algorithm>
#include <utility>

#include "table/paddle/paddle_lines.h"

namespace stepwell::table::paddle {
namespace {

namespace fs = std::filesystem;
using Cells = std::vector<std::string_view>;

constexpr std::size_t kUnseenCell = 2, kShowsCell = 4, kFirstWeightCell = 6;

/// One of Paddle's update rules, which keeps `per_weight * n + shared` numbers for n weights.
struct SavedRule {
  std::string_view name;
  std::size_t per_weight, shared;

  /// The cells of a line that ends before the second weight.
  std::size_t short_line() const { return kFirstWeightCell + 1 + per_weight + shared; }
  std::size_t full_line(std::size_t dim) const {
    return short_line() + (dim - 1) * (1 + per_weight) + shared;
  }
};

constexpr SavedRule kSavedRules[] = {{"naive", 0, 0},
                                     {"adagrad", 0, 1},
                                     {"std_adagrad", 1, 0},
                                     {"adam", 2, 2},
                                     {"shared_adam", 0, 4}};

struct PartFile {
  std::uint64_t shard;
  fs::path path;
};

/// In the order of their shards.
std::vector<PartFile> parts_in(const fs::path& folder) {
  std::vector<PartFile> parts;
  std::error_code ignored;
  if (!fs::is_directory(folder, ignored)) return parts;
  Cells words;
  for (const std::string& name : io::names_in(folder)) {
    io::split(std::string_view(name).substr(0, name.size() - (name.ends_with(".gz") ? 3 : 0)), '-',
              words);
    if (words.size() != 3 || words[0] != "part" || !io::parse_number<unsigned>(words[1])) continue;
    if (const auto shard = io::parse_number<unsigned>(words[2])) {
      parts.push_back({*shard, folder / name});
    }
  }
  std::ranges::sort(parts, {}, &PartFile::shard);
  return parts;
}

/// Calls read(lines, cells) for each line, and flush(lines) after each buffer of them.
void read_cells(const fs::path& path, std::size_t dim, ProgressMeter& meter, auto read,
                auto flush) {
  const io::File file(path, O_RDONLY);
  io::LineReader lines(io::Source::of(file), (3 * dim + 16) * kMaxBytesPerNumber);
  Cells cells;
  std::uint64_t metered = 0;
  while (const auto line = lines.next()) {
    require_ending(lines);
    io::split(*line, ' ', cells);
    read(lines, cells);
    if (lines.bytes_read() > metered) {
      flush(lines);
      meter.advance(lines.bytes_read() - std::exchange(metered, lines.bytes_read()));
    }
  }
  flush(lines);
}

/// The cell of the second weight, by the one rule that all lines fit.
std::size_t find_second_weight(const std::vector<PartFile>& parts, std::size_t dim,
                               const std::optional<std::string>& saved_by, ProgressMeter& meter) {
  std::vector<SavedRule> rules;
  for (const SavedRule& rule : kSavedRules) {
    if (!saved_by || *saved_by == rule.name) rules.push_back(rule);
  }
  if (rules.empty()) {
    throw InvalidArgument(
        "Table.load_paddle: saved_by must be naive, adagrad, std_adagrad, adam or shared_adam");
  }
  std::size_t longest = 0;
  const auto narrow_down = [&](const io::LineReader& lines, const Cells& cells) {
    longest = std::max(longest, cells.size());
    std::erase_if(rules, [&](const SavedRule& rule) {
      return cells.size() != rule.short_line() && cells.size() != rule.full_line(dim);
    });
    if (rules.empty()) {
      lines.refuse("no rule of Paddle's writes these ", cells.size(),
                   " columns, and the lines before, for a dim of ", dim, "; is dim right?");
    }
  };
  for (const PartFile& part : parts) {
    read_cells(part.path, dim, meter, narrow_down, [](const io::LineReader&) {});
  }
  if (dim > 1 && longest > 0 && rules.front().short_line() != rules.back().short_line()) {
    io::refuse(parts[0].path.parent_path().string(), "its lines fit both of Paddle's rules ",
               rules.front().name, " and ", rules.back().name, "; name the right one in saved_by");
  }
  return rules[0].short_line();
}

/// Paddle keeps these as floats, and lets shows decay.
std::uint32_t read_tally(const io::LineReader& lines, std::string_view text, const char* what) {
  const double value = io::parse_number<double>(text).value_or(-1);
  if (!(value >= 0)) lines.refuse(what, " must be a number from 0, got ", io::excerpt(text));
  return static_cast<std::uint32_t>(std::min<double>(std::round(value), UINT32_MAX));
}

}  // namespace

std::optional<fs::path> find_parts(const fs::path& path) {
  if (!parts_in(path).empty()) return path;
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) return std::nullopt;
  std::vector<std::string> tables = io::names_in(path);
  std::erase_if(tables, [&](const std::string& name) {
    return !io::parse_number<unsigned>(name) || parts_in(path / name).empty();
  });
  if (tables.size() > 1) {
    io::refuse(path.string(), "it has several tables, such as ", tables[0], " and ", tables[1],
               "; name the folder of one");
  }
  return tables.empty() ? std::nullopt : std::optional(path / tables[0]);
}

PaddleImport load_parts(const fs::path& folder, const TableOptions& options,
                        const Progress& progress, const PaddleLoadOptions& files) {
  if (!files.dim) {
    io::refuse(folder.string(), "it has Paddle's present format, which records no dim; pass dim");
  }
  PaddleImport result{Table(*files.dim, options)};
  Store& store = Store::of(result.table);
  const auto dim = static_cast<std::size_t>(store.dim);

  const std::vector<PartFile> parts = parts_in(folder);
  std::uint64_t bytes = 0;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const auto& [shard, path] = parts[i];
    if (shard < i) io::refuse(folder.string(), "it has two files for shard ", shard);
    if (shard > i) io::refuse(folder.string(), "the file of shard ", i, " is missing");
    if (path.extension() == ".gz") io::refuse(path.string(), "it is compressed; run gunzip first");
    bytes += io::File(path, O_RDONLY).size();
  }
  ProgressMeter meter(progress, 2 * bytes);
  const std::size_t second = find_second_weight(parts, dim, files.saved_by, meter);

  KeySpacing spacing;
  ParsedLines parsed;
  parsed.records.columns.resize(1);
  const Column& column = store.rows.columns()[0];
  for (const PartFile& part : parts) {
    const auto read = [&](const io::LineReader& lines, const Cells& cells) {
      const bool is_full = cells.size() > second;
      if (cells.size() < (is_full ? second + dim - 1 : kFirstWeightCell + 1)) {
        lines.refuse("it has changed while it was being read");
      }
      KeyRecords& records = parsed.records;
      parsed.line_numbers.push_back(lines.line_number());
      spacing.add(records.keys.emplace_back(read_key(lines, cells[0])), part.shard);
      records.counts.push_back(read_tally(lines, cells[kShowsCell], "shows"));
      records.ages.push_back(read_tally(lines, cells[kUnseenCell], "days unseen"));
      records.columns[0].push_back(read_float(lines, cells[kFirstWeightCell], column));
      for (std::size_t i = 0; i + 1 < dim; ++i) {
        records.columns[0].push_back(is_full ? read_float(lines, cells[second + i], column) : 0);
      }
    };
    const auto flush = [&](const io::LineReader& lines) { parsed.move_to(store, lines); };
    read_cells(part.path, dim, meter, read, flush);
  }
  spacing.check(folder, parts.size(), files.blocks);
  return result;
}

}  // namespace stepwell::table::paddle
