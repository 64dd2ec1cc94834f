#include "client/seat.h"

#include <utility>

namespace farstep::client {

std::unique_ptr<Fleet> Seat::Take(std::unique_ptr<Fleet> next, Leader::States states) {
  fleet.swap(next);
  mover.emplace(*fleet, catalog, gpus, mover ? mover->traffic() : Traffic());
  council.emplace(*fleet);
  if (options.rank == 0) leader.emplace(*fleet, catalog, std::move(states));
  return next;
}

v1::Standing Seat::standing() const {
  v1::Standing now;
  now.set_attempt(fleet->attempt);
  now.set_version(fleet->version);
  *now.mutable_tensors() = catalog.specs().tensors();
  *now.mutable_progress() = progress;
  if (leader) *now.mutable_rank_states() = leader->states();
  return now;
}

absl::Status Seat::Adopt(const v1::Standing& standing) {
  for (int id = 0; id < standing.tensors_size(); ++id) {
    if (id < catalog.size()) {
      catalog[id].spec = standing.tensors(id);
    } else {
      FARSTEP_RETURN_IF_ERROR(catalog.Add(standing.tensors(id)));
    }
  }
  fleet->attempt = standing.attempt();
  fleet->version = standing.version();
  progress = standing.progress();
  mover->NextAttempt();
  return absl::OkStatus();
}

absl::Status Seat::Apply(const v1::Verdict& verdict) {
  for (const v1::Tensor& tensor : verdict.added().tensors()) {
    FARSTEP_RETURN_IF_ERROR(catalog.Add(tensor));
    progress.add_tensor_steps(0);
  }
  if (verdict.has_stepped()) {
    progress = verdict.stepped().progress();
    ++fleet->version;
    NextAttempt();
  }
  return absl::OkStatus();
}

void Seat::NextAttempt() {
  ++fleet->attempt;
  mover->NextAttempt();
}

}  // namespace farstep::client
