// One thread's few adjacent elements of a tensor, in any format and layout. Arrays here are indexed
// only by constants, once loops are unrolled, so that they stay in registers.
#pragma once

#include "cuda/path.h"
#include "formats/random.h"

namespace stepwell::cuda {

/// The position of the first sorted row that is not below `row`.
STEPWELL_INLINE std::int64_t find_row(const Sparse& sparse, std::uint64_t row) {
  return partition_point(sparse.count, [&](std::int64_t i) { return sparse.sorted_rows[i] < row; });
}

/// A thread's pack starts at element `first`. Counted from there, the thread updates [begin, end),
/// and the tensor has the elements [0, held).
struct Place {
  std::int64_t first;
  int begin, end, held;
  bool is_whole = false;  // Known to have all its elements, at addresses that suit vector loads.
  bool has_next = false;  // Whether the thread's next pack is a whole one, `stride` further on.
  int stride = 0;

  template <int kWidth>
  STEPWELL_INLINE static Place whole(std::int64_t first, bool has_next = false, int stride = 0) {
    return {first, 0, kWidth, kWidth, true, has_next, stride};
  }

  template <int kWidth>
  STEPWELL_INLINE static Place within(std::int64_t first, std::int64_t from, std::int64_t to,
                                      std::int64_t size) {
    const auto local = [&](std::int64_t element) {
      return static_cast<int>(clamped<std::int64_t>(element - first, 0, kWidth));
    };
    return {first, local(from), local(to), local(size)};
  }

  STEPWELL_INLINE bool has(int i) const { return i >= begin && i < end; }
  STEPWELL_INLINE Place all_held() const {
    return {first, 0, held, held, is_whole, has_next, stride};
  }
};

template <class T>
STEPWELL_INLINE T* in_global_memory(std::byte* address) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(address));
#endif
  return reinterpret_cast<T*>(address);
}

