#include "farstep/job.h"

#include <filesystem>
#include <system_error>
#include <utility>

#include "client/convert.h"
#include "client/discovery.h"
#include "client/errands.h"
#include "client/loader.h"
#include "client/opening.h"
#include "client/saver.h"
#include "client/transport/route.h"

namespace farstep {
namespace client {
namespace {

// One rank's part in a job.
class Member final : public Job {
 public:
  explicit Member(JobOptions options) : seat_(std::move(options)) {}
  ~Member() override { Close(/*remove=*/false).IgnoreError(); }

  absl::Status Open() {
    v1::Verdict welcome;
    FARSTEP_ASSIGN_OR_RETURN(std::unique_ptr<Fleet> fleet, Connect(*welcome.mutable_joined()));
    seat_.Take(std::move(fleet), welcome.joined().rank_states());
    FARSTEP_RETURN_IF_ERROR(seat_.fleet->Hold());

    v1::Proposal proposal;
    proposal.set_join(true);
    FARSTEP_ASSIGN_OR_RETURN(v1::Verdict verdict,
                             seat_.council->Exchange(proposal, [&](auto) { return welcome; }));
    v1::Standing& standing = *verdict.mutable_joined();
    FARSTEP_RETURN_IF_ERROR(seat_.Adopt(standing));
    if (standing.restoring()) {
      auto report = errands_.Run("restore the job", [&] { return RestoreFromSeries(seat_); });
      if (!report.ok() && seat_.leader) {
        // The others hear the reason first.
        Abort(MessageOf(report.status()));
        seat_.fleet->Abandon();
      }
      FARSTEP_RETURN_IF_ERROR(report.status());
      standing = report->standing();
      restored_from_ = report->folder();
    }
    FARSTEP_RETURN_IF_ERROR(saver_.Opened());
    resumed_states_.assign(standing.rank_states().begin(), standing.rank_states().end());
    const bool taken_over = standing.version() > 0 && restored_from_.empty();
    return seat_.leader && taken_over ? seat_.leader->Trim() : absl::OkStatus();
  }

  absl::StatusOr<std::vector<int>> Add(const std::vector<TensorSpec>& tensors) override {
    FARSTEP_RETURN_IF_ERROR(Settle());
    v1::Proposal proposal;
    v1::TensorList& list = *proposal.mutable_add();
    for (const TensorSpec& tensor : tensors) *list.add_tensors() = ToWire(tensor);
    FARSTEP_ASSIGN_OR_RETURN(const v1::Verdict verdict, Propose(proposal));
    if (verdict.has_refused()) return FromWire(verdict.refused());
    std::vector<int> ids;
    ids.reserve(tensors.size());
    for (const TensorSpec& tensor : tensors)
      ids.push_back(seat_.catalog.Find(tensor.name).value_or(-1));
    return ids;
  }

  absl::Status ReserveGpu(int index) override {
    FARSTEP_RETURN_IF_ERROR(ended_);
    return seat_.gpus.Reserve(index, [&] { return seat_.fleet->MeasureFramesUnderWay(); });
  }

  absl::StatusOr<StepResult> Step(std::span<const Parameter> parameters,
                                  const StepOptions& options) override {
    FARSTEP_RETURN_IF_ERROR(Settle());
    std::vector<Buffer> weights;
    std::vector<Buffer> gradients;
    std::vector<Update> updates;
    for (const Parameter& parameter : parameters) {
      weights.push_back({parameter.tensor, parameter.weight, std::nullopt, parameter.gpu});
      gradients.push_back(
          {parameter.tensor, const_cast<void*>(parameter.gradient), std::nullopt, parameter.gpu});
      updates.push_back({parameter.tensor, parameter.group, 1.0 / seat_.options.ranks});
    }
    AdoptEdits(weights);
    Push(gradients, /*sum=*/seat_.options.ranks > 1);
    FARSTEP_ASSIGN_OR_RETURN(StepResult result, Commit(updates, options));
    if (!result.skipped) FARSTEP_RETURN_IF_ERROR(Pull(weights, /*guard=*/false).Wait());
    return result;
  }

