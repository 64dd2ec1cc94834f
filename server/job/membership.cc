#include "server/job/membership.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "common/protocol/error_detail.h"
#include "common/protocol/limits.h"
#include "server/job/await.h"
#include "server/job/step_machine.h"

namespace farstep::server {
namespace {

// A new job's trainers get this long, beyond the usual grace, to begin holding it.
constexpr std::chrono::seconds kTimeToHold{10};

}  // namespace

Membership::Membership(v1::Epoch epoch, int ranks)
    : epoch_(std::move(epoch)),
      ranks_(ranks),
      barrier_(ranks),
      last_held_(Clock::now() + kTimeToHold) {}

absl::Status Membership::CheckCaller(const v1::Stamp& stamp, uint32_t rank) const {
  FARSTEP_RETURN_IF_ERROR(CheckEpochIs(epoch_, stamp));
  return CheckRankAmong(ranks_, rank);
}

absl::Status Membership::CheckEpochIfAny(const v1::Stamp& stamp) const {
  return stamp.has_epoch() ? CheckEpochIs(epoch_, stamp) : absl::OkStatus();
}

absl::Status Membership::Hold(const v1::HoldRequest& request, v1::HoldReply&, const Call& call) {
  const MutexLock lock(mutex_);
  ++holders_;
  absl::Status status = AwaitReady(
      mutex_, changed_, ended_, call,
      [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
        FARSTEP_RETURN_IF_ERROR(CheckCaller(request.stamp(), request.rank()));
        return barrier_.HasLeft(request.rank());
      },
      [] { return "the rank to leave"; });
  --holders_;
  last_held_ = Clock::now();
  return status;
}

absl::Status Membership::Meet(const v1::MeetRequest& request, v1::MeetReply& reply,
                              const Call& call) {
  const MutexLock lock(mutex_);
  FARSTEP_RETURN_IF_ERROR(CheckCaller(request.stamp(), request.rank()));
  FARSTEP_RETURN_IF_ERROR(barrier_.Arrive(request));
  bool first = true;
  std::vector<uint32_t> missing;
  absl::Status status = AwaitReady(
      mutex_, changed_, ended_, call,
      [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
        FARSTEP_RETURN_IF_ERROR(CheckEpochIs(epoch_, request.stamp()));
        FARSTEP_ASSIGN_OR_RETURN(const bool complete, barrier_.Collect(request, reply));
        // Only the last to come wakes the others.
        if (std::exchange(first, false) && complete) changed_.NotifyAll();
        return complete;
      },
      [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
        return NameRanks(missing = barrier_.Missing(request));
      });
  if (missing.empty()) return status;
  v1::ErrorDetail detail = DetailOf(status);
  missing.resize(std::min<size_t>(missing.size(), kMaxRanksInDetail));
  detail.mutable_ranks()->Add(missing.begin(), missing.end());
  return WithDetail(std::move(status), detail);
}

absl::Status Membership::Watch(const v1::WatchRequest& request, v1::WatchReply& reply,
                               const Call& call) {
  const MutexLock lock(mutex_);
  return AwaitReady(
      mutex_, changed_, ended_, call,
      [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
        reply.set_note(topics_.Read(request.topic()));
        if (reply.note() != request.seen()) return true;
        FARSTEP_RETURN_IF_ERROR(CheckEpochIfAny(request.stamp()));
        FARSTEP_RETURN_IF_ERROR(barrier_.CheckPresent(0));
        return false;
      },
      [] { return "word from rank 0"; });
}

absl::Status Membership::Leave(const v1::LeaveRequest& request) {
  if (std::ssize(request.reason()) > kMaxReasonBytes) {
    return Invalid("a reason may have at most {} bytes", kMaxReasonBytes);
  }
  const MutexLock lock(mutex_);
  FARSTEP_RETURN_IF_ERROR(CheckCaller(request.stamp(), request.rank()));
  barrier_.Leave(request.rank(), request.reason());
  changed_.NotifyAll();
  return absl::OkStatus();
}

absl::Status Membership::Post(const v1::PostRequest& request) {
  const MutexLock lock(mutex_);
  FARSTEP_RETURN_IF_ERROR(ended_);
  FARSTEP_RETURN_IF_ERROR(CheckEpochIfAny(request.stamp()));
  changed_.NotifyAll();
  return topics_.Post(request.topic(), request.note());
}

std::string Membership::Read(const std::string& topic) const {
  const MutexLock lock(mutex_);
  return topics_.Read(topic);
}

int Membership::holders() const {
  const MutexLock lock(mutex_);
  return holders_;
}

bool Membership::EveryoneLeft() const {
  const MutexLock lock(mutex_);
  return barrier_.EveryoneLeft();
}

bool Membership::UnheldFor(Clock::duration grace) const {
  const MutexLock lock(mutex_);
  return holders_ == 0 && Clock::now() - last_held_ >= grace;
}

void Membership::Fence(const v1::Epoch& epoch, int ranks) {
  const MutexLock lock(mutex_);
  epoch_ = epoch;
  ranks_ = ranks;
  barrier_ = Barrier(ranks);
  changed_.NotifyAll();
}

void Membership::Close(absl::Status reason) {
  const MutexLock lock(mutex_);
  ended_ = std::move(reason);
}

void Membership::End(absl::Status reason) {
  Close(std::move(reason));
  changed_.NotifyAll();
}

}  // namespace farstep::server
