#ifndef FARSTEP_CLIENT_LIFECYCLE_RECONCILE_H_
#define FARSTEP_CLIENT_LIFECYCLE_RECONCILE_H_

#include <vector>

#include "client/cluster/server_group.h"

namespace farstep::client {

// Brings servers that a new epoch has attached to, with these replies, to one version and to a
// fresh attempt. DATA_LOSS if what they hold is not the state after some commit.
absl::StatusOr<v1::JobState> Reconcile(ServerGroup& server_group,
                                       const std::vector<v1::AttachReply>& replies);

// Of the last commit of each.
Pairs PairsOf(const std::vector<v1::AttachReply>& replies);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_LIFECYCLE_RECONCILE_H_
