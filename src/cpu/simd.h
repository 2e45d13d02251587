// Simd<T> is a vector of the widest kind that the instruction set has, with the operations of
// lane/lane.h.
//
// All that is compiled per instruction set must have a name of its own, or the linker may keep the
// AVX-512 copy for every caller. So it lives in this namespace, is a template over Simd, or is
// always inlined. The test isa_symbols checks that.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "lane/lane.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace stepwell::cpu::STEPWELL_ISA {

#ifdef __AVX512F__
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

template <class T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));  // NOLINT(modernize-use-using)
};

template <class T>
struct Simd {
  static constexpr int kLanes = kVectorBytes / sizeof(T);
  using Raw = typename VectorOf<T, kLanes>::Type;

  Simd() = default;
  STEPWELL_INLINE Simd(T x) : raw(x - Raw{}) {}  // Subtraction keeps the sign of -0.

  /// Takes the bits of any vector of this size.
  template <class Vector>
  STEPWELL_INLINE static Simd of(Vector vector) {
    Simd result;
    result.raw = reinterpret_cast<Raw>(vector);
    return result;
  }

  STEPWELL_INLINE static Simd lane_numbers() {
    Raw numbers{};
    for (int i = 0; i < kLanes; ++i) numbers[i] = static_cast<T>(i);
    return of(numbers);
  }

  STEPWELL_INLINE friend Simd operator+(Simd a, Simd b) { return of(a.raw + b.raw); }
  STEPWELL_INLINE friend Simd operator-(Simd a, Simd b) { return of(a.raw - b.raw); }
  STEPWELL_INLINE friend Simd operator*(Simd a, Simd b) { return of(a.raw * b.raw); }
  STEPWELL_INLINE friend Simd operator/(Simd a, Simd b) { return of(a.raw / b.raw); }
  STEPWELL_INLINE friend Simd operator&(Simd a, Simd b) { return of(a.raw & b.raw); }
  STEPWELL_INLINE friend Simd operator|(Simd a, Simd b) { return of(a.raw | b.raw); }
  STEPWELL_INLINE friend Simd operator^(Simd a, Simd b) { return of(a.raw ^ b.raw); }
  STEPWELL_INLINE friend Simd operator<<(Simd a, unsigned n) { return of(a.raw << n); }
  STEPWELL_INLINE friend Simd operator>>(Simd a, unsigned n) { return of(a.raw >> n); }

  STEPWELL_INLINE friend Simd smaller(Simd a, Simd b) { return of(a.raw < b.raw ? a.raw : b.raw); }
  STEPWELL_INLINE friend Simd larger(Simd a, Simd b) { return of(a.raw > b.raw ? a.raw : b.raw); }

  Raw raw;
};

using Floats = Simd<float>;
using Doubles = Simd<double>;
using Shorts = Simd<std::uint16_t>;
using Words = Simd<std::uint32_t>;
using Longs = Simd<std::uint64_t>;

STEPWELL_INLINE Words to_bits(Floats x) { return Words::of(x.raw); }
STEPWELL_INLINE Longs to_bits(Doubles x) { return Longs::of(x.raw); }
STEPWELL_INLINE Floats from_bits(Words x) { return Floats::of(x.raw); }
STEPWELL_INLINE Doubles from_bits(Longs x) { return Doubles::of(x.raw); }

template <class T, class U>
STEPWELL_INLINE Simd<U> if_less(Simd<T> a, Simd<T> b, Simd<U> yes, Simd<U> no) {
  return Simd<U>::of(a.raw < b.raw ? yes.raw : no.raw);
}

template <class T, class U>
STEPWELL_INLINE Simd<U> if_equal(Simd<T> a, Simd<T> b, Simd<U> yes, Simd<U> no) {
  return Simd<U>::of(a.raw == b.raw ? yes.raw : no.raw);
}

// Below is what vector extensions lack, or what GCC compiles badly from them.

/// The same bits, in the type that x86's intrinsics take for integers.
template <class T>
STEPWELL_INLINE auto native(Simd<T> x) {
  return Simd<long long>::of(x.raw).raw;
}

