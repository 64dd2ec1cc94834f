#include "farstep/job.h"

#include <filesystem>
#include <system_error>
#include <utility>

#include "client/base/proto_convert.h"
#include "client/cluster/check_coding.h"
#include "client/coordinated_job.h"
#include "client/coordination/publishing.h"
#include "client/lifecycle/leader_tasks.h"
#include "client/lifecycle/loader.h"
#include "client/lifecycle/open_job.h"
#include "client/lifecycle/saver.h"
#include "client/transport/transport_selector.h"

namespace farstep {
namespace client {
namespace {

// One rank's part in a job.
class JobImpl final : public CoordinatedJob {
 public:
  explicit JobImpl(JobOptions options) : context_(std::move(options)) {}
  ~JobImpl() override { Close(/*remove=*/false).IgnoreError(); }

  absl::Status Join() {
    v1::Decision welcome;
    FARSTEP_ASSIGN_OR_RETURN(std::unique_ptr<ServerGroup> server_group,
                             Connect(*welcome.mutable_joined()));
    context_.Take(std::move(server_group), welcome.joined().rank_states());
    FARSTEP_RETURN_IF_ERROR(context_.server_group->Hold());
    FARSTEP_RETURN_IF_ERROR(CheckRanksCodeAlike(*context_.server_group));

    v1::Proposal proposal;
    proposal.set_join(true);
    FARSTEP_ASSIGN_OR_RETURN(v1::Decision decision, context_.coordinator->Exchange(
                                                        proposal, [&](auto) { return welcome; }));
    v1::JobState& job_state = *decision.mutable_joined();
    FARSTEP_RETURN_IF_ERROR(context_.Adopt(job_state));
    if (job_state.restoring()) {
      auto report =
          leader_tasks_.Run("restore the job", [&] { return RestoreFromSeries(context_); });
      if (!report.ok() && context_.leader) {
        // The others hear the reason first.
        Abort(MessageOf(report.status()));
        context_.server_group->Abandon();
      }
      FARSTEP_RETURN_IF_ERROR(report.status());
      job_state = report->job_state();
      restored_from_ = report->folder();
    }
    FARSTEP_RETURN_IF_ERROR(saver_.Opened());
    resumed_states_.assign(job_state.rank_states().begin(), job_state.rank_states().end());
    const bool taken_over = job_state.version() > 0 && restored_from_.empty();
    if (!context_.leader || !taken_over) return absl::OkStatus();
    FARSTEP_RETURN_IF_ERROR(context_.leader->Trim());
    if (context_.options.publish_every == 0) return absl::OkStatus();
    return PublishNow(*context_.server_group, /*only_first=*/true);
  }

  absl::StatusOr<std::vector<int>> Add(const std::vector<TensorSpec>& tensors) override {
    FARSTEP_RETURN_IF_ERROR(Settle());
    v1::Proposal proposal;
    v1::TensorList& list = *proposal.mutable_add();
    for (const TensorSpec& tensor : tensors) *list.add_tensors() = ToWire(tensor);
    FARSTEP_ASSIGN_OR_RETURN(const v1::Decision decision, Propose(proposal));
    if (decision.has_refused()) return FromWire(decision.refused());
    std::vector<int> ids;
    ids.reserve(tensors.size());
    for (const TensorSpec& tensor : tensors)
      ids.push_back(context_.catalog.Find(tensor.name).value_or(-1));
    return ids;
  }

  absl::Status ReserveGpu(int index) override {
    FARSTEP_RETURN_IF_ERROR(ended_);
    return context_.gpus.Reserve(index,
                                 [&] { return context_.server_group->MeasureFramesUnderWay(); });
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
      updates.push_back({parameter.tensor, parameter.group, 1.0 / context_.options.ranks});
    }
    AdoptEdits(weights);
    Push(gradients, /*sum=*/context_.options.ranks > 1);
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
  Transfer PullAverage(std::span<const Buffer> weights, bool guard) override {
    return Receive(v1::FIELD_AVERAGE_WEIGHT, weights, guard);
  }
  Transfer Read(State state, std::span<const Buffer> values) override {
    return Receive(ToWire(state), values, /*guard=*/false);
  }

  absl::Status DropGradients(std::span<const int> tensors) override {
    FARSTEP_RETURN_IF_ERROR(Settle());
    for (const int tensor : tensors) FARSTEP_RETURN_IF_ERROR(context_.catalog.CheckId(tensor));
    for (const int tensor : tensors) context_.transfers->DropGradient(tensor);
    return absl::OkStatus();
  }

  absl::Status SetContributor(std::span<const int> tensors, int contributor) override {
    for (const int tensor : tensors) FARSTEP_RETURN_IF_ERROR(context_.catalog.CheckId(tensor));
    for (const int tensor : tensors) context_.catalog[tensor].contributor = contributor;
    return absl::OkStatus();
  }

