// The apply phase on the CPU: cuts the jobs into pieces for the threads, and takes each piece
// through the fastest loop that its formats and layout allow.
#include <atomic>
#include <cstring>

#include "base/bytes.h"
#include "cpu/isa.h"
#include "cpu/job.h"
#include "cpu/panel.h"
#include "cpu/threads.h"

namespace stepwell::cpu {
namespace {

/// Each thread gets several chunks only if each would still have this many elements.
constexpr std::int64_t kMinSpareChunk = 1 << 20;
constexpr std::int64_t kMaxChunksPerThread = 32;

using rule::Work;

/// The loop that works on the job's formats directly, or null if there is none.
UpdateLoop fused_loop(const Kernels& loops, const Job& job) {
  // A fused loop rewrites whole 8-bit blocks, but a lazy update must leave their other rows alone.
  for (std::size_t i = kFirstMoment; job.is_lazy() && i < job.operands; ++i) {
    if (format::kSizes[job.formats[i]].scale) return nullptr;
  }
  return loops.fused_update(job.rule, job.formats.data(), job.operands);
}

/// The number of elements to update: for a lazy job, only those of the gradient's rows.
std::int64_t work_size(const Job& job) {
  if (job.work == Work::measure) return 0;
  return job.is_lazy() ? job.summed->summed_size() : job.size;
}

std::uint32_t checksum_of(const Kernels& loops, Stream weights, const Tile& tile) {
  return loops.checksum(weights, tile.begin - tile.first, tile.end - tile.first);
}

/// A lazy job adjusts the checksum by the rows that it changes, so it starts from the whole one.
std::uint32_t first_checksum_terms(const Kernels& loops, const Job& job) {
  if (!job.is_lazy()) return 0;
  const auto stored = base::read_as<std::uint64_t>(job.checksum);
  if (stored != 0) return static_cast<std::uint32_t>(stored);
  std::uint32_t sum = 0;
  Stage stage;
  for_each_tile(0, job.size, job.size, [&](const Tile& tile) {
    sum += checksum_of(loops, stage.open(job.array(kWeight), tile), tile);
  });
  return sum;
}

/// One thread's work on pieces of jobs.
class Updater {
 public:
  Updater(const Kernels& loops, std::span<Job> jobs, std::span<const Scalars> scalars,
          double grad_factor)
      : loops_(loops), jobs_(jobs), scalars_(scalars), grad_factor_(grad_factor) {}

  /// Works on elements [begin, end) of one job.
  void run(std::size_t index, std::int64_t begin, std::int64_t end) {
    Job& job = jobs_[index];
    end = std::min(end, work_size(job));
    if (begin >= end) return;
    checksum_terms_ = 0;
    loop_ = job.work == Work::update ? fused_loop(loops_, job) : nullptr;
    if (job.summed && !job.is_lazy()) next_row_ = job.summed->first_row_from(begin);
    if (panel_.take(job, end - begin)) {
      run_panels(job, begin, end);
    } else if (job.is_lazy()) {
      run_lazy(job, begin, end);
    } else {
      if (works_in_place(job)) {
        run_in_place(index, begin, round_down(end));
        begin = round_down(end);
      }
      run_tiles(job, begin, end);
    }
    if (job.checksum) {
      std::atomic_ref(job.checksum_terms).fetch_add(checksum_terms_, std::memory_order_relaxed);
    }
  }

 private:
  /// If so, whole blocks are updated where they lie. All else goes a tile at a time.
  bool works_in_place(const Job& job) const { return loop_ && !job.walks && !job.summed; }

  /// Where a panel ends within a block, the next takes that block again, and only it updates it.
  void run_panels(const Job& job, std::int64_t begin, std::int64_t end) {
    while (begin < end) {
      const std::int64_t stop = std::min(end, panel_.end_after(begin));
      Job& view = panel_.open(begin, stop);
      if (stop < end) view.size = round_down(view.size);
      if (job.checksum && job.is_lazy()) {
        checksum_terms_ -= loops_.checksum(view.streams.of[kWeight], 0, view.size);
      }
      const std::int64_t whole = works_in_place(view) ? round_down(view.size) : 0;
      checksum_terms_ += call(loop_, view, view.streams, panel_.ahead(), 0, whole, {view.average});
      run_tiles(view, whole, view.size);
      panel_.close();
      begin += view.size;
    }
  }

  std::uint32_t call(UpdateLoop loop, const Job& job, const Streams& at, const Streams& ahead,
                     std::int64_t first, std::int64_t count, Stream average) const {
    if (count <= 0) return 0;
    return loop({at, ahead, count, &scalars_[job.scalars], grad_factor_, job.draws_at(first),
                 average, job.formats.data()});
  }

