#include "client/lifecycle/rearrange.h"

#include <algorithm>
#include <set>

#include "client/coordination/joining.h"

namespace farstep::client {
namespace {

absl::Status CommitAgain(RankContext& context) {
  return context.Rewrite(context.progress, Leader::States(context.leader->states()));
}

}  // namespace

absl::Status AddServers(RankContext& context, const std::vector<std::string>& servers) {
  if (context.progress.loading()) return HalfLoaded();
  ServerGroup& members = *context.server_group;
  std::vector<Recruiter::Candidate> newcomers;
  std::set<uint64_t> destination;
  if (!servers.empty()) {
    ServerGroup next(context.options, servers);
    FARSTEP_ASSIGN_OR_RETURN(const Descriptions descriptions, next.Describe());
    FARSTEP_RETURN_IF_ERROR(CheckReplicaServers(next, descriptions));
    for (int server = 0; server < next.size(); ++server) {
      const uint64_t incarnation = descriptions[server].incarnation();
      destination.insert(incarnation);
      if (std::ranges::none_of(members.Live(), [&](int member) {
            return members.join_info().incarnations(member) == incarnation;
          })) {
        newcomers.push_back({servers[server], descriptions[server]});
      }
    }
  }
  Rebuilder& rebuilder = *context.leader->rebuilder();
  FARSTEP_RETURN_IF_ERROR(context.Discard());
  FARSTEP_RETURN_IF_ERROR(CommitAgain(context));
  rebuilder.MoveTo(std::move(destination));
  return rebuilder.Recruit(newcomers);
}

absl::StatusOr<int64_t> MakeCopies(RankContext& context, int size) {
  Rebuilder& rebuilder = *context.leader->rebuilder();
  const int64_t before = rebuilder.copied_parameters();
  for (bool more = true; more;) {
    FARSTEP_RETURN_IF_ERROR(CommitAgain(context));
    FARSTEP_ASSIGN_OR_RETURN(more, rebuilder.AwaitCopies());
  }
  ServerGroup& servers = *context.server_group;
  if (size > 0 && !rebuilder.HasArrived()) {
    if (!rebuilder.obstacle().ok()) return rebuilder.obstacle();
    return absl::UnavailableError("one of the new servers has failed");
  }
  if (size > 0) {
    FARSTEP_RETURN_IF_ERROR(servers.ChangeView([&](v1::View& view) { view.set_size(size); }));
  }
  return rebuilder.copied_parameters() - before;
}

}  // namespace farstep::client
