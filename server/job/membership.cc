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

absl::StatusOr<bool> Membership::Answer(const Call& call) {
  FARSTEP_RETURN_IF_ERROR(ended_);
  if (const auto* hold = RequestOf<v1::HoldRequest>(call)) {
    FARSTEP_RETURN_IF_ERROR(CheckCaller(hold->stamp(), hold->rank()));
    return barrier_.HasLeft(hold->rank());
  }
  if (const auto* meet = RequestOf<v1::MeetRequest>(call)) {
    auto& reply = static_cast<v1::MeetReply&>(call.reply);
    FARSTEP_RETURN_IF_ERROR(CheckEpochIs(epoch_, meet->stamp()));
    FARSTEP_ASSIGN_OR_RETURN(const bool over, barrier_.Collect(*meet, reply));
    if (over && view_.number() > meet->known_view()) *reply.mutable_view() = view_;
    return over;
  }
  const auto& watch = static_cast<const v1::WatchRequest&>(call.request);
  auto& reply = static_cast<v1::WatchReply&>(call.reply);
  reply.set_note(topics_.Read(watch.topic()));
  if (reply.note() != watch.seen()) return true;
  FARSTEP_RETURN_IF_ERROR(CheckEpochIfAny(watch.stamp()));
  FARSTEP_RETURN_IF_ERROR(barrier_.CheckPresent(0));
  return false;
}

absl::Status Membership::TimedOut(const Call& call) const {
  const auto* meet = RequestOf<v1::MeetRequest>(call);
  if (meet == nullptr) {
    return WaitTimeout(RequestOf<v1::HoldRequest>(call) ? "the rank to leave" : "word from rank 0");
  }
  std::vector<uint32_t> missing = barrier_.Missing(*meet);
  const absl::Status status = WaitTimeout(NameRanks(missing));
  v1::ErrorDetail detail = DetailOf(status);
  missing.resize(std::min<size_t>(missing.size(), kMaxRanksInDetail));
  detail.mutable_ranks()->Add(missing.begin(), missing.end());
  detail.set_undecided(barrier_.AwaitsDecision(*meet));
  return WithDetail(status, detail);
}

bool Membership::Answered(Waiter& waiter) {
  const absl::StatusOr<bool> over = Answer(*waiter.call);
  waiter.status = over.status();
  return over.value_or(true);
}

void Membership::Finish(absl::FunctionRef<bool(Waiter&)> over) {
  std::list<Waiter> finished;
  {
    const MutexLock lock(mutex_);
    for (auto next = waiters_.begin(); next != waiters_.end();) {
      const auto waiter = next++;
      if (!over(*waiter)) continue;
      if (RequestOf<v1::HoldRequest>(*waiter->call)) {
        --holders_;
        last_held_ = Clock::now();
      }
      finished.splice(finished.end(), waiters_, waiter);
    }
  }
  for (const Waiter& waiter : finished) waiter.done(waiter.status);
}

void Membership::AnswerAll() {
  Finish([this](Waiter& waiter) ABSL_NO_THREAD_SAFETY_ANALYSIS { return Answered(waiter); });
}

void Membership::Begin(const Call& call, Endpoint::Done done) {
  Waiter waiter{&call, std::move(done)};
  absl::StatusOr<bool> others_may_go = false;
  {
    const MutexLock lock(mutex_);
    if (const auto* meet = RequestOf<v1::MeetRequest>(call)) {
      const absl::Status caller = CheckCaller(meet->stamp(), meet->rank());
      others_may_go = caller.ok() ? barrier_.Arrive(*meet) : caller;
    }
    waiter.status = others_may_go.status();
    if (waiter.status.ok() && !Answered(waiter)) {
      if (RequestOf<v1::HoldRequest>(call)) ++holders_;
      waiters_.push_back(std::exchange(waiter, {}));
    }
  }
  if (others_may_go.value_or(false)) AnswerAll();
  if (waiter.done) waiter.done(waiter.status);
}

Clock::time_point Membership::Sweep() {
  const Clock::time_point now = Clock::now();
  Clock::time_point next = Clock::time_point::max();
  Finish([&](Waiter& waiter) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const Call& call = *waiter.call;
    waiter.status = ended_;
    if (!ended_.ok()) return true;
    if (now >= call.deadline) {
      // A change may have come whose answers are still to be given.
      if (!Answered(waiter)) waiter.status = TimedOut(call);
      return true;
    }
    next = std::min(next, call.deadline);
    if (call.cancelled()) waiter.status = absl::CancelledError("the call was cancelled");
    return !waiter.status.ok();
  });
  return next;
}

absl::Status Membership::Leave(const v1::LeaveRequest& request) {
  if (std::ssize(request.reason()) > kMaxReasonBytes) {
    return Invalid("a reason may have at most {} bytes", kMaxReasonBytes);
  }
  {
    const MutexLock lock(mutex_);
    FARSTEP_RETURN_IF_ERROR(CheckCaller(request.stamp(), request.rank()));
    barrier_.Leave(request.rank(), request.reason());
  }
  AnswerAll();
  return absl::OkStatus();
}

absl::Status Membership::Post(const v1::PostRequest& request) {
  {
    const MutexLock lock(mutex_);
    FARSTEP_RETURN_IF_ERROR(ended_);
    FARSTEP_RETURN_IF_ERROR(CheckEpochIfAny(request.stamp()));
    FARSTEP_RETURN_IF_ERROR(topics_.Post(request.topic(), request.note()));
  }
  AnswerAll();
  return absl::OkStatus();
}

std::string Membership::Read(const std::string& topic) const {
  const MutexLock lock(mutex_);
  return topics_.Read(topic);
}

std::vector<std::string> Membership::States() const {
  const MutexLock lock(mutex_);
  return barrier_.States();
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
  {
    const MutexLock lock(mutex_);
    epoch_ = epoch;
    ranks_ = ranks;
    barrier_ = Barrier(ranks);
  }
  AnswerAll();
}

void Membership::NoteView(const v1::View& view) {
  const MutexLock lock(mutex_);
  view_ = view;
}

void Membership::Close(absl::Status reason) {
  const MutexLock lock(mutex_);
  ended_ = std::move(reason);
}

void Membership::End(absl::Status reason) {
  Close(std::move(reason));
  AnswerAll();
}

}  // namespace farstep::server
