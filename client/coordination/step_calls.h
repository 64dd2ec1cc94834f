// Rank 0's two calls to every server in a step.

#ifndef FARSTEP_CLIENT_COORDINATION_STEP_CALLS_H_
#define FARSTEP_CLIENT_COORDINATION_STEP_CALLS_H_

#include <set>
#include <span>
#include <vector>

#include "client/base/catalog.h"
#include "client/cluster/server_group.h"

namespace farstep::client {

struct Sealed {
  std::vector<double> squares;    // The sum of them, for each of the draft's tensors.
  std::set<ChunkId> unforwarded;  // As in v1::SealReply.
};

// The proposals are by rank. Without any, no rank has pushed.
//
// With replicas it compares the two copies: the sum of squares of every gradient, and the state of
// a few chunks, in turn. If they differ, nothing tells which is right. It then notes that in the
// view, and fails with DATA_LOSS.
absl::StatusOr<Sealed> SealAll(ServerGroup& servers, const Catalog& catalog,
                               std::span<const v1::Proposal> proposals, const v1::Record& draft);

// Only the StateKeepers get the ranks' states, and the others get the commit after them. So whoever
// finds a commit on some server finds its states on one of those. It leaves the request as it was.
absl::StatusOr<std::vector<v1::CommitReply>> CommitAll(ServerGroup& servers,
                                                       v1::CommitRequest& request,
                                                       const ServerSet& leaving = {});

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_COORDINATION_STEP_CALLS_H_
