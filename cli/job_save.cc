// `farstep job save`.

#include <algorithm>
#include <limits>
#include <set>

#include "absl/strings/str_join.h"
#include "cli/interrupt.h"
#include "cli/takeover.h"
#include "client/lifecycle/operator_save.h"
#include "client/reading/find_job.h"
#include "common/base/status.h"

namespace farstep::cli {
namespace {

// Saves as a trainer would. Only its trainers know how many of a series to keep.
absl::StatusOr<int64_t> TakeOverAndSave(JobOptions options, const SaveFlags& save) {
  options.checkpoints = {.folder = save.to, .keep = std::numeric_limits<int32_t>::max()};
  FARSTEP_ASSIGN_OR_RETURN(const auto opened, Job::Open(options));
  FARSTEP_RETURN_IF_ERROR(opened->Save(save.folder, "").Wait());
  return opened->progress().step;
}

// Whether the job's checkpoint folder shows that it has not gone on with other servers.
bool IsRecorded(const SurveyedJob& job) {
  const std::optional<v1::View> recorded = job.RecordedView();
  return recorded && !IsNewer(*recorded, job.summary.view());
}

absl::StatusOr<v1::JoinInfo> HomeOfReplicas(const ClientFlags& flags, SurveyedJob job) {
  // Its trainers may be about to give up on a server that has just failed.
  constexpr int kMostLooks = 3;
  for (int look = 1; look < kMostLooks && job.Held() && !job.Census().Newest(); ++look) {
    FARSTEP_ASSIGN_OR_RETURN(job, FindJob(flags, job.id()));
  }
  const client::ReplicaCensus census = job.Census();
  if (census.Whole() && (census.Newest() || IsRecorded(job))) return census.Home();
  const std::string missing =
      Printable(absl::StrJoin(AddressesOf(census.view, census.missing), ","));
  if (!census.Whole()) {
    return Error(absl::StatusCode::kUnavailable,
                 "some chunks have no copy but on {}; bring that back, or use a checkpoint",
                 missing);
  }
  return Error(absl::StatusCode::kUnavailable,
               "it is at step {} here, but may have gone further on {}; bring that back, or accept "
               "this step with `farstep job confirm {}`",
               census.step, missing, job.id());
}

// Jobs without a name may have the same label, so one that is listed whole is not searched for.
absl::StatusOr<v1::JoinInfo> HomeOf(const JobOptions& options, const SurveyedJob& job) {
  v1::JoinInfo home;
  home.set_job(job.summary.id());
  for (const Share& share : job.shares) {
    home.add_servers(share.client->address());
    home.add_incarnations(share.incarnation);
  }
  if (home.servers_size() == job.summary.servers_size()) return home;
  return client::FindJob(options, {home.servers().begin(), home.servers().end()});
}

absl::StatusOr<int64_t> SaveBesideTrainers(const ClientFlags& flags, const SurveyedJob& job,
                                           const SaveFlags& save) {
  JobOptions options{
      .name = job.summary.name(), .credentials = flags.credentials, .timeout = save.wait};
  FARSTEP_ASSIGN_OR_RETURN(options.connect,
                           client::MakeConnector(options.credentials, options.transport));
  FARSTEP_ASSIGN_OR_RETURN(const v1::JoinInfo home,
                           job.replicated() ? HomeOfReplicas(flags, job) : HomeOf(options, job));
  // Dying at once would hold the trainers up until the snapshot's lease ran out.
  const InterruptCatcher catcher;
  options.interrupted = InterruptCatcher::Caught;
  const bool series = save.folder.empty();
  return client::SaveAsOperator(options, home, {series ? save.to : save.folder, series});
}

absl::Status SaveAndReport(const ClientFlags& flags, const std::string& name,
                           const SaveFlags& save) {
  FARSTEP_ASSIGN_OR_RETURN(const int64_t step, SaveJob(flags, name, save));
  fmt::print("saved step {} of job {} in {}\n", step, Quoted(name),
             Quoted(save.folder.empty() ? save.to : save.folder));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int64_t> SaveJob(const ClientFlags& flags, const std::string& name,
                                const SaveFlags& save) {
  FARSTEP_ASSIGN_OR_RETURN(const SurveyedJob job, FindJob(flags, name));
  if (!job.summary.keep() && (save.folder.empty() || save.stop_trainers)) {
    return Invalid(
        "job {} has no name (job=), so give a folder, and neither --to nor "
        "--stop-trainers",
        Quoted(name));
  }
  // A takeover may remove such a job.
  if (job.summary.step() == 0) return OutOfOrder("job {} has taken no step to save", Quoted(name));
  JobOptions takeover = TakeoverOptions(flags, job);
  takeover.timeout = save.wait;
  const absl::StatusOr<int64_t> step =
      save.stop_trainers ? TakeOverAndSave(takeover, save) : SaveBesideTrainers(flags, job, save);
  FARSTEP_RETURN_IF_ERROR(At(fmt::format("job {}", Quoted(name)), step.status()));
  return *step;
}

absl::Status SaveJobs(const ClientFlags& flags, const std::string& name, const SaveFlags& save) {
  if (save.folder.empty() == save.to.empty()) {
    return Invalid("give either a folder for one checkpoint, or --to for the job's series");
  }
  if (!name.empty()) return SaveAndReport(flags, name, save);
  if (save.to.empty()) return Invalid("the job's name is empty");
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<Surveyed> servers, Survey(flags));
  const std::vector<SurveyedJob> jobs = JobsOn(servers);
  FARSTEP_RETURN_IF_ERROR(
      CheckAnswers(servers, std::ranges::any_of(jobs, &SurveyedJob::replicated)));
  for (const Surveyed& server : servers) {
    if (server.status.ok()) continue;
    fmt::print(stderr, "going on without {}, which does not answer\n", server.client->address());
  }
  std::set<std::string> names;
  for (const SurveyedJob& each : jobs) {
    const v1::JobSummary& job = each.summary;
    if (job.keep() && !job.arriving() && job.step() > 0) names.insert(job.name());
  }
  if (names.empty()) {
    return Error(absl::StatusCode::kNotFound, "no job on {} has a name (job=) and has taken a step",
                 flags.servers);
  }
  // One that fails must not cost the others their steps.
  std::vector<std::string> failures;
  for (const std::string& each : names) {
    const absl::Status status = SaveAndReport(flags, each, save);
    if (!status.ok()) failures.push_back(MessageOf(status));
    if (InterruptCatcher::Caught()) break;
  }
  return failures.empty() ? absl::OkStatus() : BadFile("{}", absl::StrJoin(failures, "; "));
}

}  // namespace farstep::cli