  Transfer AdoptEdits(std::span<const Buffer> weights) override {
    return Send(v1::FIELD_WEIGHT, weights, /*sum=*/false);
  }
  Transfer Push(std::span<const Buffer> gradients, bool sum) override {
    return Send(v1::FIELD_GRADIENT, gradients, sum);
  }
  Transfer Write(State state, std::span<const Buffer> values) override {
    return Send(ToWire(state), values, /*sum=*/false);
  }
  Transfer Pull(std::span<const Buffer> weights, bool guard) override {
    return Receive(v1::FIELD_WEIGHT, weights, guard);
  }
  Transfer Read(State state, std::span<const Buffer> values) override {
    return Receive(ToWire(state), values, /*guard=*/false);
  }

  absl::Status DropGradients(std::span<const int> tensors) override {
    FARSTEP_RETURN_IF_ERROR(Settle());
    for (const int tensor : tensors) FARSTEP_RETURN_IF_ERROR(seat_.catalog.CheckId(tensor));
    for (const int tensor : tensors) seat_.mover->DropGradient(tensor);
    return absl::OkStatus();
  }

  absl::StatusOr<StepResult> Commit(std::span<const Update> updates,
                                    const StepOptions& options) override {
    FARSTEP_RETURN_IF_ERROR(Settle());
    FARSTEP_RETURN_IF_ERROR(OrAbort(saver_.TakeRepeatedFailure()));
    FARSTEP_ASSIGN_OR_RETURN(v1::StepProposal step,
                             OrAbort(ToWire(updates, options, seat_.catalog)));
    FARSTEP_ASSIGN_OR_RETURN(const v1::Outcome outcome, Conclude(std::move(step)));
    if (outcome.has_wish()) {
      FARSTEP_RETURN_IF_ERROR(OrAbort(saver_.Finish()));
      FARSTEP_RETURN_IF_ERROR(OrAbort(errands_.Grant(outcome.wish())));
    }
    saver_.Stepped(outcome);
    if (!outcome.hopeless()) return FromWire(outcome);
    const LossScale& scale = seat_.options.loss_scale;
    return Error(absl::StatusCode::kOutOfRange,
                 "the gradient of tensor {} is not finite{}; steps skipped in a row: {}. Look for "
                 "the cause in the model or the data, or lower the learning rate",
                 Quoted(seat_.catalog[outcome.culprit()].spec.name()),
                 scale.dynamic && outcome.loss_scale() <= scale.minimum
                     ? fmt::format(" even at the minimum loss scale of {}", scale.minimum)
                     : "",
                 outcome.progress().skips_in_a_row());
  }

  absl::Status Restore(const Progress& progress, const std::string& state) override {
    FARSTEP_RETURN_IF_ERROR(Settle());
    v1::StepProposal step;
    *step.mutable_restore() = ToWire(progress);
    step.set_state(state);
    return Conclude(std::move(step)).status();
  }

  Transfer Save(const std::string& folder, const std::string& state) override {
    absl::Status status = Settle();
    if (status.ok() && seat_.leader) status = OrAbort(seat_.mover->FlushPushes());
    return status.ok() ? saver_.Save(folder, state) : Mover::Failed(status);
  }

  absl::StatusOr<std::vector<TensorSpec>> ListSaved(const std::string& folder) override {
    FARSTEP_ASSIGN_OR_RETURN(Saved saved, Inspect(folder));
    return std::move(saved.tensors);
  }

  absl::StatusOr<Saved> Inspect(const std::string& folder) override {
    FARSTEP_ASSIGN_OR_RETURN(const v1::Report report, Attend([&] {
                               return errands_.Run("read a checkpoint",
                                                   [&] { return client::ListSaved(folder); });
                             }));
    std::vector<TensorSpec> specs;
    for (const v1::Tensor& tensor : report.tensors()) specs.push_back(FromWire(tensor));
    const auto& states = report.saved_states();
    return Saved{std::move(specs), {{states.begin(), states.end()}, report.saver_state()}};
  }

  absl::StatusOr<Loaded> Load(const std::string& folder,
                              const std::vector<std::string>& optional) override {
    FARSTEP_ASSIGN_OR_RETURN(const v1::Report report, Attend([&] {
                               return errands_.Run("load a checkpoint", [&] {
                                 return client::Load(seat_, folder, optional);
                               });
                             }));
    saver_.Loaded(report.folder());
    const auto& states = report.standing().rank_states();
    return Loaded{{states.begin(), states.end()}, report.saver_state()};
  }

  absl::StatusOr<int64_t> Move(const std::vector<std::string>& servers) override {
    FARSTEP_ASSIGN_OR_RETURN(const v1::Report report,
                             Attend([&] { return errands_.Move(servers); }));
    return report.moved();
  }

