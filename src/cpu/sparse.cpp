#include "cpu/sparse.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>

#include "base/bytes.h"
#include "cpu/strided.h"
#include "cpu/threads.h"

namespace stepwell::cpu {
namespace {

/// Sorts by row, and within a row keeps the order. Beyond a few entries it is a radix sort.
void sort_entries(SparseRows& sparse) {
  std::vector<SparseRows::Entry>&entries = sparse.entries, &sorted = sparse.spare_entries;
  if (std::ranges::is_sorted(entries)) return;
  if (entries.size() < 256) return static_cast<void>(std::ranges::sort(entries));

  constexpr int kDigitBits = 11;
  const auto last_row = static_cast<std::uint64_t>(sparse.height - 1);
  sorted.resize(entries.size());
  for (int shift = 0; shift < static_cast<int>(std::bit_width(last_row)); shift += kDigitBits) {
    const auto digit = [shift](const SparseRows::Entry& entry) {
      return static_cast<std::size_t>(entry.first >> shift & ((1 << kDigitBits) - 1));
    };
    std::array<std::size_t, 1 << kDigitBits> starts{};
    for (const auto& entry : entries) ++starts[digit(entry)];
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), std::size_t{0});
    for (const auto& entry : entries) sorted[starts[digit(entry)]++] = entry;
    entries.swap(sorted);
  }
}

/// Lists the distinct rows, without a branch that duplicates would mispredict.
void find_distinct(SparseRows& sparse) {
  const std::size_t count = sparse.entries.size();
  sparse.rows.resize(count);
  sparse.offsets.resize(count + 1);
  std::size_t distinct = 0;
  std::int64_t last = -1;
  for (std::size_t e = 0; e < count; ++e) {
    const std::int64_t row = sparse.entries[e].first;
    sparse.rows[distinct] = row;
    sparse.offsets[distinct] = e;
    distinct += std::exchange(last, row) != row;
  }
  sparse.rows.resize(distinct);
  sparse.offsets[distinct] = count;
}

/// Sums the distinct rows [first, last) from contiguous `values`.
template <class T>
void sum_some_rows(SparseRows& sparse, const std::byte* values, std::size_t first,
                   std::size_t last) {
  constexpr std::size_t kAhead = 16;
  constexpr std::int64_t kBytes = sizeof(T);
  const std::int64_t row_bytes = sparse.width * kBytes;
  const std::span<const SparseRows::Entry> entries = sparse.entries;
  for (std::size_t row = first; row < last; ++row) {
    std::byte* const sum = sparse.sums.data() + static_cast<std::int64_t>(row) * row_bytes;
    const std::size_t begin = sparse.offsets[row], end = sparse.offsets[row + 1];
    for (std::size_t e = begin; e < end; ++e) {
      if (e + kAhead < entries.size()) {
        prefetch_bytes(values + entries[e + kAhead].second * row_bytes,
                       std::min<std::int64_t>(row_bytes, 512));
      }
      const std::byte* const from = values + entries[e].second * row_bytes;
      for (std::int64_t at = 0; at < row_bytes; at += kBytes) {
        const T before = e == begin ? T{0} : base::read_as<T>(sum + at);
        base::write_as(sum + at, before + base::read_as<T>(from + at));
      }
    }
  }
}

template <class T>
void sum_rows(SparseRows& sparse, int requested_threads) {
  const auto bytes_of = [](std::int64_t count) {
    return static_cast<std::size_t>(count) * sizeof(T);
  };
  const auto make_room = [&](std::vector<std::byte>& memory, std::int64_t count) {
    if (memory.size() < bytes_of(count)) memory.resize(bytes_of(count));
  };
  const std::int64_t size = static_cast<std::int64_t>(sparse.entries.size()) * sparse.width;
  if (size == 0) return;
  make_room(sparse.sums, sparse.summed_size());
  std::byte* values = sparse.values.stream.main;
  if (!is_plain(sparse.values.format) || !sparse.values.walks->main.empty()) {
    make_room(sparse.plain_values, size);
    values = sparse.plain_values.data();
    convert(sparse.values, {{values}, format::kId<format::Exact<T>>}, size, kGrad,
            requested_threads);
  }

  // The same threads then update about the same rows, and find their sums in the cache.
  const int threads = threads_for(size, requested_threads);
  const auto boundary = [&](std::int64_t task) {
    return sparse.rows.size() * static_cast<std::size_t>(task) / static_cast<std::size_t>(threads);
  };
  parallel_for(threads, threads, [&](std::int64_t task) {
    sum_some_rows<T>(sparse, values, boundary(task), boundary(task + 1));
  });
}

}  // namespace

void coalesce(SparseRows& sparse, int threads) {
  sort_entries(sparse);
  find_distinct(sparse);
  if (sparse.values.format == format::kId<format::F64>) {
    sum_rows<double>(sparse, threads);
  } else {
    sum_rows<float>(sparse, threads);
  }
}

std::size_t SparseRows::first_row_from(std::int64_t element) const {
  return static_cast<std::size_t>(std::ranges::lower_bound(rows, element / width) - rows.begin());
}

void densify(const SparseRows& sparse, std::size_t& index, const Tile& tile, std::int64_t bytes,
             std::byte* out) {
  std::memset(out, 0, static_cast<std::size_t>(tile.count * bytes));
  for (; index < sparse.rows.size() && sparse.rows[index] * sparse.width < tile.end; ++index) {
    const std::int64_t row_start = sparse.rows[index] * sparse.width;
    const std::int64_t begin = std::max(row_start, tile.begin);
    const std::int64_t end = std::min(row_start + sparse.width, tile.end);
    const std::int64_t source = static_cast<std::int64_t>(index) * sparse.width + begin - row_start;
    std::memcpy(out + (begin - tile.first) * bytes, sparse.sums.data() + source * bytes,
                static_cast<std::size_t>((end - begin) * bytes));
    if (end < row_start + sparse.width) break;  // The row goes on in the next tile.
  }
}

}  // namespace stepwell::cpu
