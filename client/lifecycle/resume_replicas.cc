#include "client/lifecycle/resume_replicas.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "client/coordination/joining.h"
#include "client/lifecycle/locate_replicas.h"
#include "client/lifecycle/reconcile.h"
#include "client/lifecycle/takeover_checks.h"
#include "common/base/log.h"

namespace farstep::client {
namespace {

const v1::JobSummary* ShareOf(const v1::DescribeReply& server, uint64_t job) {
  const auto share = std::ranges::find(server.jobs(), job, &v1::JobSummary::id);
  return share == server.jobs().end() ? nullptr : &*share;
}

// Returns nothing if the job never came to a first commit.
absl::StatusOr<std::optional<Opened>> TakeOverPresent(const JobOptions& options,
                                                      FoundReplicas& found) {
  const ReplicaCensus& census = found.census;
  const v1::JoinInfo home = census.Home();
  ServerGroup present(options, std::vector(home.servers().begin(), home.servers().end()));
  uint64_t epoch = census.view.epoch().number();
  bool early_weights = false;
  for (int server = 0; server < present.size(); ++server) {
    found.descriptions[server].set_incarnation(home.incarnations(server));
    if (!census.present[server]) {
      present.client(server).Worsen(ServerClient::Standing::kGivenUp);
      continue;
    }
    const v1::JobSummary& share = *ShareOf(found.descriptions[server], census.job);
    epoch = std::max(epoch, share.epoch().number());
    early_weights |= share.early_weights();
  }
  FARSTEP_RETURN_IF_ERROR(CheckServersServeOptions(present, found.descriptions));
  if (options.early_weights && !early_weights && !census.pairs.empty()) {
    return LacksEarlyWeights(options.name);
  }
  present.Address(found.descriptions, census.job, epoch + 1);
  v1::AttachRequest request;
  request.set_ranks(options.ranks);
  request.set_knows_layouts(true);
  request.set_knows_replicas(true);
  const auto replies = present.Broadcast<v1::AttachReply>(request, 2 * FailoverOf(options));
  // The caller looks again after NOT_FOUND.
  if (absl::IsUnavailable(replies.status()) || absl::IsDeadlineExceeded(replies.status())) {
    return absl::NotFoundError(MessageOf(replies.status()));
  }
  FARSTEP_RETURN_IF_ERROR(replies.status());

  // Until it was fenced, the last trainer could go on changing the job's servers.
  Pairs pairs = PairsOf(*replies);
  const bool alone =
      HaveEveryChunk(census.missing, census.pairs) || HaveEveryChunk(census.missing, pairs);
  if (!HaveEveryChunk(census.present, pairs) ||
      (alone && !found.vouched && !options.confirm_lone_copy) ||
      std::ranges::any_of(*replies,
                          [&](const auto& own) { return IsNewer(own.view(), census.view); })) {
    return Error(absl::StatusCode::kNotFound, "the servers of job {} keep changing",
                 Quoted(options.name));
  }
  Opened opened{std::make_unique<ServerGroup>(options, present.join_info())};
  FARSTEP_RETURN_IF_ERROR(LeadWith(*opened.server_group, home.view(), std::move(pairs),
                                   std::move(found.log), alone && !options.confirm_lone_copy));
  if (const auto gone = AddressesOf(census.view, census.missing); !gone.empty()) {
    LogWarning("job {} goes on without {}", Quoted(options.name),
               Printable(absl::StrJoin(gone, ", ")));
  }
  if (std::ranges::all_of(*replies, [](const auto& own) { return own.version() == 0; })) {
    return std::nullopt;
  }
  FARSTEP_ASSIGN_OR_RETURN(opened.job_state, Reconcile(*opened.server_group, *replies));
  return opened;
}

}  // namespace

absl::StatusOr<std::optional<Opened>> ResumeReplicas(const JobOptions& options, bool networked,
                                                     const std::string& newest_checkpoint) {
  FARSTEP_ASSIGN_OR_RETURN(std::optional<FoundReplicas> found, LocateReplicas(options, networked));
  if (!found) return std::nullopt;
  const ReplicaCensus& census = found->census;
  const bool restorable = !newest_checkpoint.empty();
  FARSTEP_RETURN_IF_ERROR(CheckNoRival(options, {census.job}));
  absl::StatusOr<std::optional<Opened>> taken = std::nullopt;
  if (census.Whole()) {
    if (restorable) {
      FARSTEP_RETURN_IF_ERROR(
          CheckNotOvertaken(options.name, census.job, census.step, newest_checkpoint));
    }
    taken = TakeOverPresent(options, *found);
  } else if (census.step > 0) {
    taken = Error(absl::StatusCode::kDataLoss,
                  "job {} is at step {}, but has lost both copies of some chunks, with {}",
                  Quoted(options.name), census.step,
                  Printable(absl::StrJoin(AddressesOf(census.view, census.missing), ", ")));
  }
  if (taken.ok() ? taken->has_value() : !absl::IsDataLoss(taken.status()) || !restorable) {
    return taken;
  }
  // A new job would need that server too, and what it still has of this one would pass for a loss.
  if (taken.ok()) FARSTEP_RETURN_IF_ERROR(found->silence);
  if (!taken.ok()) LogWarning("{}", MessageOf(taken.status()));
  FARSTEP_RETURN_IF_ERROR(
      ServerGroup(options, found->shares)
          .Broadcast<v1::RemoveReply>(v1::RemoveRequest(), Seconds(options.timeout))
          .status());
  return std::nullopt;
}

}  // namespace farstep::client
