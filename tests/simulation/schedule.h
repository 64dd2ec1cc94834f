#ifndef FARSTEP_TESTS_SIMULATION_SCHEDULE_H_
#define FARSTEP_TESTS_SIMULATION_SCHEDULE_H_

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/status.h"

namespace farstep::simulation {

// A fault in fencing, to show that the simulation would find one.
enum class Planted : uint8_t {
  kNothing,
  kLoneCopyTrusted,  // A resume goes on from any servers that have every chunk.
  kRecordLost,       // The checkpoint folder forgets who has been given up on.
};

// How often each thing has happened, such as "server killed".
using Counts = std::map<std::string, int64_t>;

// Trains a job with replicas. The seed chooses its servers, hosts, ranks and features, its faults
// and the very message at which each strikes, and the order of all threads. The next fault comes
// only once the job has two copies again. It fails unless:
//
// - the state at the end is that of a run on one server without faults, bit for bit;
// - the trainers have been launched again only if they were killed or had a rival;
// - no step is taken twice, and no resume or reader goes back behind one that was taken.
absl::Status RunSchedule(uint64_t seed, Counts& counts, Planted planted = Planted::kNothing);

}  // namespace farstep::simulation

#endif  // FARSTEP_TESTS_SIMULATION_SCHEDULE_H_
