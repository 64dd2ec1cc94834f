#ifndef FARSTEP_CLIENT_CLUSTER_VIEW_DECIDER_H_
#define FARSTEP_CLIENT_CLUSTER_VIEW_DECIDER_H_

#include <optional>
#include <utility>

#include "absl/functional/function_ref.h"
#include "checkpoint/view_log.h"
#include "common/base/mutex.h"
#include "common/protocol/replicas.h"

namespace farstep::client {

// Rank 0's authority over a job's views. It makes the next one only if every chunk keeps a copy,
// and records it before anybody else may hear of it. Thread-safe.
class ViewDecider {
 public:
  // `view` has been recorded in the log, if there is one.
  ViewDecider(v1::View view, Pairs pairs, std::optional<checkpoint::ViewLog> log)
      : view_(std::move(view)),
        log_(std::move(log)),
        live_(LiveIn(view_)),
        pairs_(std::move(pairs)) {}

  // ABORTED if another trainer has recorded a view. Any failure changes nothing.
  absl::StatusOr<v1::View> Decide(absl::FunctionRef<void(v1::View&)> change);

  // Promises to keep one of the two from now on. False if it is too late for that.
  bool Keep(Pair pair);
  // These are all that chunks have, on every server.
  void KeepOnly(Pairs pairs);
  // Whether the job could go on with these alone.
  bool Suffice(const ServerSet& servers) const;

  void EraseLog();

 private:
  // Held from a decision until it has been recorded.
  Mutex deciding_ ABSL_ACQUIRED_BEFORE(mutex_);
  v1::View view_ ABSL_GUARDED_BY(deciding_);
  std::optional<checkpoint::ViewLog> log_ ABSL_GUARDED_BY(deciding_);
  ServerSet unrecorded_ ABSL_GUARDED_BY(deciding_);  // Given up on, but not in the log.

  mutable Mutex mutex_;
  ServerSet live_ ABSL_GUARDED_BY(mutex_);
  Pairs pairs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_CLUSTER_VIEW_DECIDER_H_
