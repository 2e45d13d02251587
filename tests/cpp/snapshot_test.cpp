#include "stepwell/internal/snapshot.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "support.h"
#include "table/snapshot/segment.h"

namespace stepwell::test {
namespace {

class Snapshots : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(folder); }

  const std::filesystem::path folder =
      std::filesystem::path(testing::TempDir()) / ("snapshot" + std::to_string(getpid()));
};

float rounded_to(DType dtype, float x, std::span<const float> row) {
  if (dtype == DType::float16) return static_cast<float>(kFp16.value(kFp16.nearest(x)));
  if (dtype == DType::bfloat16) return static_cast<float>(kBf16.value(kBf16.nearest(x)));
  if (dtype == DType::float32) return x;
  const float scale = std::max(std::ranges::max(row), -std::ranges::min(row)) / 127;
  return std::nearbyint(x / scale) * scale;
}

TEST_F(Snapshots, EveryTypeAndWidthRoundsAndPoolsAlikeOnEveryInstructionSet) {
  const std::vector<std::uint64_t> keys{3, 0, UINT64_MAX, 3, 77};  // The last has no row.
  const std::int64_t lengths[] = {0, 5};
  const float weights[] = {1, -2, 0.3f, 4, 5};
  for (const std::size_t dim : {1, 3, 8, 15, 16, 17, 40}) {
    Table table(static_cast<std::int64_t>(dim), {.init = init::Normal{0, 1}});
    std::vector<float> rows(4 * dim), found(5 * dim), bags(2 * dim);
    table.pull(std::span(keys).first(4), rows);
    for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16, DType::int8}) {
      std::vector<float> expected(5 * dim), sums(2 * dim);
      for (std::size_t i = 0; i < rows.size(); ++i) {
        expected[i] = rounded_to(dtype, rows[i], std::span(rows).subspan(i / dim * dim, dim));
        const volatile float term = expected[i] * weights[i / dim];
        sums[dim + i % dim] += term;
      }
      for_each_isa([&] {
        table.export_to(folder, {dtype});
        const Snapshot served(folder);
        served.lookup(keys, found);
        EXPECT_EQ(found, expected) << dim;
        const detail::Ids ids{{keys, lengths, weights}, 2};
        const detail::Layout layout({{served.dim(), ""}}, {{}});
        detail::embed(std::array{&served}, detail::group_ids("test", layout, {&ids, 1}), bags);
        EXPECT_EQ(bags, sums) << dim;
      });
    }
  }
}

TEST_F(Snapshots, KeysThatCrowdTheFirstAndLastBucketsAreFound) {
  std::vector<std::uint64_t> keys;
  for (std::uint64_t i = 0; i < 400; ++i) {
    const std::uint64_t hash = i % 2 ? ~(i / 2) : i / 2;
    keys.push_back(table::key_of(hash));
    ASSERT_EQ(table::export_hash(keys.back()), hash);
  }
  Table table(1);
  std::vector<float> rows(keys.size()), found(keys.size());
  table.pull(keys, rows);
  for (const std::ptrdiff_t erased : {0, 2, 30, 399}) {
    table.erase({keys.begin(), keys.begin() + erased});
    table.export_to(folder, {.delta = true});
    table.lookup(keys, rows);
    const Snapshot served(folder);
    served.lookup(keys, found);
    EXPECT_EQ(found, rows);
    EXPECT_THAT(served.keys(), testing::UnorderedElementsAreArray(table.keys()));
  }
}

TEST_F(Snapshots, LookupsAndItemsFollowManyDeltas) {
  std::vector<std::uint64_t> keys(5001);
  std::iota(keys.begin(), keys.end(), 0);
  std::vector<float> rows(3 * keys.size()), found(rows.size());
  Table table(3, {.rule = rules::Adam{.rowwise = true}, .dtype = DType::bfloat16});
  table.pull(keys, rows);
  table.export_to(folder);
  Snapshot refreshed(folder);
  for (std::size_t delta = 0; delta < 16; ++delta) {
    if (delta == 8) table.reset_state(rules::SGD{.lr = 1, .momentum = 0.5});
    table.push({&keys[60 * delta], 100}, std::vector<float>(300, 1));
    table.erase({&keys[50 * delta], 9});
    table.export_to(folder, {.delta = true});
  }
  refreshed.refresh();
  ASSERT_EQ(detail::inspect(refreshed).deltas, 16);
  table.lookup(keys, rows);
  for (const Snapshot& served : {Snapshot(folder), refreshed}) {
    served.lookup(keys, found);
    EXPECT_EQ(found, rows);
  }
  std::ranges::fill(found, 0);
  for (TableItems items = Snapshot(folder).items(999); const auto batch = items.next();) {
    for (std::size_t i = 0; i < batch->rows.size(); ++i) {
      found[3 * batch->keys[i / 3] + i % 3] += batch->rows[i];
    }
  }
  EXPECT_EQ(found, rows);
}

TEST_F(Snapshots, BadArgumentsAreRefused) {
  const Table table(2);
  EXPECT_THAT([&] { table.export_to(folder, {DType::float64}); }, refuses("int8, got float64"));
  table.export_to(folder);
  const std::uint64_t keys[2] = {};
  float rows[3];
  bool found[3];
  EXPECT_THAT([&] { Snapshot(folder).lookup(keys, rows); }, refuses("room for 4 values, got 3"));
  EXPECT_THAT([&] { Snapshot(folder).contains(keys, found); }, refuses("room for 2 values"));
}

}  // namespace
}  // namespace stepwell::test
