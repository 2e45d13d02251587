// The list of storage formats. A format's position in it is its id at run time.
#pragma once

#include <array>

#include "formats/block8.h"
#include "formats/elementwise.h"
#include "lane/type_list.h"

namespace stepwell::format {

using F32 = Exact<float>;
using F64 = Exact<double>;

using All = TypeList<F32, F64, Nearest<Bf16>, Nearest<Fp16>, Stochastic<Bf16>, Stochastic<Fp16>,
                     Mastered<Bf16>, Mastered<Fp16>, Tracked<Fp16>, Split, Block8<false>,
                     Block8<true>, Tracked<Bf16>>;
using Id = std::uint8_t;

template <class Format>
inline constexpr Id kId = All::kId<Format>;

/// The memory that a format takes.
struct Sizes {
  std::uint8_t main;   // Bytes per element.
  std::uint8_t extra;  // Bytes per element in the second array.
  std::uint8_t scale;  // Bytes per block in the second array.
};

template <class Format>
inline constexpr Sizes kSizesOf = [] {
  Sizes sizes{sizeof(typename Format::Stored), 0, 0};
  if constexpr (!std::is_void_v<typename Format::Extra>)
    sizes.extra = sizeof(typename Format::Extra);
  if constexpr (Scaled<Format>) sizes.scale = sizeof(typename Format::Scale);
  return sizes;
}();

/// The sizes of every format, indexed by id.
inline constexpr auto kSizes = [] {
  std::array<Sizes, All::kSize> sizes{};
  All::for_each([&]<class Format>() { sizes[kId<Format>] = kSizesOf<Format>; });
  return sizes;
}();

}  // namespace stepwell::format