  void Abort(const std::string& reason) override {
    if (!ended_.ok()) return;
    if (seat_.mover) seat_.mover->Cancel();
    unsettled_ = true;
    if (seat_.options.ranks == 1) return;
    ended_ = Error(absl::StatusCode::kAborted, "the job failed on this rank earlier: {}", reason);
    if (seat_.fleet) seat_.fleet->Leave(reason);
  }

  absl::Status Settle() override {
    FARSTEP_RETURN_IF_ERROR(ended_);
    if (!unsettled_) return absl::OkStatus();
    FARSTEP_RETURN_IF_ERROR(errands_.FinishMove());
    FARSTEP_ASSIGN_OR_RETURN(const std::optional<v1::Verdict> delivered, seat_.leader->Settle());
    if (delivered) {
      FARSTEP_RETURN_IF_ERROR(seat_.Apply(*delivered));
    } else {
      seat_.NextAttempt();
      FARSTEP_RETURN_IF_ERROR(seat_.leader->Trim());
    }
    unsettled_ = false;
    return absl::OkStatus();
  }

  bool settled() const override { return ended_.ok() && !unsettled_; }

  absl::Status Close(bool remove) override {
    const bool finished = settled() && seat_.mover && seat_.mover->Delivered();
    if (seat_.mover) seat_.mover->Cancel();
    // Only the leader's save has anything to lose.
    if (!seat_.leader) saver_.Cancel();
    absl::Status status = saver_.Finish();
    status.Update(saver_.TakeUnheard());
    status.Update(saver_.TakeRepeatedFailure());
    saver_.Closed();
    if (status.ok() && remove && ended_.ok()) {
      v1::Proposal proposal;
      proposal.set_join(false);
      status = seat_.council->Exchange(proposal, [](auto) { return v1::Verdict(); }).status();
      // Another rank may still be waiting to hear that verdict when the job goes.
      if (!seat_.leader && absl::IsNotFound(status)) status = absl::OkStatus();
      if (seat_.leader && status.ok()) {
        status =
            seat_.fleet->Broadcast<v1::RemoveReply>(v1::RemoveRequest(), seat_.fleet->timeout())
                .status();
      }
    }
    if (seat_.fleet) {
      seat_.fleet->Leave(status.ok() ? "it closed the job" : MessageOf(status), finished);
    }
    seat_.gpus.Release();
    ended_ = OutOfOrder("the job is closed");
    return status;
  }

  Progress progress() const override { return FromWire(seat_.progress); }
  uint64_t version() const override { return seat_.fleet->version; }
  double loss_scale() const override { return seat_.progress.loss_scale(); }
  Traffic traffic() const override { return seat_.mover->traffic(); }
  const std::vector<std::string>& resumed_states() const override { return resumed_states_; }
  const std::string& restored_from() const override { return restored_from_; }

  std::vector<std::string> servers() const override {
    const auto& addresses = seat_.fleet->ticket().servers();
    return {addresses.begin(), addresses.end()};
  }

  std::vector<TensorSpec> tensors() const override {
    std::vector<TensorSpec> specs;
    for (const Catalog::Entry& entry : seat_.catalog) specs.push_back(FromWire(entry.spec));
    return specs;
  }

 private:
  absl::Status CompleteOptions() {
    FARSTEP_RETURN_IF_ERROR(CheckOptions(seat_.options));
    if (std::string& folder = seat_.options.checkpoints.folder; !folder.empty()) {
      std::error_code unchanged;
      folder = std::filesystem::current_path(unchanged) / folder;
    }
    if (seat_.options.connect) return absl::OkStatus();
    FARSTEP_ASSIGN_OR_RETURN(seat_.options.connect,
                             MakeConnector(seat_.options.credentials, seat_.options.transport));
    seat_.networked = true;
    if (seat_.options.rank > 0) return absl::OkStatus();
    FARSTEP_ASSIGN_OR_RETURN(seat_.options.servers,
                             DiscoverAll(seat_.options.servers, seat_.options));
    return absl::OkStatus();
  }

