#include "cpu/panel.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "formats/random.h"

namespace stepwell::cpu {
namespace {

/// In elements. Such a panel stays in the first cache, and is worth the cost of setting it up.
constexpr std::int64_t kShortPanel = 2048;
/// For all copies together. Only a transposed matrix with very long rows asks for more.
constexpr std::int64_t kMaxPanelBytes = 4 << 20;

/// Whether an element's stored bits depend on its index, through a random draw or a shared scale.
bool depends_on_index(format::Id id) {
  bool result = false;
  format::All::for_each([&]<class Format>() {
    if (id == format::kId<Format>) result = format::Randomized<Format> || format::Scaled<Format>;
  });
  return result;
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
  // Of longer rows, the processor fetches the rest by itself.
  const std::int64_t count = std::min<std::int64_t>(sparse.width, 256);
  index += static_cast<std::size_t>(std::clamp<std::int64_t>(1024 / count, 4, 32));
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
  if (job.is_lazy() ? job.walks || std::ranges::any_of(formats, depends_on_index) : !job.walks) {
    return false;
  }
  job_ = &job;
  add_parts();
  std::int64_t bytes = 0;
  for (const Part& part : parts()) bytes += part.tensor.bytes;
  length_ = std::min(best_length(), kMaxPanelBytes / std::max<std::int64_t>(bytes, 1));

  const std::int64_t room = round_up(std::min(length_, count) + kBlock);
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

std::int64_t Panel::best_length() const {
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
  for (const Part& part : parts()) {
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
    copy_rows(true);
  }
  return view_;
}

void Panel::close() const {
  if (job_->is_lazy()) return copy_rows(false);
  for (const Part& part : parts()) {
    if (part.is_written) part.tensor.scatter(begin_, end_, part.copy);
  }
}

void Panel::copy_rows(bool in) const {
  const SparseRows& sparse = *job_->summed;
  auto index = static_cast<std::size_t>(begin_ / sparse.width);
  for (std::int64_t at = begin_, column = at % sparse.width; at < end_; ++index, column = 0) {
    if (in) prefetch_after_row(*job_, index);
    const std::int64_t count = std::min(sparse.width - column, end_ - at);
    for (const Part& part : parts()) {
      const std::int64_t bytes = part.tensor.bytes;
      std::byte* const row =
          part.tensor.data + (sparse.rows[index] * sparse.width + column) * bytes;
      std::byte* const copy = part.copy + (at - begin_) * bytes;
      std::memcpy(in ? copy : row, in ? row : copy, static_cast<std::size_t>(count * bytes));
    }
    at += count;
  }
}

}  // namespace stepwell::cpu