/// Starts to bring `address` into the L2 cache, without waiting or taking a register.
STEPWELL_INLINE void prefetch([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
#endif
}

template <int kWords>
struct alignas(4 * kWords) [[gnu::may_alias]] Vector {
  std::uint32_t words[kWords];
};

/// kWidth elements as they are in memory, of at most kMaxBytes each. Absent ones are zero.
template <int kWidth, int kMaxBytes>
class Raw {
 public:
  template <class Stored>
  STEPWELL_INLINE auto get(int i) const {
    if constexpr (sizeof(Stored) == 8) {
      return words_[2 * i] | std::uint64_t{words_[2 * i + 1]} << 32;
    } else {
      const int bit = i * 8 * int{sizeof(Stored)};
      return static_cast<std::uint32_t>(static_cast<Stored>(words_[bit / 32] >> bit % 32));
    }
  }

  STEPWELL_INLINE bool is_zero() const {
    std::uint32_t bits = 0;
    STEPWELL_UNROLL
    for (const std::uint32_t word : words_) bits |= word;
    return bits == 0;
  }

  /// Once for each element.
  template <class Stored, class U>
  STEPWELL_INLINE void put(int i, U value) {
    if constexpr (sizeof(Stored) == 8) {
      words_[2 * i] = static_cast<std::uint32_t>(value);
      words_[2 * i + 1] = static_cast<std::uint32_t>(value >> 32);
    } else {
      const int bit = i * 8 * int{sizeof(Stored)};
      words_[bit / 32] |= std::uint32_t{static_cast<std::make_unsigned_t<Stored>>(value)}
                          << bit % 32;
    }
  }

  /// `bytes` per element, or 0 for no array at all.
  template <bool kLoad>
  STEPWELL_INLINE void transfer(std::byte* array, int bytes, const Path& path, const Place& place) {
    if constexpr (kMaxBytes == 8) {
      if (bytes == 8) transfer_as<kLoad, std::uint64_t>(array, path, place);
    } else {
      if constexpr (kMaxBytes == 4) {
        if (bytes == 4) transfer_as<kLoad, std::uint32_t>(array, path, place);
      }
      if constexpr (kWidth == 8) {
        if (bytes == 2) transfer_as<kLoad, std::uint16_t>(array, path, place);
        if (bytes == 1) transfer_as<kLoad, std::uint8_t>(array, path, place);
      }
    }
    if (kLoad && place.has_next && bytes > 0) {
      prefetch(array + place.first * bytes + place.stride * bytes);
    }
  }

 private:
  template <bool kLoad, class Stored>
  STEPWELL_INLINE void transfer_as(std::byte* array, const Path& path, const Place& place) {
    constexpr int kWords = kWidth * int{sizeof(Stored)} / 4, kStep = kWords < 4 ? kWords : 4;
    constexpr std::int64_t kBytes = sizeof(Stored);
    if (!path.contiguous()) {
      follow<kLoad, Stored>(array, path, place);
    } else if (place.is_whole || (place.end - place.begin == kWidth &&
                                  reinterpret_cast<std::uintptr_t>(array) % (4 * kStep) == 0)) {
      auto* const vectors = in_global_memory<Vector<kStep>>(array + place.first * kBytes);
      STEPWELL_UNROLL
      for (int v = 0; v < kWords / kStep; ++v) {
        Vector<kStep> vector{};
        if constexpr (kLoad) vector = vectors[v];
        STEPWELL_UNROLL
        for (int w = 0; w < kStep; ++w) {
          if constexpr (kLoad) words_[v * kStep + w] = vector.words[w];
          if constexpr (!kLoad) vector.words[w] = words_[v * kStep + w];
        }
        if constexpr (!kLoad) vectors[v] = vector;
      }
    } else {
      STEPWELL_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        if (place.has(i)) transfer_one<kLoad, Stored>(i, array, place.first + i);
      }
    }
  }

  template <bool kLoad, class Stored>
  STEPWELL_INLINE void transfer_one(int i, std::byte* array, std::int64_t offset) {
    Stored& element = *in_global_memory<Stored>(array + offset * std::int64_t{sizeof(Stored)});
    if constexpr (kLoad) put<Stored>(i, element);
    if constexpr (!kLoad) element = static_cast<Stored>(get<Stored>(i));
  }

  template <bool kLoad, class Stored>
  STEPWELL_INLINE void follow(std::byte* array, const Path& path, const Place& place) {
    if (path.uses_cursor && place.end - place.begin == kWidth) {
      if (Cursor cursor(path, place.first); cursor.reach() >= kWidth) {
        STEPWELL_UNROLL
        for (int i = 0; i < kWidth; ++i) transfer_one<kLoad, Stored>(i, array, cursor.next());
        return;
      }
    }
    // Locating an element takes much code, so this loop stays rolled, and picks registers by masks.
    using U = decltype(get<Stored>(0));
    Raw<kWidth, kMaxBytes> before = *this;
    STEPWELL_KEEP_LOOP
    for (int i = place.begin; i < place.end; ++i) {
      const std::int64_t offset = path.offset_of(place.first + i);
      Stored& element = *in_global_memory<Stored>(array + offset * std::int64_t{sizeof(Stored)});
      U value = kLoad ? U{element} : U{0};
      STEPWELL_UNROLL
      for (int j = 0; j < kWidth; ++j) {
        const U mask = j == i ? ~U{0} : U{0};
        if constexpr (kLoad) put<Stored>(j, get<Stored>(j) | (value & mask));
        if constexpr (!kLoad) value |= before.template get<Stored>(j) & mask;
      }
      if constexpr (!kLoad) element = static_cast<Stored>(value);
    }
  }

  std::uint32_t words_[kWidth * kMaxBytes / 4] = {};
};

/// The formats that an operand may have in some kernel. With kAtRunTime its id chooses, and may
/// match none; without, there is one at most.
template <bool kAtRunTime, class... Formats>
struct Choice {
  static constexpr bool kScaled = (format::Scaled<Formats> || ...);
  static constexpr bool kMayBeSplit = (std::is_same_v<Formats, format::Split> || ...);

  template <class Visit>
  STEPWELL_INLINE static void dispatch([[maybe_unused]] format::Id id,
                                       [[maybe_unused]] Visit visit) {
    (void)(((!kAtRunTime || id == format::kId<Formats>) &&
            (visit.template operator()<Formats>(), true)) ||
           ...);
  }
};

struct Array {
  Stream stream;
  format::Id format;
  Path main, extra;

