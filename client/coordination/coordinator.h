#ifndef FARSTEP_CLIENT_COORDINATION_COORDINATOR_H_
#define FARSTEP_CLIENT_COORDINATION_COORDINATOR_H_

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "client/cluster/server_group.h"

namespace farstep::client {

// How a job's ranks agree: each proposes, the first decides, and all hear the decision. They meet
// on the first server, so they need no connection to each other. With replicas its standbys get
// each decision too, and a rank that loses the first server proposes again at the next.
// A timeout names the ranks that are
// missing. After any error the ranks cannot meet again: the rank must leave the job, which tells
// the others why. Not thread-safe.
class Coordinator {
 public:
  // Ascending, with this rank among them. Empty: all ranks.
  using RankSet = std::vector<uint32_t>;
  // These two are given the proposals in the order of the ranks. A step's tensors and groups may be
  // left out of one if an earlier one has the same.
  using Rule = std::function<absl::StatusOr<v1::Decision>(std::span<const v1::Proposal>)>;
  using NoteRule = std::function<absl::StatusOr<std::string>(const std::vector<std::string>&)>;

  explicit Coordinator(ServerGroup& server_group) : server_group_(server_group) {}

  // Only the first rank's `rule` is called. Each set of ranks meets independently of the others.
  absl::StatusOr<v1::Decision> Exchange(const v1::Proposal& proposal, const Rule& rule,
                                        const RankSet& among = {});

  // An exchange of bytes that only the trainer understands. The ranks must give the same `purpose`,
  // which ends the sentence "rank 3 did not come to".
  absl::StatusOr<std::string> ExchangeNotes(const std::string& purpose, const RankSet& among,
                                            const std::string& note, const NoteRule& rule);

  // Rank 0 does the work, and all return its result. The others wait for as long as rank 0 lives.
  absl::Status WithHeartbeat(const std::function<absl::Status()>& work);

 private:
  // These two are the first rank's. The notes are by place, and its own is empty.
  absl::StatusOr<v1::MeetReply> Gather(v1::MeetRequest meeting, const v1::Proposal& proposal);
  absl::Status Announce(v1::MeetRequest meeting, const v1::Decision& decision);
  absl::StatusOr<v1::Decision> Propose(v1::MeetRequest meeting, const v1::Proposal& proposal);

  // The set's next round.
  v1::MeetRequest NextMeeting(const RankSet& among);
  absl::StatusOr<v1::MeetReply> Meet(v1::MeetRequest request, Clock::duration timeout);
  absl::Status MeetAt(int server, v1::MeetRequest& request, v1::MeetReply& reply,
                      Clock::duration timeout, const Cancelled& cancelled);
  // Older servers have none, and need a second round for the decision.
  bool HasRoles() const { return server_group_.join_info().roles(); }
  absl::Status CheckServerKnowsRankSets();

  ServerGroup& server_group_;
  std::map<RankSet, uint64_t> rounds_;
  uint64_t heartbeats_ = 0;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_COORDINATION_COORDINATOR_H_
