#ifndef FARSTEP_SERVER_JOB_JOB_STATS_H_
#define FARSTEP_SERVER_JOB_JOB_STATS_H_

#include <cstdint>
#include <optional>

#include "common/protocol/endpoint.h"

namespace farstep::server {

// Adds up the time from the first to the last event of each step's phase.
class PhaseTimer {
 public:
  void Mark(Clock::time_point now = Clock::now()) {
    if (last_) total_ += now - *last_;
    last_ = now;
  }
  // The next mark is a first one.
  void Reset() { last_.reset(); }

  Clock::duration total() const { return total_; }

 private:
  std::optional<Clock::time_point> last_;
  Clock::duration total_{};
};

// What a job has done on one server. A step only adds to these, under locks that it holds anyway,
// and cli/metrics.cc makes the series at each scrape. The phases are:
//
// - push: from a step's first gradient to its last, which with overlap spans backward.
// - decide: from the last gradient to the commit.
// - update: from the commit to the last chunk's update, which a background save can hold up.
// - pull: from the first request for the new weights to the last reply. It overlaps the update.
//
// `repeats` misses a retry whose first try never arrived, and `failed_saves` a save that rank 0's
// death has cut off.
struct JobStats {
  struct Checkpoint {
    int64_t step = 0;
    Clock::time_point taken;
  };

  Clock::time_point created = Clock::now();
  int64_t steps = 0;
  int64_t skips = 0;
  int64_t skips_in_a_row = 0;
  double loss_scale = 1;
  int64_t repeats = 0;
  int64_t takeovers = 0;
  int64_t gradient_bytes = 0;
  int64_t forwarded_bytes = 0;  // Of gradients that have come from their primaries instead.
  int64_t fetched_bytes = 0;    // Of state that it has copied from other servers.
  int64_t weight_bytes = 0;
  // Early weights that were computed before their commit: those that it used, and the others.
  int64_t predicted = 0;
  int64_t mispredicted = 0;
  PhaseTimer push;
  PhaseTimer decide;
  PhaseTimer update;
  PhaseTimer pull;
  std::optional<Checkpoint> checkpoint;  // The newest that is whole.
  int64_t failed_saves = 0;
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_JOB_STATS_H_
