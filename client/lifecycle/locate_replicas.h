#ifndef FARSTEP_CLIENT_LIFECYCLE_LOCATE_REPLICAS_H_
#define FARSTEP_CLIENT_LIFECYCLE_LOCATE_REPLICAS_H_

#include <optional>
#include <vector>

#include "checkpoint/view_log.h"
#include "client/lifecycle/job_survey.h"

namespace farstep::client {

// A job with replicas that a trainer resumes.
struct FoundReplicas {
  ReplicaCensus census;
  // The answers of those that are present, by index.
  Descriptions descriptions;
  // Where its next view must be recorded.
  std::optional<checkpoint::ViewLog> log;
  bool vouched = false;  // The job's last trainer has kept that log.
  // Every server that has some of it, out of date or not, as an operator calls them.
  v1::JoinInfo shares;
  absl::Status silence;  // Why a listed server has not answered.
};

// Looks on the trainer's servers and spares, and on those that these name. Nothing if none of them
// has such a job. If the job is whole, its present members are known to be the newest, or the
// options confirm it. If it is not, every server that the trainer lists has answered.
absl::StatusOr<std::optional<FoundReplicas>> LocateReplicas(const JobOptions& options,
                                                            bool networked);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_LIFECYCLE_LOCATE_REPLICAS_H_
