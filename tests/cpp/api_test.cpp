// What releases promise of the C++ API. Each line is code that a program may hold, so none may be
// changed or removed. Options and settings are promised to designated initializers only.
#include <gtest/gtest.h>

#include "stepwell/stepwell.h"

namespace {

namespace sw = stepwell;

template <class Result, class Found>
constexpr bool kGives = std::is_convertible_v<Found, Result>;

void a_program(sw::Optimizer& optimizer, sw::Table& table, sw::TensorView t, sw::Table::Keys keys,
               std::span<float> rows) {
  sw::Workspace workspace;
  const sw::Context context{
      .threads = 1, .workspace = &workspace, .stream = nullptr, .streams = {}};
  const sw::Group group{.rule = sw::rules::Muon{.adjust_lr_fn = sw::rules::Muon::LrRatio::original},
                        .master_weights = true,
                        .state_dtype = sw::DType::none,
                        .lazy = false,
                        .live = {.lr = t, .beta1 = t, .beta2 = t, .eps = t, .weight_decay = t},
                        .ema_decay = 0.5};
  const sw::StepOptions options{
      .max_grad_norm = 1.0,
      .skip_nonfinite = true,
      .loss_scale = sw::DynamicLossScale{.init_scale = 2, .growth_interval = 3},
      .seed = 0,
      .skip = t,
      .grad_scale = 1.0,
      .name_of = nullptr,
      .products = {.multiply = nullptr, .float32_is_exact = true, .allocate = nullptr}};
  const sw::Parameter parameter{.weight = t,
                                .grad = sw::RowSparse{t, t},
                                .step = t,
                                .master = t,
                                .moments = {sw::Moment{t, t}},
                                .group = 0,
                                .id = 7,
                                .average = t};
  sw::StepStatus status{.dynamic_scale = 0,
                        .finite_streak = 0,
                        .skipped_steps = 0,
                        .skipped_streak = 0,
                        .on_device = t};
  sw::step({&parameter, 1}, {&group, 1}, options, status, context);
  sw::fetch_status(status, context);
  sw::read_master(t, t, t, context);
  const auto [moments, count, average_dtype, master_dtype] = [&] {
    const sw::StateSpec spec = sw::state_spec(group, t.dtype());
    return std::tuple(spec.moments, spec.moment_count, spec.average_dtype, spec.master_dtype);
  }();
  sw::convert_moment(moments[count], {t, t}, {t, t}, context);
  sw::set_num_threads(sw::num_threads() + int{sw::has_cuda()} + int{average_dtype == master_dtype});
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

void use_a_collection(std::vector<sw::Table> tables, sw::Table::Keys keys, std::span<float> out) {
  sw::TableCollection features(std::move(tables), {{"name", 0, true, 0}});
  const sw::TableCollection::Bags inputs[] = {{keys, {}, out, true}};
  const sw::TableCollection::Gradient gradients[] = {{features.pull(1, inputs, out), out}};
  features.lookup(1, inputs, out);
  features.push(gradients, features.squared_norm(gradients));
  features.push(gradients[0].pass, gradients[0].grad);
  gradients[0].pass.weight_gradients(0, out, out);
  features.table(0) = sw::Table(features.dim() + features.column(0), {});
}

void serve(const sw::Table& table, sw::Snapshot::Keys keys, std::span<float> rows,
           std::span<bool> found) {
  table.export_to("", {sw::DType::int8, true, sw::Progress()});
  sw::Snapshot snapshot("");
  const sw::Snapshot copy(snapshot);
  if (snapshot.refresh(nullptr) && copy.size() > copy.dim()) copy.lookup(keys, rows);
  copy.contains(keys, found);
}

void train_and_resume(sw::Optimizer& optimizer, sw::TableCollection& features, sw::TensorView t,
                      sw::Table::Keys keys, std::span<float> rows) {
  const sw::TableCollection::Bags inputs[] = {{keys}};
  optimizer.add_gradient(optimizer.add("features", features), features.pull(1, inputs, rows), rows);
  const std::size_t weight = optimizer.add("weight", t, t);
  optimizer.add_buffer("buffer", t);
  optimizer.write_master(weight, t);
  optimizer.update(weight, t);
  optimizer.train();
  optimizer.eval();
  optimizer.swap_in_average();
  optimizer.swap_back();
  if (sw::checkpoint::exists("")) optimizer.save("", optimizer.load("").as_int(), {.delta = true});
  const std::uint64_t hashed[] = {sw::hash_key("")};
  const sw::TableCollection::Bags known[] = {{hashed}};
  sw::SnapshotCollection({sw::Snapshot("")}, {{.name = "name"}}).lookup(1, known, rows);
}

/// The functions above never run. Unless something may call them, the compiler drops them, and a
/// function that is declared but no longer defined would pass.
TEST(Api, Links) {
  const auto keep = [](auto* function) {
    auto* volatile kept = function;
    EXPECT_NE(kept, nullptr);
  };
  keep(a_program);
  keep(use_a_collection);
  keep(serve);
  keep(train_and_resume);
}

TEST(Api, Interpolates) {
  std::vector<double> value{1}, end{3};
  sw::interpolate(value, end, 0.5, {});
  EXPECT_EQ(value[0], 2);
}

}  // namespace
