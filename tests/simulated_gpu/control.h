// What a test may read and set of the simulated GPUs. docs/development.md says how they behave.
//
// $SIMULATED_GPU_COUNT (4) and $SIMULATED_GPU_MIB (8,192) give their number and size at the start.
// A fault fails the test, or ends the process with status 66. Collectives cannot be captured in a
// graph.

#ifndef FARSTEP_TESTS_SIMULATED_GPU_CONTROL_H_
#define FARSTEP_TESTS_SIMULATED_GPU_CONTROL_H_

#include <cstdint>

// Every value has a name, and an unknown name aborts. Thread-safe.
//
// Settings:
//   gpus                 How many the host has. CUDA_VISIBLE_DEVICES chooses among them.
//   capacity             The bytes of each.
//   pin_limit            The bytes of host memory that may be pinned.
//   delay_us             How long work stays queued if nobody waits for it.
//   calls_until_failure  Each driver call that can fail counts this down, and fails at zero.
//   nccl_error           What the newest communicator reports as its asynchronous error.
//
// Counts, of Farstep's calls under "driver." and of the trainer's under "runtime.":
//   waits  queries  launches  allocations  bytes_up  bytes_down
//   copies               Calls. A batch counts once.
//   pageable_copies      Those to or from host memory that is not pinned.
//
// State:
//   faults               Races, stray addresses and misuse. Each is also told on standard error.
//   unfinished           Work that is queued or running.
//   pinned_bytes
//   captures             1 during a capture that forbids other threads to wait, query or allocate.
//   collectives  communicators
//   driver.objects       Modules, streams and events that are alive.
//   driver.pushed        Contexts that have been pushed and not popped, on all threads.
//   gpuN.bytes  gpuN.peak_bytes
//   gpuN.holds           Retains of its primary context, less releases.
//   gpuN.context         1 once anything has made a context there.
extern "C" int64_t SimulatedGpuGet(const char* name);
extern "C" void SimulatedGpuSet(const char* name, int64_t value);

#endif  // FARSTEP_TESTS_SIMULATED_GPU_CONTROL_H_
