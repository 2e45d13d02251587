// The operations on Shorts, the vectors of 16-bit integers, that vector extensions lack or that GCC
// compiles badly from them. Like cpu/simd.h, this is compiled once for each instruction set.
#pragma once

#include "base/bytes.h"
#include "cpu/simd.h"

namespace stepwell::cpu::STEPWELL_ISA {

STEPWELL_INLINE Shorts saturating_sub(Shorts a, Shorts b) {
#ifdef __AVX512F__
  return Shorts::of(_mm512_subs_epu16(native(a), native(b)));
#elif defined(__AVX2__)
  return Shorts::of(_mm256_subs_epu16(native(a), native(b)));
#else
  return larger(a, b) - b;
#endif
}

/// The high halves of the lanes of `even` and of `odd`, in turn.
STEPWELL_INLINE Shorts interleave_high_halves(Words even, Words odd) {
#ifdef __AVX512F__
  const __m512i high_bytes = _mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302);
  return Shorts::of(
      _mm512_mask_shuffle_epi8(native(odd), 0x3333333333333333, native(even), high_bytes));
#elif defined(__AVX2__)
  return Shorts::of(_mm256_blend_epi16(native(even >> 16), native(odd), 0xaa));
#else
  return Shorts::of((even >> 16 | (odd & 0xffff0000u)).raw);
#endif
}

/// The lanes of `a`, and then those of `b`. Each must be below 2^16.
STEPWELL_INLINE Shorts narrow_both(Words a, Words b) {
#ifdef __AVX512F__
  const __m512i packed = _mm512_packus_epi32(native(a), native(b));
  return Shorts::of(_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), packed));
#elif defined(__AVX2__)
  return Shorts::of(_mm256_permute4x64_epi64(_mm256_packus_epi32(native(a), native(b)), 0xd8));
#else
  return Shorts::of(__builtin_shufflevector(Shorts::of(a.raw).raw, Shorts::of(b.raw).raw, 0, 2, 4,
                                            6, 8, 10, 12, 14));
#endif
}

/// Makes a word of each lane of `high` and that of `low`, for the first or the second half of them.
template <int kHalf>
STEPWELL_INLINE Words join_halves(Shorts high, Shorts low) {
#ifdef __AVX512F__
  const __m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
  const __m512i a = _mm512_permutexvar_epi64(order, native(low)),
                b = _mm512_permutexvar_epi64(order, native(high));
  return Words::of(kHalf == 0 ? _mm512_unpacklo_epi16(a, b) : _mm512_unpackhi_epi16(a, b));
#elif defined(__AVX2__)
  const __m256i a = _mm256_permute4x64_epi64(native(low), 0xd8),
                b = _mm256_permute4x64_epi64(native(high), 0xd8);
  return Words::of(kHalf == 0 ? _mm256_unpacklo_epi16(a, b) : _mm256_unpackhi_epi16(a, b));
#else
  constexpr int k = 4 * kHalf;
  return Words::of(__builtin_shufflevector(low.raw, high.raw, k, k + 8, k + 1, k + 9, k + 2, k + 10,
                                           k + 3, k + 11));
#endif
}

/// Multiplies the lanes as signed numbers, and adds each two adjacent products.
STEPWELL_INLINE Words add_products(Shorts a, Shorts b) {
#ifdef __AVX512F__
  return Words::of(_mm512_madd_epi16(native(a), native(b)));
#elif defined(__AVX2__)
  return Words::of(_mm256_madd_epi16(native(a), native(b)));
#elif defined(__SSE2__)
  return Words::of(_mm_madd_epi16(native(a), native(b)));
#else
  const auto high = [](Words x) __attribute__((always_inline)) {
    return Words::of(Simd<std::int32_t>::of(x.raw).raw >> 16);
  };
  const Words x = Words::of(a.raw), y = Words::of(b.raw);
  return high(x) * high(y) + high(x << 16) * high(y << 16);
#endif
}

/// Reads one byte into each lane, and extends its sign if Byte has one.
template <class Byte>
STEPWELL_INLINE Shorts load_bytes(const std::byte* from) {
#ifdef __AVX512F__
  const auto bytes = base::read_as<__m256i>(from);
  return Shorts::of(std::is_signed_v<Byte> ? _mm512_cvtepi8_epi16(bytes)
                                           : _mm512_cvtepu8_epi16(bytes));
#elif defined(__AVX2__)
  const auto bytes = base::read_as<__m128i>(from);
  return Shorts::of(std::is_signed_v<Byte> ? _mm256_cvtepi8_epi16(bytes)
                                           : _mm256_cvtepu8_epi16(bytes));
#else
  using Bytes = typename VectorOf<Byte, Shorts::kLanes>::Type;
  return Shorts::of(__builtin_convertvector(base::read_as<Bytes>(from), Shorts::Raw));
#endif
}

