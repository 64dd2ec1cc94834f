#include "client/reading/find_job.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_join.h"
#include "client/lifecycle/job_survey.h"
#include "common/base/status.h"

namespace farstep::client {
namespace {

// What the servers have said of the name so far.
class Sightings {
 public:
  explicit Sightings(std::string name) : name_(std::move(name)) {}

  void Add(const std::string& address, const v1::DescribeReply& server) {
    for (const v1::JobSummary& job : server.jobs()) {
      if (job.name() != name_ || job.arriving() || job.has_view()) continue;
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
    for (const v1::Move& move : DeparturesFrom(server)) {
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
  JobSurvey survey(options);
  for (;;) {
    FARSTEP_RETURN_IF_ERROR(survey.Ask(std::move(addresses), kBriefly));
    Sightings sightings(options.name);
    for (const auto& [address, description] : survey.answers()) sightings.Add(address, description);
    std::vector<v1::JoinInfo> whole = sightings.Whole();
    std::set<std::string> leads = sightings.Leads();
    bool unproven = false;
    for (const uint64_t job : survey.Replicated()) {
      const ReplicaCensus census = survey.CensusOf(job);
      const std::vector<std::string> missing = AddressesOf(census.view, census.missing);
      leads.insert(missing.begin(), missing.end());
      const auto asked = [&](const std::string& address) {
        return survey.asked().contains(address);
      };
      unproven |= census.Whole() && !census.Newest();
      // A copy that may have been given up on is never read.
      if (census.Whole() && census.Newest() && std::ranges::all_of(missing, asked)) {
        whole.push_back(census.Home());
      }
    }
    if (whole.size() == 1) return std::move(whole[0]);
    if (whole.size() > 1) {
      return Invalid("{} jobs are named {}; list only the servers of one", whole.size(),
                     Quoted(options.name));
    }
    addresses.assign(leads.begin(), leads.end());
    std::erase_if(addresses, [&](const auto& address) { return survey.asked().contains(address); });
    if (!addresses.empty()) continue;
    if (unproven) {
      return Error(absl::StatusCode::kNotFound,
                   "job {} may have gone further on a server that does not answer; bring that "
                   "back, or resume the job",
                   Quoted(options.name));
    }
    const auto& silent = survey.silent();
    return Error(absl::StatusCode::kNotFound, "there is no {}job {} on {}{}",
                 leads.empty() ? "" : "whole ", Quoted(options.name),
                 Printable(absl::StrJoin(survey.asked(), ",")),
                 silent.empty() ? "" : " (" + MessageOf(silent.begin()->second) + ")");
  }
}

}  // namespace farstep::client
