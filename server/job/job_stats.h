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

// What a job has done on one server. docs/monitoring.md defines each figure.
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
  int64_t weight_bytes = 0;
  PhaseTimer push;
  PhaseTimer decide;
  PhaseTimer update;
  PhaseTimer pull;
  std::optional<Checkpoint> checkpoint;  // The newest that is whole.
  int64_t failed_saves = 0;
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_JOB_STATS_H_
