#include "client/coordination/coordinator.h"

#include <utility>
#include <vector>

#include "common/base/status.h"

namespace farstep::client {

absl::StatusOr<v1::MeetReply> Coordinator::Meet(std::string note, Clock::duration timeout) {
  v1::MeetRequest request;
  *request.mutable_stamp() = server_group_.Stamp(0);
  request.set_rank(server_group_.options().rank);
  request.set_round(round_++);
  request.set_note(std::move(note));
  v1::MeetReply reply;
  FARSTEP_RETURN_IF_ERROR(server_group_.OnFirst(1, [&](int server, const Batch& batch) {
    return server_group_.client(server).Invoke(
        {.request = request, .reply = reply, .deadline = Clock::now() + timeout, .cancelled = [&] {
           return batch.failed();
         }});
  }));
  return reply;
}

absl::StatusOr<v1::Decision> Coordinator::Exchange(const v1::Proposal& proposal, const Rule& rule) {
  const JobOptions& options = server_group_.options();
  if (options.ranks == 1) return rule({&proposal, 1});

  const bool leading = options.rank == 0;
  FARSTEP_ASSIGN_OR_RETURN(
      const v1::MeetReply heard,
      Meet(leading ? "" : proposal.SerializeAsString(), server_group_.timeout()));
  v1::Decision decision;
  if (leading) {
    std::vector<v1::Proposal> proposals = {proposal};
    for (int rank = 1; rank < heard.notes_size(); ++rank) {
      if (!proposals.emplace_back().ParseFromString(heard.notes(rank))) {
        return Invalid("rank {} sent a malformed proposal", rank);
      }
    }
    FARSTEP_ASSIGN_OR_RETURN(decision, rule(proposals));
  }
  // The leader may itself have waited out a server, and its error is the more useful one.
  FARSTEP_ASSIGN_OR_RETURN(const v1::MeetReply told,
                           Meet(decision.SerializeAsString(), 2 * server_group_.timeout()));
  if (!leading && (told.notes().empty() || !decision.ParseFromString(told.notes(0)))) {
    return Invalid("rank 0 sent a malformed verdict");
  }
  return decision;
}

}  // namespace farstep::client
