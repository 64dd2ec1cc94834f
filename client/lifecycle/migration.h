// What the leader does to put a job on other servers. docs/design.md has the protocol.

#ifndef FARSTEP_CLIENT_LIFECYCLE_MIGRATION_H_
#define FARSTEP_CLIENT_LIFECYCLE_MIGRATION_H_

#include <memory>
#include <string>
#include <vector>

#include "client/coordination/rank_context.h"

namespace farstep::client {

// A whole copy of the job, which nobody uses until its Switch.
struct Successor {
  std::unique_ptr<ServerGroup> server_group;
  v1::Move move;
  v1::Report report;
};

// It has no server group if the job is on these servers already. A failure leaves the job as it
// was.
absl::StatusOr<Successor> BuildSuccessor(RankContext& context,
                                         const std::vector<std::string>& servers);

// Decides the move, and tells the servers. Once it has been called, the old job must not be used
// again, but the call can be repeated.
absl::Status Switch(ServerGroup& from, ServerGroup& to, const v1::Move& move);

// Tells these servers, which may be of either set, that the move has been decided.
absl::Status ReportSwitch(ServerGroup& server_group, const v1::Move& move);

// Tells the old servers that answer at once, so that they free what they have of the job.
void Dismiss(const JobOptions& options, const v1::Move& move);

// A server group for an operator's calls to a job.
std::unique_ptr<ServerGroup> ServerGroupAt(const JobOptions& options, const v1::Home& home);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_LIFECYCLE_MIGRATION_H_
