// How the leader creates a job, or takes one over.

#ifndef FARSTEP_CLIENT_LIFECYCLE_OPEN_JOB_H_
#define FARSTEP_CLIENT_LIFECYCLE_OPEN_JOB_H_

#include <memory>

#include "absl/status/statusor.h"
#include "client/cluster/server_group.h"

namespace farstep::client {

struct Opened {
  std::unique_ptr<ServerGroup> server_group;
  // All servers stand here, in an open attempt. They may still hold tensors beyond these.
  v1::JobState job_state;
};

// `networked` is as in RankContext. The options' servers may become those that their names stand
// for.
absl::StatusOr<Opened> OpenAsLeader(JobOptions& options, bool networked);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_LIFECYCLE_OPEN_JOB_H_
