// `farstep job rm` and `farstep job confirm`.

#include "farstep/job.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "cli/takeover.h"
#include "common/base/status.h"

namespace farstep::cli {

absl::Status RemoveJob(const ClientFlags& flags, const std::string& name) {
  FARSTEP_ASSIGN_OR_RETURN(const Sighting sighting, LookFor(flags, name));
  const Clock::duration timeout = Seconds(flags.timeout);
  absl::Status status;
  for (const SurveyedJob& job : sighting.jobs) {
    for (const Share& share : job.outdated) status.Update(share.Remove(timeout));
    for (const Share& share : job.shares) status.Update(share.Remove(timeout));
  }
  for (const Surveyed& server : sighting.servers) {
    for (const v1::Move& move : client::DeparturesFrom(server.description)) {
      if (!IsCalled(name, move.name(), move.from().job())) continue;
      Share word{server.client, server.description.incarnation()};
      word.job.set_id(move.from().job());
      status.Update(word.Remove(timeout));
    }
  }
  FARSTEP_RETURN_IF_ERROR(status);
  if (sighting.jobs.empty()) {
    return NoSuchJob(flags, name, sighting.servers, ", which these servers have now forgotten");
  }
  fmt::print("removed job {}\n", Quoted(name));
  for (const Surveyed& server : sighting.servers) {
    if (server.status.ok()) continue;
    fmt::print("{} does not answer; if it comes back with a share of the job, run this again\n",
               Printable(server.client->address()));
  }
  return absl::OkStatus();
}

absl::Status ConfirmJob(const ClientFlags& flags, const std::string& name) {
  FARSTEP_ASSIGN_OR_RETURN(const SurveyedJob job, FindJob(flags, name));
  if (!job.replicated() || !job.summary.keep()) {
    return Invalid("job {} has no {}, so there is nothing to confirm", Quoted(name),
                   job.replicated() ? "name (job=) to be resumed by" : "replicas");
  }
  if (!IsIdle(flags, job)) {
    return OutOfOrder(
        "job {} has trainers, which give up on servers by themselves; stop them first",
        Quoted(name));
  }
  JobOptions options = TakeoverOptions(flags, job);
  options.confirm_lone_copy = true;
  FARSTEP_ASSIGN_OR_RETURN(const auto opened, Job::Open(options));
  const std::vector<std::string> kept = opened->servers();
  std::vector<std::string> dropped = AddressesOf(job.summary.view(), LiveIn(job.summary.view()));
  std::erase_if(dropped,
                [&](const std::string& address) { return std::ranges::count(kept, address) > 0; });
  fmt::print("job {} is at step {} on {}, and has given up on {}\n", Quoted(name),
             opened->progress().step, Printable(absl::StrJoin(kept, ",")),
             dropped.empty() ? "no server" : Printable(absl::StrJoin(dropped, ",")));
  return absl::OkStatus();
}

}  // namespace farstep::cli
