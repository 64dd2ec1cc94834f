#ifndef FARSTEP_CLIENT_LIFECYCLE_LEADER_TASKS_H_
#define FARSTEP_CLIENT_LIFECYCLE_LEADER_TASKS_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/coordination/rank_context.h"

namespace farstep::client {

// Long work that the leader does between two steps, while the other ranks wait. All is collective,
// and needs the rank's transfers and saves to be over. After an error, as opposed to a report's
// refusal, the job must be aborted. Not thread-safe.
class LeaderTasks {
 public:
  using Work = std::function<absl::StatusOr<v1::Report>()>;

  explicit LeaderTasks(RankContext& context) : context_(context) {}

  // Only the leader's `work` is called. Every rank then stands where the report says.
  absl::StatusOr<v1::Report> Run(const std::string& purpose, const Work& work);

  absl::StatusOr<v1::Report> Move(const std::vector<std::string>& servers);
  // With replicas: makes the copies that are due now, and not beside the steps.
  absl::StatusOr<v1::Report> Rebuild() { return Rearrange({}); }
  // Moves the job for an operator. A refusal goes to the operator and the log.
  absl::Status Grant(const v1::OperatorRequest& operator_request);
  // Repeats a switch that an error has left open, if there is one.
  absl::Status FinishMove();

 private:
  absl::StatusOr<v1::Report> RunOnLeader(const std::string& purpose, const Work& work);
  // What the leader makes of the servers of a move.
  absl::StatusOr<std::vector<std::string>> Destination(const std::vector<std::string>& servers);
  // A move with replicas, or without `servers` a rebuild.
  absl::StatusOr<v1::Report> Rearrange(const std::optional<std::vector<std::string>>& servers);

  RankContext& context_;
  bool pushed_ = false;  // Some rank has pushed a gradient. Only the leader knows.
  // From when the ranks join a successor until its switch.
  std::unique_ptr<ServerGroup> predecessor_;
  v1::Move move_;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_LIFECYCLE_LEADER_TASKS_H_
