// This file is compiled once for each instruction set, with STEPWELL_ISA as its name.
#include "cpu/adafactor_kernels.h"

#include "cpu/split_block.h"
#include "cpu/stochastic_block.h"

namespace stepwell::cpu::STEPWELL_ISA {
namespace {

constexpr std::uintptr_t kLookaheadBytes = 4096;
constexpr std::int64_t kMoveLookahead = 2048;  // In elements.

/// The elements of an array from some index on: a vector of them, or the one if L is a number.
template <class L, class T>
STEPWELL_INLINE L get(const std::byte* array, std::int64_t index) {
  L lane;
  __builtin_memcpy(static_cast<void*>(&lane), array + index * std::int64_t{sizeof(T)}, sizeof lane);
  return lane;
}

template <class T, class L>
STEPWELL_INLINE void put(L lane, std::byte* array, std::int64_t index) {
  __builtin_memcpy(array + index * std::int64_t{sizeof(T)}, &lane, sizeof lane);
}

/// Returns the sum of term(index, gradient), which it calls with vectors and then with numbers.
/// Each of 32 positions has its own sum, so the result does not depend on the vector width.
template <class Format, bool kPrefetches = true, class Term>
STEPWELL_INLINE double sum_over(const GradientRun& grad, Term term) {
  using T = typename Format::Value;
  using Stored = typename Format::Stored;
  constexpr int kStep = 32, kLanes = Simd<T>::kLanes;
  const std::byte* const values = grad.values;
  const std::int64_t count = grad.count;
  const auto factor = static_cast<T>(grad.factor);
  Simd<T> sums[kStep / kLanes];
  for (Simd<T>& sum : sums) sum = T{0};
  std::int64_t at = 0;
  for (; at + kStep <= count; at += kStep) {
    const auto ahead = reinterpret_cast<std::uintptr_t>(values) + kLookaheadBytes +
                       static_cast<std::uintptr_t>(at) * sizeof(Stored);
    for (std::size_t offset = 0; kPrefetches && offset < kStep * sizeof(Stored);
         offset += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + offset));
    }
#pragma GCC unroll 16
    for (int v = 0; v < kStep / kLanes; ++v) {
      const std::int64_t index = at + std::int64_t{v} * kLanes;
      const auto bits = load<Stored, BitsOf<T>>(values, index);
      sums[v] = sums[v] + term(index, Format::decode(bits, bits) * factor);
    }
  }
  T sum = at > 0 ? sum_in_halves(sums) : 0;
  for (; at < count; ++at) {
    const decltype(lane::to_bits(T{})) bits = get<Stored, Stored>(values, at);
    sum += term(at, Format::decode(bits, bits) * factor);
  }
  return sum;
}

template <class Format, class T = typename Format::Value>
double add_squares(const GradientRun& grad, std::byte* column_sums) {
  return sum_over<Format>(grad, [=]<class L>(std::int64_t at, L g) {
    put<T>(get<L, T>(column_sums, at) + g * g, column_sums, at);
    return g * g;
  });
}

template <class Format, class T = typename Format::Value>
void add_weighted(const GradientRun& grad, double exact_weight, std::byte* column_sums) {
  const auto weight = static_cast<T>(exact_weight);
  sum_over<Format, false>(grad, [=]<class L>(std::int64_t at, L g) {
    put<T>(get<L, T>(column_sums, at) + g * g * weight, column_sums, at);
    return L(0);
  });
}

template <class T>
double add_up_scaled(const GradientRun& sums, const RunScales& scales) {
  const auto of_row = static_cast<T>(scales.of_row), largest = static_cast<T>(scales.largest);
  const std::byte* const of_columns = scales.of_columns;
  return sum_over<format::Exact<T>>(sums, [=]<class L>(std::int64_t at, L sum) {
    using lane::smaller;
    const L scale = smaller(L(largest), of_row * get<L, T>(of_columns, at));
    return sum * (scale * scale);
  });
}

template <class Format, class T = typename Format::Value>
void blend(const GradientRun& grad, const rule::Blend<double>& exact, std::byte* moments) {
  const auto blended = rule::rounded<T>(exact);
  sum_over<Format>(grad, [=]<class L>(std::int64_t at, L g) {
    put<T>(lane::flush_subnormal(blended(get<L, T>(moments, at), g * g)), moments, at);
    return L(0);
  });
}

template <class T>
void scales(const std::byte* moments, std::int64_t count, std::byte* result) {
  for (std::int64_t at = 0; at < count; ++at) {
    put<T>(rule::Adafactor::column_scale(get<T, T>(moments, at)), result, at);
  }
}

template <class T>
void products(const RunScales& scales, std::int64_t count, std::byte* result) {
  const auto of_row = static_cast<T>(scales.of_row);
  const std::byte* const of_columns = scales.of_columns;
  for (std::int64_t at = 0; at < count; ++at)
    put<T>(of_row * get<T, T>(of_columns, at), result, at);
}

