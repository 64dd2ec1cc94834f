#ifndef FARSTEP_CLIENT_COORDINATION_LEADER_H_
#define FARSTEP_CLIENT_COORDINATION_LEADER_H_

#include <memory>
#include <optional>
#include <span>

#include "client/base/catalog.h"
#include "client/cluster/server_group.h"
#include "client/coordination/rebuilder.h"

namespace farstep::client {

inline absl::Status HalfLoaded() {
  return OutOfOrder("loading the optimizer's state failed midway; load it again");
}

// What rank 0 does for all ranks: it registers tensors, and seals, decides and commits steps. It
// changes the servers only; every rank then applies its decision to the server group and the
// catalog. Not thread-safe.
class Leader {
 public:
  using States = google::protobuf::RepeatedPtrField<std::string>;

  // `networked` is as in RankContext.
  Leader(ServerGroup& server_group, const Catalog& catalog, States states = {},
         bool networked = false);

  // The proposals are by rank.
  absl::StatusOr<v1::Decision> Rule(std::span<const v1::Proposal> proposals,
                                    const v1::Progress& progress);

  // Ends an attempt that a failure has left open: delivers its commit if one may have been sent,
  // and returns that decision, or else discards it.
  absl::StatusOr<std::optional<v1::Decision>> Settle();

  // Whether a failure has left an attempt that is sealed, or may be.
  bool InMidCommit() const { return sealing_; }

  // Drops the tensors that servers have and the catalog has not.
  absl::Status Trim() { return Register({}); }

  // Gives the tensors their placements and the job's choice of early weights, unless they have
  // been placed, and registers them after the catalog's.
  absl::Status Admit(v1::TensorList& added);
  // Commits these in an attempt in which no rank has pushed a counted frame. The weights are
  // published if the job does that by itself, or if `publication` gives the id.
  absl::StatusOr<v1::Decision> Rewrite(const v1::Progress& progress, const States& states,
                                       uint64_t publication = 0);

  // Follows every commit, once the server group and the catalog have been brought up to it.
  void Committed(const v1::Progress& progress);
  void StopRebuilding() { rebuilder_.reset(); }
  // Null without replicas.
  Rebuilder* rebuilder() { return rebuilder_.get(); }

  // The ranks' states at the last commit.
  const States& states() const { return states_; }

 private:
  int64_t publish_every() const { return server_group_.options().publish_every; }
  bool Republishes(const v1::Progress& progress) const {
    return rebuilder_ && rebuilder_->republishing() && !progress.loading();
  }

  absl::StatusOr<v1::Decision> AddTensors(std::span<const v1::Proposal> proposals);
  absl::Status Register(const v1::TensorList& added);

  absl::StatusOr<v1::Decision> Step(std::span<const v1::Proposal> proposals,
                                    const v1::Progress& progress);
  // Adds any relocations to the draft. Returns the sum of squares of each of its tensors.
  absl::StatusOr<std::vector<double>> Seal(std::span<const v1::Proposal> proposals,
                                           v1::Record& draft);
  absl::StatusOr<v1::Decision> Deliver();

  struct Decided {
    v1::CommitRequest request;
    v1::Decision decision;
  };

  ServerGroup& server_group_;
  const Catalog& catalog_;
  States states_;
  bool restored_ = false;  // The next step is published, whatever its number.
  bool sealing_ = false;
  // From just before a commit is sent until every server has confirmed it.
  std::optional<Decided> undelivered_;
  std::unique_ptr<Rebuilder> rebuilder_;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_COORDINATION_LEADER_H_
