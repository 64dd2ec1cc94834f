// How rank 0 gives a job with replicas its servers.

#ifndef FARSTEP_CLIENT_COORDINATION_JOINING_H_
#define FARSTEP_CLIENT_COORDINATION_JOINING_H_

#include <optional>
#include <string>

#include "client/base/catalog.h"
#include "client/cluster/server_group.h"

namespace farstep::client {

// Refuses servers that cannot be one job's members.
absl::Status CheckReplicaServers(ServerGroup& servers, const Descriptions& descriptions);

// For a job that has no view yet, and so one copy of each of these tensors.
absl::Status BeginReplicas(ServerGroup& servers, const v1::JobState& job_state);

// Makes the view the first of the server group's epoch. `log` has been read, if there is one.
// Unless it is `needed`, the job does without a log that cannot be written.
absl::Status LeadWith(ServerGroup& servers, v1::View view, Pairs pairs,
                      std::optional<checkpoint::ViewLog> log, bool needed);

// Adds a server, with no chunk yet, before the attempt's seal. `progress` is that of the last
// commit, which has all of the catalog's tensors. INVALID_ARGUMENT: the server is unfit, and the
// view has not changed.
absl::Status AddMember(ServerGroup& servers, const Catalog& catalog, const v1::Progress& progress,
                       const std::string& address, const v1::DescribeReply& description);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_COORDINATION_JOINING_H_
