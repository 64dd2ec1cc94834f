#include "client/coordination/coordinator.h"

#include <utility>
#include <vector>

#include "client/base/proto_convert.h"
#include "client/coordination/heartbeat.h"
#include "common/base/status.h"

namespace farstep::client {
namespace {

absl::Status CallFirstServer(ServerGroup& server_group, const google::protobuf::Message& request,
                             google::protobuf::Message& reply, Clock::duration timeout) {
  return server_group.OnFirst(1, [&](int server, const Batch& batch) {
    return server_group.client(server).Invoke(
        {.request = request, .reply = reply, .deadline = Clock::now() + timeout, .cancelled = [&] {
           return batch.failed();
         }});
  });
}

size_t RankAt(const Coordinator::RankSet& among, size_t place) {
  return among.empty() ? place : among[place];
}

}  // namespace

absl::Status Coordinator::CheckServerKnowsRankSets() {
  v1::DescribeReply reply;
  FARSTEP_RETURN_IF_ERROR(
      CallFirstServer(server_group_, v1::DescribeRequest(), reply, server_group_.timeout()));
  if (reply.rank_sets()) return absl::OkStatus();
  return OutOfOrder(
      "server {} is too old for a job with pipeline stages: it cannot let some of the ranks meet "
      "without the others; upgrade it",
      server_group_.client(0).address());
}

absl::StatusOr<v1::MeetReply> Coordinator::Meet(const RankSet& among, std::string note,
                                                Clock::duration timeout) {
  if (!among.empty() && !rounds_.contains(among)) {
    FARSTEP_RETURN_IF_ERROR(CheckServerKnowsRankSets());
  }
  v1::MeetRequest request;
  *request.mutable_stamp() = server_group_.Stamp(0);
  request.set_rank(server_group_.options().rank);
  request.mutable_among()->Add(among.begin(), among.end());
  request.set_round(rounds_[among]++);
  request.set_note(std::move(note));
  v1::MeetReply reply;
  FARSTEP_RETURN_IF_ERROR(CallFirstServer(server_group_, request, reply, timeout));
  return reply;
}

absl::StatusOr<v1::Decision> Coordinator::Exchange(const v1::Proposal& proposal, const Rule& rule,
                                                   const RankSet& among) {
  const JobOptions& options = server_group_.options();
  if (options.ranks == 1 || among.size() == 1) return rule({&proposal, 1});

  // All ranks are never listed, so that they share one series of rounds, which every server knows.
  const RankSet set = std::ssize(among) == options.ranks ? RankSet() : among;
  const bool first = std::cmp_equal(options.rank, RankAt(set, 0));
  FARSTEP_ASSIGN_OR_RETURN(
      const v1::MeetReply heard,
      Meet(set, first ? "" : proposal.SerializeAsString(), server_group_.timeout()));
  v1::Decision decision;
  if (first) {
    std::vector<v1::Proposal> proposals = {proposal};
    for (int place = 1; place < heard.notes_size(); ++place) {
      if (!proposals.emplace_back().ParseFromString(heard.notes(place))) {
        return Invalid("rank {} sent a malformed proposal", RankAt(set, place));
      }
    }
    FARSTEP_ASSIGN_OR_RETURN(decision, rule(proposals));
  }
  // The first rank may itself have waited out a server, and its error is the more useful one.
  FARSTEP_ASSIGN_OR_RETURN(const v1::MeetReply told,
                           Meet(set, decision.SerializeAsString(), 2 * server_group_.timeout()));
  if (!first && (told.notes().empty() || !decision.ParseFromString(told.notes(0)))) {
    return Invalid("rank {} sent a malformed decision", RankAt(set, 0));
  }
  return decision;
}

absl::StatusOr<std::string> Coordinator::ExchangeNotes(const std::string& purpose,
                                                       const RankSet& among,
                                                       const std::string& note,
                                                       const NoteRule& rule) {
  const auto elsewhere = [&](size_t place, const std::string& instead) {
    return OutOfOrder("rank {} did not come to {}, but to {}; the ranks must make the same calls",
                      RankAt(among, place), purpose, instead.empty() ? "another call" : instead);
  };
  const auto decide = [&](std::span<const v1::Proposal> all) -> absl::StatusOr<v1::Decision> {
    std::vector<std::string> notes;
    for (size_t place = 0; place < all.size(); ++place) {
      const v1::Note& theirs = all[place].note();
      if (theirs.purpose() != purpose) return elsewhere(place, theirs.purpose());
      notes.push_back(theirs.content());
    }
    v1::Decision decision;
    FARSTEP_ASSIGN_OR_RETURN(*decision.mutable_note(), rule(notes));
    return decision;
  };
  v1::Proposal proposal;
  proposal.mutable_note()->set_purpose(purpose);
  proposal.mutable_note()->set_content(note);
  FARSTEP_ASSIGN_OR_RETURN(v1::Decision decision, Exchange(proposal, decide, among));
  if (decision.kind_case() != v1::Decision::kNote) return elsewhere(0, "");
  return std::move(*decision.mutable_note());
}

absl::Status Coordinator::WithHeartbeat(const std::function<absl::Status()>& work) {
  if (server_group_.options().ranks == 1) return work();
  const Topic topic{
      &server_group_.client(0), server_group_.Stamp(0),
      fmt::format("errand {:x} {}", server_group_.join_info().epoch().id(), ++heartbeats_)};
  if (server_group_.options().rank == 0) {
    Heartbeat heartbeat(topic, server_group_.timeout());
    absl::Status status = work();
    heartbeat.Finish(status);
    return status;
  }
  return server_group_.OnFirst(1, [&](int, const Batch& batch) {
    const auto result = topic.Follow(server_group_.timeout(), [&] { return batch.failed(); });
    return result.ok() ? At("rank 0", FromWire(*result)) : result.status();
  });
}

}  // namespace farstep::client
