// The loops over dense tensors. This file is compiled once for each instruction set, with
// STEPWELL_ISA as its name.
#include "cpu/kernels.h"

#include "cpu/fused_loop.h"
#include "formats/random.h"

namespace stepwell::cpu::STEPWELL_ISA {
namespace {

/// How far loops over a single stream prefetch, in bytes.
constexpr std::int64_t kStreamLookahead = 4096;

template <class Format>
constexpr std::int64_t kLookahead = kStreamLookahead / format::kSizesOf<Format>.main;

std::uint32_t checksum(Stream weights, std::int64_t begin, std::int64_t end) {
  Words sums(0);
  for (; begin + Shorts::kLanes <= end; begin += Shorts::kLanes) {
    sums =
        sums + checksum_terms(load_shorts(weights.main, begin), load_shorts(weights.extra, begin));
  }
  std::uint32_t sum = sum_of_lanes(sums);
  for (; begin < end; ++begin) {
    sum += format::Split::checksum_term(base::read_as<std::uint16_t>(weights.main + 2 * begin),
                                        base::read_as<std::uint16_t>(weights.extra + 2 * begin));
  }
  return sum;
}

template <class Format>
void decode(Stream from, std::int64_t count, std::byte* values) {
  using T = typename Format::Value;
  for (std::int64_t first = 0; first < count; first += kBlock) {
    prefetch_block<Format>(from, first + count);
    const Block<Format, T> source(from, first);
    Block<format::Exact<T>, T, kOrder<Format>> target({values}, first);
    for (int s = 0; s < kSegments<T>; ++s) target.put(s, source.get(s), 0);
  }
}

template <class Format>
void encode(std::byte* values, std::int64_t count, Stream to, Draws draws, int operand,
            [[maybe_unused]] bool* has_cut) {
  using T = typename Format::Value;
  const std::uint32_t factor = format::draw(1u, operand);
  for (std::int64_t first = 0; first < count; first += kBlock) {
    const Block<format::Exact<T>, T, kOrder<Format>> source({values}, first);
    Block<Format, T> target(to, first);
    for (int s = 0; s < kSegments<T>; ++s) {
      const Segment<T> x = source.get(s);
      target.put(s, operand >= kFirstMoment ? flush_subnormals(x) : x,
                 noise_at(draws, first, s) * factor);
    }
    if constexpr (format::Scaled<Format>) {
      const bool may_cut = target.find_top();
      if (has_cut && (may_cut || has_cut[first / kBlock])) [[unlikely]]
        target.cut(has_cut[first / kBlock]);
      target.finish();
    }
  }
}

/// A swap copies the weight's own bits by itself. Here it only gets its new value.
template <class Format>
void switch_weights(rule::Work work, const Streams& at, std::int64_t count, double beta1) {
  using T = typename Format::Value;
  const rule::Points<T> points(beta1);
  const Block<format::Exact<T>, T> source(at.of[kGrad], 0);
  Block<format::Exact<T>, T> kept(at.of[kFirstMoment], 0);
  Block<Format, T> weight(at.of[kWeight], 0);
  const bool has_kept = at.of[kFirstMoment].main != nullptr;
  for (int s = 0; s < count / Segment<T>::kSize; ++s) {
    const Segment<T> p = weight.get(s), z = source.get(s);
    Segment<T> result = z;
    if (work == rule::Work::show_average) {
      kept.put(s, p, 0);
      result = {points.x(p.left, z.left), points.x(p.right, z.right)};
    } else if (work == rule::Work::show_training_point && has_kept) {
      const Segment<T> y = kept.get(s);
      result = {points.template y<Format>(p.left, z.left, y.left),
                points.template y<Format>(p.right, z.right, y.right)};
    } else if (work == rule::Work::show_training_point) {
      result = {points.y(p.left, z.left), points.y(p.right, z.right)};
    }
    weight.put(s, result, 0);
  }
}

/// Each of a block's 64 positions has its own sum, so the result does not depend on the vector
/// width.
template <class Format>
double sum_squares(Stream from, std::int64_t count, double factor) {
  using T = typename Format::Value;
  Simd<T> sums[2 * kSegments<T>];
  for (Simd<T>& sum : sums) sum = T{0};
  const auto add_square = [factor](Simd<T>& sum, Simd<T> x) __attribute__((always_inline)) {
    x = x * static_cast<T>(factor);
    sum = sum + x * x;
  };
  for (std::int64_t first = 0; first < count; first += kBlock) {
    prefetch_block<Format>(from, first + kLookahead<Format>);
    const Block<Format, T> source(from, first);
#pragma GCC unroll 16
    for (int s = 0; s < kSegments<T>; ++s) {
      const Segment<T> x = source.get(s);
      add_square(sums[2 * s], x.left);
      add_square(sums[2 * s + 1], x.right);
    }
  }
  return sum_in_halves(sums);
}

constexpr Kernels make_kernels() {
  Kernels kernels{};
  rule::All::for_each([&]<class Rule>() {
    FusedUpdate* entries = kernels.update[rule::All::kId<Rule>];
    list_loop<Rule, PlainFormats<float>>(entries);
    list_loop<Rule, PlainFormats<double>>(entries);
    if constexpr (kVectorBytes == 32) list_loop<Rule, SplitFormats>(entries);
    list_loop<Rule, MasterFormats>(entries);
    list_loop<Rule, MixedFormats>(entries);
  });
  format::All::for_each([&]<class Format>() {
    kernels.decode[format::kId<Format>] = decode<Format>;
    kernels.encode[format::kId<Format>] = encode<Format>;
  });
  using namespace format;
  TypeList<F32, F64, Nearest<Bf16>, Nearest<Fp16>, Split, Tracked<Fp16>>::for_each(
      [&]<class Format>() { kernels.sum_squares[kId<Format>] = sum_squares<Format>; });
  kernels.sum_squares[kId<Stochastic<Bf16>>] = sum_squares<Nearest<Bf16>>;
  kernels.sum_squares[kId<Stochastic<Fp16>>] = sum_squares<Nearest<Fp16>>;
  TypeList<F32, F64, Split, Tracked<Fp16>, Stochastic<Bf16>, Stochastic<Fp16>>::for_each(
      [&]<class Weight>() { kernels.average[kId<Weight>] = average<Weight>; });
  TypeList<F32, F64, Split, Tracked<Fp16>, Nearest<Bf16>, Nearest<Fp16>>::for_each(
      [&]<class Weight>() { kernels.switch_weights[kId<Weight>] = switch_weights<Weight>; });
  kernels.checksum = checksum;
  return kernels;
}

}  // namespace

constinit const Kernels kKernels = make_kernels();

}  // namespace stepwell::cpu::STEPWELL_ISA