  void ExpectCommit(std::span<const Update> updates, const StepOptions& options) override {
    // Commit reports what is wrong with them.
    const absl::StatusOr<v1::StepProposal> step = ToWire(updates, options, context_.catalog);
    if (step.ok() && settled()) context_.transfers->forecast().Set(*step, context_.progress);
  }

  absl::StatusOr<StepResult> Commit(std::span<const Update> updates,
                                    const StepOptions& options) override {
    FARSTEP_RETURN_IF_ERROR(Settle());
    FARSTEP_RETURN_IF_ERROR(OrAbort(saver_.TakeRepeatedFailure()));
    FARSTEP_ASSIGN_OR_RETURN(v1::StepProposal step,
                             OrAbort(ToWire(updates, options, context_.catalog)));
    context_.transfers->forecast().Judge(step);
    FARSTEP_ASSIGN_OR_RETURN(const v1::Outcome outcome, Conclude(std::move(step)));
    if (outcome.skipped()) context_.transfers->WithdrawOffer();
    if (outcome.has_operator_request()) {
      FARSTEP_RETURN_IF_ERROR(OrAbort(saver_.Finish()));
      FARSTEP_RETURN_IF_ERROR(OrAbort(leader_tasks_.Grant(outcome.operator_request())));
    }
    saver_.Stepped(outcome);
    if (!outcome.hopeless()) return FromWire(outcome);
    const LossScale& scale = context_.options.loss_scale;
    return Error(absl::StatusCode::kOutOfRange,
                 "the gradient of tensor {} is not finite{}; steps skipped in a row: {}. Look for "
                 "the cause in the model or the data, or lower the learning rate",
                 Quoted(context_.catalog[outcome.culprit()].spec.name()),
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
    if (status.ok() && context_.leader) status = OrAbort(context_.transfers->FlushPushes());
    return status.ok() ? saver_.Save(folder, state) : TransferEngine::Failed(status);
  }

  absl::StatusOr<std::vector<TensorSpec>> ListSaved(const std::string& folder) override {
    FARSTEP_ASSIGN_OR_RETURN(Saved saved, Inspect(folder));
    return std::move(saved.tensors);
  }

  absl::StatusOr<Saved> Inspect(const std::string& folder) override {
    FARSTEP_ASSIGN_OR_RETURN(const v1::Report report, RunLeaderTask([&] {
                               return leader_tasks_.Run("read a checkpoint",
                                                        [&] { return client::ListSaved(folder); });
                             }));
    std::vector<TensorSpec> specs;
    for (const v1::Tensor& tensor : report.tensors()) specs.push_back(FromWire(tensor));
    const auto& states = report.saved_states();
    return Saved{std::move(specs), {{states.begin(), states.end()}, report.saver_state()}};
  }

  absl::StatusOr<Loaded> Load(const std::string& folder) override {
    return LoadPartial(folder, {});
  }

  absl::StatusOr<Loaded> LoadPartial(const std::string& folder,
                                     const std::vector<std::string>& optional) override {
    FARSTEP_ASSIGN_OR_RETURN(const v1::Report report, RunLeaderTask([&] {
                               return leader_tasks_.Run("load a checkpoint", [&] {
                                 return client::Load(context_, folder, optional);
                               });
                             }));
    saver_.Loaded(report.folder());
    const auto& states = report.job_state().rank_states();
    return Loaded{{states.begin(), states.end()}, report.saver_state()};
  }

  absl::StatusOr<int64_t> Move(const std::vector<std::string>& servers) override {
    FARSTEP_ASSIGN_OR_RETURN(const v1::Report report,
                             RunLeaderTask([&] { return leader_tasks_.Move(servers); }));
    return report.moved();
  }

  absl::Status Rebuild() override {
    if (context_.server_group->monitor() == nullptr) return absl::OkStatus();
    return RunLeaderTask([&] { return leader_tasks_.Rebuild(); }).status();
  }

  absl::Status Publish() override {
    FARSTEP_RETURN_IF_ERROR(Settle());
    FARSTEP_RETURN_IF_ERROR(OrAbort(context_.transfers->FlushPushes()));
    const auto publish = [&]() -> absl::StatusOr<v1::Report> {
      const absl::Status status =
          context_.progress.loading() ? HalfLoaded() : PublishNow(*context_.server_group);
      v1::Report report;
      if (!status.ok() && !absl::IsResourceExhausted(status) && !absl::IsInvalidArgument(status) &&
          !context_.progress.loading()) {
        return status;
      }
      *report.mutable_refusal() = ToWire(status);
      return report;
    };
    FARSTEP_ASSIGN_OR_RETURN(const v1::Report report,
                             OrAbort(leader_tasks_.Run("publish the weights", publish)));
    return FromWire(report.refusal());
  }

  absl::Status OfferWeights(std::span<const Buffer> weights) override {
    FARSTEP_RETURN_IF_ERROR(Settle());
    FARSTEP_RETURN_IF_ERROR(OrAbort(context_.transfers->Flush()));
    context_.transfers->OfferWeights(weights);
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> Exchange(const std::string& purpose,
                                       const Coordinator::RankSet& among, const std::string& note,
                                       const Coordinator::NoteRule& rule) override {
    FARSTEP_RETURN_IF_ERROR(Settle());
    return context_.coordinator->ExchangeNotes(purpose, among, note, rule);
  }

  void Abort(const std::string& reason) override {
    if (!ended_.ok()) return;
    if (context_.transfers) context_.transfers->Cancel();
    unsettled_ = true;
    if (context_.options.ranks == 1) return;
    ended_ = Error(absl::StatusCode::kAborted, "the job failed on this rank earlier: {}", reason);
    if (context_.server_group) context_.server_group->Leave(reason);
  }

  absl::Status Settle() override {
    FARSTEP_RETURN_IF_ERROR(ended_);
    if (!unsettled_) return absl::OkStatus();
    FARSTEP_RETURN_IF_ERROR(leader_tasks_.FinishMove());
    FARSTEP_ASSIGN_OR_RETURN(const std::optional<v1::Decision> delivered,
                             context_.leader->Settle());
    if (delivered) {
      FARSTEP_RETURN_IF_ERROR(context_.Apply(*delivered));
    } else {
      context_.NextAttempt();
      FARSTEP_RETURN_IF_ERROR(context_.leader->Trim());
    }
    unsettled_ = false;
    return absl::OkStatus();
  }

  bool settled() const override { return ended_.ok() && !unsettled_; }

  absl::Status Close(bool remove) override {
    const bool finished = settled() && context_.transfers && context_.transfers->Delivered();
    if (context_.transfers) context_.transfers->Cancel();
    // Only the leader's save has anything to lose.
    if (!context_.leader) saver_.Cancel();
    absl::Status status = saver_.Finish();
    status.Update(saver_.TakeUnheard());
    status.Update(saver_.TakeRepeatedFailure());
    saver_.Closed();
    if (context_.leader) context_.leader->StopRebuilding();
    if (status.ok() && remove && ended_.ok()) {
      v1::Proposal proposal;
      proposal.set_join(false);
      status =
          context_.coordinator->Exchange(proposal, [](auto) { return v1::Decision(); }).status();
      // Another rank may still be waiting to hear that decision when the job goes.
      if (!context_.leader && absl::IsNotFound(status)) status = absl::OkStatus();
      if (context_.leader && status.ok()) {
        status =
            context_.server_group
                ->Broadcast<v1::RemoveReply>(v1::RemoveRequest(), context_.server_group->timeout())
                .status();
        if (status.ok() && context_.server_group->decider()) {
          context_.server_group->decider()->EraseLog();
        }
      }
    }
    if (context_.server_group) {
      context_.server_group->Leave(status.ok() ? "it closed the job" : MessageOf(status), finished);
    }
    context_.gpus.Release();
    ended_ = OutOfOrder("the job is closed");
    return status;
  }

  Progress progress() const override { return FromWire(context_.progress); }
  uint64_t version() const override { return context_.server_group->version; }
  double loss_scale() const override { return context_.progress.loss_scale(); }
  Traffic traffic() const override { return context_.transfers->traffic(); }
  const std::vector<std::string>& resumed_states() const override { return resumed_states_; }
  const std::string& restored_from() const override { return restored_from_; }

  std::vector<std::string> servers() const override { return context_.server_group->Addresses(); }

  std::vector<TensorSpec> tensors() const override {
    std::vector<TensorSpec> specs;
    for (const Catalog::Entry& entry : context_.catalog) specs.push_back(FromWire(entry.spec));
    return specs;
  }

 private:
  absl::Status CompleteOptions() {
    FARSTEP_RETURN_IF_ERROR(CheckOptions(context_.options));
    if (std::string& folder = context_.options.checkpoints.folder; !folder.empty()) {
      std::error_code unchanged;
      folder = std::filesystem::current_path(unchanged) / folder;
    }
    if (context_.options.connect) return absl::OkStatus();
    FARSTEP_ASSIGN_OR_RETURN(context_.options.connect, MakeConnector(context_.options.credentials,
                                                                     context_.options.transport));
    context_.networked = true;
    return absl::OkStatus();
  }

  // Only the leader learns the job's state here.
  absl::StatusOr<std::unique_ptr<ServerGroup>> Connect(v1::JobState& job_state) {
    v1::JoinInfo join_info;
    if (context_.options.rank == 0) {
      absl::Status status = CompleteOptions();
      absl::StatusOr<Opened> opened =
          status.ok() ? OpenAsLeader(context_.options, context_.networked) : status;
      if (opened.ok()) {
        job_state = std::move(opened->job_state);
        join_info = opened->server_group->join_info();
      } else {
        *join_info.mutable_refusal() = ToWire(opened.status());
      }
      if (context_.options.ranks > 1 && context_.options.broadcast) {
        status = context_.options.broadcast(join_info.SerializeAsString()).status();
      }
      if (!opened.ok()) return opened.status();
      if (status.ok()) return std::move(opened->server_group);
      opened->server_group->Leave(MessageOf(status));
      return status;
    }
    FARSTEP_RETURN_IF_ERROR(CompleteOptions());
    FARSTEP_ASSIGN_OR_RETURN(const std::string bytes, context_.options.broadcast(""));
    const bool parsed = join_info.ParseFromString(bytes);
    if (parsed && join_info.has_refusal()) return At("rank 0", FromWire(join_info.refusal()));
    if (!parsed || join_info.job() == 0 ||
        join_info.servers_size() != join_info.incarnations_size()) {
      return Invalid("the broadcast did not return rank 0's bytes");
    }
    return std::make_unique<ServerGroup>(context_.options, join_info);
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

  // Runs a leader task once nothing else is under way. Its refusal is an error that ends nothing.
  absl::StatusOr<v1::Report> RunLeaderTask(
      const std::function<absl::StatusOr<v1::Report>()>& leader_task) {
    FARSTEP_RETURN_IF_ERROR(Settle());
    FARSTEP_RETURN_IF_ERROR(OrAbort(context_.transfers->Flush()));
    FARSTEP_RETURN_IF_ERROR(OrAbort(saver_.Finish()));
    FARSTEP_ASSIGN_OR_RETURN(v1::Report report, OrAbort(leader_task()));
    if (report.has_refusal()) return FromWire(report.refusal());
    return report;
  }

  Transfer Send(v1::Field field, std::span<const Buffer> buffers, bool sum) {
    const absl::Status status = Settle();
    return status.ok() ? context_.transfers->Push(field, buffers, sum)
                       : TransferEngine::Failed(status);
  }

  Transfer Receive(v1::Field field, std::span<const Buffer> buffers, bool guard) {
    const absl::Status status = Settle();
    return status.ok() ? context_.transfers->Pull(field, buffers, guard)
                       : TransferEngine::Failed(status);
  }

  absl::StatusOr<v1::Decision> Propose(const v1::Proposal& proposal) {
    FARSTEP_ASSIGN_OR_RETURN(v1::Decision decision,
                             OrAbort(context_.coordinator->Exchange(
                                 proposal, [this](std::span<const v1::Proposal> proposals) {
                                   return context_.leader->Rule(proposals, context_.progress);
                                 })));
    FARSTEP_RETURN_IF_ERROR(context_.Apply(decision));
    return decision;
  }

  absl::StatusOr<v1::Outcome> Conclude(v1::StepProposal step) {
    FARSTEP_RETURN_IF_ERROR(OrAbort(context_.transfers->Flush()));
    for (int server = 0; server < context_.server_group->size(); ++server)
      step.add_frames(context_.transfers->FramesTo(server));
    context_.transfers->ListGenerations(*step.mutable_generations());
    v1::Proposal proposal;
    *proposal.mutable_step() = std::move(step);
    for (;;) {
      FARSTEP_ASSIGN_OR_RETURN(const v1::Decision decision, Propose(proposal));
      if (decision.has_stepped()) return decision.stepped();
    }
  }

  RankContext context_;
  Saver saver_{context_};
  LeaderTasks leader_tasks_{context_};
  std::string restored_from_;
  std::vector<std::string> resumed_states_;
  // The attempt must be discarded, or its commit delivered, before anything else is sent.
  bool unsettled_ = false;
  absl::Status ended_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<CoordinatedJob>> CoordinatedJob::Open(JobOptions options) {
  auto job = std::make_unique<JobImpl>(std::move(options));
  if (const absl::Status status = job->Join(); !status.ok()) {
    job->Abort(MessageOf(status));
    return status;
  }
  return job;
}

}  // namespace client

Transfer Job::PullAverage(std::span<const Buffer> /*weights*/, bool /*guard*/) {
  return client::TransferEngine::Failed(
      absl::UnimplementedError("this subclass of Job has no PullAverage"));
}

absl::StatusOr<std::unique_ptr<Job>> Job::Open(JobOptions options) {
  return client::CoordinatedJob::Open(std::move(options));
}

}  // namespace farstep
