// Searching ascending keys for many ids at once.
#include <algorithm>

#include "stepwell/internal/snapshot.h"
#include "table/index/batch.h"

namespace stepwell {

/// Several binary searches go in step and without branches, so that their cache misses overlap.
void detail::find_sorted(std::span<const std::int64_t> keys, std::span<const std::int64_t> ids,
                         std::optional<std::int64_t> padding, std::int64_t* places) {
  constexpr std::size_t kTogether = 32;
  const auto search = [=](std::size_t begin, std::size_t end) {
    for (std::size_t count = 0; begin < end; begin += count) {
      count = std::min(kTogether, end - begin);
      const std::int64_t* const own = &ids[begin];
      std::size_t found[kTogether] = {};
      for (std::size_t left = keys.size(); left > 1; left -= left / 2) {
        for (std::size_t i = 0; i < count; ++i) {
          found[i] += left / 2 & -std::size_t{keys[found[i] + left / 2] <= own[i]};
        }
      }
      for (std::size_t i = 0; i < count; ++i) {
        const bool is_there = !keys.empty() && keys[found[i]] == own[i] && own[i] != padding;
        places[begin + i] = static_cast<std::int64_t>(is_there ? found[i] : keys.size());
      }
    }
  };
  table::for_each_range(ids.size(), table::work_of(ids.size(), 0), search);
}

}  // namespace stepwell
