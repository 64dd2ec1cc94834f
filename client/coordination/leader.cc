#include "client/coordination/leader.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/strings/str_join.h"
#include "client/base/proto_convert.h"
#include "client/cluster/check_rules.h"
#include "client/coordination/merge_proposals.h"
#include "client/coordination/publishing.h"
#include "common/base/bytes.h"
#include "common/protocol/decision.h"
#include "common/protocol/limits.h"
#include "common/protocol/placement.h"
#include "common/protocol/spill.h"
#include "common/protocol/state_layout.h"

namespace farstep::client {
namespace {

int64_t ChunkBytes(const v1::Tensor& tensor, int64_t elements, int64_t chunk) {
  return LayoutOf(tensor).HeldBytes(ChunkSize(elements, chunk), DtypeOf(tensor));
}

}  // namespace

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
    FARSTEP_RETURN_IF_ERROR(Place(added));
  }
  FARSTEP_RETURN_IF_ERROR(Register(added));
  return publish_every() > 0 ? AdmitVersions(server_group_) : absl::OkStatus();
}

absl::Status Leader::Place(v1::TensorList& added) {
  FARSTEP_ASSIGN_OR_RETURN(
      const std::vector<v1::DescribeReply> servers,
      server_group_.Broadcast<v1::DescribeReply>(v1::DescribeRequest(), server_group_.timeout()));
  FARSTEP_RETURN_IF_ERROR(CheckRules(added, server_group_, servers));
  int64_t needed = 0;
  int64_t slots = 0;
  int64_t parameters = 0;
  for (const v1::Tensor& tensor : added.tensors()) {
    const int64_t elements = *CountElements(tensor);
    needed += LayoutOf(tensor).HeldBytes(elements, DtypeOf(tensor));
    slots += LayoutOf(tensor).SlotBytes(elements, DtypeOf(tensor));
    parameters += elements;
    if (parameters > kMaxChunks * kChunkElements) {
      return Invalid("a job may have at most {} parameters", kMaxChunks * kChunkElements);
    }
  }
  int64_t free = 0;
  std::vector<Room> rooms;
  std::vector<std::string> shares;
  for (int server = 0; server < server_group_.size(); ++server) {
    const v1::DescribeReply& own = servers[server];
    rooms.push_back(RoomOn(own, needed, slots));
    free += rooms.back().in_all;
    shares.push_back(fmt::format("{}: {} of {}", server_group_.client(server).address(),
                                 FormatBytes(own.memory_free()), FormatBytes(own.memory_budget())));
    if (!own.has_spill()) continue;
    shares.back() += fmt::format(", and {} of {} on disk, where the {} for gradients cannot go",
                                 FormatBytes(own.spill().free()), FormatBytes(own.spill().budget()),
                                 FormatBytes(slots));
  }
  if (needed > free) {
    return Error(absl::StatusCode::kResourceExhausted,
                 "the state of {} parameters needs {}, but the servers have {} free ({}); use more "
                 "servers or larger ones (`farstep serve --memory`), a disk (`--spill-dir`, "
                 "`--spill`), or end other jobs",
                 parameters, FormatExactly(needed), FormatExactly(free),
                 absl::StrJoin(shares, ", "));
  }

  std::vector<int64_t> loads(server_group_.size());
  for (const Catalog::Entry& entry : catalog_) {
    for (int chunk = 0; chunk < entry.spec.placement_size(); ++chunk) {
      loads[entry.spec.placement(chunk)] += ChunkBytes(entry.spec, entry.elements, chunk);
    }
  }
  std::vector<int64_t> capacities = Shares(rooms, needed);
  for (int server = 0; server < server_group_.size(); ++server) capacities[server] += loads[server];
  ChunkPlacer placer(std::move(capacities), std::move(loads));
  for (v1::Tensor& tensor : *added.mutable_tensors()) {
    const int64_t elements = *CountElements(tensor);
    for (int64_t chunk = 0; chunk < ChunkCount(elements); ++chunk) {
      tensor.add_placement(placer.Deal(ChunkBytes(tensor, elements, chunk)));
    }
  }
  return absl::OkStatus();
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
  if (publish_every() > 0 && !record.tensors().empty() &&
      (std::exchange(restored_, false) || record.progress().step() % publish_every() == 0)) {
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
                                                 const v1::Record& draft) {
  v1::SealRequest request;
  *request.mutable_tensors() = draft.tensors();
  for (const v1::Proposal& proposal : proposals) {
    for (const auto& [tensor, generation] : proposal.step().generations()) {
      if (generation > 0) (*request.mutable_generations())[tensor] = generation;
    }
  }
  FARSTEP_ASSIGN_OR_RETURN(
      const std::vector<v1::SealReply> replies,
      server_group_.Broadcast<v1::SealReply>(request, server_group_.timeout(),
                                             [&](int server, v1::SealRequest& own) {
                                               for (const v1::Proposal& proposal : proposals) {
                                                 own.add_frames(proposal.step().frames(server));
                                               }
                                             }));
  // In chunk order, so that the norm does not depend on the placement.
  std::vector<int> next(server_group_.size());
  std::vector<double> squares;
  for (const uint32_t tensor : draft.tensors()) {
    double& sum = squares.emplace_back();
    for (const uint32_t server : catalog_[tensor].spec.placement()) {
      if (next[server] == replies[server].sums_size()) {
        return Error(absl::StatusCode::kInternal, "server {} reported too few chunks",
                     server_group_.client(static_cast<int>(server)).address());
      }
      sum += replies[server].sums(next[server]++);
    }
  }
  return squares;
}

absl::StatusOr<v1::Decision> Leader::Rewrite(const v1::Progress& progress, const States& states,
                                             uint64_t publication) {
  v1::SealRequest seal;
  seal.mutable_frames()->Resize(server_group_.options().ranks, 0);
  FARSTEP_RETURN_IF_ERROR(
      server_group_.Broadcast<v1::SealReply>(seal, server_group_.timeout()).status());
  Decided& decided = undelivered_.emplace();
  *decided.request.mutable_record()->mutable_progress() = progress;
  *decided.request.mutable_record()->mutable_rank_states() = states;
  if (publication != 0 || (publish_every() > 0 && !progress.loading())) {
    *decided.request.mutable_record()->mutable_publication() =
        NextPublication(server_group_, publication);
  }
  *decided.decision.mutable_stepped()->mutable_progress() = progress;
  return Deliver();
}

absl::StatusOr<v1::Decision> Leader::Deliver() {
  FARSTEP_ASSIGN_OR_RETURN(
      const std::vector<v1::CommitReply> replies,
      server_group_.Broadcast<v1::CommitReply>(undelivered_->request, server_group_.timeout()));
  if (v1::OperatorRequest operator_request;
      operator_request.ParseFromString(replies[0].wish()) && !operator_request.move_to().empty()) {
    *undelivered_->decision.mutable_stepped()->mutable_operator_request() =
        std::move(operator_request);
  }
  states_.Swap(undelivered_->request.mutable_record()->mutable_rank_states());
  return std::exchange(undelivered_, std::nullopt)->decision;
}

absl::StatusOr<std::optional<v1::Decision>> Leader::Settle() {
  if (undelivered_) return Deliver();
  FARSTEP_RETURN_IF_ERROR(
      server_group_.Broadcast<v1::DiscardReply>(v1::DiscardRequest(), server_group_.timeout())
          .status());
  return std::nullopt;
}

}  // namespace farstep::client
