// A job's life: its ranks, its tensors and its end. Steps, updates, checkpoints and moves have a
// file each.

#include "server/job/job.h"

#include <algorithm>
#include <set>
#include <utility>

#include "common/base/bytes.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/protocol/limits.h"

namespace farstep::server {
namespace {

// A new job's trainers get this long, beyond the usual grace, to begin holding it.
constexpr std::chrono::seconds kTimeToHold{10};

}  // namespace

Job::Job(v1::CreateRequest request, std::weak_ptr<Job> predecessor, Storage storage,
         Workers& workers, const DataDir& data_dir, Lost lost)
    : create_request_(std::move(request)),
      predecessor_(std::move(predecessor)),
      storage_(storage),
      workers_(workers),
      data_dir_(data_dir),
      lost_(std::move(lost)),
      arriving_(create_request_.has_move()),
      machine_(create_request_.stamp().epoch(), static_cast<int>(create_request_.ranks())),
      barrier_(static_cast<int>(create_request_.ranks())),
      last_held_(Clock::now() + kTimeToHold) {}

absl::Status Job::Await(CondVar& condition, const Call& call,
                        const std::function<absl::StatusOr<bool>()>& ready,
                        const std::function<std::string()>& awaited) {
  for (Clock::time_point poll = Clock::now() + kPollInterval;;) {
    FARSTEP_RETURN_IF_ERROR(ended_);
    FARSTEP_ASSIGN_OR_RETURN(const bool done, ready());
    if (done) return absl::OkStatus();
    const Clock::time_point now = Clock::now();
    if (now >= call.deadline) {
      return Error(absl::StatusCode::kDeadlineExceeded, "timed out waiting for {}", awaited());
    }
    if (now >= poll) {
      if (call.cancelled()) return absl::CancelledError("the call was cancelled");
      poll = now + kPollInterval;
    }
    condition.WaitUntil(mutex_, std::min(poll, call.deadline));
  }
}

absl::Status Job::Attach(const v1::AttachRequest& request, v1::AttachReply& reply,
                         const Call& call) {
  if (request.ranks() < 1 || request.ranks() > kMaxRanks) {
    return Invalid("a job must have 1 to {} ranks, not {}", kMaxRanks, request.ranks());
  }
  const auto ranks = static_cast<int>(request.ranks());
  const MutexLock lock(mutex_);
  FARSTEP_RETURN_IF_ERROR(ended_);
  FARSTEP_ASSIGN_OR_RETURN(const Delivery delivery, machine_.Fence(request.stamp().epoch(), ranks));
  if (delivery == Delivery::kNew) {
    LogInfo("job {}: epoch {} attached", Quoted(create_request_.name()), machine_.epoch().number());
    barrier_ = Barrier(ranks);
    transport_names_.clear();
    ++stats_.takeovers;
    for (PhaseTimer* timer : {&stats_.push, &stats_.decide, &stats_.pull}) timer->Reset();
    EndSnapshot();
    snapshot_ = {};
    chunks_changed_.NotifyAll();
    ranks_changed_.NotifyAll();
  }
  FARSTEP_RETURN_IF_ERROR(Await(
      chunks_changed_, call,
      [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
        FARSTEP_RETURN_IF_ERROR(machine_.CheckEpoch(request.stamp()));
        return writes_under_way_ == 0;
      },
      [] { return "the last edits to be stored"; }));
  uncommitted_.Abandon();
  reply.set_uncommitted_writes(uncommitted_.any());
  reply.set_attempt(machine_.attempt());
  reply.set_sealed(machine_.sealed());
  reply.set_version(machine_.version());
  if (machine_.version() > 0) *reply.mutable_record() = *machine_.record();
  reply.set_record_attempt(machine_.record_attempt());
  for (const auto& tensor : tensors_) *reply.add_tensors() = tensor->spec;
  reply.set_server(create_request_.server());
  return absl::OkStatus();
}

absl::Status Job::Hold(const v1::HoldRequest& request, v1::HoldReply&, const Call& call) {
  const MutexLock lock(mutex_);
  ++holders_;
  absl::Status status = Await(
      ranks_changed_, call,
      [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
        FARSTEP_RETURN_IF_ERROR(machine_.CheckEpoch(request.stamp()));
        FARSTEP_RETURN_IF_ERROR(machine_.CheckRank(request.rank()));
        return barrier_.HasLeft(request.rank());
      },
      [] { return "the rank to leave"; });
  --holders_;
  last_held_ = Clock::now();
  return status;
}

absl::Status Job::Leave(const v1::LeaveRequest& request, v1::LeaveReply&, const Call&) {
  if (std::ssize(request.reason()) > kMaxReasonBytes) {
    return Invalid("a reason may have at most {} bytes", kMaxReasonBytes);
  }
  const MutexLock lock(mutex_);
  FARSTEP_RETURN_IF_ERROR(machine_.CheckEpoch(request.stamp()));
  FARSTEP_RETURN_IF_ERROR(machine_.CheckRank(request.rank()));
  barrier_.Leave(request.rank(), request.reason());
  if (request.finished()) uncommitted_.Finish(request.rank(), machine_.ranks());
  ranks_changed_.NotifyAll();
  return absl::OkStatus();
}

absl::Status Job::Meet(const v1::MeetRequest& request, v1::MeetReply& reply, const Call& call) {
  const MutexLock lock(mutex_);
  FARSTEP_RETURN_IF_ERROR(machine_.CheckEpoch(request.stamp()));
  FARSTEP_RETURN_IF_ERROR(machine_.CheckRank(request.rank()));
  FARSTEP_RETURN_IF_ERROR(barrier_.Arrive(request));
  bool first = true;
  return Await(
      ranks_changed_, call,
      [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
        FARSTEP_RETURN_IF_ERROR(machine_.CheckEpoch(request.stamp()));
        FARSTEP_ASSIGN_OR_RETURN(const bool complete, barrier_.Collect(request, reply));
        // Only the last to come wakes the others.
        if (std::exchange(first, false) && complete) ranks_changed_.NotifyAll();
        return complete;
      },
      [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return barrier_.Missing(); });
}

absl::Status Job::Post(const v1::PostRequest& request, v1::PostReply&, const Call&) {
  const MutexLock lock(mutex_);
  FARSTEP_RETURN_IF_ERROR(ended_);
  if (request.stamp().has_epoch()) FARSTEP_RETURN_IF_ERROR(machine_.CheckEpoch(request.stamp()));
  CountSave(request);
  ranks_changed_.NotifyAll();
  return topics_.Post(request.topic(), request.note());
}

absl::Status Job::Watch(const v1::WatchRequest& request, v1::WatchReply& reply, const Call& call) {
  const MutexLock lock(mutex_);
  return Await(
      ranks_changed_, call,
      [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
        reply.set_note(topics_.Read(request.topic()));
        if (reply.note() != request.seen()) return true;
        if (request.stamp().has_epoch()) {
          FARSTEP_RETURN_IF_ERROR(machine_.CheckEpoch(request.stamp()));
        }
        FARSTEP_RETURN_IF_ERROR(barrier_.CheckPresent(0));
        return false;
      },
      [] { return "word from rank 0"; });
}

absl::Status Job::Register(const v1::RegisterRequest& request, v1::RegisterReply&, const Call&) {
  const MutexLock admitting(admission_);
  Tensors tensors;
  {
    const MutexLock lock(mutex_);
    FARSTEP_RETURN_IF_ERROR(ended_);
    FARSTEP_ASSIGN_OR_RETURN(const Delivery delivery, machine_.CheckRegistration(request));
    if (delivery == Delivery::kRepeat) return absl::OkStatus();
    if (request.first() > tensors_.size()) {
      return OutOfOrder("tensor {} cannot follow {} tensors", request.first(), tensors_.size());
    }
    tensors.assign(tensors_.begin(), tensors_.begin() + request.first());
  }
  const absl::StatusOr<Tensors> added =
      AdmitTensors(request, tensors, Borrow(), create_request_.server(),
                   create_request_.servers_size(), storage_, workers_);
  if (!added.ok()) {
    LogWarning("job {}: refused: {}", Quoted(create_request_.name()), MessageOf(added.status()));
    return added.status();
  }
  tensors.insert(tensors.end(), added->begin(), added->end());

  const MutexLock lock(mutex_);
  // The job may have ended, been fenced or been sealed meanwhile.
  FARSTEP_RETURN_IF_ERROR(ended_);
  FARSTEP_RETURN_IF_ERROR(machine_.CheckRegistration(request).status());
  machine_.AddRegistration(request);
  tensors_.swap(tensors);
  const Footprint bytes = FootprintOf(tensors_);
  LogInfo("job {}: {} tensors, {}{}", Quoted(create_request_.name()), tensors_.size(),
          FormatBytes(bytes.memory),
          bytes.disk > 0 ? ", and " + FormatBytes(bytes.disk) + " on disk" : "");
  return absl::OkStatus();
}

v1::JobSummary Job::Summary() const {
  const MutexLock lock(mutex_);
  v1::JobSummary summary;
  summary.set_id(create_request_.stamp().job());
  summary.set_name(create_request_.name());
  summary.set_keep(create_request_.keep());
  *summary.mutable_epoch() = machine_.epoch();
  summary.set_step(machine_.record()->progress().step());
  summary.set_tensors(std::ssize(tensors_));
  int64_t parameters = 0;
  for (const auto& tensor : tensors_) {
    for (const StoredChunk& chunk : tensor->chunks) parameters += chunk.data.size();
  }
  summary.set_parameters(parameters);
  const Footprint bytes = FootprintOf(tensors_);
  summary.set_memory(bytes.memory);
  summary.set_spilled(bytes.disk);
  summary.set_ranks(machine_.ranks());
  summary.set_holders(holders_);
  *summary.mutable_servers() = create_request_.servers();
  if (create_request_.has_move()) *summary.mutable_move() = create_request_.move();
  summary.set_server(create_request_.server());
  summary.set_arriving(arriving_);
  std::set<std::string> transport_names;
  for (const auto& [rank, transport_name] : transport_names_)
    transport_names.insert(transport_name);
  summary.mutable_carriers()->Add(transport_names.begin(), transport_names.end());
  return summary;
}

JobStats Job::stats() const {
  const MutexLock lock(mutex_);
  return stats_;
}

bool Job::EveryoneLeft() const {
  const MutexLock lock(mutex_);
  return barrier_.EveryoneLeft();
}

bool Job::Abandoned(Clock::duration grace) const {
  const MutexLock lock(mutex_);
  // A successor that has its commit may have been chosen, on a server that this one cannot ask.
  const bool kept = create_request_.keep() && (!arriving_ || machine_.version() > 0);
  return !kept && holders_ == 0 && Clock::now() - last_held_ >= grace;
}

absl::Status Job::ForbidTakeover(const v1::Stamp& stamp) {
  const MutexLock lock(mutex_);
  if (stamp.has_epoch()) {
    // A newer epoch may remove a job that it finds incomplete, without attaching.
    if (absl::Status status = machine_.CheckEpoch(stamp); absl::IsAborted(status)) return status;
  }
  ended_ = absl::NotFoundError("the job is gone: it was removed");
  return absl::OkStatus();
}

absl::Status Job::Lose(const absl::Status& cause) {
  absl::Status reason =
      Error(absl::StatusCode::kNotFound,
            "job {} is lost: {}; check that disk, then resume the job from a checkpoint",
            Quoted(create_request_.name()), MessageOf(cause));
  lost_(reason);
  End(reason);
  return reason;
}

void Job::End(absl::Status reason) {
  Tensors freed;  // After the lock, since unmapping takes long.
  const MutexLock lock(mutex_);
  ended_ = std::move(reason);
  over_ = true;
  freed.swap(tensors_);
  chunks_changed_.NotifyAll();
  ranks_changed_.NotifyAll();
}

}  // namespace farstep::server
