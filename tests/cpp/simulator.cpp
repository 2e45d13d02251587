#include "simulator.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <random>
#include <utility>
#include <vector>

#include "cuda/kernels.h"
#include "stepwell/error.h"

namespace stepwell::cuda {

struct Event {
  void* stream = nullptr;
  std::shared_ptr<bool> has_run = std::make_shared<bool>(true);
};

namespace {

constexpr int kGarbage = 0xcd;
constexpr std::align_val_t kAlignment{256};

/// Calls visit(i) once for each i below `count`, from a random start with a random odd step.
template <class Visit>
void in_random_order(int count, Visit visit) {
  static std::minstd_rand generator;
  const auto step = static_cast<int>(generator() % 128) * 2 + 1;
  for (int i = 0, at = static_cast<int>(generator() % 256); i < count; ++i, at += step) {
    visit(at % count);
  }
}

struct Crew {
  int number;

  int index() const { return number; }

  template <class First, class Second>
  void exchange(First first, Second second) const {
    try_exchange(first, [](const auto&) { return false; }, second);
  }

  template <class First, class GivesUp, class Second>
  bool try_exchange(First first, GivesUp gives_up, Second second) const {
    using State = decltype(first(0));
    std::array<State, kCrew> states;
    in_random_order(kCrew, [&](int member) { states[member] = first(member); });
    for (std::size_t k = 0; State::kHasPeaks && k < std::size(states[0].peaks); ++k) {
      format::Peaks all;
      for (const State& state : states) all.add(state.peaks[k]);
      for (State& state : states) state.peaks[k] = all;
    }
    if (std::ranges::any_of(states, gives_up)) return false;
    in_random_order(kCrew, [&](int member) { second(member, states[member]); });
    return true;
  }
};

struct Block {
  std::int64_t number;

  std::int64_t index() const { return number; }
  void threads(auto work) const { in_random_order(kThreads, work); }

  template <bool>
  void crews(auto work) const {
    in_random_order(kCrews, [&](int i) {
      Crew crew{i};
      work(crew);
    });
  }

  static void add(std::uint64_t* total, std::uint32_t sum) {
    base::write_as(total, base::read_as<std::uint32_t>(total) + sum);
  }
};

template <class Kernel>
void run_grid(const Launch& launch) {
  static std::mt19937 generator;
  std::vector<std::int64_t> order(static_cast<std::size_t>(launch.blocks));
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  for (const std::int64_t number : order) {
    typename Kernel::Shared shared;
    std::memset(static_cast<void*>(&shared), kGarbage, sizeof shared);
    Block block{number};
    Kernel::run(launch, shared, block);
  }
}

class Simulator final : public Runtime {
 public:
  using Work = std::deque<std::function<void()>>;

  std::byte* allocate(Queue queue, std::size_t bytes) override {
    auto* const memory = static_cast<std::byte*>(::operator new(bytes, kAlignment));
    enqueue(queue, [=] { std::memset(memory, kGarbage, bytes); });
    ++allocations;
    last_allocation = bytes;
    return memory;
  }

  /// The memory goes with the last copy of the work: after it has run, or with its graph.
  void release(Queue queue, std::byte* memory) noexcept override {
    const std::shared_ptr<std::byte> owner(memory, [this](std::byte* owned) {
      --allocations;
      drop(0, owned);
    });
    enqueue(queue, [owner] {});
  }

  void upload(Queue queue, std::byte* to, const std::byte* from, std::size_t bytes) override {
    if ((reinterpret_cast<std::uintptr_t>(to) | bytes) % 16 != 0) throw Error("misaligned upload");
    uploaded_bytes += static_cast<std::int64_t>(bytes);
    enqueue(queue, [to, copy = std::vector(from, from + bytes)] { std::ranges::copy(copy, to); });
  }

  void launch(Queue queue, std::size_t kernel, const Launch& launch) override {
    if (launch.blocks < 1 || launch.blocks > INT32_MAX) throw Error("invalid grid");
    for_each_kernel([&]<class Kernel>(std::size_t id) {
      if (id == kernel) enqueue(queue, [launch] { run_grid<Kernel>(launch); });
    });
    last_kernel = kernel;
    ++launches;
    last_stream = queue.stream;
  }

