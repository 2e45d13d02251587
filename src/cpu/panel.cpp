#include "cpu/panel.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/bytes.h"
#include "formats/random.h"

namespace stepwell::cpu {
namespace {

/// In elements. Such a panel stays in the first cache, and is worth the cost of setting it up.
constexpr std::int64_t kShortPanel = 2048;
/// For all copies together. Only a transposed matrix with very long rows asks for more.
constexpr std::int64_t kMaxPanelBytes = 4 << 20;

/// Runs of the same tensor that are longer than this are taken in parts.
constexpr std::int64_t kLongestRun = 8192;

/// Whether runs of this many adjacent elements are best updated where they lie. Any block that a
/// run fills only in part must still be copied.
bool is_long_run(std::int64_t count) { return count >= (count % kBlock == 0 ? 256 : 1024); }

bool is_randomized(format::Id id) {
  bool result = false;
  format::All::for_each([&]<class Format>() {
    if (id == format::kId<Format>) result = format::Randomized<Format>;
  });
  return result;
}

/// Rows stay where they are if they share the scale of an 8-bit block, or a pair's random draw.
bool should_gather_rows(const Job& job, bool draws) {
  const auto has_scales = [](format::Id id) { return format::kSizes[id].scale != 0; };
  const std::int64_t width = job.summed->width;
  return !job.walks && !is_long_run(width) && !(draws && width % 2 != 0) &&
         std::ranges::none_of(std::span(job.formats).first(job.operands), has_scales);
}

/// How many rows ahead to prefetch, and how many elements of each. Of longer rows, the processor
/// fetches the rest by itself.
std::pair<std::size_t, std::int64_t> row_lookahead(const SparseRows& sparse) {
  const std::int64_t count = std::min<std::int64_t>(sparse.width, 256);
  return {static_cast<std::size_t>(std::clamp<std::int64_t>(1024 / count, 4, 32)), count};
}

/// Whether the slowest axis of the walk is also the slowest in memory, and leaves no gaps.
bool stays_within_slices(const Walk& walk) {
  std::int64_t count = 1;
  for (const Axis& each : std::span(walk).first(walk.size() - 1)) count *= each.size;
  return walk.back().stride == count;
}

}  // namespace

void prefetch_after_row(const Job& job, std::size_t index) {
  const SparseRows& sparse = *job.summed;
  const auto [rows_ahead, count] = row_lookahead(sparse);
  index += rows_ahead;
  if (index >= sparse.rows.size()) return;
  const std::int64_t first = sparse.rows[index] * sparse.width;
  for (std::size_t i = kWeight; i < job.operands; ++i) {
    const auto [main, extra] = job.streams.of[i];
    const format::Sizes sizes = format::kSizes[job.formats[i]];
    prefetch_bytes(main + first * sizes.main, count * sizes.main);
    if (sizes.extra) prefetch_bytes(extra + first * sizes.extra, count * sizes.extra);
    if (sizes.scale) prefetch_bytes(extra + first / kBlock * sizes.scale, sizes.scale);
  }
}

bool Panel::take(const Job& job, std::int64_t count) {
  const auto formats = std::span(job.formats).first(job.operands);
  const bool lists_pairs = job.is_lazy() && std::ranges::any_of(formats, is_randomized);
  if (job.is_lazy() ? !should_gather_rows(job, lists_pairs) : !job.walks) return false;
  job_ = &job;
  add_parts();
  std::int64_t bytes = lists_pairs ? sizeof *pairs_ / 2 : 0;
  for (const Part& part : parts()) bytes += part.tensor.bytes;
  run_ = long_run();
  length_ = std::min(best_length(), kMaxPanelBytes / std::max<std::int64_t>(bytes, 1));

  const std::int64_t room = round_up(std::min(length_, count) + kBlock) + kBlock;
  if (room * bytes > capacity_) {
    const auto size = static_cast<std::size_t>(room * bytes);
    memory_.reset(static_cast<std::byte*>(std::aligned_alloc(64, size)));
    capacity_ = memory_ ? room * bytes : 0;
    if (!memory_) return false;
  }
  std::byte* next = memory_.get();
  for (Part& part : std::span(parts_).first(part_count_)) {
    part.copy = std::exchange(next, next + room * part.tensor.bytes);
  }
  pairs_ = lists_pairs ? reinterpret_cast<std::uint32_t*>(next) : nullptr;
  return true;
}

void Panel::add_parts() {
  const Job& job = *job_;
  part_count_ = 0;
  const auto add = [&](const Part& part) {
    const bool is_strided = part.tensor.walk && !part.tensor.walk->empty();
    if (part.tensor.bytes && (job.walks ? is_strided : part.is_written)) {
      parts_[part_count_++] = part;
    }
  };
  for (std::size_t i = 0; i < job.operands; ++i) {
    const auto [stream, format, walks] = job.array(i);
    const format::Sizes sizes = format::kSizes[format];
    const bool is_written = i != kGrad && job.writes_weight();
    Stream &own = view_.streams.of[i], &ahead = ahead_.of[i];
    add({{stream.main, walks ? &walks->main : nullptr, sizes.main},
         &own.main,
         &ahead.main,
         is_written});
    add({{stream.extra, walks ? &walks->extra : nullptr, sizes.extra},
         &own.extra,
         &ahead.extra,
         is_written});
  }
  if (const Array average = job.average_array(); job.average && average.walks) {
    add({{job.average, &average.walks->main, format::kSizes[average.format].main},
         &view_.average,
         nullptr,
         true});
  }
}

std::int64_t Panel::long_run() const {
  std::int64_t run = parts().empty() || job_->is_lazy() ? 0 : INT64_MAX;
  for (const Part& part : parts()) {
    if (part.tensor.walk) run = std::min(run, part.tensor.run());
  }
  return is_long_run(run) ? run : 0;
}

std::int64_t Panel::end_after(std::int64_t begin) const {
  if (run_ == 0) return (begin + kBlock + length_ - 1) / length_ * length_;
  return begin + std::clamp(run_ - begin % run_, kBlock, length_);
}

std::int64_t Panel::best_length() const {
  if (run_ != 0) return std::min(run_, kLongestRun);
  std::int64_t unit = 1;
  for (const Part& part : parts()) {
    if (part.tensor.walk) unit = std::max(unit, part.tensor.best_count());
  }
  return (kShortPanel + unit - 1) / unit * unit;
}

Job& Panel::open(std::int64_t begin, std::int64_t end) {
  const Job& job = *job_;
  begin_ = begin;
  end_ = end;
  view_ = job;
  view_.walks = nullptr;
  view_.size = end - begin;
  view_.origin = begin;
  view_.streams = job.streams_at(begin);
  view_.average = job.average_at(begin).main;
  ahead_ = job.streams_at(std::min(begin + kUpdateLookahead, round_down(job.size)));
  is_in_place_ = run_ != 0 && begin % run_ + (end - begin) <= run_;
  for (const Part& part : parts()) {
    if (is_in_place_) {
      *part.in_view = part.tensor.at(begin);
      if (part.in_ahead) *part.in_ahead = part.tensor.at(std::min(begin + length_, job.size - 1));
      continue;
    }
    *part.in_view = part.copy;
    if (part.in_ahead) *part.in_ahead = part.copy;
    const Strided& tensor = part.tensor;
    if (!tensor.walk) continue;
    tensor.gather(begin, end, part.copy);
    // If the walk only permutes the elements within each panel, the next one lies right behind.
    if (part.in_ahead && stays_within_slices(*tensor.walk)) {
      *part.in_ahead = tensor.data + end * tensor.bytes;
    }
  }
  if (job.is_lazy()) {
    view_.summed = nullptr;  // The sums are this job's dense gradient.
    view_.origin = 0;
    view_.pairs = pairs_;
    for (const Part& part : parts()) copy_rows<true>(part);
    if (pairs_) list_pairs();
  }
  return view_;
}

void Panel::close() const {
  if (is_in_place_) return;
  for (const Part& part : parts()) {
    if (!part.is_written) continue;
    job_->is_lazy() ? copy_rows<false>(part) : part.tensor.scatter(begin_, end_, part.copy);
  }
}

template <class Visit>
void Panel::for_each_row(Visit visit) const {
  const std::int64_t* const rows = job_->summed->rows.data();
  const std::int64_t width = job_->summed->width, size = end_ - begin_;
  auto index = static_cast<std::size_t>(begin_ / width);
  for (std::int64_t at = 0, column = begin_ % width; at < size; ++index, column = 0) {
    const std::int64_t count = std::min(width - column, size - at);
    visit(index, rows[index] * width + column, at, count);
    at += count;
  }
}

template <bool kGathers>
void Panel::copy_rows(const Part& part) const {
  const std::span<const std::int64_t> rows = job_->summed->rows;
  const std::int64_t bytes = part.tensor.bytes, pitch = job_->summed->width * bytes;
  const auto ahead = row_lookahead(*job_->summed);
  for_each_row([=, data = part.tensor.data, copy = part.copy](
                   std::size_t index, std::int64_t element, std::int64_t at, std::int64_t count) {
    if (kGathers && index + ahead.first < rows.size()) {
      prefetch_bytes(data + rows[index + ahead.first] * pitch, ahead.second * bytes);
    }
    transfer_run<kGathers>(data + element * bytes, copy + at * bytes, count * bytes);
  });
}

void Panel::list_pairs() const {
  for_each_row(
      [pairs = pairs_](std::size_t, std::int64_t element, std::int64_t at, std::int64_t count) {
        // Four at a time. The next row overwrites any excess, and the last has room after it.
        using Four = std::uint32_t __attribute__((vector_size(16)));
        Four numbers = Four{0, 1, 2, 3} + static_cast<std::uint32_t>(element >> 1);
        for (std::int64_t i = 0; i < count; i += 8, numbers += 4) {
          base::write_as(pairs + ((at + i) >> 1), numbers);
        }
      });
}

}  // namespace stepwell::cpu
