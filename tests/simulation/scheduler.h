// Makes a program deterministic, and its waits free. It takes the place of the C library's threads,
// locks and clocks, and of std::random_device. Threads then take turns on one processor, in an
// order that a seed decides, and time jumps ahead whenever all of them wait. The product's code is
// as it is in a release. It must not use sockets, and no sanitizer can follow it.

#ifndef FARSTEP_TESTS_SIMULATION_SCHEDULER_H_
#define FARSTEP_TESTS_SIMULATION_SCHEDULER_H_

#include <cstdint>

namespace farstep::simulation {

// Also sets the clock back, so no other thread may be running.
void Reseed(uint64_t seed);

// From 0 to `bound` - 1.
uint64_t Random(uint64_t bound);

// A hash of which thread has run when, since the seed was set.
uint64_t Trace();

}  // namespace farstep::simulation

#endif  // FARSTEP_TESTS_SIMULATION_SCHEDULER_H_