template <class T>
STEPWELL_INLINE Simd<T> zero_unless_any(Simd<T> bits, Simd<T> mask, Simd<T> x) {
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 2) {
    const __mmask32 any = _mm512_test_epi16_mask(native(bits), native(mask));
    return Shorts::of(_mm512_maskz_mov_epi16(any, native(x)));
  } else if constexpr (sizeof(T) == 4) {
    const __mmask16 any = _mm512_test_epi32_mask(native(bits), native(mask));
    return Words::of(_mm512_maskz_mov_epi32(any, native(x)));
  }
#elif defined(__AVX2__)
  // These multiply x by the sign of their second argument, which here is never negative.
  if constexpr (sizeof(T) == 2) {
    return Shorts::of(_mm256_sign_epi16(native(x), native(bits & mask)));
  } else if constexpr (sizeof(T) == 4) {
    return Words::of(_mm256_sign_epi32(native(x), native(bits & mask)));
  }
#endif
  return if_equal(bits & mask, Simd<T>(0), Simd<T>(0), x);
}

template <class T>
STEPWELL_INLINE Simd<T> root(Simd<T> x) {
  if constexpr (sizeof(T) == 4) {
#ifdef __AVX512F__
    return Floats::of(_mm512_sqrt_ps(x.raw));
  } else {
    return Doubles::of(_mm512_sqrt_pd(x.raw));
#elif defined(__AVX2__)
    return Floats::of(_mm256_sqrt_ps(x.raw));
  } else {
    return Doubles::of(_mm256_sqrt_pd(x.raw));
#elif defined(__SSE2__)
    return Floats::of(_mm_sqrt_ps(x.raw));
  } else {
    return Doubles::of(_mm_sqrt_pd(x.raw));
#else
    for (int i = 0; i < x.kLanes; ++i) x.raw[i] = __builtin_sqrtf(x.raw[i]);
    return x;
  } else {
    for (int i = 0; i < x.kLanes; ++i) x.raw[i] = __builtin_sqrt(x.raw[i]);
    return x;
#endif
  }
}

/// One element of type T for each lane of Words.
template <class T>
using Narrow = typename VectorOf<T, Words::kLanes>::Type;

template <class T>
STEPWELL_INLINE Words widen(Narrow<T> x) {
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 1) {
    return Words::of(_mm512_cvtepu8_epi32(reinterpret_cast<__m128i>(x)));
  } else {
    const auto halves = reinterpret_cast<__m256i>(x);
    return Words::of(std::is_signed_v<T> ? _mm512_cvtepi16_epi32(halves)
                                         : _mm512_cvtepu16_epi32(halves));
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 1) {
    return Words::of(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(reinterpret_cast<long long>(x))));
  } else {
    const auto halves = reinterpret_cast<__m128i>(x);
    return Words::of(std::is_signed_v<T> ? _mm256_cvtepi16_epi32(halves)
                                         : _mm256_cvtepu16_epi32(halves));
  }
#else
  return Words::of(__builtin_convertvector(x, Words::Raw));
#endif
}

/// Keeps the low bits of each lane.
template <class T>
STEPWELL_INLINE Narrow<T> narrow(Words x) {
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 1) {
    return reinterpret_cast<Narrow<T>>(_mm512_cvtepi32_epi8(reinterpret_cast<__m512i>(x.raw)));
  } else {
    return reinterpret_cast<Narrow<T>>(_mm512_cvtepi32_epi16(reinterpret_cast<__m512i>(x.raw)));
  }
#elif defined(__AVX2__)
  const __m256i pick =
      sizeof(T) == 1 ? _mm256_set1_epi32(0x0c080400) : _mm256_set1_epi64x(0x0d0c090805040100);
  const __m256i picked = _mm256_shuffle_epi8(reinterpret_cast<__m256i>(x.raw), pick);
  if constexpr (sizeof(T) == 1) {
    const __m256i joined = _mm256_permutevar8x32_epi32(picked, _mm256_set1_epi64x(4LL << 32));
    return reinterpret_cast<Narrow<T>>(_mm_cvtsi128_si64(_mm256_castsi256_si128(joined)));
  } else {
    return reinterpret_cast<Narrow<T>>(_mm256_castsi256_si128(_mm256_permute4x64_epi64(picked, 8)));
  }
#else
  return __builtin_convertvector(x.raw, Narrow<T>);
#endif
}

