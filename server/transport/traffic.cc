#include "server/transport/traffic.h"

#include <utility>

#include "common/bytes.h"
#include "common/log.h"
#include "common/status.h"

namespace farstep::server {
namespace {

constexpr std::chrono::seconds kLogEvery{60};

bool WithinTwoThirds(int64_t own, int64_t total, int64_t limit) {
  return 3 * (own + 1) <= 2 * (limit - (total - own));
}

}  // namespace

bool Traffic::HasCall(const Load& own) const {
  return WithinTwoThirds(own.calls, total_.calls, limits_.calls);
}

bool Traffic::HasSeat(const Load& own) const {
  return WithinTwoThirds(own.waiting, total_.waiting, limits_.waiting_calls);
}

bool Traffic::HasFrame(const Load& own) const {
  const int64_t left_by_others = limits_.bytes - (total_.bytes - own.bytes);
  const int64_t share = own.bytes < kMaxPayloadBytes ? left_by_others : left_by_others / 4;
  return own.bytes + kMaxPayloadBytes <= share;
}

void Traffic::Set(Pass& pass, const Load& load) {
  for (Load* sum : {&total_, &pass.caller_->second.load}) {
    sum->calls += load.calls - pass.load_.calls;
    sum->waiting += load.waiting - pass.load_.waiting;
    sum->bytes += load.bytes - pass.load_.bytes;
  }
  pass.load_ = load;
}

Traffic::Totals Traffic::totals() const {
  const MutexLock lock(mutex_);
  return {total_.bytes, refusals_};
}

absl::Status Traffic::Refuse(const Pass& pass, const std::string& why) {
  ++refusals_;
  if (const Clock::time_point now = Clock::now(); now >= next_log_) {
    next_log_ = now + kLogEvery;
    LogInfo("busy: told {} at {} that {}", Quoted(pass.caller_->first), pass.connection_->first,
            why);
  }
  return Error(absl::StatusCode::kUnavailable, "{}: {}; try again", kBusy, why);
}

absl::StatusOr<bool> Traffic::Enter(Pass& pass, const std::string& connection,
                                    const std::string& caller, std::function<void()> invite) {
  const MutexLock lock(mutex_);
  if (pass.withdrawn_) return absl::CancelledError("the call was cancelled");
  pass.entered_ = true;
  pass.caller_ = callers_.try_emplace(caller).first;
  pass.connection_ = connections_.try_emplace(connection).first;
  Caller& own = pass.caller_->second;
  ++own.passes;
  if (++pass.connection_->second > limits_.calls_per_connection) {
    return Refuse(pass, fmt::format("this connection has its limit of {} calls",
                                    limits_.calls_per_connection));
  }
  if (!HasCall(own.load)) {
    return Refuse(pass, fmt::format("this caller has {} calls, which is its share of {}",
                                    own.load.calls, limits_.calls));
  }
  // A queue means that there is no room, so this passes nobody.
  if (HasFrame(own.load)) {
    Set(pass, {.calls = 1, .bytes = kMaxPayloadBytes});
    return true;
  }
  if (!invite) {
    return Refuse(pass, fmt::format("this caller has {} in flight, which is its share of {}",
                                    FormatBytes(own.load.bytes), FormatBytes(limits_.bytes)));
  }
  if (!HasSeat(own.load)) {
    return Refuse(pass, fmt::format("this caller has {} calls waiting, which is its share of {}",
                                    own.load.waiting, limits_.waiting_calls));
  }
  Set(pass, {.waiting = 1});
  pass.invite_ = std::move(invite);
  if (own.queue.empty()) turns_.push_back(&own);
  pass.seat_ = own.queue.insert(own.queue.end(), &pass);
  return false;
}

Traffic::Invitations Traffic::AdmitWaiting() {
  Invitations invitations;
  // An admission makes room for nobody, so whoever was passed over needs no second look.
  for (auto turn = turns_.begin(); turn != turns_.end();) {
    Caller& caller = **turn;
    if (!HasCall(caller.load) || !HasFrame(caller.load)) {
      ++turn;
      continue;
    }
    Pass& pass = *caller.queue.front();
    caller.queue.pop_front();
    Set(pass, {.calls = 1, .bytes = kMaxPayloadBytes});
    invitations.push_back(std::move(pass.invite_));
    if (!caller.queue.empty()) turns_.push_back(&caller);
    turn = turns_.erase(turn);
  }
  return invitations;
}

void Traffic::Charge(Pass& pass, int64_t bytes) {
  Invitations invitations;
  {
    const MutexLock lock(mutex_);
    Set(pass, {.calls = 1, .bytes = bytes});
    invitations = AdmitWaiting();
  }
  for (const auto& invite : invitations) invite();
}

bool Traffic::Withdraw(Pass& pass) {
  const MutexLock lock(mutex_);
  pass.withdrawn_ = true;
  if (pass.load_.waiting == 0) return false;
  Set(pass, {});
  Caller& caller = pass.caller_->second;
  caller.queue.erase(pass.seat_);
  if (caller.queue.empty()) turns_.remove(&caller);
  return true;
}

void Traffic::Leave(Pass& pass) {
  Invitations invitations;
  {
    const MutexLock lock(mutex_);
    if (!std::exchange(pass.entered_, false)) return;
    Set(pass, {});
    if (--pass.caller_->second.passes == 0) callers_.erase(pass.caller_);
    if (--pass.connection_->second == 0) connections_.erase(pass.connection_);
    invitations = AdmitWaiting();
  }
  for (const auto& invite : invitations) invite();
}

}  // namespace farstep::server
