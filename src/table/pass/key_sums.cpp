#include "table/pass/key_sums.h"

#include "cpu/isa.h"

namespace stepwell::table {
namespace {

std::uint32_t largest_task(const KeySums& table) {
  std::uint32_t most = 0;
  const Batch& batch = table.batch();
  for (std::size_t t = 0; t < batch.task_count; ++t) most = std::max(most, batch.task(t).size());
  return most;
}

std::uint32_t largest_task(std::span<const KeySums> tables) {
  std::uint32_t most = 0;
  for (const KeySums& table : tables) most = std::max(most, largest_task(table));
  return most;
}

}  // namespace

KeySums::Workspace::Workspace(std::span<const KeySums> tables) : groups(largest_task(tables)) {
  constexpr std::size_t kFloatsPerLine = 16;
  std::int64_t floats = 0;
  for (const KeySums& table : tables) {
    floats = std::max(floats, std::min(largest_task(table) * table.dim(), kWindowFloats));
  }
  memory = scratch<float>(static_cast<std::size_t>(floats) + kFloatsPerLine);
  sums = memory.get() + -reinterpret_cast<std::uintptr_t>(memory.get()) / 4 % kFloatsPerLine;
}

KeySums::KeySums(std::span<const detail::PassGradient> sources, std::size_t table)
    : table_(table), dim_(pass_of(sources[0]).dim) {
  for (const auto& source : sources) {
    if (pass_of(source).is_frozen()) continue;
    if (pass_of(source).size > 0) used_.push_back(&source);
    size_ += pass_of(source).size;
    dropped_ += pass_of(source).dropped;
  }
  Batch::check_size(size_);
}

void KeySums::merge(bool split, int threads) {
  Batch& all = *(merged_ = std::make_unique<Batch>(size_));
  const auto for_each_position = [&](auto visit) {
    std::uint32_t next = 0;
    for (const auto* source : used_) {
      const TablePass& pass = pass_of(*source);
      for (std::uint32_t i = 0; i < pass.size; ++i) visit(next++, pass, pass.place_of(i));
    }
  };
  for_each_position([&](std::uint32_t position, const Batch& pass, std::uint32_t place) {
    all.keys[position] = pass.keys[place];
  });
  if (split) all.split(dim_, threads);
  for_each_position([&](std::uint32_t position, const Batch& pass, std::uint32_t place) {
    all.slots[all.place_of(position)] = pass.slots[place];
  });
  all.generation = pass_of(*used_[0]).generation;
  for (const auto* source : used_) {
    if (pass_of(*source).generation != all.generation) all.generation = 0;
  }
}

void KeySums::sum(const Workspace& workspace, bool by_group, std::uint32_t first,
                  std::uint32_t count) const {
  const cpu::RowKernels& loops = cpu::row_kernels();
  const Batch& all = batch();
  const Task task = workspace.groups.task();
  loops.clear_sums(workspace.sums, count * dim_);
  // No place comes before its group's turn, since groups are numbered as they first occur.
  const Task places =
      by_group ? Task{task.begin + first - 1, task.end} : Task{first, first + count};
  std::uint32_t first_of_source = 0;
  for (const auto* source : used_) {
    for (const Segment& segment : pass_of(*source).segments) {
      const std::uint32_t position = first_of_source + segment.first_position;
      const std::uint32_t begin = std::max(places.begin, all.first_place(task, position));
      const std::uint32_t end =
          std::min(places.end, all.first_place(task, position + segment.size));
      if (begin >= end) continue;
      loops.add_to_sums(
          {.grads = source->grad.data() + segment.offset,
           .stride = segment.stride,
           .dim = dim_,
           .groups = by_group ? workspace.groups.groups() + (begin - task.begin) : nullptr,
           .positions = all.positions.get(),
           .begin = begin,
           .end = end,
           .first_position = position,
           .bags = segment.bags.get(),
           .scales = segment.scales.get(),
           .first_group = first,
           .group_count = count,
           .sums = workspace.sums});
    }
    first_of_source += pass_of(*source).size;
  }
}

}  // namespace stepwell::table
