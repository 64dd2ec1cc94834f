#include "cli/job_shares.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_join.h"
#include "checkpoint/view_log.h"
#include "common/base/status.h"
#include "common/protocol/replicas.h"

namespace farstep::cli {
namespace {

bool KnowsLess(const Share& share, const Share& than) {
  if (IsNewer(share.job.view(), than.job.view())) return false;
  return IsNewer(than.job.view(), share.job.view()) ||
         std::pair(!share.job.arriving(), share.job.version()) <
             std::pair(!than.job.arriving(), than.job.version());
}

bool Counts(const Share& share, const v1::View& view) {
  if (std::cmp_greater_equal(share.job.server(), view.members_size())) return false;
  const v1::Member& member = view.members(static_cast<int>(share.job.server()));
  return !member.given_up() && member.incarnation() == share.incarnation;
}

bool HasShare(const SurveyedJob& job, int server) {
  return std::ranges::any_of(
      job.shares, [&](const Share& share) { return std::cmp_equal(share.job.server(), server); });
}

const char* WhyMissing(const v1::Member& member, const std::vector<Surveyed>& servers) {
  const char* why = "does not answer";
  for (const Surveyed& server : servers) {
    if (!server.status.ok()) continue;
    if (server.description.incarnation() == member.incarnation()) return "has lost the job";
    if (server.client->address() == member.address()) why = "has restarted empty";
  }
  return why;
}

SurveyedJob Assemble(std::vector<Share> shares, const std::vector<Surveyed>& servers) {
  std::ranges::stable_sort(shares, {}, [](const Share& share) { return share.job.server(); });
  SurveyedJob job{.summary = std::ranges::max_element(shares, KnowsLess)->job};
  const v1::View& view = job.summary.view();
  for (Share& share : shares) {
    const bool counts = !job.replicated() || Counts(share, view);
    (counts ? job.shares : job.outdated).push_back(std::move(share));
  }
  for (int server = 0; server < view.members_size(); ++server) {
    const v1::Member& member = view.members(server);
    if (member.given_up() || HasShare(job, server)) continue;
    job.missing.push_back({member.address(), WhyMissing(member, servers)});
  }
  return job;
}

// Where the rest of the job may be.
std::vector<std::string> LeadsOf(const SurveyedJob& job, bool read_log) {
  std::vector<std::string> leads;
  for (int server = 0; !job.replicated() && server < job.summary.servers_size(); ++server) {
    if (!HasShare(job, server)) leads.push_back(job.summary.servers(server));
  }
  for (const SurveyedJob::Missing& member : job.missing) leads.push_back(member.address);
  if (!read_log || job.missing.empty()) return leads;
  if (const auto recorded = job.RecordedView();
      recorded && IsNewer(*recorded, job.summary.view())) {
    std::ranges::move(AddressesOf(*recorded, LiveIn(*recorded)), std::back_inserter(leads));
  }
  return leads;
}

}  // namespace

v1::Stamp Share::Stamp() const {
  v1::Stamp stamp;
  stamp.set_job(job.id());
  stamp.set_incarnation(incarnation);
  return stamp;
}

absl::Status Share::Remove(Clock::duration timeout) const {
  v1::RemoveRequest request;
  *request.mutable_stamp() = Stamp();
  request.set_forget(true);
  v1::RemoveReply reply;
  return client->Invoke({.request = request, .reply = reply, .deadline = Clock::now() + timeout});
}

std::string SurveyedJob::id() const { return fmt::format("{:016x}", summary.id()); }

bool SurveyedJob::Held() const {
  const auto held = [](const Share& share) { return share.job.holders() > 0; };
  return std::ranges::any_of(shares, held) || std::ranges::any_of(outdated, held);
}

const std::string& SurveyedJob::AddressOf(const Share& share) const {
  const bool known = std::cmp_less(share.job.server(), summary.servers_size());
  return known ? summary.servers(static_cast<int>(share.job.server())) : share.client->address();
}

std::optional<v1::View> SurveyedJob::RecordedView() const {
  const std::string& series = summary.view().folder();
  if (series.empty()) return std::nullopt;
  return checkpoint::ViewLog(series, summary.id()).ReadNewest().value_or(std::nullopt);
}

client::ReplicaCensus SurveyedJob::Census() const {
  client::ReplicaCensus census{.job = summary.id(),
                               .step = summary.step(),
                               .view = summary.view(),
                               .pairs = PairsOf(summary),
                               .present = ServerSet(summary.view().members_size()),
                               .missing = LiveIn(summary.view())};
  for (const Share& share : shares) {
    const auto server = static_cast<int>(share.job.server());
    census.present[server] = true;
    census.missing[server] = false;
    census.view.mutable_members(server)->set_address(share.client->address());
  }
  return census;
}

std::vector<SurveyedJob> JobsOn(const std::vector<Surveyed>& servers) {
  std::map<std::pair<std::string, uint64_t>, std::vector<Share>> by_job;
  std::set<uint64_t> seen;
  for (const Surveyed& server : servers) {
    const v1::DescribeReply& own = server.description;
    if (!server.status.ok() || !seen.insert(own.incarnation()).second) continue;
    for (const v1::JobSummary& job : own.jobs()) {
      by_job[{job.name(), job.id()}].push_back({server.client, own.incarnation(),
                                                own.draining() != v1::DRAINING_NO, server.listed,
                                                job});
    }
  }
  std::vector<SurveyedJob> jobs;
  jobs.reserve(by_job.size());
  for (auto& [key, shares] : by_job) jobs.push_back(Assemble(std::move(shares), servers));
  return jobs;
}

void SurveyMembers(std::vector<Surveyed>& servers, const Connector& connect,
                   Clock::duration timeout, const std::function<bool(const SurveyedJob&)>& wanted,
                   bool read_logs) {
  std::set<std::string> asked;
  for (const Surveyed& server : servers) asked.insert(server.client->address());
  for (;;) {
    std::vector<std::string> next;
    for (const SurveyedJob& job : JobsOn(servers)) {
      if (!wanted(job)) continue;
      for (const std::string& address : LeadsOf(job, read_logs)) {
        if (asked.insert(address).second) next.push_back(address);
      }
    }
    if (next.empty()) return;
    for (Surveyed& server : Survey(next, connect, timeout)) {
      server.listed = false;
      servers.push_back(std::move(server));
    }
  }
}

bool IsCalled(const std::string& name, const std::string& own, uint64_t id) {
  return own == name || fmt::format("{:016x}", id) == name;
}

absl::Status CheckAnswers(const std::vector<Surveyed>& servers, bool tolerated) {
  for (const Surveyed& server : servers) {
    if (!server.listed || (tolerated && IsSilence(server.status))) continue;
    FARSTEP_RETURN_IF_ERROR(server.status);
  }
  return absl::OkStatus();
}

absl::StatusOr<Sighting> LookFor(const ClientFlags& flags, const std::string& name) {
  FARSTEP_ASSIGN_OR_RETURN(const Connector connect, client::MakeConnector(flags.credentials));
  Sighting sighting;
  FARSTEP_ASSIGN_OR_RETURN(sighting.servers, Survey(flags, connect));
  const auto called = [&](const SurveyedJob& job) {
    return IsCalled(name, job.summary.name(), job.summary.id());
  };
  SurveyMembers(
      sighting.servers, connect, Seconds(flags.timeout),
      [&](const SurveyedJob& job) { return job.replicated() && called(job); }, /*read_logs=*/true);
  sighting.jobs = JobsOn(sighting.servers);
  std::erase_if(sighting.jobs, std::not_fn(called));
  FARSTEP_RETURN_IF_ERROR(
      CheckAnswers(sighting.servers, std::ranges::any_of(sighting.jobs, &SurveyedJob::replicated)));
  const auto arrived = std::ranges::count_if(
      sighting.jobs, [](const SurveyedJob& job) { return !job.summary.arriving(); });
  if (arrived <= 1) return sighting;
  return Invalid("{} jobs are named {}; give the id that `farstep status` shows", arrived,
                 Quoted(name));
}

absl::StatusOr<SurveyedJob> FindJob(const ClientFlags& flags, const std::string& name) {
  FARSTEP_ASSIGN_OR_RETURN(Sighting sighting, LookFor(flags, name));
  for (SurveyedJob& job : sighting.jobs) {
    std::erase_if(job.shares, [](const Share& share) { return share.job.arriving(); });
    if (!job.shares.empty()) return std::move(job);
  }
  return NoSuchJob(flags, name, sighting.servers);
}

absl::Status NoSuchJob(const ClientFlags& flags, const std::string& name,
                       const std::vector<Surveyed>& servers, const std::string& if_moved) {
  std::string hint;
  for (const Surveyed& server : servers) {
    for (const v1::Move& move : client::DeparturesFrom(server.description)) {
      if (!IsCalled(name, move.name(), move.from().job())) continue;
      hint = "; it has moved to " + Printable(absl::StrJoin(move.to().servers(), ",")) + if_moved;
    }
  }
  return Error(absl::StatusCode::kNotFound, "there is no job {} on {}{}", Quoted(name),
               flags.servers, hint);
}

}  // namespace farstep::cli