/// The first `lanes` floats, and zeros.
STEPWELL_INLINE Floats load_floats(const float* from, int lanes) {
  Floats x(0);
  if (lanes == Floats::kLanes) {
    __builtin_memcpy(&x.raw, from, sizeof x.raw);
    return x;
  }
#ifdef __AVX512F__
  return Floats::of(_mm512_maskz_loadu_ps(static_cast<__mmask16>((1u << lanes) - 1), from));
#elif defined(__AVX2__)
  const auto mask = Words::lane_numbers().raw < static_cast<std::uint32_t>(lanes);
  return Floats::of(_mm256_maskload_ps(from, reinterpret_cast<__m256i>(mask)));
#else
  return Floats::of(Floats::Raw{from[0], lanes > 1 ? from[1] : 0, lanes > 2 ? from[2] : 0, 0});
#endif
}

STEPWELL_INLINE void store_floats(Floats x, float* to, int lanes) {
  if (lanes == Floats::kLanes) {
    __builtin_memcpy(to, &x.raw, sizeof x.raw);
    return;
  }
#ifdef __AVX512F__
  _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1u << lanes) - 1), x.raw);
#else
  for (int i = 0; i < Floats::kLanes - 1; ++i) {
    if (i < lanes) to[i] = x.raw[i];
  }
#endif
}

/// Lane i of the result is lane sources[i] of `a`, or of `b` where it counts on past `a`.
template <class T, class Index>
STEPWELL_INLINE Simd<T> shuffle(Simd<T> a, Simd<T> b, Simd<Index> sources) {
#ifdef __clang__
  Simd<T> result = a;
  for (int i = 0; i < a.kLanes; ++i) {
    result.raw[i] = (sources.raw[i] < a.kLanes ? a : b).raw[sources.raw[i] % a.kLanes];
  }
  return result;
#else
  return Simd<T>::of(__builtin_shuffle(a.raw, b.raw, sources.raw));
#endif
}

/// Lane i of the result is lane i ^ distance.
template <class T>
STEPWELL_INLINE Simd<T> swap_lanes(Simd<T> x, unsigned distance) {
  if constexpr (std::is_integral_v<T>) {
    return shuffle(x, x, x.lane_numbers() ^ distance);
  } else {
    return shuffle(x, x, to_bits(x).lane_numbers() ^ distance);
  }
}

/// Adds the upper half of all lanes to the lower until one is left. For a given number of lanes in
/// all, that is the same order at any vector width.
template <class T, int kVectors>
STEPWELL_INLINE T sum_in_halves(Simd<T> (&sums)[kVectors]) {
#pragma GCC unroll 8
  for (int half = kVectors / 2; half > 0; half /= 2) {
#pragma GCC unroll 16
    for (int v = 0; v < half; ++v) sums[v] = sums[v] + sums[v + half];
  }
  Simd<T> x = sums[0];
#pragma GCC unroll 4
  for (unsigned half = Simd<T>::kLanes / 2; half > 0; half /= 2) x = x + swap_lanes(x, half);
  return x.raw[0];
}

/// The largest lane, in every lane.
template <class T>
STEPWELL_INLINE Simd<T> spread_largest(Simd<T> x) {
  for (unsigned distance = Simd<T>::kLanes / 2; distance > 0; distance /= 2) {
    x = larger(x, swap_lanes(x, distance));
  }
  return x;
}

#ifdef __F16C__
STEPWELL_INLINE Floats widen_fp16_in_hardware(Words bits) {
#ifdef __AVX512F__
  return Floats::of(_mm512_cvtph_ps(reinterpret_cast<__m256i>(narrow<std::uint16_t>(bits))));
#else
  return Floats::of(_mm256_cvtph_ps(reinterpret_cast<__m128i>(narrow<std::uint16_t>(bits))));
#endif
}

STEPWELL_INLINE Words round_fp16_in_hardware(Floats x) {
#ifdef __AVX512F__
  const __m256i halves = _mm512_maskz_cvtps_ph(0xffff, x.raw, _MM_FROUND_TO_NEAREST_INT);
#else
  const __m128i halves = _mm256_cvtps_ph(x.raw, _MM_FROUND_TO_NEAREST_INT);
#endif
  return widen<std::uint16_t>(reinterpret_cast<Narrow<std::uint16_t>>(halves));
}
#endif

}  // namespace stepwell::cpu::STEPWELL_ISA
