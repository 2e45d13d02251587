#include "step/matrices/adafactor_executor.h"

#include <algorithm>
#include <map>
#include <optional>

#include "cpu/adafactor.h"
#include "cuda/adafactor.h"
#include "plan/layout.h"

namespace stepwell::stepping {
namespace {

/// The rows and columns in a slab, unless one matrix has more. On a CPU their sums should stay in
/// the cache, and a GPU needs enough work for each launch.
constexpr std::int64_t kCpuSlabLines = 1 << 16;
constexpr std::int64_t kGpuSlabLines = 1 << 20;

/// The most scratch memory of tensors that a GPU takes in one round.
constexpr std::int64_t kRoundBytes = 8 << 20;

constexpr std::int64_t kMinBandRows = 64;
constexpr std::int64_t kMaxBands = 64;

void check_dialect(const base::Call& call, const Rule& rule, std::size_t group) {
  const auto check = [&](const char* name, double value, base::Range range) {
    base::check_range(call, {name, group, true}, value, range);
  };
  const auto check_exponent = [&](const char* name, double value) {
    if (value > 0) call.refuse({name, group, true}, "must not be positive, got ", value);
  };
  if (const auto* const torch = std::get_if<rules::Adafactor>(&rule)) {
    check("eps1", torch->eps1.value_or(0), base::Range::non_negative);
    check_exponent("beta2_decay", torch->beta2_decay);
  } else if (const auto* const other = std::get_if<rules::AdafactorTransformers>(&rule)) {
    check("beta1", other->beta1.value_or(0), base::Range::below_one);
    check_exponent("decay_rate", other->decay_rate);
  }
}

/// Points the tensor's scratch arrays into `memory`, if there is any. Returns their bytes.
std::int64_t lay_out_scratch(plan::Factoring& tensor, std::int64_t all_matrices, Device device,
                             std::byte* memory) {
  std::int64_t used = 0;
  const auto take = [&](std::int64_t bytes) {
    const std::int64_t offset = std::exchange(used, used + plan::round_up(bytes));
    return memory ? memory + offset : nullptr;
  };
  const std::int64_t matrices = tensor.is_matrix ? tensor.matrices : 0;
  const std::int64_t width = tensor.is_float64 ? 8 : 4;
  tensor.totals = reinterpret_cast<double*>(take((plan::kFirstBandTotal + tensor.bands) * 8));
  tensor.sums = reinterpret_cast<double*>(take(matrices * tensor.lines() * 8));
  tensor.scales = take(matrices * tensor.lines() * width);
  tensor.band_sums = take(matrices * tensor.bands * tensor.columns * width);
  if (device.type == DeviceType::cpu && tensor.is_matrix && all_matrices == 1 &&
      tensor.columns == tensor.whole_columns) {
    tensor.weighted_sums = take(tensor.bands * tensor.columns * width);
  }
  return used;
}

}  // namespace

void AdafactorExecutor::bind(const plan::Plan& plan, plan::HostNumbers&) {
  for (std::size_t i = 0; i < groups_.size(); ++i) check_dialect(call_, groups_[i].rule, i);
  // Each device's jobs are in the order of their parameters.
  std::map<int, const plan::Job*> next_job;
  members_.reserve(parameters_.size());
  for (const Parameter& parameter : parameters_) {
    if (!parameter.grad.values || !rule::is_adafactor(groups_[parameter.group].rule)) continue;
    const Device device = base::home_of(parameter.weight);
    const plan::Job*& job = next_job[device.type == DeviceType::cpu ? -1 : device.index];
    if (!job) job = plan.jobs_on(device).data();
    while (job->schedule != parameter.group || job->work != rule::Work::measure) ++job;
    const Member member = member_of(plan, *job++, parameter);
    if (member.tensor.whole_size > 0) members_.push_back(member);
  }
}

AdafactorExecutor::Member AdafactorExecutor::member_of(const plan::Plan& plan, const plan::Job& job,
                                                       const Parameter& parameter) const {
  const TensorView& weight = parameter.weight;
  if (base::is_complex(weight.dtype())) {
    call_.refuse({"the weight", job.id}, "must be real for Adafactor");
  }
  if (job.sparse) call_.refuse({"the gradient", job.id}, "must be dense for Adafactor");
  Member member{&job, base::home_of(weight)};
  plan::Factoring& tensor = member.tensor;
  tensor.is_float64 = weight.dtype() == DType::float64;
  const Rule& rule = groups_[parameter.group].rule;
  const auto* const torch = std::get_if<rules::Adafactor>(&rule);
  tensor.formula =
      torch ? rule::Adafactor::of(*torch, tensor.is_float64)
            : rule::Adafactor::of(std::get<rules::AdafactorTransformers>(rule), tensor.is_float64);
  tensor.grad_factor = plan.schedules[job.schedule].grad_factor;
  tensor.ema_decay = plan.schedules[job.schedule].decay;
  tensor.seed = plan.seed;
  tensor.id = job.id;
  tensor.checksum = plan::stream_of(parameter.master_checksum).main;
  find_shape(member, parameter);
  return member;
}

void AdafactorExecutor::find_shape(Member& member, const Parameter& parameter) const {
  plan::Factoring& tensor = member.tensor;
  const std::span<const std::int64_t> shape = parameter.weight.shape();
  auto place = peers_ ? peers_->place_of(tensor.id) : std::nullopt;
  if (place && !place->team.holds_parts) place.reset();
  const std::span<const std::int64_t> whole = place ? place->whole_shape : shape;
  if (place) member.team = place->team;
  tensor.whole_size = 1;
  for (const std::int64_t size : whole) tensor.whole_size *= static_cast<double>(size);
  tensor.is_matrix = shape.size() >= 2;
  tensor.rows = tensor.matrices = member.matrices = 1;
  tensor.columns = parameter.weight.size();
  if (!tensor.is_matrix) return;

  const std::size_t row_dim = shape.size() - 2;
  for (const std::int64_t size : shape.first(row_dim)) member.matrices *= size;
  tensor.rows = shape[row_dim];
  tensor.columns = shape[row_dim + 1];
  tensor.whole_rows = whole[row_dim];
  tensor.whole_columns = whole[row_dim + 1];
  if (place) {
    const auto is_of_matrix = [&](std::size_t dim) { return dim >= row_dim; };
    member.matrices_are_split = std::ranges::any_of(place->split_dims, is_of_matrix);
    if (member.matrices_are_split && !std::ranges::all_of(place->split_dims, is_of_matrix)) {
      call_.refuse({"the weight", tensor.id},
                   "is sharded both in its last two dimensions and in an earlier one, which "
                   "Adafactor does not support");
    }
  }
  if (place && parameter.weight.size() > 0) {
    tensor.first_row = place->offsets[row_dim];
    tensor.first_column = place->offsets[row_dim + 1];
  }
  const auto moments = [&](std::size_t index, const char* name, std::int64_t each) {
    const TensorView& given = parameter.moments[index].values;
    if (given.size() != member.matrices * each || !given.strides().empty()) {
      call_.refuse({name, tensor.id}, "must be ", member.matrices * each,
                   " contiguous numbers, got shape ", base::shape_of(given));
    }
    return plan::stream_of(given).main;
  };
  tensor.row_moments = moments(0, "the moment by row", tensor.whole_rows);
  tensor.column_moments = moments(1, "the moment by column", tensor.whole_columns);
  const std::int64_t lines = base::on_gpu(parameter.weight) ? kGpuSlabLines : kCpuSlabLines;
  const std::int64_t fit = lines / std::max<std::int64_t>(tensor.lines(), 1);
  tensor.matrices = std::min(std::max<std::int64_t>(fit, 1), member.matrices);
  tensor.bands = std::clamp<std::int64_t>(tensor.rows / kMinBandRows, 1, kMaxBands);
}

void AdafactorExecutor::reserve(const plan::Verdict& verdict) {
  if (verdict.skipped()) return;
  // A process must not let its own share decide in what order it exchanges sums with the others.
  const auto may_join = [](const Member& member) {
    return member.device.type == DeviceType::cuda && member.tensor.matrices == member.matrices &&
           !member.team.holds_parts;
  };
  const Member* before = nullptr;
  std::int64_t used = 0;
  for (Member& member : members_) {
    const std::int64_t bytes =
        lay_out_scratch(member.tensor, member.matrices, member.device, nullptr);
    const bool joins = before && may_join(*before) && may_join(member) &&
                       base::same_device(before->device, member.device) &&
                       used + bytes <= kRoundBytes;
    member.scratch_offset = joins ? used : 0;
    used = member.scratch_offset + bytes;
    scratch_.require(member.device, used);
    before = &member;
  }
  scratch_.allocate();
}

void AdafactorExecutor::apply(const plan::Verdict& verdict) {
  if (verdict.skipped()) return;
  std::vector<plan::FactoredJob> round;
  for (auto at = members_.begin(); at != members_.end();) {
    const Member& first = *at;
    round.clear();
    do {
      round.push_back({at->job, ready(*at, verdict.grad_factor)});
      ++at;
    } while (at != members_.end() && at->scratch_offset != 0);
    apply(first, round);
  }
}

plan::Factoring AdafactorExecutor::ready(const Member& member, double grad_factor) {
  plan::Factoring tensor = member.tensor;
  lay_out_scratch(tensor, member.matrices, member.device,
                  scratch_.on(member.device) + member.scratch_offset);
  tensor.grad_factor *= grad_factor;
  if (const plan::Number& count = member.job->steps_taken; count.device.type == DeviceType::cpu) {
    tensor.step_value = format::load_number(count.address, count.dtype);
  } else {
    tensor.step_address = count.address;
    tensor.step_dtype = count.dtype;
  }
  return tensor;
}

void AdafactorExecutor::add_up(const Member& member, const TensorView& sums) const {
  if (member.team.repeats_a_part) peers_->set_to_zero(sums);
  peers_->add_up(member.team, sums);
}

/// Processes that split a matrix each get the sums of all its rows and columns, by adding up their
/// own with zeros elsewhere. So each keeps the whole matrix's moments.
void AdafactorExecutor::apply(const Member& member, std::span<plan::FactoredJob> round) {
  using enum plan::FactorPass;
  plan::Factoring& tensor = round[0].tensor;
  const Device device = member.device;
  std::optional<cuda::FactorPasses> on_gpu;
  const auto run = [&](plan::FactorPass pass) {
    if (device.type == DeviceType::cuda) {
      if (!on_gpu) on_gpu.emplace(scratch_.queue_on(device), round);
      on_gpu->run(pass);
    } else if (tensor.is_matrix || pass >= plan::FactorPass::measure) {
      cpu::run_pass(pass, *member.job, tensor, threads_);
    }
  };
  const std::int64_t slab = tensor.matrices;
  const auto for_each_slab = [&](const auto& work) {
    tensor.first_matrix = 0;
    do {
      tensor.matrices = std::min(slab, member.matrices - tensor.first_matrix);
      if (slab < member.matrices) on_gpu.reset();
      work();
      tensor.first_matrix += slab;
    } while (tensor.first_matrix < member.matrices);
  };

  for_each_slab([&] {
    const TensorView sums(tensor.sums, DType::float64, tensor.matrices * tensor.lines(), device);
    if (member.matrices_are_split) peers_->set_to_zero(sums);
    run(sum);
    if (member.matrices_are_split) add_up(member, sums);
    run(blend);
    run(plan::FactorPass::measure);
  });
  if (member.team.holds_parts) add_up(member, {tensor.totals, DType::float64, 2, device});
  for_each_slab([&] {
    if (slab < member.matrices) run(scale);
    run(move);
  });
}

}  // namespace stepwell::stepping