  /// One of a job's operands, with its strides.
  STEPWELL_INLINE static Array of(const Launch& launch, const Job& job, int operand) {
    Array result{job.streams.of[operand], job.formats[operand], {}, {}};
    if (job.paths.offset) {
      result.main = Path::of(launch, launch[job.paths].main[operand]);
      if (operand == kWeight) result.extra = Path::of(launch, launch[job.paths].master);
    }
    return result;
  }
};

/// A lane of one float that is known not to be NaN, for which a format's test `x == x` folds away.
struct NeverNan {
  float value;

  STEPWELL_INLINE friend std::uint32_t to_bits(NeverNan x) { return lane::to_bits(x.value); }
  STEPWELL_INLINE friend std::uint32_t if_equal(NeverNan, NeverNan, std::uint32_t yes,
                                                std::uint32_t) {
    return yes;
  }
};

/// The formats that test for NaN when they round. A GPU rounds to fp16 in one instruction.
template <class Format>
inline constexpr bool kTestsForNan =
    format::Scaled<Format> || std::is_same_v<Format, format::Split>;
template <template <class> class Format>
inline constexpr bool kTestsForNan<Format<format::Bf16>> = true;

/// kWidth values of type T, on their way from and to an array in one of Formats.
template <class Formats, class T, int kWidth>
class Pack {
 public:
  using Values = T[kWidth];

  /// The usual case has no NaN, and no element that its block must cut down.
  template <bool kIsUsual, class F>
  using Lane = std::conditional_t<kIsUsual && kTestsForNan<F>, NeverNan, T>;

  /// Only starts the loads, so that those of several packs are in flight together.
  STEPWELL_INLINE void fetch(const Array& array, const Place& place) {
    transfer<true>(array, place, main_, extra_);
    if (!has_scale(array.format) || place.held == 0) return;
    scale_ = *scale_at(array, place);
    if (place.has_next) prefetch(scale_at(array, place) + place.stride / format::kBlock);
  }