  /// Near a tensor's end, prefetching moves on to the start of the next.
  void run_in_place(std::size_t index, std::int64_t begin, std::int64_t end) {
    const Job& job = jobs_[index];
    const std::int64_t turn = std::clamp(round_down(job.size) - kUpdateLookahead, begin, end);
    if (turn > begin) {
      checksum_terms_ +=
          call(loop_, job, job.streams_at(begin), job.streams_at(begin + kUpdateLookahead), begin,
               turn - begin, job.average_at(begin));
    }
    const Job& next = jobs_[std::min(index + 1, jobs_.size() - 1)];
    checksum_terms_ += call(loop_, job, job.streams_at(turn), next.streams, turn, end - turn,
                            job.average_at(turn));
  }

  /// [begin, end) counts the elements of the rows that are present. Both ends move down to a block
  /// of the weight, so that no two threads share a scale.
  void run_lazy(const Job& job, std::int64_t begin, std::int64_t end) {
    const SparseRows& sparse = *job.summed;
    const auto element_at = [&](std::int64_t position) {
      if (position == sparse.summed_size()) return job.size;
      const std::int64_t row = sparse.rows[static_cast<std::size_t>(position / sparse.width)];
      return round_down(row * sparse.width + position % sparse.width);
    };
    const std::int64_t from = element_at(begin), to = element_at(end);
    for (std::size_t row = sparse.first_row_from(from); row < sparse.rows.size(); ++row) {
      const std::int64_t row_start = sparse.rows[row] * sparse.width;
      if (row_start >= to) break;
      if (!job.walks) prefetch_after_row(job, row);
      run_row(job, row, std::max(row_start, from), std::min(row_start + sparse.width, to));
    }
  }

  /// [begin, end) lies within the gradient's row number `row`. Its whole blocks need no copies.
  void run_row(const Job& job, std::size_t row, std::int64_t begin, std::int64_t end) {
    const SparseRows& sparse = *job.summed;
    const std::int64_t first = round_up(begin), count = round_down(end) - first;
    next_row_ = row;
    if (!loop_ || job.walks || count <= 0) return run_tiles(job, begin, end);
    run_tiles(job, begin, first);
    Streams at = job.streams_at(first);
    const std::int64_t rows_absent = sparse.rows[row] - static_cast<std::int64_t>(row);
    at.of[kGrad] = {job.streams.of[kGrad].main +
                    (first - rows_absent * sparse.width) * format::kSizes[job.formats[kGrad]].main};
    if (job.checksum) checksum_terms_ -= loops_.checksum(at.of[kWeight], 0, count);
    checksum_terms_ += call(loop_, job, at, at, first, count, job.average_at(first));
    run_tiles(job, first + count, end);
  }

  void run_tiles(const Job& job, std::int64_t begin, std::int64_t end) {
    for_each_tile(begin, end, job.size, [&](const Tile& tile) { run_tile(job, tile); });
  }

  void run_tile(const Job& job, const Tile& tile) {
    Streams at;
    if (job.summed) {
      const Tile in_tensor(job.origin + tile.begin, job.origin + tile.end, job.origin + job.size);
      densify(*job.summed, next_row_, in_tensor, format::kSizes[job.formats[kGrad]].main,
              values_[kGrad].bytes);
      at.of[kGrad].main = values_[kGrad].bytes;
    } else if (job.streams.of[kGrad].main) {
      at.of[kGrad] = stages_[kGrad].open(job.array(kGrad), tile);
    }
    for (std::size_t i = kWeight; i < job.operands; ++i) {
      at.of[i] = stages_[i].open(job.array(i), tile);
    }

    const Stream average = job.average ? average_stage_.open(job.average_array(), tile) : Stream{};

    if (job.checksum && job.is_lazy()) checksum_terms_ -= checksum_of(loops_, at.of[kWeight], tile);
    if (job.work == Work::update) {
      update_tile(job, tile, at, average);
    } else if (job.work == Work::average) {
      move_average(job, tile, at, average);
    } else if (job.work != Work::checksum) {
      switch_tile(job, tile, at);
    }
    if (job.checksum) checksum_terms_ += checksum_of(loops_, at.of[kWeight], tile);

    if (job.average) average_stage_.close(job.average_array(), tile);
    if (!job.writes_weight()) return;
    for (std::size_t i = kWeight; i < job.operands; ++i) stages_[i].close(job.array(i), tile);
  }

  void update_tile(const Job& job, const Tile& tile, const Streams& at, Stream average) {
    const Streams ahead = job.walks || job.is_lazy() ? at : streams_ahead(job, tile, at);
    if (loop_) {
      call(loop_, job, at, ahead, tile.first, tile.count, average);
    } else {
      run_decoded(job, tile, at, ahead);
      if (job.average) move_average(job, tile, at, average);
    }
  }

  void move_average(const Job& job, const Tile& tile, const Streams& at, Stream average) const {
    loops_.average[job.formats[kWeight]](at.of[kWeight], tile.count, average,
                                         1 - scalars_[job.scalars].decay);
  }

