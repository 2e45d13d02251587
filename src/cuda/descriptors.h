// What the host tells the kernels. A call writes these records into one table of bytes, which goes
// to memory of the call's own on the GPU.
#pragma once

#include "cuda/mailbox.h"
#include "formats/number.h"
#include "formats/operands.h"
#include "formats/registry.h"
#include "rules/registry.h"
#include "rules/verdict.h"

namespace stepwell::cuda {

using format::Axis;
using format::Stream;
using enum format::Operand;

inline constexpr int kThreads = 256;  // Per block, in every kernel.
inline constexpr format::Id kAbsent = 255;

/// A record's place in the table. Only the Control is at 0, which elsewhere means none.
template <class T>
struct Ref {
  std::uint32_t offset = 0;
};

template <class T>
struct List {
  Ref<T> first;
  std::uint32_t count = 0;
};

/// A one-element tensor that is read when the step runs.
struct Input {
  void* address;
  FaultSite site;
  Ref<double> target;
  Ref<double> factor;  // A counter is multiplied by this; without one, it goes up by 1.
  DType dtype;
  base::Range range;
  bool is_counter;
};

/// How the coefficients of some jobs come about.
struct Schedule {
  double grad_factor = 1;
  double lr_ratio = 1;
  double decay = 1;
  rule::GroupState group_state;
  Ref<std::byte> settings;
  Ref<double> power1, power2;  // With these the step count is not used.
  std::uint8_t kind = 0;       // The settings' position in stepwell::Rule.
};

/// The paths through a job's tensors. An empty one is contiguous.
struct Paths {
  List<Axis> main[kOperands];
  List<Axis> master, average;
};

/// A row-sparse gradient. The last five arrays are scratch memory.
struct Sparse {
  const std::byte* rows;
  std::int64_t row_step;  // In bytes.
  std::byte* values;
  List<Axis> path;
  std::int64_t count, width, height;
  FaultSite site;
  DType rows_dtype;
  format::Id format;
  bool lazy;

  std::uint64_t *given_rows, *given_positions;
  std::uint64_t *sorted_rows, *sorted_positions;
  std::byte*
      sums;  // A row for each sorted one: the sum at the first of equals, and zeros after it.
};

/// A plan::Job, with references into the table in place of pointers to the host.
struct Job {
  format::Streams streams;
  std::byte* average;
  std::uint64_t* checksum;
  std::int64_t size;
  std::uint32_t id;      // As in plan::Job.
  std::uint32_t number;  // Position among the Prepared.
  Ref<Schedule> schedule;
  Ref<double> steps_taken;
  Ref<Paths> paths;
  Ref<Sparse> sparse;
  format::Id formats[kOperands];
  rule::Id rule;
  rule::Work work;
};

/// What the Prepare kernel leaves for a job, in both precisions: its coefficients, and then the
/// factor for its gradients.
struct Prepared {
  double wide[rule::kMaxCoefficients + 1];
  float narrow[rule::kMaxCoefficients + 1];
  std::uint32_t draw_key;
};

/// Lays a launch's jobs end to end, in tiles. A last entry marks the end.
struct Entry {
  std::int64_t first_tile;
  Ref<Job> job;
};

/// The first record of the table: what concerns the call as a whole.
struct Control {
  rule::Policy policy;
  rule::SquareSum squares;
  rule::Status own_status;
  rule::SquareSum* shared_squares;  // To `squares`, unless other processes add to the sum.
  rule::Status* status;  // To `own_status`, unless the caller keeps its status on this GPU.
  Mailbox* mailbox;
  std::byte* running_norm;  // Null, or a plan::RunningNorm in which this call is one tensor.
  std::uint32_t running_id;
  std::uint64_t seed;
  List<Input> inputs;
  std::uint32_t factor_message, scale_message;

  // Scratch memory.
  Prepared* prepared;
  rule::SquareSum* partial_sums;
  std::int64_t partial_count;

  Fault fault;  // What a check before the verdict has found.

  // The verdict.
  double grad_factor;
  bool skipped;
};

/// One side of a copy between formats.
struct Side {
  Stream stream;
  List<Axis> main, extra;
  format::Id format;
};

struct Conversion {
  Side from, to;
  std::int64_t size;
  format::Operand role;
};

/// The one argument of every kernel.
struct Launch {
  std::byte* table;
  std::int64_t blocks;
  std::int64_t tiles_per_block;
  List<Entry> entries;
  // The offset of a Sparse, a Conversion or a MatrixWork; or Prepare::kOnlyCheck.
  std::uint32_t subject;

  template <class T>
  STEPWELL_INLINE T& operator[](Ref<T> ref) const {
    return *address(ref);
  }
  template <class T>
  STEPWELL_INLINE T* address(Ref<T> ref) const {
    return reinterpret_cast<T*>(table + ref.offset);
  }
  STEPWELL_INLINE Control& control() const { return *address(Ref<Control>{}); }
};

}  // namespace stepwell::cuda
