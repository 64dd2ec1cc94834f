#include "client/coordination/rank_context.h"

#include <utility>

namespace farstep::client {

std::unique_ptr<ServerGroup> RankContext::Take(std::unique_ptr<ServerGroup> next,
                                               Leader::States states) {
  server_group.swap(next);
  transfers.emplace(*server_group, catalog, gpus, progress,
                    transfers ? transfers->traffic() : Traffic());
  coordinator.emplace(*server_group);
  if (options.rank == 0) leader.emplace(*server_group, catalog, std::move(states), networked);
  return next;
}

v1::JobState RankContext::job_state() const {
  v1::JobState now;
  now.set_attempt(server_group->attempt);
  now.set_version(server_group->version);
  *now.mutable_tensors() = catalog.specs().tensors();
  *now.mutable_progress() = progress;
  if (leader) *now.mutable_rank_states() = leader->states();
  return now;
}

absl::Status RankContext::Adopt(const v1::JobState& job_state) {
  FARSTEP_RETURN_IF_ERROR(server_group->AddNewMembers());
  for (int id = 0; id < job_state.tensors_size(); ++id) {
    if (id < catalog.size()) {
      catalog[id].spec = job_state.tensors(id);
    } else {
      FARSTEP_RETURN_IF_ERROR(catalog.Add(job_state.tensors(id)));
    }
  }
  server_group->attempt = job_state.attempt();
  server_group->version = job_state.version();
  progress = job_state.progress();
  transfers->NextAttempt();
  return absl::OkStatus();
}

absl::Status RankContext::Apply(const v1::Decision& decision) {
  for (const v1::Relocation& relocation : decision.stepped().relocations()) {
    Relocate(relocation, catalog[relocation.tensor()].spec);
  }
  for (const v1::Tensor& tensor : decision.added().tensors()) {
    FARSTEP_RETURN_IF_ERROR(catalog.Add(tensor));
    progress.add_tensor_steps(0);
  }
  if (decision.has_stepped()) {
    progress = decision.stepped().progress();
    ++server_group->version;
    FARSTEP_RETURN_IF_ERROR(server_group->AddNewMembers());
    NextAttempt();
    if (leader) leader->Committed(progress);
  }
  return absl::OkStatus();
}

void RankContext::NextAttempt() {
  ++server_group->attempt;
  transfers->NextAttempt();
}

absl::Status RankContext::Discard() {
  FARSTEP_RETURN_IF_ERROR(leader->Settle().status());
  NextAttempt();
  return absl::OkStatus();
}

absl::Status RankContext::Rewrite(const v1::Progress& next, const Leader::States& states) {
  FARSTEP_ASSIGN_OR_RETURN(const v1::Decision decision, leader->Rewrite(next, states));
  return Apply(decision);
}

}  // namespace farstep::client
