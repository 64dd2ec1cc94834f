#include "client/reading/find_job.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_join.h"
#include "common/base/status.h"

namespace farstep::client {
namespace {

// A server that does not answer has no incarnation, and its error is added to `silence`.
absl::StatusOr<Descriptions> DescribeThoseThatAnswer(ServerGroup& servers, absl::Status& silence) {
  Descriptions descriptions(servers.size());
  std::vector<absl::Status> answers(servers.size());
  const auto deadline = Clock::now() + std::min<Clock::duration>(servers.timeout(), kBriefly);
  FARSTEP_RETURN_IF_ERROR(servers.OnFirst(servers.size(), [&](int server, const Batch& batch) {
    const absl::Status& answer = answers[server] =
        servers.client(server).Invoke({.request = v1::DescribeRequest(),
                                       .reply = descriptions[server],
                                       .deadline = deadline,
                                       .cancelled = [&] { return batch.failed(); }});
    const bool silent = absl::IsUnavailable(answer) || absl::IsDeadlineExceeded(answer);
    return silent ? absl::OkStatus() : answer;
  }));
  for (const absl::Status& answer : answers) silence.Update(answer);
  return descriptions;
}

// What the servers have said of the name so far.
class Sightings {
 public:
  explicit Sightings(std::string name) : name_(std::move(name)) {}

  void Add(const std::string& address, const v1::DescribeReply& server) {
    for (const v1::JobSummary& job : server.jobs()) {
      if (job.name() != name_ || job.arriving()) continue;
      v1::JoinInfo& found = jobs_[job.id()];
      found.set_job(job.id());
      found.mutable_incarnations()->Resize(job.servers_size(), 0);
      if (found.servers().empty()) *found.mutable_servers() = job.servers();
      const auto index = static_cast<int>(job.server());
      // The first address wins, which is the caller's own.
      if (index >= found.servers_size() || found.incarnations(index) != 0) continue;
      found.set_servers(index, address);
      found.set_incarnations(index, server.incarnation());
    }
    for (const v1::Move& move : server.departures()) {
      if (move.name() == name_)
        moved_to_.insert(move.to().servers().begin(), move.to().servers().end());
    }
  }

  std::vector<v1::JoinInfo> Whole() const {
    std::vector<v1::JoinInfo> whole;
    for (const auto& [id, found] : jobs_) {
      if (std::ranges::count(found.incarnations(), 0) == 0) whole.push_back(found);
    }
    return whole;
  }

  // Where the rest of it may be.
  std::set<std::string> Leads() const {
    std::set<std::string> leads = moved_to_;
    for (const auto& [id, found] : jobs_) {
      for (int i = 0; i < found.servers_size(); ++i) {
        if (found.incarnations(i) == 0) leads.insert(found.servers(i));
      }
    }
    return leads;
  }

 private:
  const std::string name_;
  std::map<uint64_t, v1::JoinInfo> jobs_;  // A server that has not been seen has no incarnation.
  std::set<std::string> moved_to_;
};

}  // namespace

absl::StatusOr<v1::JoinInfo> FindJob(const JobOptions& options,
                                     std::vector<std::string> addresses) {
  Sightings sightings(options.name);
  std::set<std::string> asked;
  absl::Status silence;
  for (;;) {
    std::erase_if(addresses,
                  [&](const std::string& address) { return !asked.insert(address).second; });
    if (addresses.empty()) break;
    ServerGroup servers(options, addresses);
    FARSTEP_ASSIGN_OR_RETURN(const Descriptions descriptions,
                             DescribeThoseThatAnswer(servers, silence));
    for (int server = 0; server < servers.size(); ++server) {
      sightings.Add(addresses[server], descriptions[server]);
    }
    std::vector<v1::JoinInfo> whole = sightings.Whole();
    if (whole.size() == 1) return std::move(whole[0]);
    if (whole.size() > 1) {
      return Invalid("{} jobs are named {}; list only the servers of one", whole.size(),
                     Quoted(options.name));
    }
    const std::set<std::string> leads = sightings.Leads();
    addresses.assign(leads.begin(), leads.end());
  }
  return Error(absl::StatusCode::kNotFound, "there is no {}job {} on {}{}",
               sightings.Leads().empty() ? "" : "whole ", Quoted(options.name),
               Printable(absl::StrJoin(asked, ",")),
               silence.ok() ? "" : " (" + MessageOf(silence) + ")");
}

}  // namespace farstep::client
