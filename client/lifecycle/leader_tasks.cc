#include "client/lifecycle/leader_tasks.h"

#include <utility>

#include "absl/strings/str_join.h"
#include "client/base/proto_convert.h"
#include "client/cluster/discovery.h"
#include "client/coordination/heartbeat.h"
#include "client/lifecycle/migration.h"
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

absl::StatusOr<v1::Report> LeaderTasks::Move(const std::vector<std::string>& servers) {
  Successor successor;
  const auto build = [&]() -> absl::Status {
    FARSTEP_RETURN_IF_ERROR(CheckServers(servers, /*parse=*/true));
    if (pushed_) return OutOfOrder("gradients have been pushed; move between step() and backward");
    FARSTEP_ASSIGN_OR_RETURN(const std::vector<std::string> found,
                             context_.networked ? DiscoverAll(servers, context_.options) : servers);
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
  // A client of its own, since the server group's goes with the move.
  const std::string address = context_.server_group->client(0).address();
  ServerClient client(address, context_.options.connect(address));
  const v1::Stamp stamp = context_.server_group->Stamp(0);
  FARSTEP_RETURN_IF_ERROR(
      (Topic{&client, stamp, kOperatorTopic}.Post("", context_.server_group->timeout())));
  Heartbeat heartbeat({&client, stamp, operator_request.topic()}, context_.server_group->timeout());
  const absl::StatusOr<v1::Report> report = Move(servers);
  const absl::Status result = report.ok() ? FromWire(report->refusal()) : report.status();
  heartbeat.Finish(result);
  LogWarning("an operator has asked to move the job to {}: {}",
             Printable(absl::StrJoin(servers, ",")), result.ok() ? "done" : MessageOf(result));
  return report.status();
}

}  // namespace farstep::client
