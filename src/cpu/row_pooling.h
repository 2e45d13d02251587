// The loops that pool rows into bags, and that sum the bags' gradients by key. They are part of
// row_kernels.cpp.
#pragma once

#include "cpu/row_access.h"

namespace stepwell::cpu::STEPWELL_ISA {

/// Adds scale * values to `sum`.
template <class Element>
STEPWELL_INLINE void add_scaled(float* sum, const Element* values, float scale, std::int64_t dim) {
  along_row(dim, [&](std::int64_t at, int lanes) __attribute__((always_inline)) {
    const Floats scaled = load_row(values + at, lanes) * scale;
    store_floats(load_floats(sum + at, lanes) + scaled, sum + at, lanes);
  });
}

STEPWELL_INLINE void fill_row(float* row, float value, std::int64_t dim) {
  along_row(dim, [&](std::int64_t at, int lanes) __attribute__((always_inline)) {
    store_floats(Floats(value), row + at, lanes);
  });
}

inline void clear_sums(float* sums, std::int64_t count) { fill_row(sums, -0.0f, count); }

template <class Element, int kVectors>
void pool_at_width(const RowPooling a) {
  const std::int64_t dim = kVectors > 0 ? kVectors * kLanes : a.dim;
  const RecordPrefetcher prefetch(std::int64_t{sizeof(Element)} * dim);
  const std::int64_t ahead = prefetch.distance(), last = a.starts ? a.starts[a.end] : a.end;
  std::int64_t position = a.starts ? a.starts[a.begin] : a.begin;

  // Finding a row takes three dependent reads. In a loop of their own, those of many rows overlap.
  constexpr std::int64_t kBurst = 256, kRing = 512;
  static_assert(kBurst + RecordPrefetcher::kLongest < kRing);
  const Element* ring[kRing];
  std::int64_t located = position;
  const auto locate = [&]() __attribute__((always_inline)) {
    for (const std::int64_t end = located + kBurst < last ? located + kBurst : last; located < end;
         ++located) {
      ring[located & (kRing - 1)] =
          a.weights.at<Element>(a.slots[a.places ? a.places[located] : located]);
    }
  };
  const auto row_at = [&](std::int64_t i) __attribute__((always_inline)) {
    if (i + ahead < last) [[likely]] {
      if (i + ahead == located) [[unlikely]]
        locate();
      prefetch(ring[(i + ahead) & (kRing - 1)]);
    }
    return ring[i & (kRing - 1)];
  };
  locate();
  for (std::int64_t i = position; i < position + ahead && i < last; ++i)
    prefetch(ring[i & (kRing - 1)]);

  // The columns of one feature are too far apart for the hardware's prefetcher.
  const RecordPrefetcher prefetch_output(4 * dim);
  const std::int64_t bags_ahead = a.stride > dim ? prefetch_output.distance() / 4 : a.end;
  for (std::int64_t bag = a.begin; bag < a.end; ++bag) {
    float* const out = a.out + bag * a.stride;
    if (bag + bags_ahead < a.end) prefetch_output(out + bags_ahead * a.stride);
    if (!a.starts) {
      const Element* const row = row_at(bag);
      const float scale = a.scales ? a.scales[bag] : 1;
      along_row(dim, [&](std::int64_t at, int lanes) __attribute__((always_inline)) {
        store_floats(load_row(row + at, lanes) * scale, out + at, lanes);
      });
      continue;
    }
    const std::int64_t end = a.starts[bag + 1];
    const float zero = position == end ? 0.0f : -0.0f;  // An empty bag is +0.
    Floats sums[kVectors + 1];
    for (Floats& sum : sums) sum = zero;
    if constexpr (kVectors == 0) fill_row(out, zero, dim);
    for (; position < end; ++position) {
      const Element* const row = row_at(position);
      const float scale = a.scales ? a.scales[position] : 1;
      for (int v = 0; v < kVectors; ++v) {
        sums[v] = sums[v] + load_row(row + v * kLanes, kLanes) * scale;
      }
      if constexpr (kVectors == 0) add_scaled(out, row, scale, dim);
    }
    for (int v = 0; v < kVectors; ++v) store_floats(sums[v], out + v * kLanes, kLanes);
  }
}

inline void pool(const RowPooling& args) {
  with_element(args.weights, [&]<class Element>() {
    with_width(args.dim, [&]<int kVectors>() { pool_at_width<Element, kVectors>(args); });
  });
}

template <int kVectors>
void add_to_sums_at_width(const RowSumming a) {
  const std::int64_t dim = kVectors > 0 ? kVectors * kLanes : a.dim;
  const RecordPrefetcher prefetch(4 * dim);
  const auto ahead = static_cast<std::uint32_t>(prefetch.distance()) / 2;

  // The choices are made for a burst of places at a time, so that the main loop has none.
  constexpr std::uint32_t kBurst = 1024, kMostAhead = RecordPrefetcher::kLongest / 2;
  std::uint32_t bags[kBurst + kMostAhead], numbers[kBurst];
  float scales[kBurst];
  for (std::uint32_t first = a.begin, size = 0; first < a.end; first += size) {
    size = a.end - first < kBurst ? a.end - first : kBurst;
    const std::uint32_t known = a.end - first < size + ahead ? a.end - first : size + ahead;
    for (std::size_t i = 0; i < known; ++i) {
      bags[i] = (a.positions ? a.positions[first + i] : first + static_cast<std::uint32_t>(i)) -
                a.first_position;
    }
    for (std::size_t i = 0; i < size; ++i) scales[i] = a.scales ? a.scales[bags[i]] : 1;
    for (std::size_t i = 0; a.bags && i < known; ++i) bags[i] = a.bags[bags[i]];
    for (std::size_t i = known; i < size + ahead; ++i) bags[i] = 0;
    for (std::size_t i = 0; i < size; ++i) {
      numbers[i] =
          (a.groups ? a.groups[first - a.begin + i] : first + static_cast<std::uint32_t>(i)) -
          a.first_group;
    }

    for (std::size_t i = 0; i < size; ++i) {
      prefetch(a.grads + bags[i + ahead] * a.stride);
      if (numbers[i] >= a.group_count) continue;
      add_scaled(a.sums + numbers[i] * dim, a.grads + bags[i] * a.stride, scales[i], dim);
    }
  }
}

inline void add_to_sums(const RowSumming& args) {
  with_width(args.dim, [&]<int kVectors>() { add_to_sums_at_width<kVectors>(args); });
}

/// In fp64, where no square of a float overflows.
inline double sum_squares_in_doubles(const float* values, std::int64_t count) {
  constexpr std::int64_t kSums = 32;
  double sums[kSums] = {};
  std::int64_t at = 0;
  for (; at + kSums <= count; at += kSums) {
    for (std::int64_t i = 0; i < kSums; ++i) sums[i] += double{values[at + i]} * values[at + i];
  }
  for (; at < count; ++at) sums[0] += double{values[at]} * values[at];
  double total = 0;
  for (const double sum : sums) total += sum;
  return total;
}

}  // namespace stepwell::cpu::STEPWELL_ISA
