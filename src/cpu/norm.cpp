// The measure phase on the CPU: the sum of the squared gradients, with the same bits on any number
// of threads, and without overflow or underflow.
#include <cmath>

#include "cpu/isa.h"
#include "cpu/job.h"
#include "cpu/threads.h"

namespace stepwell::cpu {
namespace {

/// A run of this many elements is summed in the gradient's own precision, and the runs in fp64.
constexpr std::int64_t kRun = 256 * kBlock;

/// The work is cut into at most this many spans. That does not depend on the number of threads, so
/// neither does the order of the additions.
constexpr std::int64_t kMaxSpans = 512;

using rule::SquareSum;

/// Adds a run's squares to `total`. If they overflow or underflow, it reads the run again from the
/// cache, scaled by a power of two.
void add_run(const Kernels& loops, const Job& job, Stream stream, std::int64_t count,
             SquareSum& total) {
  const format::Id format = job.formats[kGrad];
  const auto sum = [&](double factor) { return loops.sum_squares[format](stream, count, factor); };
  const bool fp64 = format == format::kId<format::F64>;
  const double plain = sum(1);
  if (plain < (fp64 ? 0x1p-900 : 0x1p-100)) {
    (fp64 ? total.small : total.medium) += fp64 ? sum(SquareSum::kShift) : sum(0x1p90) * 0x1p-180;
  } else if (plain < 0x1p900) {
    total.medium += plain;
  } else {
    const double reduced = sum(fp64 ? 1 / SquareSum::kShift : 0x1p-80);
    (fp64 ? total.large : total.medium) += fp64 ? reduced : reduced * 0x1p160;
    if (!std::isfinite(reduced)) total.note_nonfinite(job.id);
  }
}

std::int64_t gradient_size(const Job& job) {
  if (job.outside_norm) return 0;
  return job.summed ? job.summed->summed_size() : job.size;
}

/// Adds the squares of elements [begin, end) of a job's gradient.
void add_piece(const Kernels& loops, const Job& job, std::int64_t begin, std::int64_t end,
               SquareSum& total) {
  Array grad = job.array(kGrad);
  if (job.walks) grad.walks = &job.walks->grad_as_in_memory;
  const std::int64_t size = gradient_size(job);
  end = std::min(end, size);
  if (!grad.walks || grad.walks->main.empty()) {
    while (begin < round_down(end)) {
      const std::int64_t count = std::min(kRun, round_down(end) - begin);
      add_run(loops, job, advance(grad.stream, grad.format, begin), count, total);
      begin += count;
    }
  }
  Stage stage;
  for_each_tile(begin, end, size, [&](const Tile& tile) {
    add_run(loops, job, stage.open(grad, tile), tile.count, total);
  });
}

}  // namespace

SquareSum sum_squares(std::span<const Job> jobs, WorkLine& line, int threads) {
  const Kernels& loops = kernels();
  line.lay_out(jobs, gradient_size);
  const std::int64_t span = std::max(kRun, round_up(line.length() / kMaxSpans + 1));
  const std::int64_t spans = (line.length() + span - 1) / span;

  SquareSum sums[kMaxSpans];
  parallel_for(threads_for(line.length(), threads), spans, [&](std::int64_t s) {
    SquareSum sum = SquareSum::empty();
    line.for_each_piece(s * span, (s + 1) * span,
                        [&](std::size_t job, std::int64_t begin, std::int64_t end) {
                          add_piece(loops, jobs[job], begin, end, sum);
                        });
    sums[s] = sum;
  });

  SquareSum total = SquareSum::empty();
  for (std::int64_t s = 0; s < spans; ++s) total += sums[s];
  return total;
}

}  // namespace stepwell::cpu