  // Only the leader learns the standing here.
  absl::StatusOr<std::unique_ptr<Fleet>> Connect(v1::Standing& standing) {
    v1::Ticket ticket;
    if (seat_.options.rank == 0) {
      absl::Status status = CompleteOptions();
      absl::StatusOr<Opened> opened = status.ok() ? OpenAsLeader(seat_.options) : status;
      if (opened.ok()) {
        standing = std::move(opened->standing);
        ticket = opened->fleet->ticket();
      } else {
        *ticket.mutable_refusal() = ToWire(opened.status());
      }
      if (seat_.options.ranks > 1 && seat_.options.broadcast) {
        status = seat_.options.broadcast(ticket.SerializeAsString()).status();
      }
      if (!opened.ok()) return opened.status();
      if (status.ok()) return std::move(opened->fleet);
      opened->fleet->Leave(MessageOf(status));
      return status;
    }
    FARSTEP_RETURN_IF_ERROR(CompleteOptions());
    FARSTEP_ASSIGN_OR_RETURN(const std::string bytes, seat_.options.broadcast(""));
    const bool parsed = ticket.ParseFromString(bytes);
    if (parsed && ticket.has_refusal()) return At("rank 0", FromWire(ticket.refusal()));
    if (!parsed || ticket.job() == 0 || ticket.servers_size() != ticket.incarnations_size()) {
      return Invalid("the broadcast did not return rank 0's bytes");
    }
    return std::make_unique<Fleet>(seat_.options, ticket);
  }

  template <typename Result>
  Result OrAbort(Result result) {
    if constexpr (std::is_same_v<Result, absl::Status>) {
      if (!result.ok()) Abort(MessageOf(result));
    } else {
      if (!result.ok()) Abort(MessageOf(result.status()));
    }
    return result;
  }

  // Runs an errand once nothing else is under way. Its refusal is an error that ends nothing.
  absl::StatusOr<v1::Report> Attend(const std::function<absl::StatusOr<v1::Report>()>& errand) {
    FARSTEP_RETURN_IF_ERROR(Settle());
    FARSTEP_RETURN_IF_ERROR(OrAbort(seat_.mover->Flush()));
    FARSTEP_RETURN_IF_ERROR(OrAbort(saver_.Finish()));
    FARSTEP_ASSIGN_OR_RETURN(v1::Report report, OrAbort(errand()));
    if (report.has_refusal()) return FromWire(report.refusal());
    return report;
  }

  Transfer Send(v1::Field field, std::span<const Buffer> buffers, bool sum) {
    const absl::Status status = Settle();
    return status.ok() ? seat_.mover->Push(field, buffers, sum) : Mover::Failed(status);
  }

  Transfer Receive(v1::Field field, std::span<const Buffer> buffers, bool guard) {
    const absl::Status status = Settle();
    return status.ok() ? seat_.mover->Pull(field, buffers, guard) : Mover::Failed(status);
  }

  absl::StatusOr<v1::Verdict> Propose(const v1::Proposal& proposal) {
    FARSTEP_ASSIGN_OR_RETURN(
        v1::Verdict verdict,
        OrAbort(seat_.council->Exchange(proposal, [this](std::span<const v1::Proposal> proposals) {
          return seat_.leader->Rule(proposals, seat_.progress);
        })));
    FARSTEP_RETURN_IF_ERROR(seat_.Apply(verdict));
    return verdict;
  }

  absl::StatusOr<v1::Outcome> Conclude(v1::StepProposal step) {
    FARSTEP_RETURN_IF_ERROR(OrAbort(seat_.mover->Flush()));
    for (int server = 0; server < seat_.fleet->size(); ++server)
      step.add_frames(seat_.mover->FramesTo(server));
    seat_.mover->ListGenerations(*step.mutable_generations());
    v1::Proposal proposal;
    *proposal.mutable_step() = std::move(step);
    for (;;) {
      FARSTEP_ASSIGN_OR_RETURN(const v1::Verdict verdict, Propose(proposal));
      if (verdict.has_stepped()) return verdict.stepped();
    }
  }

  Seat seat_;
  Saver saver_{seat_};
  Errands errands_{seat_};
  std::string restored_from_;
  std::vector<std::string> resumed_states_;
  // The attempt must be discarded, or its commit delivered, before anything else is sent.
  bool unsettled_ = false;
  absl::Status ended_;
};

}  // namespace
}  // namespace client

absl::StatusOr<std::unique_ptr<Job>> Job::Open(JobOptions options) {
  auto member = std::make_unique<client::Member>(std::move(options));
  if (const absl::Status status = member->Open(); !status.ok()) {
    member->Abort(MessageOf(status));
    return status;
  }
  return member;
}

}  // namespace farstep
