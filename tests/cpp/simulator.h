// A GPU on the host. It runs the kernels' own code over a simulated grid, with blocks and threads
// in shuffled order, and as late as a real stream might: only when someone waits.
#pragma once

#include <cstdint>

#include "cuda/runtime.h"

// C linkage, so that the Python tests can load it too.
extern "C" {

stepwell::cuda::Runtime* simulated_runtime();

/// Runs what is queued on all streams.
void simulator_finish();

/// Since the start: times that the library waited, kernels that it launched, scratch allocations
/// that have not been freed, and bytes of descriptors that it sent.
std::int64_t simulator_waits();
std::int64_t simulator_launches();
std::int64_t simulator_allocations();
std::int64_t simulator_uploaded_bytes();

/// The kernel's id and the stream of the latest launch.
std::size_t simulator_last_kernel();
void* simulator_last_stream();

/// The bytes of the latest scratch allocation.
std::size_t simulator_last_allocation();

/// Records the stream's work instead of queueing it. Ending returns the graph's number.
void simulator_begin_capture(void* stream);
int simulator_end_capture();
void simulator_replay(int graph);
}
