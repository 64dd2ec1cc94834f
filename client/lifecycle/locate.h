#ifndef FARSTEP_CLIENT_LIFECYCLE_LOCATE_H_
#define FARSTEP_CLIENT_LIFECYCLE_LOCATE_H_

#include <memory>
#include <vector>

#include "client/cluster/server_group.h"

namespace farstep::client {

struct Located {
  std::unique_ptr<ServerGroup> server_group;  // Without a job in its join info.
  Descriptions descriptions;
  // Moves that had not been decided. Once their job is fenced, they never will be.
  std::vector<v1::Move> undecided;
};

// Describes the servers that a trainer lists or, if it resumes a job that has moved, the job's. It
// completes a move that was decided and then interrupted.
absl::StatusOr<Located> Locate(const JobOptions& options);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_LIFECYCLE_LOCATE_H_
