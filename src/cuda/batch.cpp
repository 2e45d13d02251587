#include "cuda/batch.h"

#include <algorithm>
#include <optional>

#include "cuda/assign.h"
#include "stepwell/error.h"

namespace stepwell::cuda {
namespace {

/// Enough blocks to fill the largest GPUs a few times. It does not depend on the card, so neither
/// does the order in which the norm is added up.
constexpr std::int64_t kFullGrid = 4096;

constexpr std::size_t kControlBytes = (sizeof(Control) + 15) / 16 * 16;

constexpr std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

/// Hands out consecutive pieces of memory. Without a base it only adds up their sizes.
class ScratchLayout {
 public:
  explicit ScratchLayout(std::byte* base) : base_(base) {}

  template <class T>
  void take(T*& piece, std::int64_t count) {
    piece = base_ ? reinterpret_cast<T*>(base_ + used_) : nullptr;
    used_ += (static_cast<std::size_t>(count) * sizeof(T) + 255) / 256 * 256;
  }

  std::size_t used() const { return used_; }

 private:
  std::byte* base_;
  std::size_t used_ = 0;
};

}  // namespace

std::uint32_t DescriptorTable::reserve(std::size_t count) {
  const std::size_t offset = bytes();
  if (offset + count > UINT32_MAX) throw InvalidArgument("too many tensors for one call on a GPU");
  chunks_.resize(chunks_.size() + (count + sizeof(Chunk) - 1) / sizeof(Chunk));
  return static_cast<std::uint32_t>(offset);
}

void Batch::Line::add(Ref<Job> job, std::int64_t job_tiles) {
  entries.push_back({tiles, job});
  tiles += job_tiles;
}

void Batch::begin(Queue queue, Mailbox* mailbox) {
  queue_ = queue;
  table_.clear();
  table_.append(Control{.squares = SquareSum::empty(), .mailbox = mailbox});
  inputs_.clear();
  sparse_jobs_.clear();
  updates_.resize(kKernels);
  const auto clear = [](Line& line) {
    line.entries.clear();
    line.tiles = 0;
    line.placed = {};
  };
  clear(norm_);
  std::ranges::for_each(updates_, clear);
}

void Batch::add(Job job, bool outside_norm) {
  job.number = static_cast<std::uint32_t>(norm_.entries.size());
  const Ref<Job> ref = table_.append(job);
  const Sparse* const sparse = job.sparse.offset ? &table_[job.sparse] : nullptr;
  if (sparse) sparse_jobs_.push_back(ref);
  norm_.add(ref, outside_norm ? 0 : Norm::tiles(job, sparse));
  if (job.work == rule::Work::measure) return;
  if (job.average) updates_[Singles::kId<Average>].add(ref, Average::tiles(job));
  if (job.work == rule::Work::average) return;
  if (job.work != rule::Work::update)
    return updates_[Singles::kId<Switch>].add(ref, Switch::tiles(job));
  const auto [kernel, tiles, longest_run] = assign(job, sparse);
  updates_[kernel].add(ref, tiles);
  updates_[kernel].longest_run = longest_run;
}

/// The table and its scratch memory on the GPU, with the rows of sparse gradients summed.
class Batch::Upload {
 public:
  explicit Upload(Batch& batch) : batch_(batch) {
    const Queue queue = batch.queue_;
    const std::size_t bytes = finish_table();
    if (runtime().capturing(queue)) {
      memory_ = graphs_own_.emplace(queue, bytes).data();
    } else {
      ResidentMemory& resident = batch.resident_[queue.device];
      memory_ = resident.begin_turn(queue, bytes);
      turn_.reset(&resident);
    }
    place_scratch(memory_);
    send(batch.table_.bytes());
    for (const Ref<Job> job : batch.sparse_jobs_) sum_rows(batch.table_[job].sparse);
  }

  /// Sends the Control alone, or else the whole table.
  void send(std::size_t bytes) {
    Control& own = batch_.control();
    const Control before = own;
    if (!own.shared_squares) own.shared_squares = &control()->squares;
    if (!own.status) own.status = &control()->own_status;
    // Kernels write to the Control, so it is always sent. Elsewhere they write only the targets of
    // inputs, anew in each call; and the inputs come last, so that a change in them sends all.
    if (turn_ && bytes > kControlBytes) {
      turn_->send({batch_.table_.data(), bytes}, kControlBytes);
    } else {
      runtime().upload(batch_.queue_, memory_, batch_.table_.data(), bytes);
    }
    squares_ = own.shared_squares;
    own = before;
  }

  /// Its address on the GPU.
  Control* control() const { return reinterpret_cast<Control*>(memory_); }

  void launch(std::size_t kernel, const Line& line, std::int64_t blocks,
              std::int64_t tiles_per_block = 0, std::uint32_t subject = 0) const {
    if (blocks == 0) return;
    runtime().launch(batch_.queue_, kernel,
                     {memory_, blocks, tiles_per_block, line.placed, subject});
  }

