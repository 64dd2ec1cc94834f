#include "cli/redundancy.h"

#include <algorithm>
#include <map>

#include "common/base/bytes.h"
#include "common/base/status.h"

namespace farstep::cli {

Redundancy RedundancyOf(const SurveyedJob& job) {
  const client::ReplicaCensus census = job.Census();
  const v1::View& view = job.summary.view();
  Redundancy found;
  for (int server = 0; server < view.members_size(); ++server) {
    const auto has = [&](Pair pair) { return pair.Has(server); };
    if (census.missing[server] && std::ranges::any_of(census.pairs, has)) found.bytes_known = false;
  }
  const bool degraded = job.summary.unreplicated_bytes() > 0 || !found.bytes_known;
  found.state = degraded ? "degraded" : "redundant";
  if (!census.Whole()) found.state = "incomplete";
  if (!view.divergence().empty()) {
    found.state = "diverged";
    found.notes.push_back(Printable(view.divergence()));
  }

  // A server that comes back is a later member.
  std::map<std::string, bool> gone;
  for (const v1::Member& member : view.members()) {
    gone[member.address()] = member.given_up() && !member.left();
  }
  for (const auto& [address, is_gone] : gone) {
    if (is_gone) found.given_up.push_back(address);
  }

  for (const auto& [address, why] : job.missing) {
    found.notes.push_back(
        fmt::format("{} {}, and the job still counts on it", Printable(address), why));
  }
  for (const Share& share : job.outdated) {
    found.notes.push_back(
        fmt::format("{} has an outdated share of {}, from step {}; `farstep drain` frees it",
                    Printable(share.client->address()),
                    FormatBytes(share.job.memory() + share.job.spilled()), share.job.step()));
  }
  const auto together = [&](Pair pair) {
    return pair.primary != pair.backup &&
           view.members(pair.primary).host() == view.members(pair.backup).host();
  };
  if (std::ranges::any_of(census.pairs, together)) {
    found.notes.emplace_back("some chunks have both copies on one host, or in one failure domain");
  }
  if (!job.summary.obstacle().empty()) found.notes.push_back(Printable(job.summary.obstacle()));
  if (found.state == "degraded" && !job.Held()) {
    found.notes.emplace_back("it has no trainers, and only their steps make new copies");
  }
  return found;
}

void SurveyReplicas(std::vector<Surveyed>& servers, const Connector& connect, double timeout) {
  SurveyMembers(servers, connect, Seconds(std::min(timeout, ClientFlags().timeout)),
                &SurveyedJob::replicated, /*read_logs=*/false);
}

}  // namespace farstep::cli
