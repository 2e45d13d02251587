// What releases promise of the C++ API. Each line is code that a program may hold, so none may be
// changed or removed. Positional and designated initializers pin the order of members.
#include <gtest/gtest.h>

#include "stepwell/embedding.h"
#include "stepwell/shards.h"
#include "stepwell/stepwell.h"

namespace {

namespace sw = stepwell;

template <class Result, class Found>
constexpr bool kGives = std::is_convertible_v<Found, Result>;

[[maybe_unused]] void a_program(sw::Optimizer& optimizer, sw::Table& table, sw::TensorView t,
                                sw::Table::Keys keys, std::span<float> rows) {
  sw::Workspace workspace;
  const sw::Context context{
      .threads = 1, .workspace = &workspace, .stream = nullptr, .streams = {}};
  const sw::Group group{sw::rules::Sum{}, true, sw::DType::none, false, {t, t, t, t, t}};
  const sw::StepOptions options{1.0, true, sw::DynamicLossScale{2, 3}, 0, t, 1.0, nullptr};
  const sw::Parameter parameter{t, sw::RowSparse{t, t}, t, t, {sw::Moment{t, t}}, 0};
  sw::StepStatus status{0, 0, 0, 0, false, 0, std::nullopt, t};
  sw::step({&parameter, 1}, {&group, 1}, options, status, context);
  sw::fetch_status(status, context);
  sw::read_master(t, t, t, context);
  const auto [moments, count, moment_dtype, master_dtype] = [&] {
    const sw::StateSpec spec = sw::state_spec(group, t.dtype());
    return std::tuple(spec.moments, spec.moment_count, spec.moment_dtype, spec.master_dtype);
  }();
  sw::convert_moment(moments[count], {t, t}, {t, t}, context);
  sw::set_num_threads(sw::num_threads() + int{sw::has_cuda()} + int{moment_dtype == master_dtype});
  sw::prefer_huge_pages(t.data(), sw::version().size() + sw::instruction_set().size());

  const sw::MomentumTensor momentum{t, t, t, t, t, 0};
  const sw::AdamTensor adam{t, t, t, t, t, t, t, t};
  const sw::AdamWTensor adamw{t, t, t, t, t, t, t, t, 0, 1, true};
  sw::merged_momentum({&momentum, 1}, {0.9, 1, false, t}, context);
  sw::merged_adam({&adam, 1}, {t, t, t, false, t, false}, context);
  sw::merged_adamw({&adamw, 1}, {}, context);

  optimizer.set_gradient(optimizer.add(t, t, optimizer.add_group(optimizer.group(0))), {});
  optimizer.set_lr(optimizer.loss_scale() * sw::loss_scale(optimizer.options(), optimizer.step()));
  optimizer.read_master(optimizer.fetch_status().skipped, optimizer.state()[0].tensor);

  table = sw::Table(table.dim(), {sw::rules::Lion{}, sw::init::Constant{0}, 0, 1, 1, 1});
  table.pull(keys, rows);
  table.lookup(table.keys(), rows);
  table.push(keys, rows, sw::Duplicates::sequential);
  table.assign(keys, rows);
  table.set_row_lr(keys, rows);
  table.set_lr(table.lr());
  table.evict(table.erase(keys) + table.stats().rows);
  table.save("", {true, sw::Progress()});
  table.save_paddle("", {"", 1, nullptr});
  table = sw::Table::deserialize(sw::Table::load("", nullptr).serialize());
  table = sw::Table::load_paddle("", table.options(), nullptr).table;
  static_assert(kGives<const sw::Error&, sw::InvalidArgument> &&
                kGives<const sw::Error&, sw::FileError>);
}

[[maybe_unused]] void use_a_collection(std::vector<sw::Table> tables, sw::Table::Keys keys,
                                       std::span<float> out) {
  sw::TableCollection features(std::move(tables), {{"name", 0, true, 0}});
  const sw::TableCollection::Bags inputs[] = {{keys, {}, out, true}};
  const sw::TableCollection::Gradient gradients[] = {{features.pull(1, inputs, out), out}};
  features.lookup(1, inputs, out);
  features.push(gradients, features.squared_norm(gradients));
  features.push(gradients[0].pass, gradients[0].grad);
  gradients[0].pass.weight_gradients(0, out, out);
  features.table(0) = sw::Table(features.dim() + features.column(0), {});
}

[[maybe_unused]] void serve(const sw::Table& table, sw::Snapshot::Keys keys, std::span<float> rows,
                            std::span<bool> found) {
  table.export_to("", {sw::DType::int8, true, sw::Progress()});
  sw::Snapshot snapshot("");
  const sw::Snapshot copy(snapshot);
  if (snapshot.refresh(nullptr) && copy.size() > copy.dim()) copy.lookup(keys, rows);
  copy.contains(keys, found);
}

TEST(Api, LaterAdditionsKeepTheirPlaces) {
  EXPECT_EQ(sw::Rule(sw::rules::RMSprop{1, 0, 0, 0, 0, false, false}).index(), 6);
  EXPECT_EQ(sw::Rule(sw::rules::FTRL{1, 0, 0, 0, false}).index(), 7);
  const sw::Parameter parameter{{}, {}, {}, {}, {}, 0, 7};
  const sw::MomentSpec moment{"", false, 0, sw::DType::float32, true};
  EXPECT_EQ(parameter.id, 7);
  EXPECT_TRUE(moment.may_start_late);
  EXPECT_TRUE(sw::state_spec({sw::rules::SGD{}}, moment.dtype).count_may_start_late);
}

TEST(Api, MuonScheduleFreeAndAveragesKeepTheirPlaces) {
  using sw::rules::Muon;
  sw::rules::AdamWScheduleFree free{1, 0, 0, 0, 0, 0, 0, 2, false, 0, -1, 0, 0};
  free.advance();
  EXPECT_EQ(sw::Rule(free).index(), 8);
  const Muon muon{1, 0, 0, true, {1, 0, 0}, 0, 5, Muon::LrRatio::match_rms_adamw, false, false};
  const sw::Group group{muon, true, sw::DType::none, false, {}, 0.5};
  EXPECT_EQ(group.rule.index(), 9);
  EXPECT_EQ(sw::state_spec(group, sw::DType::bfloat16).average_dtype, sw::DType::float32);
  const sw::MatrixProducts products{nullptr, sw::DType::float32, sw::DType::bfloat16, true,
                                    nullptr};
  const sw::StepOptions options{.products = products};
  const sw::MatrixProduct product{{}, {}, {}, sw::Parameter{}.average, 1, 0};
  std::vector<double> value{1}, end{3};
  sw::interpolate(value, end, product.alpha / 2, {});
  EXPECT_EQ(value[0], 2);
}

TEST(Api, RulesKeepTheirPlaces) {
  using namespace sw::rules;
  const sw::Rule rules[] = {SGD{1, 0, 0, 0, false, false},
                            Adam{1, 0, 0, 0, 0, false, false},
                            AdamW{1, 0, 0, 0, 0, false, false},
                            Adagrad{1, 0, 0, 0, 0, false, false},
                            Sum{},
                            Lion{1, 0, 0, 0, false}};
  for (std::size_t i = 0; i < std::size(rules); ++i) EXPECT_EQ(rules[i].index(), i);
}

}  // namespace