/// Writes the lanes of `a`, and then those of `b`, as bytes. Each must be below 256.
STEPWELL_INLINE void store_bytes(Shorts a, Shorts b, std::byte* to) {
#ifdef __AVX512F__
  const __m512i packed = _mm512_packus_epi16(native(a), native(b));
  base::write_as(to, _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), packed));
#elif defined(__AVX2__)
  base::write_as(to, _mm256_permute4x64_epi64(_mm256_packus_epi16(native(a), native(b)), 0xd8));
#else
  using Bytes = VectorOf<std::uint8_t, Shorts::kLanes>::Type;
  base::write_as(to, __builtin_convertvector(a.raw, Bytes));
  base::write_as(to + sizeof(Bytes), __builtin_convertvector(b.raw, Bytes));
#endif
}

#ifdef __F16C__
/// Converts the low and the high half of each lane from fp16.
STEPWELL_INLINE void widen_fp16_pairs(Words pairs, Floats& low, Floats& high) {
#ifdef __AVX512F__
  const Shorts lanes = Shorts::lane_numbers();
  const __m512i apart = _mm512_permutexvar_epi16(native(lanes * 2 + (lanes >> 4)), native(pairs));
  low = Floats::of(_mm512_cvtph_ps(_mm512_castsi512_si256(apart)));
  high = Floats::of(_mm512_cvtph_ps(_mm512_extracti64x4_epi64(apart, 1)));
#else
  constexpr long long kLows = 0x0d0c090805040100, kHighs = 0x0f0e0b0a07060302;
  const __m256i apart = _mm256_permute4x64_epi64(
      _mm256_shuffle_epi8(native(pairs), _mm256_setr_epi64x(kLows, kHighs, kLows, kHighs)), 0xd8);
  low = Floats::of(_mm256_cvtph_ps(_mm256_castsi256_si128(apart)));
  high = Floats::of(_mm256_cvtph_ps(_mm256_extracti128_si256(apart, 1)));
#endif
}

/// The reverse, which rounds to nearest.
STEPWELL_INLINE void store_fp16_pairs(Floats low, Floats high, std::byte* to) {
#ifdef __AVX512F__
  const auto halves = [](Floats x) __attribute__((always_inline)) {
    return _mm512_castsi256_si512(_mm512_maskz_cvtps_ph(0xffff, x.raw, _MM_FROUND_TO_NEAREST_INT));
  };
  const Shorts lanes = Shorts::lane_numbers();
  const Shorts in_turn = (lanes >> 1) + (lanes & 1) * Shorts::kLanes;
  base::write_as(to, _mm512_permutex2var_epi16(halves(low), native(in_turn), halves(high)));
#else
  const __m128i lows = _mm256_cvtps_ph(low.raw, _MM_FROUND_TO_NEAREST_INT);
  const __m128i highs = _mm256_cvtps_ph(high.raw, _MM_FROUND_TO_NEAREST_INT);
  base::write_as(to, _mm_unpacklo_epi16(lows, highs));
  base::write_as(to + sizeof lows, _mm_unpackhi_epi16(lows, highs));
#endif
}
#endif

#ifdef __AVX2__
/// As the general spread_largest(). One instruction finds the smallest of eight lanes, and so the
/// largest of their complements.
STEPWELL_INLINE Shorts spread_largest(Shorts x) {
  const auto largest_of_sixteen = [](__m256i y) __attribute__((always_inline)) {
    return ~_mm_minpos_epu16(
        ~_mm_max_epu16(_mm256_castsi256_si128(y), _mm256_extracti128_si256(y, 1)));
  };
#ifdef __AVX512F__
  const __m256i sixteen =
      _mm256_max_epu16(_mm512_castsi512_si256(native(x)), _mm512_extracti64x4_epi64(native(x), 1));
  return Shorts::of(_mm512_broadcastw_epi16(largest_of_sixteen(sixteen)));
#else
  return Shorts::of(_mm256_broadcastw_epi16(largest_of_sixteen(native(x))));
#endif
}
#endif

}  // namespace stepwell::cpu::STEPWELL_ISA
