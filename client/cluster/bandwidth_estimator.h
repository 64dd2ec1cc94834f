#ifndef FARSTEP_CLIENT_CLUSTER_BANDWIDTH_ESTIMATOR_H_
#define FARSTEP_CLIENT_CLUSTER_BANDWIDTH_ESTIMATOR_H_

#include <cstdint>
#include <optional>

#include "common/base/mutex.h"
#include "common/protocol/endpoint.h"

namespace farstep::client {

// Estimates a link's speed from its pushes, which are always dense. Only the time during which one
// is under way counts. Its round trip is the quickest of all calls. Thread-safe.
class BandwidthEstimator {
 public:
  static constexpr int64_t kSampleBytes = 8 << 20;

  void Begin(Clock::time_point now);
  // `bytes` is zero after a failure.
  void End(Clock::time_point now, int64_t bytes);
  // Absent until the first sample is complete.
  std::optional<double> BytesPerSecond() const;

  void Answered(Clock::duration after);
  // What the link carries during a round trip, at `assumed_rate` until its own is known. Zero until
  // a call has been answered.
  double BytesInFlight(double assumed_rate = 0) const;

 private:
  mutable Mutex mutex_;
  int under_way_ ABSL_GUARDED_BY(mutex_) = 0;
  Clock::time_point since_ ABSL_GUARDED_BY(mutex_);
  Clock::duration busy_ ABSL_GUARDED_BY(mutex_){};
  int64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  Clock::duration round_trip_ ABSL_GUARDED_BY(mutex_) = Clock::duration::max();
  std::optional<double> rate_ ABSL_GUARDED_BY(mutex_);
};

// The bytes of weights for which one thread of this host makes, checks and applies a typical delta
// in a second. Measured at the first call, in about a millisecond.
double CoderBytesPerSecond();

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_CLUSTER_BANDWIDTH_ESTIMATOR_H_