template <class Format, class T = typename Format::Value>
double measure(const GradientRun& grad, const RunScales& scales) {
  const auto of_row = static_cast<T>(scales.of_row), largest = static_cast<T>(scales.largest);
  const std::byte* const of_columns = scales.of_columns;
  return sum_over<Format>(grad, [=]<class L>(std::int64_t at, L g) {
    const L u = rule::direction(g, of_row * get<L, T>(of_columns, at), L(largest));
    return u * u;
  });
}

template <class Format, class Grad, class T = typename Format::Value>
STEPWELL_INLINE std::uint32_t move_by(const MoveArgs& args) {
  constexpr Order kOwnOrder =
      sizeof(typename Format::Stored) == 2 ? Order::even_odd : Order::memory;
  constexpr int kSize = Segment<T>::kSize, kBatch = kVectorBytes == 64 ? 2 : 1;
  using Plain = Block<format::Exact<T>, T, kOwnOrder>;
  // Copies, because a store through std::byte could change `args` for all the compiler knows.
  const auto [grad, grad_format, scales, weights, momenta, exact, draws] = args;
  const Stream grads{const_cast<std::byte*>(grad.values)};
  const Stream of_columns{const_cast<std::byte*>(scales.of_columns)};
  const auto c = rule::rounded<T>(*exact);
  const auto factor = static_cast<T>(grad.factor), of_row = static_cast<T>(scales.of_row);
  const Simd<T> largest = static_cast<T>(scales.largest);
  Words checksums(0);
  for (std::int64_t first = 0; first < grad.count; first += kBatch * kSize) {
    prefetch_block<Grad, kBatch * kSize>(grads, first + kMoveLookahead);
    prefetch_block<Format, kBatch * kSize>(weights, first + kMoveLookahead);
    const Block<Grad, T, kOwnOrder> gradient(grads, first);
    Block<Format, T, kOwnOrder> weight(weights, first);
    Segment<T> p[kBatch], u[kBatch];
#pragma GCC unroll 2
    for (int s = 0; s < kBatch; ++s) {
      const Segment<T> g = gradient.get(s), of_column = Plain(of_columns, first).get(s);
      u[s] = {rule::direction(g.left * factor, of_row * of_column.left, largest),
              rule::direction(g.right * factor, of_row * of_column.right, largest)};
      p[s] = weight.get(s);
    }
    if (momenta)
      prefetch_block<format::Exact<T>, kBatch * kSize>({momenta}, first + kMoveLookahead);
#pragma GCC unroll 2
    for (int s = 0; s < kBatch; ++s) {
      auto& [left, right] = p[s];
      if (momenta) {
        Plain momentum({momenta}, first);
        Segment<T> m = momentum.get(s);
        p[s] = {c.with_momentum(left, u[s].left, m.left),
                c.with_momentum(right, u[s].right, m.right)};
        momentum.put(s, m, 0);
      } else {
        p[s] = {c.without_momentum(left, u[s].left), c.without_momentum(right, u[s].right)};
      }
    }
#pragma GCC unroll 2
    for (int s = 0; s < kBatch; ++s)
      weight.put(s, p[s], format::draw(noise_at(draws, first, s), kWeight));
    if constexpr (std::is_same_v<Format, format::Split>) checksums = checksums + weight.checksum();
  }
  return sum_of_lanes(checksums);
}

/// A gradient has its weight's type, or that of the arithmetic.
template <class Format, class Grad>
std::uint32_t move(const MoveArgs& args) {
  if (args.grad_format == format::kId<Grad>) return move_by<Format, Grad>(args);
  return move_by<Format, format::Exact<typename Format::Value>>(args);
}

constexpr AdafactorKernels make_adafactor_kernels() {
  using namespace format;
  AdafactorKernels all{};
  TypeList<F32, F64, Nearest<Bf16>, Nearest<Fp16>>::for_each([&]<class G>() {
    all.gradient[kId<G>] = {add_squares<G>,
                            add_weighted<G>,
                            add_up_scaled<typename G::Value>,
                            blend<G>,
                            scales<typename G::Value>,
                            measure<G>,
                            products<typename G::Value>};
  });
  all.move[kId<F32>] = move<F32, F32>;
  all.move[kId<F64>] = move<F64, F64>;
  all.move[kId<Split>] = move<Split, Nearest<Bf16>>;
  all.move[kId<Stochastic<Bf16>>] = move<Stochastic<Bf16>, Nearest<Bf16>>;
  all.move[kId<Tracked<Fp16>>] = move<Tracked<Fp16>, Nearest<Fp16>>;
  all.move[kId<Stochastic<Fp16>>] = move<Stochastic<Fp16>, Nearest<Fp16>>;
  return all;
}

}  // namespace

constinit const AdafactorKernels kAdafactorKernels = make_adafactor_kernels();

}  // namespace stepwell::cpu::STEPWELL_ISA
