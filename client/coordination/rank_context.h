#ifndef FARSTEP_CLIENT_COORDINATION_RANK_CONTEXT_H_
#define FARSTEP_CLIENT_COORDINATION_RANK_CONTEXT_H_

#include <memory>
#include <optional>

#include "client/base/catalog.h"
#include "client/coordination/coordinator.h"
#include "client/coordination/leader.h"
#include "client/transfer/transfer_engine.h"

namespace farstep::client {

// One rank's place in a job: what it knows of it, and its ways to the servers and the other ranks.
// Not thread-safe.
struct RankContext {
  explicit RankContext(JobOptions given) : options(std::move(given)) {}

  // Joins the server group's job, and returns the server group that it had before. No transfer is
  // under way.
  std::unique_ptr<ServerGroup> Take(std::unique_ptr<ServerGroup> next, Leader::States states);

  // Only the leader's has the ranks' states.
  v1::JobState job_state() const;
  // Its first tensors are the catalog's, perhaps with other placements.
  absl::Status Adopt(const v1::JobState& job_state);
  absl::Status Apply(const v1::Decision& decision);
  void NextAttempt();

  // These two are the leader's, in a task of its own.
  // Opens a new attempt, in which no earlier write can still arrive.
  absl::Status Discard();
  absl::Status Rewrite(const v1::Progress& next, const Leader::States& states);

  JobOptions options;
  bool networked = false;  // Addresses are real ones, and not those of the caller's own `connect`.
  Catalog catalog;
  Gpus gpus{options};
  std::unique_ptr<ServerGroup> server_group;
  std::optional<TransferEngine> transfers;
  std::optional<Coordinator> coordinator;
  std::optional<Leader> leader;  // On rank 0.
  v1::Progress progress;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_COORDINATION_RANK_CONTEXT_H_
