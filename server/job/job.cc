// A job's life: its takeover, its tensors and its end. Its other calls are in job_*.cc.

#include "server/job/job.h"

#include <algorithm>
#include <set>
#include <utility>

#include "common/base/bytes.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/protocol/error_detail.h"
#include "common/protocol/limits.h"

namespace farstep::server {

namespace {

// More threads than this add no memory bandwidth.
constexpr int kMostCopiers = 16;

}  // namespace

Job::Job(v1::CreateRequest request, std::weak_ptr<Job> predecessor, Storage storage,
         Workers& workers, const DataDir& data_dir, const absl::StatusOr<Connector>& connect,
         Lost lost)
    : create_request_(std::move(request)),
      predecessor_(std::move(predecessor)),
      storage_(storage),
      workers_(workers),
      data_dir_(data_dir),
      lost_(std::move(lost)),
      arriving_(create_request_.has_move()),
      membership_(create_request_.stamp().epoch(), static_cast<int>(create_request_.ranks())),
      core_(create_request_.stamp().epoch(), static_cast<int>(create_request_.ranks()),
            static_cast<int>(create_request_.server())),
      updates_(core_, workers,
               {.keep_alive = [this] { return shared_from_this(); },
                .page_failed = [this](const absl::Status& cause) { Lose(cause).IgnoreError(); }}),
      snapshots_(core_, updates_),
      peers_(connect),
      forwarder_(peers_, create_request_.stamp().job(), core_.server),
      publisher_(std::min(workers.threads(), kMostCopiers), create_request_.has_join(),
                 {.pull =
                      [this](const v1::PullRequest& request, const Call& call) {
                        return Read(request, static_cast<v1::PullReply&>(call.reply), call,
                                    /*trainers=*/false);
                      },
                  .copied =
                      [this] {
                        const MutexLock lock(core_.mutex);
                        core_.changed.NotifyAll();
                      }}) {
  create_request_.clear_join();
}

absl::Status Job::Attach(const v1::AttachRequest& request, v1::AttachReply& reply,
                         const Call& call) {
  if (request.ranks() < 1 || request.ranks() > kMaxRanks) {
    return Invalid("a job must have 1 to {} ranks, not {}", kMaxRanks, request.ranks());
  }
  const auto ranks = static_cast<int>(request.ranks());
  const MutexLock lock(core_.mutex);
  FARSTEP_RETURN_IF_ERROR(core_.ended);
  for (const auto& tensor : core_.tensors) {
    const StateLayout& layout = LayoutOf(tensor->spec);
    if (request.knows_layouts() || layout.IsDefault() || !layout.trained()) continue;
    return OutOfOrder("tensor {} is {}, which this client is too old to train; upgrade it",
                      Quoted(tensor->spec.name()), TypeOf(tensor->spec));
  }
  if (!core_.live.empty()) {
    if (!request.knows_replicas()) {
      return OutOfOrder("the job has replicas, which this client is too old for; upgrade it");
    }
    *reply.mutable_view() = view();
  }
  FARSTEP_ASSIGN_OR_RETURN(const Delivery delivery,
                           core_.machine.Fence(request.stamp().epoch(), ranks));
  if (delivery == Delivery::kNew) {
    LogInfo("job {}: epoch {} attached", Quoted(create_request_.name()),
            core_.machine.epoch().number());
    membership_.Fence(core_.machine.epoch(), ranks);
    transport_names_.clear();
    obstacle_.clear();
    ++core_.stats.takeovers;
    for (PhaseTimer* timer : {&core_.stats.push, &core_.stats.decide, &core_.stats.pull})
      timer->Reset();
    snapshots_.Reset();
    core_.changed.NotifyAll();
  }
  FARSTEP_RETURN_IF_ERROR(core_.Await(
      call,
      [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
        FARSTEP_RETURN_IF_ERROR(core_.machine.CheckEpoch(request.stamp()));
        return core_.writes_under_way == 0;
      },
      [] { return "the last edits to be stored"; }));
  core_.uncommitted.Abandon();
  reply.set_uncommitted_writes(core_.uncommitted.any());
  reply.set_attempt(core_.machine.attempt());
  reply.set_sealed(core_.machine.sealed());
  reply.set_version(core_.machine.version());
  if (core_.machine.version() > 0) *reply.mutable_record() = *core_.machine.record();
  reply.set_record_attempt(core_.machine.record_attempt());
  for (const auto& tensor : core_.tensors) *reply.add_tensors() = tensor->spec;
  reply.set_server(create_request_.server());
  return absl::OkStatus();
}

absl::Status Job::Leave(const v1::LeaveRequest& request, v1::LeaveReply&, const Call&) {
  const MutexLock lock(core_.mutex);
  FARSTEP_RETURN_IF_ERROR(membership_.Leave(request));
  if (request.finished()) core_.uncommitted.Finish(request.rank(), core_.machine.ranks());
  return absl::OkStatus();
}

absl::Status Job::Post(const v1::PostRequest& request, v1::PostReply&, const Call&) {
  const MutexLock lock(core_.mutex);
  FARSTEP_RETURN_IF_ERROR(membership_.Post(request));
  snapshots_.CountSave(request);
  return absl::OkStatus();
}

absl::Status Job::Register(const v1::RegisterRequest& request, v1::RegisterReply&, const Call&) {
  const MutexLock admitting(admission_);
  Tensors tensors;
  int servers = create_request_.servers_size();
  {
    const MutexLock lock(core_.mutex);
    servers = std::max(servers, static_cast<int>(core_.live.size()));
    FARSTEP_RETURN_IF_ERROR(core_.ended);
    FARSTEP_ASSIGN_OR_RETURN(const Delivery delivery, core_.machine.CheckRegistration(request));
    if (delivery == Delivery::kRepeat) return absl::OkStatus();
    if (request.first() > core_.tensors.size()) {
      return OutOfOrder("tensor {} cannot follow {} tensors", request.first(),
                        core_.tensors.size());
    }
    tensors.assign(core_.tensors.begin(), core_.tensors.begin() + request.first());
  }
  const absl::StatusOr<Tensors> added = AdmitTensors(
      request, tensors, Borrow(), create_request_.server(), servers, storage_, workers_);
  if (!added.ok()) {
    LogWarning("job {}: refused: {}", Quoted(create_request_.name()), MessageOf(added.status()));
    return added.status();
  }
  tensors.insert(tensors.end(), added->begin(), added->end());

  const MutexLock lock(core_.mutex);
  // The job may have ended, been fenced or been sealed meanwhile.
  FARSTEP_RETURN_IF_ERROR(core_.ended);
  FARSTEP_RETURN_IF_ERROR(core_.machine.CheckRegistration(request).status());
  core_.machine.AddRegistration(request);
  core_.tensors.swap(tensors);
  if (!added->empty()) publisher_.Outdate();
  const Footprint bytes = FootprintOf(core_.tensors);
  LogInfo("job {}: {} tensors, {}{}", Quoted(create_request_.name()), core_.tensors.size(),
          FormatBytes(bytes.memory),
          bytes.disk > 0 ? ", and " + FormatBytes(bytes.disk) + " on disk" : "");
  return absl::OkStatus();
}

v1::JobSummary Job::Summary() const {
  const MutexLock lock(core_.mutex);
  v1::JobSummary summary;
  summary.set_id(create_request_.stamp().job());
  summary.set_name(create_request_.name());
  summary.set_keep(create_request_.keep());
  *summary.mutable_epoch() = core_.machine.epoch();
  summary.set_step(core_.machine.record()->progress().step());
  summary.set_tensors(std::ssize(core_.tensors));
  int64_t parameters = 0;
  std::set<const StateLayout*> layouts;
  for (const auto& tensor : core_.tensors) {
    if (!LayoutOf(tensor->spec).trained()) continue;
    layouts.insert(&LayoutOf(tensor->spec.rule(), tensor->spec.moments(), tensor->spec.average()));
    if (tensor->spec.early_weights()) summary.set_early_weights(true);
    for (const auto& chunk : tensor->chunks) {
      if (core_.Serves(*tensor, *chunk)) parameters += chunk->data.size();
    }
  }
  summary.set_parameters(parameters);
  for (const StateLayout* layout : layouts) summary.add_layouts(layout->Name());
  const Footprint bytes = FootprintOf(core_.tensors);
  summary.set_memory(bytes.memory);
  summary.set_spilled(bytes.disk);
  summary.set_ranks(core_.machine.ranks());
  summary.set_holders(membership_.holders());
  *summary.mutable_servers() = create_request_.servers();
  if (create_request_.has_move()) *summary.mutable_move() = create_request_.move();
  summary.set_server(create_request_.server());
  summary.set_arriving(arriving_);
  publisher_.Summarize(summary);
  SummarizeReplicas(summary);
  std::set<std::string> transport_names;
  for (const auto& [rank, transport_name] : transport_names_)
    transport_names.insert(transport_name);
  summary.mutable_carriers()->Add(transport_names.begin(), transport_names.end());
  return summary;
}

JobStats Job::stats() const {
  const MutexLock lock(core_.mutex);
  return core_.stats;
}

bool Job::Abandoned(Clock::duration grace) const {
  const MutexLock lock(core_.mutex);
  // A successor that has its commit may have been chosen, on a server that this one cannot ask.
  const bool kept = create_request_.keep() && (!arriving_ || core_.machine.version() > 0);
  return !kept && membership_.UnheldFor(grace);
}

absl::Status Job::ForbidTakeover(const v1::Stamp& stamp) {
  const MutexLock lock(core_.mutex);
  if (stamp.has_epoch()) {
    // A newer epoch may remove a job that it finds incomplete, without attaching.
    if (absl::Status status = core_.machine.CheckEpoch(stamp); absl::IsAborted(status))
      return status;
  }
  core_.ended = absl::NotFoundError("the job is gone: it was removed");
  membership_.Close(core_.ended);
  return absl::OkStatus();
}

absl::Status Job::Lose(const absl::Status& cause) {
  absl::Status reason =
      WithReason(Error(absl::StatusCode::kNotFound,
                       "job {} is lost: {}; check that disk, then resume the job from a checkpoint",
                       Quoted(create_request_.name()), MessageOf(cause)),
                 v1::REASON_STATE_LOST);
  lost_(reason);
  End(reason);
  return reason;
}

void Job::End(absl::Status reason) {
  Tensors freed;  // After the lock, since unmapping takes long.
  std::vector<std::shared_ptr<const Tensors>> published;
  StagedChunks staged;
  const MutexLock lock(core_.mutex);
  core_.ended = std::move(reason);
  updates_.Cancel();
  freed.swap(core_.tensors);
  std::swap(staged, staged_);
  forwarder_.End(core_.ended);
  core_.changed.NotifyAll();
  membership_.End(core_.ended);
  published = publisher_.End(core_.ended);
}

}  // namespace farstep::server
