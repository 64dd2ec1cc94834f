#include "client/lifecycle/takeover_checks.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "checkpoint/damage.h"
#include "checkpoint/owner.h"
#include "checkpoint/series.h"
#include "client/cluster/check_coding.h"
#include "client/cluster/check_rules.h"
#include "client/coordination/publishing.h"

namespace farstep::client {

absl::Status CheckServersServeOptions(ServerGroup& server_group, const Descriptions& descriptions) {
  const JobOptions& options = server_group.options();
  FARSTEP_RETURN_IF_ERROR(CheckServersDecode(server_group, descriptions));
  if (options.publish_every > 0)
    FARSTEP_RETURN_IF_ERROR(CheckServersPublish(server_group, descriptions));
  if (options.early_weights) {
    FARSTEP_RETURN_IF_ERROR(CheckEarlyWeights(server_group, descriptions));
  }
  return absl::OkStatus();
}

absl::Status LacksEarlyWeights(const std::string& name) {
  return Invalid(
      "job {} was made without early_weights, and has no memory for it; resume it without, or save "
      "a checkpoint, remove the job with `farstep job rm`, and resume from the checkpoint",
      Quoted(name));
}

absl::Status CheckNotOvertaken(const std::string& name, uint64_t job, int64_t step,
                               const std::string& newest) {
  if (step == 0 || checkpoint::StepOf(newest) <= step) {
    return absl::OkStatus();
  }
  const absl::StatusOr<checkpoint::Checkpoint> saved = checkpoint::OpenCheckpoint(newest);
  if (checkpoint::IsDamage(saved.status())) return absl::OkStatus();
  FARSTEP_RETURN_IF_ERROR(
      At(fmt::format("job {} may have gone further elsewhere", Quoted(name)), saved.status()));
  if (saved->manifest.job_id() == job) return absl::OkStatus();
  return OutOfOrder(
      "job {} is at step {} on these servers, but has gone further elsewhere, to {}; remove it "
      "here with `farstep job rm` to restore that, or move that checkpoint away to go on from here",
      Quoted(name), step, Quoted(newest));
}

absl::Status CheckNoRival(const JobOptions& options, const std::set<uint64_t>& own) {
  if (options.name.empty() || options.checkpoints.folder.empty()) return absl::OkStatus();
  FARSTEP_ASSIGN_OR_RETURN(
      const checkpoint::Folder series,
      checkpoint::Folder::Open(checkpoint::SeriesOf(options.checkpoints.folder, options.name)));
  for (const std::string& address : checkpoint::ServersOfLiveOwner(series)) {
    if (std::ranges::count(options.servers, address) > 0) continue;
    const auto replies = ServerGroup(options, std::vector{address})
                             .Broadcast<v1::DescribeReply>(v1::DescribeRequest(), kBriefly);
    if (absl::IsCancelled(replies.status())) return replies.status();
    // A job that lacks a server cannot save, and if that comes back, the series is no longer its
    // own.
    if (!replies.ok()) break;
    for (const v1::JobSummary& job : replies->front().jobs()) {
      if (!job.keep() || job.name() != options.name || job.arriving() || own.contains(job.id())) {
        continue;
      }
      return Error(absl::StatusCode::kAlreadyExists,
                   "another job named {} is running on {}, and keeps its checkpoints in {}; give "
                   "this one another name or folder, or list those servers to take that one over",
                   Quoted(options.name), absl::StrJoin(job.servers(), ", "), Quoted(series.path()));
    }
  }
  return absl::OkStatus();
}

}  // namespace farstep::client
