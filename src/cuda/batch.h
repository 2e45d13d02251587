// Collects one call's descriptors in a table of bytes, sends that to a GPU, and queues the kernels.
#pragma once

#include <cstring>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "cuda/grid.h"
#include "cuda/resident.h"

namespace stepwell::cuda {

/// Records of any type, end to end. Appending may move them, so hold them by Ref.
class DescriptorTable {
 public:
  void clear() { chunks_.clear(); }

  template <class T>
  List<T> append(std::span<const T> records) {
    const List<T> list{{reserve(records.size_bytes())}, static_cast<std::uint32_t>(records.size())};
    T* const copies = reinterpret_cast<T*>(data() + list.first.offset);
    if (!records.empty()) std::memcpy(copies, records.data(), records.size_bytes());
#if __has_builtin(__builtin_clear_padding)
    // Stray bytes there would make an unchanged table look changed.
    for (T& copy : std::span(copies, records.size())) __builtin_clear_padding(&copy);
#endif
    return list;
  }

  template <class T>
  Ref<T> append(const T& record) {
    return append(std::span<const T>(&record, 1)).first;
  }

  template <class T>
  T& operator[](Ref<T> ref) {
    return *reinterpret_cast<T*>(data() + ref.offset);
  }

  std::byte* data() { return reinterpret_cast<std::byte*>(chunks_.data()); }
  std::size_t bytes() const { return chunks_.size() * sizeof(Chunk); }

 private:
  struct alignas(16) Chunk {
    std::byte bytes[16];
  };

  std::uint32_t reserve(std::size_t bytes);

  std::vector<Chunk> chunks_;
};

/// One call's work on one GPU. Nothing is queued before upload().
class Batch {
 public:
  Batch();
  ~Batch();

  void begin(Queue queue, Mailbox* mailbox);

  Queue queue() const { return queue_; }
  DescriptorTable& table() { return table_; }
  Control& control() { return table_[Ref<Control>{}]; }

  void add(const Input& input) { inputs_.push_back(input); }
  void add(Job job, bool outside_norm);

  /// Allocates scratch memory, sends the table, and sums the rows of sparse gradients.
  /// A second call sends only `control()`, of which nothing but the verdict's inputs may change.
  void upload();

  /// Queues the sum of the squared gradients, and returns where on the GPU it will be. Without this
  /// call, the verdict rests on `control().squares`.
  const rule::SquareSum* measure() const;

  /// Queues a search for bad values, and returns where its outcome will be. If it finds one, the
  /// sum of an earlier measure() says that the step is refused.
  const Fault* check() const;

  /// Queues the verdict and the update.
  void update() const;

  /// Frees the scratch memory for other calls, once the queued work has run.
  void release() noexcept;

 private:
  /// The jobs of one launch, end to end.
  struct Line {
    std::vector<Entry> entries;
    std::int64_t tiles = 0;
    std::int64_t longest_run = kLongestRun;
    List<Entry> placed;

    void add(Ref<Job> job, std::int64_t job_tiles);
  };

  class Upload;

  Queue queue_;
  DescriptorTable table_;
  std::vector<Input> inputs_;
  std::vector<Ref<Job>> sparse_jobs_;
  Line norm_;                               // It has every job.
  std::vector<Line> updates_;               // By kernel.
  std::map<int, ResidentMemory> resident_;  // By device.
  std::unique_ptr<Upload> upload_;
};

void convert(Queue queue, DescriptorTable& table, const Conversion& conversion);

}  // namespace stepwell::cuda