  void sort_rows(Queue queue, const Sparse& sparse) override {
    enqueue(queue, [sparse] {
      std::multimap<std::uint64_t, std::uint64_t> pairs;  // It keeps the order of equal keys.
      for (std::int64_t i = 0; i < sparse.count; ++i) {
        pairs.emplace(sparse.given_rows[i], sparse.given_positions[i]);
      }
      std::size_t i = 0;
      for (const auto& [row, position] : pairs) {
        sparse.sorted_rows[i] = row;
        sparse.sorted_positions[i++] = position;
      }
    });
  }

  Event* new_event(int) override { return new Event; }

  void record(Queue queue, Event* event) noexcept override {
    *event = {queue.stream, std::make_shared<bool>(false)};
    enqueue(queue, [has_run = event->has_run] { *has_run = true; });
  }

  void wait_for(Queue queue, Event* event) override {
    if (capturing(queue)) throw Error("a graph cannot wait for work outside it");
    enqueue(queue, [this, awaited = *event] {
      while (!*awaited.has_run) run_one(streams[awaited.stream]);
    });
  }

  void release_after(int device, Event* event, std::byte* memory) noexcept override {
    const std::unique_ptr<Event> owned(event);
    const std::optional<void*> paused = std::exchange(captured, std::nullopt);
    if (memory) release({device, event->stream}, memory);
    captured = paused;
  }

  bool capturing(Queue queue) override { return captured == queue.stream; }
  Mailbox* new_mailbox(int) override { return &mailboxes_.emplace_back(); }

  void download(Queue queue, void* to, const void* from, std::size_t bytes) override {
    wait();
    run(streams[queue.stream]);
    std::memcpy(to, from, bytes);
  }

  void copy_in(Queue queue, void* to, const void* from, std::size_t bytes) override {
    download(queue, to, from, bytes);
  }

  void synchronize(int) override {
    wait();
    finish();
  }

  std::byte* keep(int, std::size_t bytes, const std::byte* initial) override {
    auto* const memory = static_cast<std::byte*>(::operator new(bytes, kAlignment));
    if (initial) std::memcpy(memory, initial, bytes);
    if (!initial) std::memset(memory, 0, bytes);
    return memory;
  }

  void drop(int, std::byte* memory) noexcept override { ::operator delete(memory, kAlignment); }

  void finish() {
    for (auto& [stream, work] : streams) run(work);
  }

  std::int64_t waits = 0, launches = 0, allocations = 0, uploaded_bytes = 0;
  std::size_t last_kernel = 0, last_allocation = 0;
  void* last_stream = nullptr;
  std::optional<void*> captured;
  std::map<void*, Work> streams;
  std::vector<Work> graphs;

 private:
  void enqueue(Queue queue, std::function<void()> work) {
    (capturing(queue) ? graphs.back() : streams[queue.stream]).push_back(std::move(work));
  }

  void wait() {
    if (captured) throw Error("waiting is not permitted during a capture");
    ++waits;
  }

  static void run_one(Work& work) {
    const std::function<void()> first = std::move(work.front());
    work.pop_front();
    first();
  }

  static void run(Work& work) {
    while (!work.empty()) run_one(work);
  }

  std::deque<Mailbox> mailboxes_;
};

Simulator simulator;

}  // namespace
}  // namespace stepwell::cuda

using stepwell::cuda::simulator;

stepwell::cuda::Runtime* simulated_runtime() { return &simulator; }
void simulator_finish() { simulator.finish(); }
std::int64_t simulator_waits() { return simulator.waits; }
std::int64_t simulator_launches() { return simulator.launches; }
std::int64_t simulator_allocations() { return simulator.allocations; }
std::int64_t simulator_uploaded_bytes() { return simulator.uploaded_bytes; }
std::size_t simulator_last_kernel() { return simulator.last_kernel; }
std::size_t simulator_last_allocation() { return simulator.last_allocation; }
void* simulator_last_stream() { return simulator.last_stream; }

void simulator_begin_capture(void* stream) {
  simulator.captured = stream;
  simulator.graphs.emplace_back();
}

int simulator_end_capture() {
  simulator.captured.reset();
  return static_cast<int>(simulator.graphs.size()) - 1;
}

void simulator_replay(int graph) {
  const auto& work = simulator.graphs.at(static_cast<std::size_t>(graph));
  simulator.streams[nullptr].insert(simulator.streams[nullptr].end(), work.begin(), work.end());
}