  /// Returns where the total will be.
  const SquareSum* measure() const {
    launch(Singles::kId<Norm>, batch_.norm_, batch_.control().partial_count, norm_tiles());
    launch(Singles::kId<Total>, batch_.norm_, 1);
    return squares_;
  }

 private:
  std::int64_t norm_tiles() const { return batch_.norm_.tiles / kFullGrid + 1; }

  /// Appends the lists that kernels walk. Returns the bytes of the table and its scratch memory.
  std::size_t finish_table() {
    const auto place = [&](Line& line) {
      line.entries.push_back({line.tiles, {}});
      line.placed = batch_.table_.append(std::span<const Entry>(line.entries));
      line.entries.pop_back();
      --line.placed.count;
    };
    place(batch_.norm_);
    for (Line& line : batch_.updates_) {
      if (line.tiles > 0) place(line);
    }
    const List<Input> inputs = batch_.table_.append(std::span<const Input>(batch_.inputs_));
    batch_.control().inputs = inputs;
    batch_.control().partial_count = divide_up(batch_.norm_.tiles, norm_tiles());
    return place_scratch(nullptr);
  }

  /// Places each array of scratch memory after the table, at `base`. Returns the bytes in all.
  std::size_t place_scratch(std::byte* base) {
    ScratchLayout layout(base);
    Control& control = batch_.control();
    std::byte* table = nullptr;
    layout.take(table, static_cast<std::int64_t>(batch_.table_.bytes()));
    layout.take(control.prepared, batch_.norm_.placed.count);
    layout.take(control.partial_sums, control.partial_count);
    for (const Ref<Job> ref : batch_.sparse_jobs_) {
      Job& job = batch_.table_[ref];
      Sparse& sparse = batch_.table_[job.sparse];
      for (std::uint64_t** list : {&sparse.given_rows, &sparse.given_positions, &sparse.sorted_rows,
                                   &sparse.sorted_positions}) {
        layout.take(*list, sparse.count);
      }
      layout.take(sparse.sums,
                  sparse.count * sparse.width * format::kSizes[job.formats[kGrad]].main);
      job.streams.of[kGrad].main = sparse.sums;
    }
    return layout.used();
  }

  void sum_rows(Ref<Sparse> ref) const {
    const Sparse& sparse = batch_.table_[ref];
    if (sparse.count == 0) return;
    const auto blocks = [](std::int64_t n) { return std::min(blocks_for(n), kFullGrid); };
    launch(Singles::kId<ListRows>, {}, blocks(sparse.count), 0, ref.offset);
    runtime().sort_rows(batch_.queue_, sparse);
    launch(Singles::kId<SumRows>, {}, blocks(SumRows::threads(sparse)), 0, ref.offset);
  }

  struct EndTurn {
    void operator()(ResidentMemory* memory) const { memory->end_turn(); }
  };

  Batch& batch_;
  std::optional<Scratch> graphs_own_;  // The memory is one of these two.
  std::unique_ptr<ResidentMemory, EndTurn> turn_;
  std::byte* memory_ = nullptr;
  const SquareSum* squares_ = nullptr;
};

Batch::Batch() = default;
Batch::~Batch() = default;

void Batch::upload() {
  if (upload_) return upload_->send(kControlBytes);
  upload_ = std::make_unique<Upload>(*this);
}

const SquareSum* Batch::measure() const { return upload_->measure(); }

const Fault* Batch::check() const {
  upload_->launch(Singles::kId<Prepare>, norm_, 1, 0, Prepare::kOnlyCheck);
  return &upload_->control()->fault;
}

void Batch::update() const {
  upload_->launch(Singles::kId<Prepare>, norm_, 1);
  const auto launch = [&](std::size_t kernel) {
    const Line& line = updates_[kernel];
    if (line.tiles == 0) return;
    const std::int64_t each = std::min(line.tiles / kFullGrid + 1, line.longest_run);
    upload_->launch(kernel, line, divide_up(line.tiles, each), each);
  };
  for (std::size_t kernel = 0; kernel < kKernels; ++kernel) {
    if (kernel != Singles::kId<Average>) launch(kernel);
  }
  launch(Singles::kId<Average>);
}

void Batch::release() noexcept { upload_.reset(); }

void convert(Queue queue, DescriptorTable& table, const Conversion& conversion) {
  if (conversion.size == 0) return;
  const Ref<Conversion> subject = table.append(conversion);
  const Scratch memory(queue, table.bytes());
  runtime().upload(queue, memory.data(), table.data(), table.bytes());
  const std::int64_t blocks = divide_up(conversion.size, kThreads * Convert::kWidth);
  runtime().launch(queue, Singles::kId<Convert>, {memory.data(), blocks, 1, {}, subject.offset});
}

}  // namespace stepwell::cuda
