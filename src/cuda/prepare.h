// The kernel that runs before the update, as one block. It reads the step's scalar tensors, works
// out each job's coefficients, reaches the verdict, and advances the counters. The update reads
// only what this leaves for it, so nothing races with a counter.
#pragma once

#include <utility>

#include "cuda/pack.h"
#include "plan/running_norm.h"

namespace stepwell::cuda {

class Prepare {
 public:
  /// As the launch's subject: only look for a bad value, and mark the sum of squares if there is
  /// one. All who share that sum then skip the step, and not this GPU alone.
  static constexpr std::uint32_t kOnlyCheck = 1;

  struct Shared {
    Fault faults[kThreads];
  };

  template <class Block>
  STEPWELL_INLINE static void run(const Launch& launch, Shared& shared, Block& block) {
    Control& control = launch.control();
    const bool only_checks = launch.subject == kOnlyCheck;
    const auto each = [&]<class T>(List<T> list, int thread, auto visit) {
      STEPWELL_KEEP_LOOP
      for (std::uint32_t i = thread; i < list.count; i += kThreads) {
        visit(launch.address(list.first)[i]);
      }
    };
    block.threads([&](int thread) {
      Fault& fault = shared.faults[thread] = {};
      each(control.inputs, thread, [&](const Input& input) { read(launch, input, fault); });
    });
    block.threads([&](int thread) {
      each(launch.entries, thread,
           [&](const Entry& entry) { prepare(launch, launch[entry.job], shared.faults[thread]); });
    });
    for (int gap = 1; gap < kThreads; gap *= 2) {  // Brings the first fault to the front.
      block.threads([&](int thread) {
        if (thread % (2 * gap) != 0) return;
        const Fault later = shared.faults[thread + gap];
        shared.faults[thread].note(later.site, later.value);
      });
    }
    block.threads([&](int thread) {
      if (thread != 0) return;
      control.fault = first_fault(control, shared);
      if (!only_checks) decide(control);
      if (only_checks && control.fault.found()) control.shared_squares->small = -double{INFINITY};
    });
    if (only_checks || control.skipped) return;
    block.threads([&](int thread) {
      each(launch.entries, thread, [&](const Entry& entry) {
        const Job& job = launch[entry.job];
        set(control.prepared[job.number], rule::kMaxCoefficients,
            launch[job.schedule].grad_factor * control.grad_factor);
        // Later kernels add to the checksum, but a lazy one does not see all elements.
        const bool is_lazy = job.sparse.offset && launch[job.sparse].lazy;
        if (job.checksum) *job.checksum = is_lazy ? 0 : format::Split::kChecksumMark;
      });
      each(control.inputs, thread, [&](const Input& input) {
        if (!input.is_counter) return;
        const double value = launch[input.target];
        format::store_counter(input.address, input.dtype,
                              input.factor.offset ? value * launch[input.factor] : value + 1);
      });
    });
  }

 private:
  /// Copies an input to its target. One out of range is not copied, so that it causes no second
  /// fault.
  STEPWELL_INLINE static void read(const Launch& launch, const Input& input, Fault& fault) {
    const double value = format::load_number(input.address, input.dtype);
    if (base::accepts(input.range, value)) {
      launch[input.target] = value;
    } else {
      fault.note(input.site, value);
    }
  }

  STEPWELL_INLINE static void set(Prepared& prepared, std::size_t i, double value) {
    prepared.wide[i] = value;
    prepared.narrow[i] = static_cast<float>(clamped<double>(value, -FLT_MAX, FLT_MAX));
  }

  template <class R, class Settings>
  STEPWELL_INLINE static auto coefficients(const Launch& launch, const Schedule& schedule,
                                           std::int64_t step) {
    Settings settings = launch[Ref<Settings>{schedule.settings.offset}];
    if constexpr (R::kClock == rule::Clock::powers) {
      settings.lr *= schedule.lr_ratio;
      if (schedule.power1.offset) {
        return R::from_powers(settings, launch[schedule.power1], launch[schedule.power2]);
      }
    }
    return rule::coefficients_of<R>(settings, step, schedule.group_state);
  }

  STEPWELL_INLINE static void prepare(const Launch& launch, const Job& job, Fault& fault) {
    const Control& control = launch.control();
    const Schedule& schedule = launch[job.schedule];
    Prepared& prepared = control.prepared[job.number];
    const std::int64_t step =
        job.steps_taken.offset ? static_cast<std::int64_t>(launch[job.steps_taken]) + 1 : 1;
    prepared.draw_key = format::draw_key(control.seed, job.id, static_cast<std::uint64_t>(step));

    double largest = lane::larger(schedule.grad_factor, -schedule.grad_factor);
    rule::AllSettings::for_each([&]<class Settings>() {
      rule::ForTensors<Settings>::for_each([&]<class R>() {
        if (schedule.kind != rule::AllSettings::kId<Settings> || job.rule != rule::All::kId<R>) {
          return;
        }
        using Numbers = rule::Numbers<double, typename R::template Coefficients<double>>;
        const auto exact =
            __builtin_bit_cast(Numbers, (coefficients<R, Settings>(launch, schedule, step)));
        STEPWELL_UNROLL
        for (std::size_t i = 0; i < Numbers::kCount; ++i) {
          set(prepared, i, exact.at[i]);
          largest = lane::larger(lane::larger(exact.at[i], -exact.at[i]), largest);
        }
      });
    });
    if (largest > (job.formats[kWeight] == format::kId<format::F64> ? DBL_MAX : FLT_MAX)) {
      fault.note({control.factor_message, job.id}, largest);
    }
    if (job.sparse.offset) check_rows(launch[job.sparse], fault);
  }

  /// Rows out of range were sorted as `height`.
  STEPWELL_INLINE static void check_rows(const Sparse& sparse, Fault& fault) {
    const std::int64_t at = find_row(sparse, static_cast<std::uint64_t>(sparse.height));
    if (at == sparse.count) return;
    const auto position = static_cast<std::int64_t>(sparse.sorted_positions[at]);
    fault.note(sparse.site,
               format::load_number(sparse.rows + position * sparse.row_step, sparse.rows_dtype));
  }

  STEPWELL_INLINE static Fault first_fault(const Control& control, const Shared& shared) {
    Fault fault = shared.faults[0];
    if (!control.policy.can_divide(*control.status)) {
      fault.note({control.scale_message, UINT32_MAX}, control.policy.divisor(*control.status));
    }
    return fault;
  }

  STEPWELL_INLINE static void decide(Control& control) {
    rule::Status status = *control.status;
    rule::SquareSum squares = *control.shared_squares;
    if (control.running_norm) {
      if (control.fault.found()) squares.small = -double{INFINITY};
      const plan::RunningNorm norm(control.running_norm);
      const rule::SquareSum own = squares;
      squares = norm.with(control.running_id, own);
      norm.record(control.running_id, own);
    }
    if (control.fault.found()) {
      rule::count_skip(true, status);
      status.grad_norm = NAN;
      control.mailbox->fault.write(control.fault);
    } else {
      control.grad_factor = rule::decide(control.policy, squares, status);
    }
    control.skipped = status.skipped != 0;
    *control.status = status;
    if (control.status != &control.own_status) {
      control.mailbox->status.write({status, control.status});
    }
  }
};

}  // namespace stepwell::cuda
