#include "cpu/sparse.h"

#include <algorithm>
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
  if (entries.size() < 128) return static_cast<void>(std::ranges::sort(entries));

  constexpr int kMaxDigitBits = 11;
  const auto bits = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(sparse.height - 1)));
  const int passes = (bits + kMaxDigitBits - 1) / kMaxDigitBits;
  const int digit_bits = (bits + passes - 1) / passes;
  const std::size_t digits = std::size_t{1} << digit_bits;
  sorted.resize(entries.size());
  for (int pass = 0; pass < passes; ++pass) {
    const int shift = sparse.position_bits + pass * digit_bits;
    std::size_t starts[1 << kMaxDigitBits];
    std::fill_n(starts, digits, 0);
    for (const SparseRows::Entry entry : entries) ++starts[entry >> shift & (digits - 1)];
    std::exclusive_scan(starts, starts + digits, starts, std::size_t{0});
    SparseRows::Entry* const out = sorted.data();
    for (const SparseRows::Entry entry : entries) {
      out[starts[entry >> shift & (digits - 1)]++] = entry;
    }
    entries.swap(sorted);
  }
}

/// Where one thread's share of the sorted entries starts, and how many distinct rows precede it.
struct Share {
  std::size_t entry, row;
};

/// Cuts the entries between rows. The last of the `count + 1` shares marks the end.
std::vector<Share> cut_into_shares(const SparseRows& sparse, std::size_t count) {
  const std::span<const SparseRows::Entry> entries = sparse.entries;
  const auto starts_row = [entries, shift = sparse.position_bits](std::size_t e) {
    return (entries[e] ^ entries[e - 1]) >> shift != 0;
  };
  std::vector<Share> shares{{0, 0}};
  for (std::size_t s = 1, e = 1, rows = 1; s <= count; ++s) {
    for (const std::size_t end = entries.size() * s / count; e < end; ++e) rows += starts_row(e);
    while (e < entries.size() && !starts_row(e)) ++e;
    shares.push_back({e, rows});
  }
  return shares;
}

/// Sixteen bytes of sums, and the values that go into them: of the same type, or bfloat16.
template <class Sum, class Value>
struct Lanes {
  static constexpr std::int64_t kCount = 16 / sizeof(Sum);
  typedef Sum Sums __attribute__((vector_size(16)));  // NOLINT(modernize-use-using)

  STEPWELL_INLINE static Sums read(const std::byte* values) {
    if constexpr (std::is_same_v<Sum, Value>) {
      return base::read_as<Sums>(values);
    } else {
      using Shorts = std::uint16_t __attribute__((vector_size(8)));
      using Words = std::uint32_t __attribute__((vector_size(16)));
      return std::bit_cast<Sums>(__builtin_convertvector(base::read_as<Shorts>(values), Words)
                                 << 16);
    }
  }

  STEPWELL_INLINE static Sum read_one(const std::byte* value) {
    if constexpr (std::is_same_v<Sum, Value>) {
      return base::read_as<Sum>(value);
    } else {
      return std::bit_cast<Sum>(std::uint32_t{base::read_as<Value>(value)} << 16);
    }
  }

  /// Adds a row to its sum, which for the first is zero.
  template <bool kIsFirst>
  STEPWELL_INLINE static void add_row(const std::byte* row, std::byte* sum, std::int64_t width) {
    for (; width >= kCount; width -= kCount, row += kCount * sizeof(Value), sum += sizeof(Sums)) {
      base::write_as(sum, (kIsFirst ? Sums{} : base::read_as<Sums>(sum)) + read(row));
    }
    for (; width > 0; --width, row += sizeof(Value), sum += sizeof(Sum)) {
      base::write_as(sum, (kIsFirst ? Sum{} : base::read_as<Sum>(sum)) + read_one(row));
    }
  }
};

/// Lists and sums the rows of one share, from contiguous `values`.
template <class Sum, class Value>
void sum_share(SparseRows& sparse, const std::byte* values, Share share, std::size_t end) {
  constexpr std::size_t kAhead = 16;
  const std::int64_t width = sparse.width, bytes = width * std::int64_t{sizeof(Value)};
  const std::int64_t sum_bytes = width * std::int64_t{sizeof(Sum)};
  const SparseRows::Entry* const entries = sparse.entries.data();
  const int shift = sparse.position_bits;
  const auto values_of = [=, mask = (std::uint64_t{1} << shift) - 1](std::size_t e) {
    return values + static_cast<std::int64_t>(entries[e] & mask) * bytes;
  };
  const auto take = [&](std::size_t e) __attribute__((always_inline)) {
    if (e + kAhead < end) prefetch_bytes(values_of(e + kAhead), std::min<std::int64_t>(bytes, 512));
    return values_of(e);
  };
  std::int64_t* rows = sparse.rows.data() + share.row;
  std::byte* sum = sparse.sums.data() + static_cast<std::int64_t>(share.row) * sum_bytes;
  for (std::size_t e = share.entry; e < end; sum += sum_bytes) {
    const std::uint64_t row = entries[e] >> shift;
    *rows++ = static_cast<std::int64_t>(row);
    Lanes<Sum, Value>::template add_row<true>(take(e), sum, width);
    for (++e; e < end && entries[e] >> shift == row; ++e) {
      Lanes<Sum, Value>::template add_row<false>(take(e), sum, width);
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
  if (size == 0) return sparse.rows.clear();
  const int threads = threads_for(size, requested_threads);
  const std::vector<Share> shares = cut_into_shares(sparse, static_cast<std::size_t>(threads));
  sparse.rows.resize(shares.back().row);
  make_room(sparse.sums, sparse.summed_size());
  std::byte* values = sparse.values.stream.main;
  const bool is_flat = sparse.values.walks->main.empty();
  auto* sum = sum_share<T, T>;
  if (is_flat && sparse.values.format == format::kId<format::Nearest<format::Bf16>>) {
    sum = sum_share<float, std::uint16_t>;
  } else if (!is_flat || !is_plain(sparse.values.format)) {
    make_room(sparse.plain_values, size);
    values = sparse.plain_values.data();
    convert(sparse.values, {{values}, format::kId<format::Exact<T>>}, size, kGrad,
            requested_threads);
  }

  // The same threads then update about the same rows, and find their sums in the cache.
  parallel_for(threads, threads, [&](std::size_t task) {
    sum(sparse, values, shares[task], shares[task + 1].entry);
  });
}

}  // namespace

void coalesce(SparseRows& sparse, int threads) {
  sort_entries(sparse);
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
