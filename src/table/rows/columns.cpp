#include "table/rows/columns.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/bytes.h"
#include "cpu/row_kernels.h"
#include "formats/half.h"
#include "rules/select.h"

namespace stepwell::table {

void Column::reset(std::byte* stored) const {
  if (dtype == DType::bfloat16) {
    const auto bits = static_cast<std::uint16_t>(format::Bf16::nearest(initial));
    std::fill_n(reinterpret_cast<std::uint16_t*>(stored), width, bits);
  } else {
    std::fill_n(reinterpret_cast<float*>(stored), width, initial);
  }
}

void Column::decode(const std::byte* stored, float* floats) const {
  if (dtype != DType::bfloat16) {
    std::memcpy(floats, stored, bytes());
    return;
  }
  for (std::size_t i = 0; i < width; ++i) {
    floats[i] = format::Bf16::widen(std::uint32_t{base::read_as<std::uint16_t>(stored + 2 * i)});
  }
}

void Column::encode(const float* floats, std::byte* stored) const {
  if (dtype != DType::bfloat16) {
    std::memcpy(stored, floats, bytes());
    return;
  }
  constexpr float kLargest = 0x1.fep127f;
  for (std::size_t i = 0; i < width; ++i) {
    const float x =
        std::isfinite(floats[i]) ? std::clamp(floats[i], -kLargest, kLargest) : floats[i];
    base::write_as(stored + 2 * i, static_cast<std::uint16_t>(format::Bf16::nearest(x)));
  }
}

std::vector<Column> columns_of(std::int64_t dim, const std::optional<Rule>& rule, bool has_factors,
                               DType of_vectors) {
  using rule::Buffer;
  using rule::Extent;
  std::vector<Column> columns;
  std::uint32_t used[Column::kHomes] = {};
  const auto add = [&](const Buffer& buffer, Column::Home home, double initial) {
    const bool is_vector = buffer.extent == Extent::element;
    const auto width = static_cast<std::uint32_t>(is_vector ? dim : 1);
    const bool is_count = buffer.precision == rule::Precision::count;
    const DType dtype = is_vector ? of_vectors : is_count ? DType::int32 : DType::float32;
    if (!is_vector) used[home] = cpu::scalars_after(used[home]);
    columns.push_back({buffer.name, home, used[home], width, is_vector, dtype, buffer.values,
                       static_cast<float>(initial)});
    used[home] += static_cast<std::uint32_t>(columns.back().bytes());
  };

  add({"weights"}, Column::kWeights, 0);
  const auto add_state = [&]<class R>(const auto& settings) {
    const auto add_all = [&](std::span<const Buffer> buffers, Extent extent) {
      for (const Buffer& buffer : buffers) {
        if (buffer.extent == extent) add(buffer, Column::kState, buffer.start.under(settings));
      }
    };
    add_all(R::kState, Extent::element);
    add_all(rule::row_buffers_of(R::kClock), Extent::row);
    add_all(R::kState, Extent::row);
  };
  if (rule) rule::select_for_rows(*rule, add_state);
  if (has_factors) add({"lr_factor", base::Range::non_negative, Extent::row}, Column::kFactors, 1);
  return columns;
}

bool have_same_columns(const Rule& a, const Rule& b) {
  bool same = false;
  rule::select_for_rows(a, [&]<class R, class Settings>(const Settings& of_a) {
    rule::select_for_rows(b, [&]<class Other, class OtherSettings>(const OtherSettings& of_b) {
      if constexpr (std::is_same_v<R, Other> && std::is_same_v<Settings, OtherSettings>) {
        same = std::ranges::all_of(R::kState, [&](const rule::Buffer& buffer) {
          return buffer.start.under(of_a) == buffer.start.under(of_b);
        });
      }
    });
  });
  return same;
}

void check_row_rule(const base::Call& call, const Rule& rule) {
  if (const char* name = rule::name_if_it_needs_host(rule)) {
    call.refuse({"the rule"}, "must be one for rows, got ", name);
  }
  base::check_settings(call, rule);
}

std::string describe(const Rule& rule) {
  std::string text;
  rule::select_for_rows(rule, [&]<class R>(const auto& settings) {
    text = std::string(settings.kName) + R::kVariant;
  });
  return text;
}

}  // namespace stepwell::table
