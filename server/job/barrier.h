#ifndef FARSTEP_SERVER_JOB_BARRIER_H_
#define FARSTEP_SERVER_JOB_BARRIER_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "farstep/v1/optimizer.pb.h"

namespace farstep::server {

// Such as "ranks 2, 5". A long list is shortened.
std::string NameRanks(const std::vector<uint32_t>& ranks);

// Who of one epoch's ranks has come to each set's current meeting, and who has left for good. The
// caller checks a request's own rank. Not thread-safe.
class Barrier {
 public:
  explicit Barrier(int ranks) : ranks_(ranks) { sets_[{}].current.resize(ranks); }

  // Returns whether that may end the wait of others.
  absl::StatusOr<bool> Arrive(const v1::MeetRequest& request);

  // These two are for a request that has arrived.
  // Fills the reply and returns true if its wait is over. Fails if that never can be.
  absl::StatusOr<bool> Collect(const v1::MeetRequest& request, v1::MeetReply& reply) const;
  // The ranks that it waits for.
  std::vector<uint32_t> Missing(const v1::MeetRequest& request) const;
  // Whether all have come to a proposer's round, so that it waits only for the decision.
  bool AwaitsDecision(const v1::MeetRequest& request) const;

  // Of the last round to which all ranks have come, until it is decided.
  std::vector<std::string> States() const;

  void Leave(uint32_t rank, const std::string& reason) { left_.emplace(rank, reason); }
  bool HasLeft(uint32_t rank) const { return left_.contains(rank); }
  // Fails, with the rank's reason, if it has left.
  absl::Status CheckPresent(uint32_t rank) const;
  bool EveryoneLeft() const { return left_.size() == ranks_; }

 private:
  using RankSet = std::vector<uint32_t>;  // Empty: all ranks.
  struct Note {
    std::string own;
    std::string shared;
    std::string state;
  };
  using Notes = std::vector<std::optional<Note>>;  // In the order of the set.

  struct Rounds {
    uint64_t round = 0;
    Notes current;
    size_t arrived = 0;
    int64_t bytes = 0;
    // No rank is further behind than this, since the next round waits for it.
    Notes previous;
    int64_t previous_bytes = 0;
    std::optional<uint64_t> decided;  // The last such round.
    std::string decision;
  };

  absl::Status AddSet(const RankSet& set);
  void SkipTo(uint64_t round, Rounds& rounds);
  absl::StatusOr<bool> Decide(const v1::MeetRequest& request, Rounds& rounds);

  size_t ranks_;
  std::map<RankSet, Rounds> sets_;
  size_t listed_ranks_ = 0;  // The sum of the sets' sizes.
  int64_t held_bytes_ = 0;   // Of all notes.
  std::map<uint32_t, std::string> left_;
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_BARRIER_H_
