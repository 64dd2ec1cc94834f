#include "client/coordination/leader.h"

#include <algorithm>
#include <utility>

#include "client/base/proto_convert.h"
#include "client/coordination/merge_proposals.h"
#include "client/coordination/placing.h"
#include "client/coordination/publishing.h"
#include "client/coordination/step_calls.h"
#include "common/protocol/decision.h"
#include "common/protocol/limits.h"
#include "common/protocol/state_layout.h"

namespace farstep::client {

Leader::Leader(ServerGroup& server_group, const Catalog& catalog, States states, bool networked)
    : server_group_(server_group), catalog_(catalog), states_(std::move(states)) {
  if (server_group.decider() == nullptr) return;
  rebuilder_ = std::make_unique<Rebuilder>(server_group, catalog, networked);
}

absl::StatusOr<v1::Decision> Leader::Rule(std::span<const v1::Proposal> proposals,
                                          const v1::Progress& progress) {
  if (std::ranges::any_of(proposals, &v1::Proposal::has_add)) return AddTensors(proposals);
  const auto other = std::ranges::find_if_not(proposals, &v1::Proposal::has_step);
  if (other != proposals.end()) {
    return OutOfOrder("rank {} is not taking the step that rank 0 is", other - proposals.begin());
  }
  return Step(proposals, progress);
}

absl::StatusOr<v1::Decision> Leader::AddTensors(std::span<const v1::Proposal> proposals) {
  absl::StatusOr<v1::TensorList> added = MergeTensors(proposals, catalog_);
  absl::Status status = added.status();
  if (status.ok() && added->tensors_size() > 0) status = Admit(*added);
  v1::Decision decision;
  if (status.ok()) {
    *decision.mutable_added() = *std::move(added);
    return decision;
  }
  if (!absl::IsResourceExhausted(status) && !absl::IsInvalidArgument(status)) return status;
  FARSTEP_RETURN_IF_ERROR(Trim());
  *decision.mutable_refused() = ToWire(status);
  return decision;
}

absl::Status Leader::Admit(v1::TensorList& added) {
  const auto placed = [](const v1::Tensor& tensor) { return !tensor.placement().empty(); };
  if (std::none_of(added.tensors().begin(), added.tensors().end(), placed)) {
    for (v1::Tensor& tensor : *added.mutable_tensors()) {
      tensor.set_early_weights(server_group_.options().early_weights && LayoutOf(tensor).trained());
    }
    FARSTEP_RETURN_IF_ERROR(Place(added, catalog_, server_group_));
  }
  FARSTEP_RETURN_IF_ERROR(Register(added));
  return publish_every() > 0 ? AdmitVersions(server_group_) : absl::OkStatus();
}

absl::Status Leader::Register(const v1::TensorList& added) {
  v1::RegisterRequest request;
  request.set_revision(++server_group_.revision);
  request.set_first(catalog_.size());
  *request.mutable_tensors() = added.tensors();
  return server_group_.Broadcast<v1::RegisterReply>(request, server_group_.timeout()).status();
}

absl::StatusOr<v1::Decision> Leader::Step(std::span<const v1::Proposal> proposals,
                                          const v1::Progress& progress) {
  FARSTEP_ASSIGN_OR_RETURN(v1::Record record, MergeSteps(proposals, catalog_, progress));
  if (progress.loading() && !proposals[0].step().has_restore()) return HalfLoaded();
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<double> squares, Seal(proposals, record));
  const JobOptions& options = server_group_.options();
  Decided decided;
  *decided.decision.mutable_stepped() =
      Decide({options.loss_scale, options.max_skips, proposals[0].step().max_grad_norm()}, squares,
             record);
  if (!proposals[0].step().has_restore()) {
    v1::Outcome& outcome = *decided.decision.mutable_stepped();
    for (v1::Progress* after : {record.mutable_progress(), outcome.mutable_progress()}) {
      after->set_last_grad_norm(outcome.grad_norm());
      after->set_last_loss_scale(outcome.loss_scale());
    }
  }
  // After a restore the trainer may yet load weights of its own, which only a step adopts.
  restored_ |= proposals[0].step().has_restore();
  const bool due =
      publish_every() > 0 && !record.tensors().empty() &&
      (std::exchange(restored_, false) || record.progress().step() % publish_every() == 0);
  if (due || Republishes(record.progress())) {
    *record.mutable_publication() = NextPublication(server_group_);
  }
  *decided.request.mutable_record() = std::move(record);
  // A commit that is refused everywhere could be neither delivered nor discarded.
  if (decided.request.ByteSizeLong() > kMaxMessageBytes - 1024) {
    return Invalid("the ranks' states come to more than {} bytes", kMaxMessageBytes);
  }
  undelivered_ = std::move(decided);
  return Deliver();
}

absl::StatusOr<std::vector<double>> Leader::Seal(std::span<const v1::Proposal> proposals,
                                                 v1::Record& draft) {
  sealing_ = true;
  if (rebuilder_) FARSTEP_RETURN_IF_ERROR(rebuilder_->ChangeMembers());
  FARSTEP_ASSIGN_OR_RETURN(Sealed sealed, SealAll(server_group_, catalog_, proposals, draft));
  if (rebuilder_) FARSTEP_RETURN_IF_ERROR(rebuilder_->AddRelocations(sealed.unforwarded, draft));
  return std::move(sealed.squares);
}

absl::StatusOr<v1::Decision> Leader::Rewrite(const v1::Progress& progress, const States& states,
                                             uint64_t publication) {
  v1::Record record;
  *record.mutable_progress() = progress;
  *record.mutable_rank_states() = states;
  FARSTEP_RETURN_IF_ERROR(Seal({}, record).status());
  Decided& decided = undelivered_.emplace();
  *decided.request.mutable_record() = std::move(record);
  if (publication != 0 || (publish_every() > 0 && !progress.loading()) || Republishes(progress)) {
    *decided.request.mutable_record()->mutable_publication() =
        NextPublication(server_group_, publication);
  }
  *decided.decision.mutable_stepped()->mutable_progress() = progress;
  return Deliver();
}

absl::StatusOr<v1::Decision> Leader::Deliver() {
  v1::Record& record = *undelivered_->request.mutable_record();
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<v1::CommitReply> replies,
                           CommitAll(server_group_, undelivered_->request,
                                     rebuilder_ ? rebuilder_->leaving() : ServerSet()));
  v1::Outcome& outcome = *undelivered_->decision.mutable_stepped();
  for (size_t server = 0; server < replies.size() && !outcome.has_operator_request(); ++server) {
    v1::OperatorRequest wish;
    if (!wish.ParseFromString(replies[server].wish()) || wish.move_to().empty()) continue;
    wish.set_server(server);
    *outcome.mutable_operator_request() = std::move(wish);
  }
  outcome.mutable_relocations()->Swap(record.mutable_relocations());
  states_.Swap(record.mutable_rank_states());
  sealing_ = false;
  return std::exchange(undelivered_, std::nullopt)->decision;
}

void Leader::Committed(const v1::Progress& progress) {
  if (rebuilder_) rebuilder_->Committed(progress);
}

absl::StatusOr<std::optional<v1::Decision>> Leader::Settle() {
  if (undelivered_) return Deliver();
  if (rebuilder_) rebuilder_->Cancel();
  FARSTEP_RETURN_IF_ERROR(
      server_group_.Broadcast<v1::DiscardReply>(v1::DiscardRequest(), server_group_.timeout())
          .status());
  sealing_ = false;
  return std::nullopt;
}

}  // namespace farstep::client