  STEPWELL_INLINE void decode(format::Id id, Values& values) const {
    Formats::dispatch(id, [&]<class F>() {
      STEPWELL_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        const auto main = main_.template get<typename F::Stored>(i);
        if constexpr (format::Scaled<F>) {
          values[i] = format::Bf16::widen(F::decode(main, F::floor_of(scale_ >> F::kDroppedBits)));
        } else if constexpr (std::is_void_v<typename F::Extra>) {
          values[i] = F::decode(main, main);
        } else {
          values[i] = F::decode(main, extra_.template get<typename F::Extra>(i));
        }
      }
    });
  }

  /// Of the values' grid points, where they share a scale.
  template <bool kIsUsual = false>
  STEPWELL_INLINE static format::Peaks peaks(format::Id id, const Values& values, std::uint32_t key,
                                             const Place& place, int operand) {
    format::Peaks result;
    Formats::dispatch(id, [&]<class F>() {
      if constexpr (format::Scaled<F>) {
        STEPWELL_UNROLL
        for (int i = 0; i < kWidth; ++i) {
          const Lane<kIsUsual, F> value{values[i]};
          result.add({F::grid_point(F::dither(value, draw<F>(key, place, i, operand)) >> 16)});
        }
      }
    });
    return result;
  }

  /// Whether all bits in the main array are.
  STEPWELL_INLINE bool is_zero() const { return main_.is_zero(); }

  STEPWELL_INLINE std::uint32_t old_top() const {
    return scale_ >> format::Block8<false>::kDroppedBits;
  }

  /// Turns `top` from the old one into the new, if this is an 8-bit moment with or without a sign.
  template <bool kSigned>
  STEPWELL_INLINE static void move_top(format::Id id, format::Peaks peaks, std::uint32_t& top,
                                       bool& has_cut) {
    Formats::dispatch(id, [&]<class F>() {
      if constexpr (std::is_same_v<F, format::Block8<!kSigned>>)
        top = F::top_of(peaks, top, has_cut);
    });
  }

  /// Whether move_top() might give less than `top`, unless another moment has been cut.
  STEPWELL_INLINE static bool may_cut(format::Id id, std::uint32_t top, std::uint32_t old_top) {
    bool result = false;
    Formats::dispatch(id, [&]<class F>() {
      if constexpr (format::Scaled<F>) result = F::may_cut(top, old_top, false);
    });
    return result;
  }

  /// The sum of the checksum's terms, if this is a split master, and else 0.
  STEPWELL_INLINE std::uint32_t checksum(format::Id id, const Place& place) const {
    return checksum_of(id, main_, extra_, place);
  }

  /// Returns the checksum() of what it has stored.
  template <bool kIsUsual = false>
  STEPWELL_INLINE static std::uint32_t store(const Array& array, const Values& values,
                                             std::uint32_t key, const Place& place, int operand,
                                             std::uint32_t crew_top) {
    Storage main, extra;
    Formats::dispatch(array.format, [&]<class F>() {
      STEPWELL_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        const decltype(lane::to_bits(T{})) chance = draw<F>(key, place, i, operand);
        const Lane<kIsUsual, F> value{values[i]};
        if constexpr (format::Scaled<F>) {
          std::uint32_t dithered = F::dither(value, chance) >> 16;
          if constexpr (!kIsUsual) dithered = F::cut_to(dithered, crew_top);
          main.template put<typename F::Stored>(i, F::encode(dithered, F::floor_of(crew_top)));
        } else {
          const auto encoded = F::encode(value, chance);
          main.template put<typename F::Stored>(i, encoded.main);
          if constexpr (!std::is_void_v<typename F::Extra>) {
            extra.template put<typename F::Extra>(i, encoded.extra);
          }
        }
      }
    });
    transfer<false>(array, place, main, extra);
    if (has_scale(array.format) && place.held > 0 && place.first % format::kBlock == 0) {
      *scale_at(array, place) = crew_top << format::Block8<false>::kDroppedBits;
    }
    return checksum_of(array.format, main, extra, place);
  }

  STEPWELL_INLINE static bool has_scale(format::Id id) {
    static_assert(!Formats::kScaled || kWidth * kCrew == format::kBlock);
    bool scaled = false;
    Formats::dispatch(id, [&]<class F>() { scaled = format::Scaled<F>; });
    return scaled;
  }

 private:
  using Storage = Raw<kWidth, sizeof(T)>;

  STEPWELL_INLINE static std::uint32_t checksum_of(format::Id id, const Storage& main,
                                                   const Storage& extra, const Place& place) {
    std::uint32_t sum = 0;
    Formats::dispatch(id, [&]<class F>() {
      if constexpr (std::is_same_v<F, format::Split>) {
        STEPWELL_UNROLL
        for (int i = 0; i < kWidth; ++i) {
          const std::uint32_t term = F::checksum_term(main.template get<typename F::Stored>(i),
                                                      extra.template get<typename F::Extra>(i));
          sum += place.has(i) ? term : 0;
        }
      }
    });
    return sum;
  }

  /// The draw for element i of a pack in format F. A pack starts at an even element.
  template <class F>
  STEPWELL_INLINE static std::uint32_t draw(std::uint32_t key, const Place& place, int i,
                                            int operand) {
    if constexpr (format::Randomized<F>) {
      const auto noise = format::pair_noise(key, place.first, static_cast<std::uint32_t>(i / 2));
      return format::share_of_pair<F>(format::draw(noise, operand), i % 2 == 1);
    } else {
      return 0;
    }
  }

  STEPWELL_INLINE static std::uint32_t* scale_at(const Array& array, const Place& place) {
    return in_global_memory<std::uint32_t>(array.stream.extra) +
           static_cast<std::uint64_t>(place.first) / format::kBlock;
  }

  /// Codes that share a scale travel together, even if the thread works on only some of them.
  template <bool kLoad>
  STEPWELL_INLINE static void transfer(const Array& array, const Place& place, Storage& main,
                                       Storage& extra) {
    int main_bytes = 0, extra_bytes = 0;
    Formats::dispatch(array.format, [&]<class F>() {
      constexpr format::Sizes kSizes = format::kSizesOf<F>;
      main_bytes = kSizes.main;
      extra_bytes = kSizes.extra;
    });
    main.template transfer<kLoad>(array.stream.main, main_bytes, array.main,
                                  has_scale(array.format) ? place.all_held() : place);
    extra.template transfer<kLoad>(array.stream.extra, extra_bytes, array.extra, place);
  }

  Storage main_, extra_;
  std::uint32_t scale_ = 0;
};

}  // namespace stepwell::cuda
