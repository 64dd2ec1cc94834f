// Which server gets a call that more than one could answer.

#ifndef FARSTEP_CLIENT_CLUSTER_FAILOVER_H_
#define FARSTEP_CLIENT_CLUSTER_FAILOVER_H_

#include <functional>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/cluster/server_client.h"
#include "common/protocol/replicas.h"

namespace farstep::client {

using Cancelled = std::function<bool()>;

// Makes the call on the first of the `candidates` that has not been given up on and is not silent.
// Whenever that changes, it cancels the call and makes it anew. No candidates stand for all.
absl::Status CallFirstAvailable(const ServerClients& clients, std::span<const int> candidates,
                                const Cancelled& cancelled,
                                absl::FunctionRef<absl::Status(int server, const Cancelled&)> call);

// Makes the call on the first server, and with replicas on whichever would take its place if it or
// its host failed.
absl::Status CallFirstAndStandbys(const ServerClients& clients,
                                  absl::FunctionRef<absl::Status(int server)> call);

// The first server, and with replicas one more, on another host if possible. It takes those that
// are `leaving` last.
std::vector<int> StateKeepers(const ServerClients& clients, const ServerSet& leaving);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_CLUSTER_FAILOVER_H_
