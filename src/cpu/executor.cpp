#include "cpu/executor.h"

#include <bit>
#include <cfloat>
#include <cstring>

#include "cpu/isa.h"
#include "cpu/threads.h"
#include "formats/random.h"

namespace stepwell::cpu {
namespace {

/// Returns the number of this step, from 1, and may have the job's count advanced when it is
/// applied.
std::int64_t count_step(const Job& job, bool advances, plan::HostNumbers& host) {
  if (!job.steps_taken) return 1;
  const double step = host.read(plan::step_count_of(job)) + 1;
  if (advances) host.write_later(job.steps_taken, step);
  return static_cast<std::int64_t>(step);
}

template <class R, class Settings>
auto coefficients_of(const plan::Schedule& schedule, Settings settings, std::int64_t step,
                     plan::HostNumbers& host) {
  if constexpr (R::kClock == rule::Clock::powers) {
    if (const auto& [first, second] = schedule.powers; first.number) {
      const double power1 = host.read(first), power2 = host.read(second);
      if (schedule.advances_powers) {
        host.write_later(first.number, power1 * settings.beta1);
        host.write_later(second.number, power2 * settings.beta2);
      }
      settings.lr *= schedule.lr_ratio;
      return R::from_powers(settings, power1, power2);
    }
  }
  return rule::coefficients_of<R>(settings, step, schedule.group_state);
}

}  // namespace

void Executor::bind(const plan::Plan& plan, plan::HostNumbers& host) {
  plan_ = &plan;
  const std::span<const plan::Job> planned = plan.jobs_on({});
  jobs_.resize(planned.size());
  scalars_.clear();
  std::size_t sparse_used = 0;

  // Neighbours mostly have the same schedule and step, and then share their scalars.
  const plan::Schedule* schedule = nullptr;
  std::int64_t step_of_scalars = 0;
  Rule rule;
  for (std::size_t i = 0; i < planned.size(); ++i) {
    constexpr std::size_t kAhead = 12;  // Each step count is an allocation of its own.
    if (i + kAhead < planned.size()) __builtin_prefetch(planned[i + kAhead].steps_taken.address);
    Job& job = jobs_[i];
    static_cast<plan::Job&>(job) = planned[i];
    job.summed = nullptr;
    if (schedule != &plan.schedules[job.schedule]) {
      schedule = &plan.schedules[job.schedule];
      rule = host.settings_of(plan, *schedule);
      step_of_scalars = 0;
    }
    const std::int64_t step = count_step(job, plan.advances_step_counts, host);
    if (step != step_of_scalars || job.rule != jobs_[i - 1].rule) {
      add_scalars(*schedule, rule, job.rule, step, host);
    }
    step_of_scalars = step;
    job.scalars = static_cast<std::uint32_t>(scalars_.size() - 1);
    check_scalars(job);
    job.draw_key = format::draw_key(plan.seed, job.id, static_cast<std::uint64_t>(step));
    if (!job.sparse) continue;
    if (sparse_used == sparse_.size()) sparse_.emplace_back();
    sum_sparse_rows(job, sparse_[sparse_used++]);
  }
}

void Executor::add_scalars(const plan::Schedule& schedule, const Rule& rule, rule::Id id,
                           std::int64_t step, plan::HostNumbers& host) {
  Scalars& scalars = scalars_.emplace_back();
  scalars.grad_factor = schedule.grad_factor;
  scalars.decay = schedule.decay;
  std::visit(
      [&]<class Settings>(const Settings& settings) {
        rule::ForTensors<Settings>::for_each([&]<class R>() {
          if (id != rule::All::kId<R>) return;
          const auto coefficients = coefficients_of<R>(schedule, settings, step, host);
          static_assert(sizeof coefficients <= sizeof scalars.coefficients);
          std::memcpy(scalars.coefficients, &coefficients, sizeof coefficients);
        });
      },
      rule);
  largest_scalar_ = std::abs(scalars.grad_factor);
  for (const double c : scalars.coefficients) {
    largest_scalar_ = std::max(largest_scalar_, std::abs(c));
  }
}

void Executor::check_scalars(const Job& job) const {
  if (largest_scalar_ > (job.formats[kWeight] == format::kId<format::F64> ? DBL_MAX : FLT_MAX)) {
    plan_->call->refuse({plan_->names.weight, job.id}, plan::kFactorExpectation, ", got ",
                        largest_scalar_);
  }
}

void Executor::sum_sparse_rows(Job& job, SparseRows& rows) const {
  const plan::SparseGradient given = *job.sparse;
  const std::int64_t height = job.height;
  const auto bits_of = [](std::int64_t x) { return int(std::bit_width(std::uint64_t(x))); };
  // Rows of no elements are only checked.
  const std::int64_t kept = job.size > 0 ? given.count : 0;
  const int position_bits = rows.position_bits = bits_of(kept);
  if (position_bits + bits_of(height) > 64) {
    plan_->call->refuse({plan_->names.grad, job.id}, "has too many entries, ", kept, ", for ",
                        height, " rows: their product must be below 2^62");
  }
  rows.entries.resize(static_cast<std::size_t>(kept));
  SparseRows::Entry* const entries = rows.entries.data();
  const auto refuse_row = [&](std::int64_t row, std::int64_t i) __attribute__((noinline)) {
    plan_->call->refuse({plan_->names.grad, job.id}, "names row ", row, " at position ", i,
                        ", but the weight has ", height, " rows");
  };
  for (std::int64_t i = 0; i < given.count; ++i) {
    const std::byte* at = given.rows + i * given.row_step;
    const std::int64_t row = given.rows_dtype == DType::int32 ? base::read_as<std::int32_t>(at)
                                                              : base::read_as<std::int64_t>(at);
    if (row < 0 || row >= height) refuse_row(row, i);
    if (i < kept) entries[i] = static_cast<SparseRows::Entry>(row) << position_bits | i;
  }
  rows.values = {given.values, given.format, &given.walks};
  rows.height = job.height;
  rows.width = job.width();
  rows.lazy = given.lazy;
  coalesce(rows, plan_->threads);
  job.summed = &rows;
  job.streams.of[kGrad] = {rows.sums.data()};
}

rule::SquareSum Executor::measure() {
  return plan_->policy.measures ? sum_squares(jobs_, line_, plan_->threads)
                                : rule::SquareSum::empty();
}

void Executor::reserve(const plan::Verdict&) {
  kernels();  // Each of these throws for a bad setting of the process.
  threads_for(0, plan_->threads);
  line_.reserve(jobs_.size());
}

void Executor::apply(const plan::Verdict& verdict) {
  if (!verdict.skipped()) update(jobs_, scalars_, verdict.grad_factor, line_, plan_->threads);
}

}  // namespace stepwell::cpu