  void switch_tile(const Job& job, const Tile& tile, const Streams& at) const {
    const format::Id format = job.formats[kWeight];
    const auto bytes = static_cast<std::size_t>(tile.count * format::kSizes[format].main);
    if (job.work == Work::swap_back) {
      std::memcpy(at.of[kWeight].main, at.of[kGrad].main, bytes);
      return;
    }
    if (job.work == Work::swap_in)
      std::memcpy(at.of[kFirstMoment].main, at.of[kWeight].main, bytes);
    loops_.switch_weights[format](job.work, at, tile.count, scalars_[job.scalars].decay);
  }

  /// What to prefetch during a tile: the next one, if there is a whole one.
  static Streams streams_ahead(const Job& job, const Tile& tile, Streams ahead) {
    if (tile.first + 2 * kTile > job.size) return ahead;
    for (std::size_t i = job.summed ? kWeight : kGrad; i < job.operands; ++i) {
      ahead.of[i] = advance(job.streams.of[i], job.formats[i], tile.first + kTile);
    }
    return ahead;
  }

  /// For formats without a fused loop: decodes into float, runs the fp32 loop, and encodes again.
  void run_decoded(const Job& job, const Tile& tile, const Streams& at, Streams ahead) {
    Streams plain = at;
    for (std::size_t i = 0; i < job.operands; ++i) {
      if (is_plain(job.formats[i])) continue;
      loops_.decode[job.formats[i]](at.of[i], tile.count, values_[i].bytes);
      plain.of[i] = ahead.of[i] = {values_[i].bytes};
    }
    call(loops_.update[job.rule][0].loop, job, plain, ahead, tile.first, tile.count, {});
    bool has_cut[kTile / kBlock] = {};
    for (const bool last : {false, true}) {
      for (std::uint8_t i = kWeight; i < job.operands; ++i) {
        const format::Id format = job.formats[i];
        if (is_plain(format) || (format == format::kId<format::Block8<false>>) != last) continue;
        if (job.is_lazy() && format::kSizes[format].scale) {
          restore_neighbours(format, at.of[i], tile, values_[i]);
        }
        loops_.encode[format](values_[i].bytes, tile.count, at.of[i], job.draws_at(tile.first), i,
                              has_cut);
      }
    }
  }

  /// A lazy update encodes whole 8-bit blocks, which may hold other rows too. The loop has run over
  /// those as well, so this puts their old values back first.
  void restore_neighbours(format::Id format, Stream stored, const Tile& tile,
                          TileBuffer& values) const {
    TileBuffer old;
    loops_.decode[format](stored, tile.count, old.bytes);
    const auto bytes = [&](std::int64_t element) {
      return static_cast<std::size_t>(element - tile.first) * sizeof(float);
    };
    std::memcpy(values.bytes, old.bytes, bytes(tile.begin));
    std::memcpy(values.bytes + bytes(tile.end), old.bytes + bytes(tile.end),
                bytes(tile.first + tile.count) - bytes(tile.end));
  }

  Panel panel_;
  Stage stages_[kOperands];
  Stage average_stage_;
  TileBuffer values_[kOperands];
  const Kernels& loops_;
  std::span<Job> jobs_;
  std::span<const Scalars> scalars_;
  double grad_factor_;
  UpdateLoop loop_ = nullptr;         // Of the job at hand.
  std::uint32_t checksum_terms_ = 0;  // Of the piece at hand.
  std::size_t next_row_ = 0;          // Of a sparse gradient; see densify().
};

}  // namespace

void update(std::span<Job> jobs, std::span<const Scalars> scalars, double grad_factor,
            WorkLine& line, int requested_threads) {
  const Kernels& loops = kernels();
  line.lay_out(jobs, work_size);
  const int threads = threads_for(line.length(), requested_threads);
  // Spare chunks let the other threads make up for one that is slow or descheduled.
  const std::int64_t chunks =
      threads *
      std::clamp<std::int64_t>(line.length() / threads / kMinSpareChunk, 1, kMaxChunksPerThread);
  const std::int64_t chunk = round_up(line.length() / chunks + 1);
  for (Job& job : jobs) {
    if (job.checksum) job.checksum_terms = first_checksum_terms(loops, job);
  }
  parallel_for(threads, chunks, [&](std::int64_t c) {
    Updater updater(loops, jobs, scalars, grad_factor);
    line.for_each_piece(c * chunk, (c + 1) * chunk,
                        [&](std::size_t job, std::int64_t begin, std::int64_t end) {
                          updater.run(job, begin, end);
                        });
  });
  for (const Job& job : jobs) {
    if (job.checksum)
      base::write_as(job.checksum, format::Split::kChecksumMark + job.checksum_terms);
  }
}

}  // namespace stepwell::cpu
