#include "client/lifecycle/locate_replicas.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "checkpoint/series.h"
#include "client/cluster/discovery.h"

namespace farstep::client {
namespace {

// Whether no step can have been taken without the present members.
bool IsProven(const FoundReplicas& found) { return found.census.Newest() || found.vouched; }

absl::StatusOr<FoundReplicas> Assess(const JobOptions& options, const JobSurvey& survey,
                                     uint64_t job) {
  FoundReplicas found;
  const std::string known = survey.CensusOf(job).view.folder();
  const std::string own = options.checkpoints.folder.empty()
                              ? ""
                              : checkpoint::SeriesOf(options.checkpoints.folder, options.name);
  v1::View recorded;
  if (!known.empty()) {
    checkpoint::ViewLog log(known, job);
    FARSTEP_ASSIGN_OR_RETURN(const std::optional<v1::View> view, log.ReadNewest());
    recorded = view.value_or(v1::View());
    if (view) found.log = std::move(log);
  }
  // The job keeps its log where it is, since only there does a record shut its last trainer out.
  found.vouched = found.log.has_value();
  if (!found.log && !own.empty()) {
    FARSTEP_ASSIGN_OR_RETURN(const auto view, found.log.emplace(own, job).ReadNewest());
    recorded = view.value_or(v1::View());
  }
  found.census = survey.CensusOf(job, recorded);
  found.descriptions.resize(found.census.present.size());
  found.shares.set_job(job);
  for (const auto& [address, description] : survey.answers()) {
    const auto share = std::ranges::find(description.jobs(), job, &v1::JobSummary::id);
    if (share == description.jobs().end()) continue;
    found.shares.add_servers(address);
    found.shares.add_incarnations(description.incarnation());
    const auto server = static_cast<int>(share->server());
    if (server < found.census.view.members_size() &&
        found.census.view.members(server).incarnation() == description.incarnation()) {
      found.descriptions[server] = description;
    }
  }
  return found;
}

absl::Status Unproven(const JobOptions& options, const ReplicaCensus& census) {
  const std::string present = absl::StrJoin(AddressesOf(census.view, census.present), ",");
  return Error(
      absl::StatusCode::kUnavailable,
      "job {} is at step {} on {}, but may have gone further on {}, which does not answer or "
      "no longer has it. Bring that back, or, if you know that no trainer is using it and "
      "accept this step, run `farstep job confirm {} --servers {}` and resume again. With "
      "checkpoint=, Farstep can tell by itself",
      Quoted(options.name), census.step, Printable(present),
      Printable(absl::StrJoin(AddressesOf(census.view, census.missing), ",")), Quoted(options.name),
      Printable(present));
}

// Where else the job may be, if none of the listed servers has it. It may have left them all, and
// they may have been restarted since.
std::vector<std::string> Elsewhere(const JobOptions& options, const JobSurvey& survey) {
  std::vector<std::string> addresses = survey.GoneOnTo();
  addresses.insert(addresses.end(), options.spares.begin(), options.spares.end());
  if (!options.checkpoints.folder.empty()) {
    const std::string series = checkpoint::SeriesOf(options.checkpoints.folder, options.name);
    for (const uint64_t job : checkpoint::ViewLog::JobsIn(series)) {
      const v1::View view =
          checkpoint::ViewLog(series, job).ReadNewest().value_or(std::nullopt).value_or(v1::View());
      std::ranges::move(AddressesOf(view, LiveIn(view)), std::back_inserter(addresses));
    }
  }
  std::erase_if(addresses, [&](const auto& address) { return survey.asked().contains(address); });
  return addresses;
}

struct Look {
  absl::StatusOr<std::optional<FoundReplicas>> result;
  bool final = true;  // More patience would not change it.
};

Look LookOnce(const JobOptions& options, bool networked, Clock::duration patience) {
  std::vector<std::string> listed;
  absl::Status silence;
  for (const std::string& entry : options.servers) {
    std::vector<Discovered> found = {{entry}};
    if (networked) found = Discover(entry, options.connect, patience, options.interrupted);
    for (const auto& [address, status] : found) {
      if (status.ok()) listed.push_back(address);
      silence.Update(status);
    }
  }
  if (absl::IsCancelled(silence)) return {silence};
  JobSurvey survey(options);
  std::vector<std::string> next = listed;
  std::map<uint64_t, FoundReplicas> jobs;
  do {
    if (absl::Status status = survey.Ask(std::exchange(next, {}), patience); !status.ok()) {
      return {status};
    }
    for (const uint64_t job : survey.Replicated()) {
      absl::StatusOr<FoundReplicas> assessed = Assess(options, survey, job);
      if (!assessed.ok()) return {assessed.status()};
      const ReplicaCensus& census = (jobs[job] = *std::move(assessed)).census;
      for (const std::string& address : AddressesOf(census.view, census.missing)) {
        if (!survey.asked().contains(address)) next.push_back(address);
      }
    }
    if (jobs.empty()) next = Elsewhere(options, survey);
  } while (!next.empty());
  for (const std::string& address : listed) {
    if (survey.silent().contains(address)) silence.Update(survey.silent().at(address));
  }
  if (jobs.empty()) {
    for (const std::string& address : survey.GoneOnTo()) {
      if (!survey.silent().contains(address)) continue;
      return {At(fmt::format("job {} has moved (if it is gone, say so with `farstep job rm`)",
                             Quoted(options.name)),
                 survey.silent().at(address)),
              false};
    }
    return {std::nullopt};
  }

  // A server that was out of reach when a job was restored may bring back the one before.
  const auto merit = [](const auto& entry) {
    const ReplicaCensus& census = entry.second.census;
    return std::pair(census.Whole(), census.Whole() && IsProven(entry.second));
  };
  const auto best = std::ranges::max_element(jobs, {}, merit);
  FoundReplicas& assessed = best->second;
  const ReplicaCensus& census = assessed.census;
  assessed.silence = silence;
  if (!census.Whole()) {
    // Listed or not, the missing ones may be going on by themselves.
    for (const std::string& address : AddressesOf(census.view, census.missing)) {
      if (census.Newest() || !survey.silent().contains(address)) continue;
      silence.Update(survey.silent().at(address));
    }
    if (silence.ok()) return {std::move(assessed)};
    return {At(fmt::format("job {} has chunks with no copy on the servers that answer (bring the "
                           "others back, or if they are lost for good, run `farstep job rm`)",
                           Quoted(options.name)),
               silence),
            false};
  }
  if (std::ranges::count(jobs, merit(*best), merit) > 1) {
    return {OutOfOrder("the servers hold different jobs named {}; list only one job's servers",
                       Quoted(options.name))};
  }
  if (IsProven(assessed) || options.confirm_lone_copy) return {std::move(assessed)};
  return {Unproven(options, census), survey.silent().empty()};
}

}  // namespace

absl::StatusOr<std::optional<FoundReplicas>> LocateReplicas(const JobOptions& options,
                                                            bool networked) {
  // The servers answer at different times, so a job whose chunks are moving can seem to have lost
  // some. It has, if the next look finds it unchanged.
  std::optional<std::pair<uint64_t, int64_t>> lost_at;
  for (;;) {
    Look look = LookOnce(options, networked, FailoverOf(options));
    if (!look.final) look = LookOnce(options, networked, kConnectTimeout);
    if (!look.result.ok() || !*look.result) return std::move(look.result);
    const ReplicaCensus& census = (*look.result)->census;
    const std::pair<uint64_t, int64_t> state(census.view.number(), census.step);
    if (census.Whole() || std::exchange(lost_at, state) == state) return std::move(look.result);
  }
}

}  // namespace farstep::client
