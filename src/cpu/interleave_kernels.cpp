// With an odd number of rows, the elements of a vector from one row all belong into different lanes
// of the woven vectors. So one permutation of each row puts them into those lanes, and a few rounds
// of blends then move each lane to its vector. This file is compiled once for each instruction set.
#include "cpu/interleave_kernels.h"

#include <utility>

#include "cpu/simd.h"

namespace stepwell::cpu::STEPWELL_ISA {
namespace {

/// AVX2 permutes 16-bit elements only within each half of a vector, so each half is a group.
template <class T>
constexpr int kGroups = kVectorBytes == 32 && sizeof(T) == 2 ? 2 : 1;

template <class T, int kRows>
class Loom {
 public:
  template <bool kWeaves>
  static void run(std::byte* rows, std::int64_t stride, std::int64_t columns, std::byte* woven) {
    constexpr std::int64_t kBytes = sizeof(T);
    for (std::int64_t next = 0; next < columns; next += kColumns) {
      const std::int64_t at = (next + kColumns < columns ? next : columns - kColumns) * kBytes;
      step<kWeaves>(rows + at, stride, woven + at * kRows,
                    std::make_integer_sequence<int, kRows>{});
    }
  }

 private:
  using Vector = typename Simd<T>::Raw;
  static constexpr int kColumns = Simd<T>::kLanes, kLanes = kColumns / kGroups<T>;  // Of a group.
  static constexpr std::ptrdiff_t kGroupBytes = kVectorBytes / kGroups<T>;
  static constexpr std::make_integer_sequence<int, kColumns> kEachLane{};

  /// The row of the element in lane 0 of a woven vector.
  static consteval int first_row(int vector) { return vector * kLanes % kRows; }

  /// A lane of woven vector j has an element of first_row(j + distance(lane)).
  static consteval int distance(int lane) {
    int result = 0;
    while (first_row(result) != lane % kRows) ++result;
    return result;
  }

  static consteval int lane_of(int row, int column) { return (column * kRows + row) % kLanes; }

  static consteval int column_of(int row, int lane) {
    int result = 0;
    while (lane_of(row, result) != lane) ++result;
    return result;
  }

  template <bool kWeaves, int kRow, int... k>
  STEPWELL_INLINE static Vector permute(Vector x, std::integer_sequence<int, k...>) {
    return __builtin_shufflevector(
        x, x,
        (k - k % kLanes + (kWeaves ? column_of(kRow, k % kLanes) : lane_of(kRow, k % kLanes)))...);
  }

  template <int kBit, int... k>
  STEPWELL_INLINE static Vector blend(Vector own, Vector other, std::integer_sequence<int, k...>) {
    return __builtin_shufflevector(own, other,
                                   ((distance(k % kLanes) & kBit) != 0 ? kColumns + k : k)...);
  }

  /// Rotates each lane through the vectors by its distance, one bit of that at a time.
  template <bool kWeaves, int kBit, int... j>
  STEPWELL_INLINE static void rotate(Vector (&x)[kRows], std::integer_sequence<int, j...> all) {
    if constexpr (kBit < kRows) {
      constexpr int kShift = kWeaves ? kBit : kRows - kBit;
      const Vector next[] = {blend<kBit>(x[j], x[(j + kShift) % kRows], kEachLane)...};
      ((x[j] = next[j]), ...);
      rotate<kWeaves, 2 * kBit>(x, all);
    }
  }

  STEPWELL_INLINE static Vector load(const std::byte* from) {
    Vector x;
    __builtin_memcpy(&x, from, sizeof x);
    return x;
  }
  STEPWELL_INLINE static void store(std::byte* to, Vector x) { __builtin_memcpy(to, &x, sizeof x); }

  /// Each group has kRows pieces of the woven memory, and the second's follow the first's.
  STEPWELL_INLINE static Vector load_woven(const std::byte* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    if constexpr (kGroups<T> == 2) {
      const auto* const low = reinterpret_cast<const __m128i_u*>(from);
      return reinterpret_cast<Vector>(_mm256_loadu2_m128i(low + kRows, low));
    }
#endif
    return load(from);
  }
  STEPWELL_INLINE static void store_woven(std::byte* to, Vector x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    if constexpr (kGroups<T> == 2) {
      auto* const low = reinterpret_cast<__m128i_u*>(to);
      return _mm256_storeu2_m128i(low + kRows, low, reinterpret_cast<__m256i>(x));
    }
#endif
    store(to, x);
  }

  template <bool kWeaves, int... j>
  STEPWELL_INLINE static void step(std::byte* rows, std::int64_t stride, std::byte* woven,
                                   std::integer_sequence<int, j...> all) {
    if constexpr (kWeaves) {
      Vector x[] = {permute<true, first_row(j)>(load(rows + first_row(j) * stride), kEachLane)...};
      rotate<true, 1>(x, all);
      (store_woven(woven + j * kGroupBytes, x[j]), ...);
    } else {
      Vector x[] = {load_woven(woven + j * kGroupBytes)...};
      rotate<false, 1>(x, all);
      (store(rows + first_row(j) * stride, permute<false, first_row(j)>(x[j], kEachLane)), ...);
    }
  }
};

template <class T, int kRows = 3>
InterleaveLoops loops_for([[maybe_unused]] std::int64_t rows) {
  // Elsewhere a permutation takes several instructions, and this way gains nothing.
  if constexpr (kRows <= 9 && kVectorBytes >= 32) {
    if (rows != kRows) return loops_for<T, kRows + 2>(rows);
    return {Loom<T, kRows>::template run<true>, Loom<T, kRows>::template run<false>};
  } else {
    return {nullptr, nullptr};
  }
}

}  // namespace

InterleaveLoops interleave_loops(std::int64_t bytes, std::int64_t rows) {
  if (bytes == 2) return loops_for<std::uint16_t>(rows);
  return bytes == 4 ? loops_for<std::uint32_t>(rows) : InterleaveLoops{nullptr, nullptr};
}

}  // namespace stepwell::cpu::STEPWELL_ISA
