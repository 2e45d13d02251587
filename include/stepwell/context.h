// Where and how calls run: threads, CUDA streams, and memory that they reuse.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>

namespace stepwell {

namespace stepping {
struct Resources;
}

/// Memory that calls reuse, so that steady contiguous steps allocate nothing. It grows with the
/// number of tensors and the rows of sparse gradients, never with the size of a dense one. One call
/// at a time may use it. A GPU that meets a bad value reports it here, to a later call.
class Workspace {
 public:
  Workspace();
  Workspace(Workspace&&) noexcept;
  Workspace& operator=(Workspace&&) noexcept;
  ~Workspace();

 private:
  friend struct stepping::Resources;
  std::unique_ptr<stepping::Resources> resources_;
};

/// How a call runs. None of it changes a bit of the result.
struct Context {
  int threads = 0;                 ///< 0: num_threads().
  Workspace* workspace = nullptr;  ///< Null: one that belongs to the calling thread.

  /// The cudaStream_t that work on a GPU is queued on. Null is the default stream.
  void* stream = nullptr;
  /// In its place, for a call whose tensors lie on several GPUs: a stream for each device number.
  std::span<void* const> streams;
};

/// Whether this build has the CUDA back end. That says nothing of a driver or a GPU.
bool has_cuda();

// Any thread may call the following at any time.

/// Sets the default number of threads for the whole process. 0 goes back to OpenMP's own.
void set_num_threads(int threads);

/// The default number of threads. It is 1 in a forked child, where OpenMP's pool would hang.
int num_threads();

/// "avx512", "avx2" or "baseline": the best that the CPU has and the environment variable
/// STEPWELL_ISA allows.
std::string_view instruction_set();

/// Asks the system to back memory with huge pages, which makes passes over it faster. It works on
/// memory that has not been touched yet, and is only a hint.
void prefer_huge_pages(void* data, std::size_t bytes);

std::string_view version();

}  // namespace stepwell
