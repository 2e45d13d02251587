// The loops over an export's rows. This file is compiled once for each instruction set, with
// STEPWELL_ISA as its name.
#include "cpu/packed_kernels.h"

#include "base/bytes.h"
#include "cpu/row_access.h"
#include "formats/half.h"

namespace stepwell::cpu::STEPWELL_ISA {
namespace {

constexpr std::uint32_t kInfinityBits = 0x7f800000u;

/// Reads a whole vector, also at the end of a row: an export's index always follows its rows.
template <class T>
STEPWELL_INLINE Words load_words(const std::byte* row, std::int64_t first) {
  return widen<T>(base::read_as<Narrow<T>>(row + first * std::int64_t{sizeof(T)}));
}

template <class T>
STEPWELL_INLINE void store_words(Words x, std::byte* row, std::int64_t first, int lanes) {
  const Narrow<T> narrowed = narrow<T>(x);
  __builtin_memcpy(row + first * std::int64_t{sizeof(T)}, &narrowed,
                   static_cast<std::size_t>(lanes) * sizeof(T));
}

/// The largest magnitude in a row, or NaN if the row has one.
STEPWELL_INLINE float largest_of(const float* row, std::int64_t dim) {
  Words largest = 0;
  along_row(dim, [&](std::int64_t at, int lanes) __attribute__((always_inline)) {
    largest = larger(largest, to_bits(load_floats(row + at, lanes)) & ~format::kSignBit);
  });
  return lane::from_bits(spread_largest(largest).raw[0]);
}

STEPWELL_INLINE bool is_finite(float magnitude) { return lane::to_bits(magnitude) < kInfinityBits; }

struct Float32Row {
  STEPWELL_INLINE static std::int64_t bytes(std::int64_t dim) { return 4 * dim; }

  STEPWELL_INLINE static Floats load(const std::byte* row, std::int64_t first) {
    return Floats::of(base::read_as<Floats::Raw>(row + first * 4));
  }

  static bool pack(const float* row, std::int64_t dim, std::byte* out) {
    __builtin_memcpy(out, row, static_cast<std::size_t>(dim) * sizeof(float));
    return is_finite(largest_of(row, dim));
  }
};

template <class Format>
struct HalfRow {
  STEPWELL_INLINE static std::int64_t bytes(std::int64_t dim) { return 2 * dim; }

  STEPWELL_INLINE static Floats load(const std::byte* row, std::int64_t first) {
    return Format::widen(load_words<std::uint16_t>(row, first));
  }

  static bool pack(const float* row, std::int64_t dim, std::byte* out) {
    along_row(dim, [&](std::int64_t at, int lanes) __attribute__((always_inline)) {
      store_words<std::uint16_t>(Format::nearest(load_floats(row + at, lanes)), out, at, lanes);
    });
    return is_finite(Format::widen(Format::nearest(largest_of(row, dim))));
  }
};

struct Int8Row {
  static constexpr float kLevels = 127;
  /// The last bit of a float near this one is worth 1. So adding it to a small number rounds that
  /// to an integer, and leaves the integer in the low bits.
  static constexpr float kRounder = 0x1.8p23f;

  STEPWELL_INLINE static std::int64_t bytes(std::int64_t dim) { return 4 + dim; }

  STEPWELL_INLINE static Floats load(const std::byte* row, std::int64_t first) {
    const Words biased =
        load_words<std::uint8_t>(row + sizeof(float), first) ^ (lane::to_bits(kRounder) | 0x80u);
    return (from_bits(biased) - (kRounder + 128)) * base::read_as<float>(row);
  }

  static bool pack(const float* row, std::int64_t dim, std::byte* out) {
    const float scale = largest_of(row, dim) / kLevels;
    base::write_as(out, scale);
    const float divisor = scale > 0 ? scale : 1;
    along_row(dim, [&](std::int64_t at, int lanes) __attribute__((always_inline)) {
      // A subnormal scale is coarse, and may leave a quotient out of range.
      const Floats level = smaller(larger(load_floats(row + at, lanes) / divisor, Floats(-kLevels)),
                                   Floats(kLevels));
      store_words<std::uint8_t>(to_bits(level + kRounder), out + sizeof(float), at, lanes);
    });
    return is_finite(scale * kLevels);
  }
};

template <class Row>
void unpack(const std::byte* const* rows, std::int64_t count, std::int64_t dim, float* out) {
  const RecordPrefetcher prefetch_row(Row::bytes(dim));
  const std::int64_t ahead = prefetch_row.distance() / 2;
  const auto prefetch = [&](std::int64_t i) __attribute__((always_inline)) {
    if (i < count) prefetch_row(rows[i]);
  };
  for (std::int64_t i = 0; i < ahead; ++i) prefetch(i);
  for (std::int64_t i = 0; i < count; ++i, out += dim) {
    prefetch(i + ahead);
    const std::byte* const row = rows[i];
    along_row(dim, [&](std::int64_t at, int lanes) __attribute__((always_inline)) {
      store_floats(Row::load(row, at), out + at, lanes);
    });
  }
}

template <class Row>
constexpr PackedLoops kLoops{Row::pack, unpack<Row>};

}  // namespace

PackedLoops packed_loops(DType dtype) {
  switch (dtype) {
    case DType::float16: return kLoops<HalfRow<format::Fp16>>;
    case DType::bfloat16: return kLoops<HalfRow<format::Bf16>>;
    case DType::int8: return kLoops<Int8Row>;
    default: return kLoops<Float32Row>;
  }
}

}  // namespace stepwell::cpu::STEPWELL_ISA
