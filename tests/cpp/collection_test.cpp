#include <unistd.h>

#include <map>

#include "support.h"

namespace stepwell::test {
namespace {

using Bags = TableCollection::Bags;

/// One feature's input, with bags of up to five keys. Key 0 is the padding of feature 2.
struct RandomBags {
  RandomBags(std::size_t samples, std::mt19937_64& generator) : lengths(samples) {
    for (std::int64_t& length : lengths) {
      length = static_cast<std::int64_t>(generator() % 6);
      for (std::int64_t i = 0; i < length; ++i) {
        keys.push_back(generator() % samples << 40);
        weights.push_back(static_cast<float>(generator() % 4));
      }
    }
  }

  std::vector<std::uint64_t> keys;
  std::vector<std::int64_t> lengths;
  std::vector<float> weights;
};

const std::vector<TableCollection::Feature> kFeatures = {
    {.name = "item"},
    {.name = "user", .table = 1},
    {.name = "history", .mean = true, .padding = 0}};

/// Two tables, of which features 0 and 2 share the first. Rows add what is pushed.
TableCollection three_features() {
  std::vector<Table> tables;
  for (const int dim : {16, 3}) tables.emplace_back(dim, TableOptions{.rule = rules::Sum{}});
  return {std::move(tables), kFeatures};
}

TEST(Collection, PartsOfItAreReadAndTrainedInOneUpdate) {
  std::vector<Table> tables;
  const TableOptions options{.rule = rules::Adagrad{.lr = 1, .eps = 0}, .init = init::Constant{1}};
  tables.emplace_back(1, options);
  tables.emplace_back(1, options);
  tables.emplace_back(1, TableOptions{});
  const std::uint64_t keys[] = {7, 8}, others[] = {7, 9};
  tables[2].assign({keys, 1}, std::vector{5.0f});
  TableCollection features(std::move(tables), {{.name = "user", .lr_scale = 0.5},
                                               {.name = "item", .table = 1},
                                               {.name = "country", .table = 2, .lr_scale = 0}});
  const std::size_t only[] = {2, 0};
  const std::vector<float> weights{2, 2}, ones(4, 1);
  const Bags inputs[] = {{keys}, {keys, {}, weights, true}};
  std::vector<float> pooled(4), rows(2), negatives(2), of_weights(2);
  const TableCollection::Gradient gradients[] = {
      {features.pull(2, inputs, pooled, only), ones},
      {features.pull_rows(1, keys, rows), std::span(ones).first(2)},
      {features.pull_rows(1, others, negatives, false), std::span(ones).first(2)}};
  EXPECT_EQ(pooled, (std::vector<float>{5, 2, 0, 2}));
  EXPECT_EQ(negatives, (std::vector<float>{1, 0}));
  gradients[0].pass.weight_gradients(0, ones, of_weights);
  EXPECT_EQ(of_weights, (std::vector<float>{1, 1}));
  EXPECT_EQ(features.squared_norm(gradients), (4 + 4) + (4 + 1));

  features.push(gradients);  // Adagrad's first update is its lr.
  for (const auto& [feature, expected] :
       {std::pair{0u, std::vector{0.5f, 0.5f}}, {1u, {0.0f, 0.0f}}, {2u, {5.0f, 0.0f}}}) {
    features.lookup_rows(feature, keys, rows);
    EXPECT_EQ(rows, expected);
  }
  EXPECT_EQ(features.table(1).stats().rows + features.table(2).stats().rows, 3);
  const std::size_t twice[] = {0, 0};
  EXPECT_THROW(features.lookup(2, inputs, pooled, twice), InvalidArgument);
}

class CollectionOfSize : public testing::TestWithParam<std::size_t> {};

TEST_P(CollectionOfSize, EqualsLoopsOverItsBags) {
  const std::size_t samples = GetParam();
  std::mt19937_64 generator(1);
  TableCollection features = three_features();
  const auto dim = static_cast<std::size_t>(features.dim());
  const RandomBags given[] = {{samples, generator}, {samples, generator}, {samples, generator}};
  std::vector<Bags> inputs;
  for (const RandomBags& bags : given) {
    inputs.push_back({bags.keys, bags.lengths, bags.weights, true});
  }
  std::vector<float> out(samples * dim), grad(out.size());
  for (float& g : grad) g = static_cast<float>(generator() % 5) - 2;
  const TableCollection::Pass pass = features.pull(samples, inputs, out);

  struct Row {
    std::vector<float> before;
    std::vector<double> gradient;
  };
  std::map<std::pair<std::size_t, std::uint64_t>, Row> rows;  // By table and key.
  for (std::size_t f = 0; f < 3; ++f) {
    const auto& [keys, lengths, weights] = given[f];
    const auto width = static_cast<std::size_t>(features.table(f % 2).dim());
    std::vector<float> of_weights(keys.size());
    pass.weight_gradients(f, grad, of_weights);
    for (std::size_t sample = 0, first = 0; sample < samples; ++sample) {
      const auto bag = std::span(keys).subspan(first, static_cast<std::size_t>(lengths[sample]));
      const auto kept = static_cast<double>(std::ssize(bag) - std::ranges::count(bag, 0));
      const std::size_t at = sample * dim + static_cast<std::size_t>(features.column(f));
      std::vector<double> pooled(width);
      for (const std::uint64_t key : bag) {
        const std::size_t position = first++;
        const double share = f < 2 ? 1 : key == 0 ? 0 : 1 / kept;
        Row& row = rows[{f % 2, key}];
        row.before.resize(width);
        row.gradient.resize(width);
        features.table(f % 2).lookup({&key, 1}, row.before);
        double of_weight = 0;
        for (std::size_t i = 0; i < width; ++i) {
          pooled[i] += share * weights[position] * row.before[i];
          row.gradient[i] += share * weights[position] * grad[at + i];
          of_weight += share * row.before[i] * grad[at + i];
        }
        ASSERT_NEAR(of_weights[position], of_weight, 1e-6);
      }
      for (std::size_t i = 0; i < width; ++i) ASSERT_NEAR(out[at + i], pooled[i], 1e-6);
    }
  }

  double squares = 0;
  for (const auto& [place, row] : rows) {
    for (const double g : row.gradient) squares += g * g;
  }
  const TableCollection::Gradient twice[] = {{pass, grad}, {pass, grad}};
  EXPECT_NEAR(features.squared_norm(twice), 4 * squares, 1e-5 * squares);
  features.push(twice, 0.25);
  for (const auto& [place, row] : rows) {
    std::vector<float> after(row.before.size());
    features.table(place.first).lookup({&place.second, 1}, after);
    for (std::size_t i = 0; i < after.size(); ++i) {
      ASSERT_NEAR(after[i], row.before[i] + row.gradient[i] / 2, 1e-4);
    }
  }
}

// The larger batch is split into tasks.
INSTANTIATE_TEST_SUITE_P(Samples, CollectionOfSize, testing::Values(9, 4000));

TEST_P(CollectionOfSize, IsServedFromItsExports) {
  const std::size_t samples = GetParam();
  std::mt19937_64 generator(2);
  TableCollection features = three_features();
  const RandomBags seen(samples, generator), asked(samples, generator);
  const Bags trained{seen.keys, seen.lengths}, bags{asked.keys, asked.lengths, asked.weights};
  std::vector<float> expected(samples * static_cast<std::size_t>(features.dim())), out = expected;
  features.pull(samples, std::array{trained, trained, trained}, out);
  features.lookup(samples, std::array{bags, bags, bags}, expected);

  const auto folder =
      std::filesystem::path(testing::TempDir()) / ("served" + std::to_string(getpid()));
  features.table(0).export_to(folder / "0");
  features.table(1).export_to(folder / "1");
  const SnapshotCollection served({Snapshot(folder / "0"), Snapshot(folder / "1")}, kFeatures);
  served.lookup(samples, std::array{bags, bags, bags}, out);
  EXPECT_EQ(out, expected);
  EXPECT_EQ(served.column(2), 19);
  EXPECT_THAT([&] { served.lookup(samples, {&bags, 1}, out); },
              refuses("one for each of 3 features"));
  std::filesystem::remove_all(folder);
}

TEST(Collection, RefusesATableThatNoFeatureReads) {
  std::vector<Table> tables;
  for (const int dim : {4, 4}) tables.emplace_back(dim);
  EXPECT_THAT([&] { TableCollection(std::move(tables), {{"user"}, {"item"}}); },
              refuses("tables[1] has no feature"));
}

TEST(Collection, ARefusedCallChangesNoTable) {
  using testing::HasSubstr, testing::ThrowsMessage;
  TableCollection features = three_features();
  const std::uint64_t keys[] = {1, 2};
  const std::int64_t too_long[] = {2, 1};
  const Bags good[] = {{keys}, {keys}, {keys}}, bad[] = {{keys}, {keys}, {keys, too_long}};
  std::vector<float> out(2 * static_cast<std::size_t>(features.dim()));
  EXPECT_THAT([&] { features.pull(2, bad, out); },
              ThrowsMessage<InvalidArgument>(HasSubstr("history")));
  EXPECT_THROW(features.pull(2, std::span(good).first(2), out), InvalidArgument);
  EXPECT_THROW(features.pull(2, good, std::span(out).first(3)), InvalidArgument);
  features.lookup(2, good, out);
  EXPECT_EQ(features.table(0).stats().rows, 0);

  const TableCollection::Pass pass = features.pull(2, good, out);
  std::vector<float> grad(out.size(), 1), again(out.size());
  EXPECT_THROW(three_features().push(pass, grad), InvalidArgument);
  grad.back() = 1e10f;
  EXPECT_THROW(features.push(pass, grad, 1e30), InvalidArgument);
  EXPECT_THROW(features.column(9), InvalidArgument);
  grad.back() = INFINITY;
  EXPECT_THROW(features.push(pass, grad), InvalidArgument);
  features.lookup(2, good, again);
  EXPECT_EQ(again, out);
}

}  // namespace
}  // namespace stepwell::test
