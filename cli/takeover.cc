#include "cli/takeover.h"

#include <algorithm>
#include <thread>

#include "cli/interrupt.h"
#include "common/net/address.h"

namespace farstep::cli {

bool IsIdle(const ClientFlags& flags, const SurveyedJob& job) {
  constexpr std::chrono::milliseconds kQuietFor{500};
  if (job.Held()) return false;
  std::this_thread::sleep_for(kQuietFor);
  return std::ranges::all_of(job.shares, [&](const Share& share) {
    const Surveyed server = Survey(share.client, Seconds(flags.timeout));
    const auto& jobs = server.description.jobs();
    const auto now = std::ranges::find(jobs, share.job.id(), &v1::JobSummary::id);
    return now != jobs.end() && now->holders() == 0 && now->step() == share.job.step() &&
           now->epoch().id() == share.job.epoch().id();
  });
}

JobOptions TakeoverOptions(const ClientFlags& flags, const SurveyedJob& job) {
  JobOptions options{.servers = SplitAddresses(flags.servers),
                     .name = job.summary.name(),
                     .resume = Resume::kYes,
                     .credentials = flags.credentials};
  options.interrupted = InterruptCatcher::Caught;
  if (!job.replicated()) return options;
  options.replicas = 2;
  options.failover = std::min(options.failover, flags.timeout);
  // The servers will call each other at these, so they must not be this host's names for them.
  options.servers.clear();
  for (const Share& share : job.shares) options.servers.push_back(job.AddressOf(share));
  return options;
}

}  // namespace farstep::cli
