// What must hold before a trainer opens a job, with replicas or without.

#ifndef FARSTEP_CLIENT_LIFECYCLE_TAKEOVER_CHECKS_H_
#define FARSTEP_CLIENT_LIFECYCLE_TAKEOVER_CHECKS_H_

#include <cstdint>
#include <set>
#include <string>

#include "client/cluster/server_group.h"

namespace farstep::client {

// Refuses a server that is too old for one of the job's options.
absl::Status CheckServersServeOptions(ServerGroup& server_group, const Descriptions& descriptions);

absl::Status LacksEarlyWeights(const std::string& name);

// Servers that were given up for lost may come back with the job as it was then. Its saves would
// push out those of the job that has been restored elsewhere and gone further.
absl::Status CheckNotOvertaken(const std::string& name, uint64_t job, int64_t step,
                               const std::string& newest);

// Two jobs in one series would prune and restore each other's checkpoints. A trainer whose job is
// lost, or is among those that this one takes for its `own`, is no rival.
absl::Status CheckNoRival(const JobOptions& options, const std::set<uint64_t>& own);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_LIFECYCLE_TAKEOVER_CHECKS_H_
