#include "client/lifecycle/job_survey.h"

#include <algorithm>
#include <utility>

namespace farstep::client {

v1::JoinInfo ReplicaCensus::Home() const {
  v1::JoinInfo home;
  home.set_job(job);
  *home.mutable_view() = view;
  for (int server = 0; server < view.members_size(); ++server) {
    home.add_servers(view.members(server).address());
    home.add_incarnations(view.members(server).incarnation());
    home.mutable_view()->mutable_members(server)->set_given_up(!present[server]);
  }
  return home;
}

std::vector<v1::Move> DeparturesFrom(const v1::DescribeReply& server) {
  std::vector<v1::Move> moves(server.departures().begin(), server.departures().end());
  moves.insert(moves.end(), server.gone_on().begin(), server.gone_on().end());
  return moves;
}

std::vector<std::string> JobSurvey::GoneOnTo() const {
  std::vector<std::string> addresses;
  for (const Answer& answer : answers_) {
    for (const v1::Move& move : answer.description.gone_on()) {
      if (move.name() != options_.name) continue;
      addresses.insert(addresses.end(), move.to().servers().begin(), move.to().servers().end());
    }
  }
  return addresses;
}

absl::Status JobSurvey::Ask(std::vector<std::string> addresses, Clock::duration patience) {
  std::erase_if(addresses,
                [&](const std::string& address) { return !asked_.insert(address).second; });
  ServerGroup servers(options_, addresses);
  FARSTEP_ASSIGN_OR_RETURN(
      auto replies, servers.AskEach<v1::DescribeReply>(v1::DescribeRequest(),
                                                       std::min(patience, servers.timeout())));
  for (size_t server = 0; server < replies.size(); ++server) {
    const absl::Status& status = replies[server].status();
    if (absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status)) {
      silent_[addresses[server]] = status;
      continue;
    }
    FARSTEP_RETURN_IF_ERROR(status);
    answers_.push_back({addresses[server], *std::move(replies[server])});
  }
  return absl::OkStatus();
}

std::set<uint64_t> JobSurvey::Replicated() const {
  std::set<uint64_t> ids;
  for (const Answer& answer : answers_) {
    for (const v1::JobSummary& job : answer.description.jobs()) {
      if (job.name() == options_.name && job.has_view()) ids.insert(job.id());
    }
  }
  return ids;
}

ReplicaCensus JobSurvey::CensusOf(uint64_t job, const v1::View& recorded) const {
  ReplicaCensus census{.job = job, .view = recorded};
  std::vector<std::pair<const Answer*, const v1::JobSummary*>> shares;
  for (const Answer& answer : answers_) {
    const auto& jobs = answer.description.jobs();
    const auto share = std::ranges::find(jobs, job, &v1::JobSummary::id);
    if (share == jobs.end()) continue;
    shares.emplace_back(&answer, &*share);
    census.step = std::max(census.step, share->step());
    if (IsNewer(share->view(), census.view)) census.view = share->view();
  }
  census.missing = LiveIn(census.view);
  census.present.resize(census.missing.size());
  uint64_t version = 0;
  for (const auto& [answer, share] : shares) {
    const auto server = static_cast<int>(share->server());
    // The first address wins, which is the caller's own.
    if (server >= census.view.members_size() || !census.missing[server] ||
        census.view.members(server).incarnation() != answer->description.incarnation()) {
      continue;
    }
    census.missing[server] = false;
    census.present[server] = true;
    census.view.mutable_members(server)->set_address(answer->address);
    if (share->has_view() && share->version() >= version) {
      version = share->version();
      census.pairs = PairsOf(*share);
    }
  }
  return census;
}

}  // namespace farstep::client
