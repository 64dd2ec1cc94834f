// What the leader does to change the servers of a job with replicas while the ranks wait. It uses
// the Rebuilder, with commits that take no step. No rank has pushed a gradient.
//
// The two parts are separate tasks, so that the other ranks know the new servers before the old
// ones go. A refusal leaves the job whole, perhaps on servers of both sets.

#ifndef FARSTEP_CLIENT_LIFECYCLE_REARRANGE_H_
#define FARSTEP_CLIENT_LIFECYCLE_REARRANGE_H_

#include <string>
#include <vector>

#include "client/coordination/rank_context.h"

namespace farstep::client {

// Adds those of the servers that the job lacks, and has the others leave. Without any, it adds
// those that it would in the background.
absl::Status AddServers(RankContext& context, const std::vector<std::string>& servers);

// Makes the copies that are due, and returns the number of parameters in them. `size` is the number
// of servers that were given, if any.
absl::StatusOr<int64_t> MakeCopies(RankContext& context, int size);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_LIFECYCLE_REARRANGE_H_
