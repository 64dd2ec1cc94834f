#include "client/coordination/coordinator.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "client/base/proto_convert.h"
#include "client/coordination/heartbeat.h"
#include "common/base/status.h"
#include "common/protocol/error_detail.h"

namespace farstep::client {
namespace {

// Equal messages give equal bytes, even with maps.
std::string Canonical(const v1::Proposal& proposal) {
  std::string bytes;
  google::protobuf::io::StringOutputStream stream(&bytes);
  google::protobuf::io::CodedOutputStream coded(&stream);
  coded.SetSerializationDeterministic(true);
  proposal.SerializeToCodedStream(&coded);
  coded.Trim();
  return bytes;
}

// Most ranks of a step list the same tensors and groups, and a repeat adds nothing to the decision.
// So the first rank gets those only once.
void Enclose(v1::Proposal own, v1::MeetRequest& meeting) {
  if (own.has_step()) {
    v1::StepProposal& step = *own.mutable_step();
    v1::Proposal shared;
    shared.mutable_step()->mutable_groups()->Swap(step.mutable_groups());
    shared.mutable_step()->mutable_tensors()->Swap(step.mutable_tensors());
    shared.mutable_step()->mutable_tensor_groups()->Swap(step.mutable_tensor_groups());
    shared.mutable_step()->mutable_generations()->swap(*step.mutable_generations());
    meeting.set_shared(Canonical(shared));
    meeting.mutable_state()->swap(*step.mutable_state());
  }
  meeting.set_note(own.SerializeAsString());
}

std::optional<v1::Proposal> ProposalAt(int place, v1::MeetReply& heard) {
  v1::Proposal proposal;
  if (!proposal.ParseFromString(heard.notes(place))) return std::nullopt;
  if (!proposal.has_step() || place >= std::min(heard.shared_size(), heard.states_size())) {
    return proposal;
  }
  if (!proposal.MergeFromString(heard.shared(place))) return std::nullopt;
  proposal.mutable_step()->mutable_state()->swap(*heard.mutable_states(place));
  return proposal;
}

size_t RankAt(const Coordinator::RankSet& among, size_t place) {
  return among.empty() ? place : among[place];
}

}  // namespace

absl::Status Coordinator::CheckServerKnowsRankSets() {
  FARSTEP_ASSIGN_OR_RETURN(
      const Descriptions replies,
      server_group_.SendTo<v1::DescribeReply>({0}, v1::DescribeRequest(), server_group_.timeout()));
  if (replies[0].rank_sets()) return absl::OkStatus();
  return OutOfOrder(
      "server {} is too old for a job with pipeline stages: it cannot let some of the ranks meet "
      "without the others; upgrade it",
      server_group_.client(0).address());
}

v1::MeetRequest Coordinator::NextMeeting(const RankSet& among) {
  v1::MeetRequest request;
  request.set_rank(server_group_.options().rank);
  request.mutable_among()->Add(among.begin(), among.end());
  request.set_round(rounds_[among]);
  rounds_[among] += HasRoles() ? 1 : 2;
  return request;
}

absl::Status Coordinator::MeetAt(int server, v1::MeetRequest& request, v1::MeetReply& reply,
                                 Clock::duration timeout, const Cancelled& cancelled) {
  ServerMonitor* const monitor = server_group_.monitor();
  *request.mutable_stamp() = server_group_.Stamp(server);
  if (monitor != nullptr) request.set_known_view(monitor->view_number());
  FARSTEP_RETURN_IF_ERROR(server_group_.client(server).Invoke({.request = request,
                                                               .reply = reply,
                                                               .deadline = Clock::now() + timeout,
                                                               .cancelled = cancelled}));
  // So no rank goes on with a server that one of the others has done without.
  if (monitor != nullptr && reply.has_view()) monitor->Learn(reply.view());
  return absl::OkStatus();
}

absl::StatusOr<v1::MeetReply> Coordinator::Meet(v1::MeetRequest request, Clock::duration timeout) {
  v1::MeetReply reply;
  FARSTEP_RETURN_IF_ERROR(server_group_.Run([&](const Cancelled& cancelled) {
    return CallFirstAvailable(server_group_.clients(), {}, cancelled,
                              [&](int server, const Cancelled& ended) {
                                return MeetAt(server, request, reply, timeout, ended);
                              });
  }));
  return reply;
}

absl::StatusOr<v1::MeetReply> Coordinator::Gather(v1::MeetRequest meeting,
                                                  const v1::Proposal& proposal) {
  if (HasRoles()) {
    meeting.set_role(v1::ROLE_GATHER);
    meeting.set_state(proposal.step().state());
  }
  return Meet(std::move(meeting), server_group_.timeout());
}

absl::Status Coordinator::Announce(v1::MeetRequest meeting, const v1::Decision& decision) {
  meeting.set_note(decision.SerializeAsString());
  if (!HasRoles()) {
    meeting.set_round(meeting.round() + 1);
    return Meet(std::move(meeting), server_group_.timeout()).status();
  }
  meeting.set_role(v1::ROLE_DECIDE);
  return server_group_.Run([&](const Cancelled& cancelled) {
    return CallFirstAndStandbys(server_group_.clients(), [&](int server) {
      v1::MeetReply reply;
      return MeetAt(server, meeting, reply, server_group_.timeout(), cancelled);
    });
  });
}

absl::StatusOr<v1::Decision> Coordinator::Propose(v1::MeetRequest meeting,
                                                  const v1::Proposal& proposal) {
  if (HasRoles()) {
    meeting.set_role(v1::ROLE_PROPOSE);
    Enclose(proposal, meeting);
  } else {
    meeting.set_note(proposal.SerializeAsString());
  }
  absl::StatusOr<v1::MeetReply> told = Meet(meeting, server_group_.timeout());
  if (HasRoles() ? DetailOf(told.status()).undecided() : told.ok()) {
    if (!HasRoles()) {
      meeting.set_round(meeting.round() + 1);
      meeting.clear_note();
    }
    // The first rank may itself have waited out a server, and its error is the more useful one.
    told = Meet(meeting, 2 * server_group_.timeout());
  }
  FARSTEP_RETURN_IF_ERROR(told.status());
  v1::Decision decision;
  if (!told->notes().empty() && decision.ParseFromString(told->notes(0))) return decision;
  return Invalid("rank {} sent a malformed decision",
                 meeting.among().empty() ? 0 : meeting.among(0));
}

absl::StatusOr<v1::Decision> Coordinator::Exchange(const v1::Proposal& proposal, const Rule& rule,
                                                   const RankSet& among) {
  const JobOptions& options = server_group_.options();
  if (options.ranks == 1 || among.size() == 1) return rule({&proposal, 1});

  // All ranks are never listed, so that they share one series of rounds, which every server knows.
  const RankSet set = std::ssize(among) == options.ranks ? RankSet() : among;
  if (!set.empty() && !HasRoles() && !rounds_.contains(set)) {
    FARSTEP_RETURN_IF_ERROR(CheckServerKnowsRankSets());
  }
  const v1::MeetRequest meeting = NextMeeting(set);
  if (std::cmp_not_equal(options.rank, RankAt(set, 0))) return Propose(meeting, proposal);

  FARSTEP_ASSIGN_OR_RETURN(v1::MeetReply heard, Gather(meeting, proposal));
  std::vector<v1::Proposal> proposals = {proposal};
  for (int place = 1; place < heard.notes_size(); ++place) {
    std::optional<v1::Proposal> theirs = ProposalAt(place, heard);
    if (!theirs) return Invalid("rank {} sent a malformed proposal", RankAt(set, place));
    proposals.push_back(*std::move(theirs));
  }
  FARSTEP_ASSIGN_OR_RETURN(v1::Decision decision, rule(proposals));
  FARSTEP_RETURN_IF_ERROR(Announce(meeting, decision));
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
  const Topic topic = Topic::OfJob(
      server_group_,
      fmt::format("errand {:x} {}", server_group_.join_info().epoch().id(), ++heartbeats_));
  if (server_group_.options().rank == 0) {
    Heartbeat heartbeat(topic, server_group_.timeout());
    absl::Status status = work();
    heartbeat.Finish(status);
    return status;
  }
  return server_group_.Run([&](const Cancelled& cancelled) {
    const auto result = topic.Follow(server_group_.timeout(), cancelled);
    return result.ok() ? At("rank 0", FromWire(*result)) : result.status();
  });
}

}  // namespace farstep::client
