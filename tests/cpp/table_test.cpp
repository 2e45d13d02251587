#include <unistd.h>

#include <map>
#include <numeric>

#include "reference.h"
#include "support.h"

namespace stepwell::test {
namespace {

using Keys = std::vector<std::uint64_t>;

/// A table of Sum rows that start at 1, as a plain map.
struct Model {
  struct Item {
    int count = 0;
    int age = 0;
    std::optional<float> value;
  };

  std::map<std::uint64_t, Item> items;

  void expect_equal(const Table& table, const Keys& universe) const {
    std::vector<float> found(universe.size());
    table.lookup(universe, found);
    std::int64_t rows = 0;
    for (std::size_t i = 0; i < universe.size(); ++i) {
      const auto item = items.find(universe[i]);
      const std::optional<float> value = item == items.end() ? std::nullopt : item->second.value;
      ASSERT_EQ(found[i], value.value_or(0)) << universe[i];
      rows += value ? 1 : 0;
    }
    ASSERT_EQ(table.stats().rows, rows);
    ASSERT_EQ(table.stats().pending, std::ssize(items) - rows);
  }
};

TEST(Table, RandomOperationsEqualAPlainMap) {
  const auto folder =
      std::filesystem::path(testing::TempDir()) / ("table" + std::to_string(getpid()));
  std::mt19937_64 generator(1);
  // Enough keys for partitions to grow, with the values that tables like to reserve.
  Keys universe{0, 1, UINT64_MAX, UINT64_MAX - 1, std::uint64_t{1} << 63};
  while (universe.size() < 120000)
    universe.push_back(universe.size() % 2 ? generator() : universe.size() << 32);

  Table table(1, {.rule = rules::Sum{}, .init = init::Constant{1}, .min_count = 2});
  table.save(folder);
  Model model;
  for (int round = 0; round < 120; ++round) {
    Keys keys(generator() % (round % 3 ? 40000 : 30));
    const std::size_t among = round % 5 ? universe.size() : 50;
    for (std::uint64_t& key : keys) key = universe[generator() % among];
    std::vector<float> values(keys.size());
    for (float& value : values) value = static_cast<float>(generator() % 9);

    const std::uint64_t choice = generator() % 12;
    if (choice < 5) {
      table.pull(keys, values);
      for (const std::uint64_t key : keys) {
        Model::Item& item = model.items[key];
        item.age = 0;
        if (++item.count >= 2 && !item.value) item.value = 1;
      }
      for (std::size_t i = 0; i < keys.size(); ++i) {
        ASSERT_EQ(values[i], model.items[keys[i]].value.value_or(0));
      }
    } else if (choice < 7) {
      table.push(keys, values);
      for (std::size_t i = 0; i < keys.size(); ++i) {
        const auto item = model.items.find(keys[i]);
        if (item == model.items.end()) continue;
        if (auto& value = item->second.value) *value += values[i];
      }
    } else if (choice == 7) {
      table.assign(keys, values);
      for (std::size_t i = 0; i < keys.size(); ++i) {
        model.items[keys[i]] = {model.items[keys[i]].count, 0, values[i]};
      }
    } else if (choice == 8) {
      table.erase(keys);
      for (const std::uint64_t key : keys) model.items.erase(key);
    } else if (choice == 9) {
      table.evict(2);
      for (auto& [key, item] : model.items) ++item.age;
      std::erase_if(model.items, [](const auto& pair) { return pair.second.age > 2; });
    } else {
      table.save(folder, {.delta = true});
      if (choice == 11) table = Table::load(folder);
    }
    if (round % 10 != 9) continue;
    ASSERT_NO_FATAL_FAILURE(model.expect_equal(table, universe)) << round;
  }
  model.expect_equal(Table::deserialize(table.serialize()), universe);
  std::filesystem::remove_all(folder);
}

// One key fills a task beyond what 16 bits can number, and wide rows need several windows of sums.
TEST(Table, SumsTheGradientsOfLargeTasks) {
  for (const auto& [dim, size, among] :
       {std::tuple{1, 150000, 1000}, std::tuple{65536, 120, 100}}) {
    std::mt19937_64 generator(1);
    Keys keys(static_cast<std::size_t>(size));
    std::map<std::uint64_t, float> occurrences;
    for (std::uint64_t& key : keys) ++occurrences[key = generator() % 2 ? 0 : generator() % among];
    Table table(dim, {.rule = rules::Sum{}, .init = init::Constant{0}});
    std::vector<float> rows(keys.size() * dim);
    table.pull(keys, rows);
    table.push(keys, std::vector<float>(rows.size(), 1));
    table.push(keys, std::vector<float>(rows.size(), 2), Duplicates::sequential);
    table.lookup(keys, rows);
    for (std::size_t i = 0; i < rows.size(); ++i)
      ASSERT_EQ(rows[i], 3 * occurrences[keys[i / dim]]);
  }
}

TEST(Table, ReportsOnItsKeys) {
  Table table(1, {.min_count = 2});
  Keys keys(2000);
  std::iota(keys.begin(), keys.end(), 0);
  std::vector<float> rows(keys.begin(), keys.end());
  table.assign(keys, rows);
  table.pull(Keys{5, 5000, 5}, std::span(rows).first(3));

  bool found[3];
  std::int64_t counts[3];
  table.contains(Keys{5, 5000, 6000}, found);
  table.counts(Keys{5, 5000, 6000}, counts);
  EXPECT_THAT(found, testing::ElementsAre(true, false, false));
  EXPECT_THAT(counts, testing::ElementsAre(2, 1, 0));
  EXPECT_THAT([&] { table.counts(keys, counts); }, refuses("for each of 2000 keys, got 3"));

  Keys seen;
  for (TableItems items = table.items(3); const auto batch = items.next();) {
    EXPECT_EQ(batch->rows, std::vector<float>(batch->keys.begin(), batch->keys.end()));
    seen.insert(seen.end(), batch->keys.begin(), batch->keys.end());
    table.erase(batch->keys);
  }
  std::ranges::sort(seen);
  EXPECT_EQ(seen, keys);
}

const Rule kRowRules[] = {
    rules::Sum{},
    rules::SGD{.lr = 0.1, .weight_decay = 0.1},
    rules::SGD{.lr = 0.1, .momentum = 0.9, .dampening = 0.5},
    rules::Adam{.lr = 0.1, .weight_decay = 0.1, .amsgrad = true},
    rules::AdamW{.lr = 0.1, .maximize = true},
    rules::Adagrad{.lr = 0.1, .lr_decay = 0.1, .initial_accumulator_value = 0.5},
    rules::RMSprop{.lr = 0.01, .weight_decay = 0.1, .momentum = 0.5},
    rules::RMSprop{.lr = 0.01, .alpha = 0.9, .centered = true, .maximize = true},
    rules::FTRL{.lr = 0.3, .beta = 0, .l1 = 0.5, .l2 = 0.1},
    rules::Adagrad{.lr = 0.1, .weight_decay = 0.1, .rowwise = true},
    rules::Adam{.lr = 0.1, .weight_decay = 0.1, .amsgrad = true, .rowwise = true},
    rules::AdamW{.lr = 0.1, .rowwise = true},
};

TEST(Table, EachRowFollowsTheReferenceAtEveryWidth) {
  std::mt19937 generator(1);
  for_each_isa([&] {
    for (const Rule& rule : std::span(kRowRules).first(std::size(kRowRules) - 3)) {
      for (const std::size_t dim : {1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 33, 300}) {
        Table table(static_cast<std::int64_t>(dim), {.rule = rule, .init = init::Constant{0.5}});
        const Keys all{0, 1, 2};
        std::vector<float> rows(3 * dim), grad(dim);
        table.pull(all, rows);
        std::vector<Reference> expected(3 * dim);
        for (Reference& element : expected) element.p = 0.5;
        for (int step = 0; step < 12; ++step) {
          const std::uint64_t key = generator() % 3;
          for (std::size_t i = 0; i < dim; ++i) {
            grad[i] = std::normal_distribution<float>()(generator);
            expected[key * dim + i].step(rule, grad[i]);
          }
          table.push({&key, 1}, grad);
        }
        table.lookup(all, rows);
        for (std::size_t i = 0; i < rows.size(); ++i)
          ASSERT_NEAR(rows[i], expected[i].p, 2e-5) << dim;
      }
    }
  });
}

TEST(Table, GivesTheSameBitsOnAnyInstructionSetAndThreadCount) {
  const Initializer initializers[] = {init::Uniform{}, init::Normal{}, init::TruncatedNormal{}};
  for (const Rule& rule : kRowRules) {
    Bytes first;
    int threads = 0;
    for_each_isa([&] {
      set_num_threads(++threads);
      std::mt19937 generator(1);
      Table table(21, {rule, initializers[(&rule - kRowRules) % 3], 3, 1, 0.7, 4000});
      Keys keys(5000);
      std::vector<float> rows(keys.size() * 21);
      for (const Duplicates duplicates :
           {Duplicates::sum, Duplicates::mean, Duplicates::sequential}) {
        for (std::uint64_t& key : keys) key = generator() % 8000;
        table.pull(keys, rows);
        table.push(keys, rows, duplicates);
      }
      EXPECT_GT(table.stats().evicted, 0);
      if (first.empty()) first = table.serialize();
      EXPECT_TRUE(table.serialize() == first);
    });
  }
  set_num_threads(0);
}

TEST(Table, ConfigureChangesOnlyWhatIsSet) {
  Table table(1, {.min_count = 2});
  const Keys keys{1, 1, 2, 2, 2};
  std::vector<float> rows(keys.size());
  table.pull(keys, rows);
  table.configure({.max_rows = 1});
  EXPECT_EQ(table.keys(), Keys{2});
  table.configure({.max_rows = TableChanges::kNoLimit});
  EXPECT_FALSE(table.options().max_rows);
  EXPECT_EQ(table.options().min_count, 2);
}

TEST(Table, AProgressCallbackMayReadTheTableButNotChangeIt) {
  const auto folder =
      std::filesystem::path(testing::TempDir()) / ("progress" + std::to_string(getpid()));
  Table table(1);
  const Progress progress = [&](double) {
    EXPECT_EQ(table.stats().rows, 0);
    EXPECT_THROW(table.evict(0), Error);
    EXPECT_THROW(Table(1).save(folder), Error);
  };
  table.save(folder, {.progress = progress});
  std::filesystem::remove_all(folder);
}

TEST(Table, RefusesBuffersOfTheWrongSize) {
  Table table(4, {.rule = rules::SGD{}});
  const Keys keys{1, 2};
  std::vector<float> rows(7);
  EXPECT_THAT([&] { table.pull(keys, rows); }, refuses("4 numbers for each of 2 keys, got 7"));
  EXPECT_THAT([&] { table.push(keys, rows); }, refuses("4 numbers for each of 2 keys, got 7"));
  EXPECT_THAT([&] { table.assign(keys, rows); }, refuses("4 numbers for each of 2 keys, got 7"));
  EXPECT_EQ(table.stats().rows, 0);
}

}  // namespace
}  // namespace stepwell::test
