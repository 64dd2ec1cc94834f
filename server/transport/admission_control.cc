#include "server/transport/admission_control.h"

#include <utility>

#include "common/base/bytes.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/protocol/error_detail.h"

namespace farstep::server {
namespace {

constexpr std::chrono::seconds kLogEvery{60};

bool WithinTwoThirds(int64_t own, int64_t total, int64_t limit) {
  return 3 * (own + 1) <= 2 * (limit - (total - own));
}

}  // namespace

bool AdmissionControl::HasCall(const Load& own) const {
  return WithinTwoThirds(own.calls, total_.calls, limits_.calls);
}

bool AdmissionControl::HasRoom(const Load& own) const {
  return WithinTwoThirds(own.waiting, total_.waiting, limits_.waiting_calls);
}

bool AdmissionControl::HasFrame(const Load& own) const {
  const int64_t left_by_others = limits_.bytes - (total_.bytes - own.bytes);
  const int64_t share = own.bytes < kMaxPayloadBytes ? left_by_others : left_by_others / 4;
  return own.bytes + kMaxPayloadBytes <= share;
}

void AdmissionControl::Set(Permit& permit, const Load& load) {
  for (Load* sum : {&total_, &permit.caller_->second.load}) {
    sum->calls += load.calls - permit.load_.calls;
    sum->waiting += load.waiting - permit.load_.waiting;
    sum->bytes += load.bytes - permit.load_.bytes;
  }
  permit.load_ = load;
}

AdmissionControl::Totals AdmissionControl::totals() const {
  const MutexLock lock(mutex_);
  return {total_.bytes, refusals_};
}

absl::Status AdmissionControl::Refuse(const Permit& permit, const std::string& why) {
  ++refusals_;
  if (const Clock::time_point now = Clock::now(); now >= next_log_) {
    next_log_ = now + kLogEvery;
    LogInfo("busy: told {} at {} that {}", Quoted(permit.caller_->first), permit.connection_->first,
            why);
  }
  return Busy(why + "; try again");
}

absl::StatusOr<bool> AdmissionControl::Enter(Permit& permit, const std::string& connection,
                                             const std::string& caller,
                                             std::function<void()> invite, int64_t expected) {
  const MutexLock lock(mutex_);
  if (permit.withdrawn_) return absl::CancelledError("the call was cancelled");
  permit.entered_ = true;
  permit.caller_ = callers_.try_emplace(caller).first;
  permit.connection_ = connections_.try_emplace(connection).first;
  Caller& own = permit.caller_->second;
  ++own.permits;
  if (++permit.connection_->second > limits_.calls_per_connection) {
    return Refuse(permit, fmt::format("this connection has its limit of {} calls",
                                      limits_.calls_per_connection));
  }
  if (!HasCall(own.load)) {
    return Refuse(permit, fmt::format("this caller has {} calls, which is its share of {}",
                                      own.load.calls, limits_.calls));
  }
  // A queue means that there is no room, so this passes nobody.
  if (HasFrame(own.load)) {
    Set(permit, {.calls = 1, .bytes = expected});
    return true;
  }
  if (!invite) {
    return Refuse(permit, fmt::format("this caller has {} in flight, which is its share of {}",
                                      FormatBytes(own.load.bytes), FormatBytes(limits_.bytes)));
  }
  if (!HasRoom(own.load)) {
    return Refuse(permit, fmt::format("this caller has {} calls waiting, which is its share of {}",
                                      own.load.waiting, limits_.waiting_calls));
  }
  Set(permit, {.waiting = 1});
  permit.invite_ = std::move(invite);
  if (own.queue.empty()) turns_.push_back(&own);
  permit.seat_ = own.queue.insert(own.queue.end(), &permit);
  return false;
}

AdmissionControl::Invitations AdmissionControl::AdmitWaiting() {
  Invitations invitations;
  // An admission makes room for nobody, so whoever was passed over needs no second look.
  for (auto turn = turns_.begin(); turn != turns_.end();) {
    Caller& caller = **turn;
    if (!HasCall(caller.load) || !HasFrame(caller.load)) {
      ++turn;
      continue;
    }
    Permit& permit = *caller.queue.front();
    caller.queue.pop_front();
    Set(permit, {.calls = 1, .bytes = kMaxPayloadBytes});
    invitations.push_back(std::move(permit.invite_));
    if (!caller.queue.empty()) turns_.push_back(&caller);
    turn = turns_.erase(turn);
  }
  return invitations;
}

void AdmissionControl::Charge(Permit& permit, int64_t bytes) {
  Invitations invitations;
  {
    const MutexLock lock(mutex_);
    Set(permit, {.calls = 1, .bytes = bytes});
    invitations = AdmitWaiting();
  }
  for (const auto& invite : invitations) invite();
}

bool AdmissionControl::Withdraw(Permit& permit) {
  const MutexLock lock(mutex_);
  permit.withdrawn_ = true;
  if (permit.load_.waiting == 0) return false;
  Set(permit, {});
  Caller& caller = permit.caller_->second;
  caller.queue.erase(permit.seat_);
  if (caller.queue.empty()) turns_.remove(&caller);
  return true;
}

void AdmissionControl::Leave(Permit& permit) {
  Invitations invitations;
  {
    const MutexLock lock(mutex_);
    if (!std::exchange(permit.entered_, false)) return;
    Set(permit, {});
    if (--permit.caller_->second.permits == 0) callers_.erase(permit.caller_);
    if (--permit.connection_->second == 0) connections_.erase(permit.connection_);
    invitations = AdmitWaiting();
  }
  for (const auto& invite : invitations) invite();
}

}  // namespace farstep::server
