#include "client/lifecycle/leader_tasks.h"

#include <utility>

#include "absl/strings/str_join.h"
#include "client/base/proto_convert.h"
#include "client/cluster/discovery.h"
#include "client/coordination/heartbeat.h"
#include "client/lifecycle/migration.h"
#include "client/lifecycle/rearrange.h"
#include "common/base/log.h"

namespace farstep::client {

absl::StatusOr<v1::Report> LeaderTasks::RunOnLeader(const std::string& purpose, const Work& work) {
  v1::Proposal proposal;
  proposal.mutable_leader_task()->set_purpose(purpose);
  proposal.mutable_leader_task()->set_pushed(context_.transfers->HasPushed());
  const auto check_purpose =
      [&](std::span<const v1::Proposal> all) -> absl::StatusOr<v1::Decision> {
    pushed_ = false;
    for (size_t rank = 0; rank < all.size(); ++rank) {
      if (all[rank].leader_task().purpose() != purpose) {
        return OutOfOrder("rank {} has not come to {}, which all ranks must", rank, purpose);
      }
      pushed_ |= all[rank].leader_task().pushed();
    }
    return v1::Decision();
  };
  FARSTEP_RETURN_IF_ERROR(context_.coordinator->Exchange(proposal, check_purpose).status());

  v1::Decision decision;
  FARSTEP_RETURN_IF_ERROR(context_.coordinator->WithHeartbeat([&]() -> absl::Status {
    FARSTEP_ASSIGN_OR_RETURN(*decision.mutable_report(), work());
    return absl::OkStatus();
  }));
  FARSTEP_ASSIGN_OR_RETURN(
      decision, context_.coordinator->Exchange(proposal, [&](auto) { return decision; }));
  return std::move(*decision.mutable_report());
}

absl::StatusOr<v1::Report> LeaderTasks::Run(const std::string& purpose, const Work& work) {
  FARSTEP_ASSIGN_OR_RETURN(v1::Report report, RunOnLeader(purpose, work));
  if (report.has_job_state()) FARSTEP_RETURN_IF_ERROR(context_.Adopt(report.job_state()));
  return report;
}

absl::StatusOr<std::vector<std::string>> LeaderTasks::Destination(
    const std::vector<std::string>& servers) {
  FARSTEP_RETURN_IF_ERROR(CheckServers(servers, /*parse=*/true));
  if (pushed_) return OutOfOrder("gradients have been pushed; move between step() and backward");
  return context_.networked ? DiscoverAll(servers, context_.options) : servers;
}

absl::StatusOr<v1::Report> LeaderTasks::Rearrange(
    const std::optional<std::vector<std::string>>& servers) {
  const auto as_task = [&](const std::function<absl::StatusOr<int64_t>()>& work) {
    return Run("move the job", [&]() -> absl::StatusOr<v1::Report> {
      const uint64_t attempt = context_.server_group->attempt;
      const absl::StatusOr<int64_t> moved = work();
      if (absl::IsCancelled(moved.status()) || context_.leader->InMidCommit())
        return moved.status();
      v1::Report report;
      report.set_moved(moved.value_or(0));
      if (!moved.ok())
        *report.mutable_refusal() = ToWire(At("the job has not moved", moved.status()));
      if (context_.server_group->attempt != attempt || moved.ok()) {
        *report.mutable_job_state() = context_.job_state();
        // Every rank would get them all, and none needs them.
        report.mutable_job_state()->clear_rank_states();
      }
      return report;
    });
  };
  std::vector<std::string> found;
  absl::StatusOr<v1::Report> report = as_task([&]() -> absl::StatusOr<int64_t> {
    if (servers) {
      FARSTEP_ASSIGN_OR_RETURN(found, Destination(*servers));
    }
    FARSTEP_RETURN_IF_ERROR(AddServers(context_, found));
    return 0;
  });
  if (report.ok() && !report->has_refusal()) {
    report = as_task([&] { return MakeCopies(context_, static_cast<int>(found.size())); });
  }
  if (context_.leader) context_.leader->rebuilder()->MoveTo({});
  return report;
}

absl::StatusOr<v1::Report> LeaderTasks::Move(const std::vector<std::string>& servers) {
  if (context_.server_group->monitor() != nullptr) return Rearrange(servers);
  Successor successor;
  const auto build = [&]() -> absl::Status {
    FARSTEP_ASSIGN_OR_RETURN(const std::vector<std::string> found, Destination(servers));
    FARSTEP_ASSIGN_OR_RETURN(successor, BuildSuccessor(context_, found));
    return absl::OkStatus();
  };
  absl::StatusOr<v1::Report> report =
      RunOnLeader("move the job", [&]() -> absl::StatusOr<v1::Report> {
        const absl::Status status = build();
        if (absl::IsCancelled(status)) return status;
        if (!status.ok())
          *successor.report.mutable_refusal() = ToWire(At("the job has not moved", status));
        return successor.report;
      });
  if (!report.ok() && successor.server_group) successor.server_group->Abandon();
  if (!report.ok() || !report->has_successor()) return report;

  if (!context_.leader)
    successor.server_group = std::make_unique<ServerGroup>(context_.options, report->successor());
  predecessor_ =
      context_.Take(std::move(successor.server_group), report->job_state().rank_states());
  move_ = std::move(successor.move);
  FARSTEP_RETURN_IF_ERROR(context_.server_group->Hold());
  FARSTEP_RETURN_IF_ERROR(context_.Adopt(report->job_state()));
  // The ranks meet in the new job, so that none is still listening to the old one when it ends.
  v1::Proposal join;
  join.set_join(true);
  bool switching = false;
  const absl::Status status = context_.coordinator
                                  ->Exchange(join,
                                             [&](auto) -> absl::StatusOr<v1::Decision> {
                                               switching = true;
                                               FARSTEP_RETURN_IF_ERROR(FinishMove());
                                               return v1::Decision();
                                             })
                                  .status();
  if (!status.ok() && context_.leader && !switching) context_.server_group->Abandon();
  if (!context_.leader) predecessor_.reset();
  FARSTEP_RETURN_IF_ERROR(status);
  return report;
}

absl::Status LeaderTasks::FinishMove() {
  if (!predecessor_) return absl::OkStatus();
  FARSTEP_RETURN_IF_ERROR(Switch(*predecessor_, *context_.server_group, move_));
  predecessor_.reset();
  return absl::OkStatus();
}

absl::Status LeaderTasks::Grant(const v1::OperatorRequest& operator_request) {
  const std::vector servers(operator_request.move_to().begin(), operator_request.move_to().end());
  if (!context_.leader) return Move(servers).status();
  const auto asked = static_cast<int>(operator_request.server());
  Topic topic{{context_.server_group->clients()[asked]},
              {context_.server_group->Stamp(asked)},
              kOperatorTopic};
  FARSTEP_RETURN_IF_ERROR(UnlessGivenUp(topic.Post("", context_.server_group->timeout())));
  topic.name = operator_request.topic();
  Heartbeat heartbeat(std::move(topic), context_.server_group->timeout());
  const absl::StatusOr<v1::Report> report = Move(servers);
  const absl::Status result = report.ok() ? FromWire(report->refusal()) : report.status();
  heartbeat.Finish(result);
  LogWarning("an operator has asked to move the job to {}: {}",
             Printable(absl::StrJoin(servers, ",")), result.ok() ? "done" : MessageOf(result));
  return report.status();
}

}  // namespace farstep::client
