// What the readers of Paddle's two text formats share: keys, numbers, and their way into a table.
#pragma once

#include <cmath>
#include <numeric>

#include "io/text.h"
#include "table/checkpoint/part.h"
#include "table/paddle/paddle_format.h"

namespace stepwell::table::paddle {

inline constexpr std::size_t kMaxBytesPerNumber = 64;

template <class T>
T whole_number(const io::LineReader& lines, std::string_view text, const char* what) {
  const auto value = io::parse_number<T>(text);
  if (!value) lines.refuse(what, " must be a whole number in range, got ", io::excerpt(text));
  return *value;
}

inline std::uint64_t read_key(const io::LineReader& lines, std::string_view text) {
  return text.starts_with('-')
             ? static_cast<std::uint64_t>(whole_number<std::int64_t>(lines, text, "the key"))
             : whole_number<std::uint64_t>(lines, text, "the key");
}

inline float read_float(const io::LineReader& lines, std::string_view text, const Column& column) {
  // A file written from doubles may have values too small for a float. They read as zero.
  auto value = io::parse_number<float>(text);
  if (!value && std::abs(io::parse_number<double>(text).value_or(1)) < 1) value = 0.0f;
  if (!value || !is_valid(column, *value)) {
    lines.refuse(
        field_of(column),
        value && std::isfinite(*value) ? " is out of range: " : " must be a finite number, got ",
        io::excerpt(text));
  }
  return *value;
}

/// Paddle ends every line, so a file that stops inside one may have lost digits, or whole rows.
inline void require_ending(const io::LineReader& lines) {
  if (!lines.unterminated()) return;
  lines.refuse("it has no ending, so the file may be cut short; if it is whole, add a newline");
}

/// Parsed lines that will go into the table together: either all admitted, or all pending.
struct ParsedLines {
  KeyRecords records;
  std::vector<std::uint64_t> line_numbers;

  void move_to(Store& store, const io::LineReader& lines) {
    if (const auto repeated = restore(store, records, true)) {
      io::refuse(base::join(lines.name(), ", line ", line_numbers[*repeated]), "key ",
                 records.keys[*repeated], " is there twice");
    }
    *this = {{.columns = std::vector<std::vector<float>>(records.columns.size())}, {}};
  }
};

/// Paddle's files do not say how many of them there are. But file b of n has the keys with
/// key mod n = b, so n divides every key - b, and shows in the greatest common divisor of those.
class KeySpacing {
 public:
  void add(std::uint64_t key, std::uint64_t block) {
    divisor_ = std::gcd(divisor_, divisor_ ? (key - block) % divisor_ : key - block);
    ++keys_;
  }

  /// Throws unless `found` is the number that the caller expects, or else fits the keys.
  void check(const std::filesystem::path& path, std::uint64_t found,
             std::optional<std::int64_t> expected) const {
    if (expected && *expected != static_cast<std::int64_t>(found)) {
      io::refuse(path.string(), "it has ", found, " blocks, not ", *expected);
    }
    constexpr std::uint64_t kBeyondChance = 32;  // So many keys share a factor once in 2^32 tables.
    if (!expected && keys_ >= kBeyondChance && divisor_ > found) {
      io::refuse(path.string(), "it has ", found, " blocks, but its keys are spread as if over ",
                 divisor_,
                 ", so the last blocks seem to be missing; if none is, pass blocks=", found);
    }
  }

 private:
  std::uint64_t divisor_ = 0;
  std::uint64_t keys_ = 0;
};

}  // namespace stepwell::table::paddle
