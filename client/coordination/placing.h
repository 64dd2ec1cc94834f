// Choosing the servers of new tensors' chunks.

#ifndef FARSTEP_CLIENT_COORDINATION_PLACING_H_
#define FARSTEP_CLIENT_COORDINATION_PLACING_H_

#include <vector>

#include "client/base/catalog.h"
#include "client/cluster/server_group.h"
#include "common/protocol/replica_planner.h"

namespace farstep::client {

// Refuses tensors that the servers cannot hold. The catalog's stay where they are.
absl::Status Place(v1::TensorList& added, const Catalog& catalog, ServerGroup& server_group);

// Tensor by tensor.
std::vector<ReplicaPlanner::Chunk> ChunksOf(const Catalog& catalog);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_COORDINATION_PLACING_H_
