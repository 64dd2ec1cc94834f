#include "server/job/forwarder.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "common/base/status.h"
#include "common/protocol/error_detail.h"
#include "server/job/await.h"

namespace farstep::server {

v1::View Forwarder::view() const {
  const MutexLock lock(mutex_);
  return view_;
}

void Forwarder::SetView(const v1::View& view) {
  const MutexLock lock(mutex_);
  for (int server = 0; server < view.members_size(); ++server) {
    if (IsLive(server) && view.members(server).given_up()) {
      peers_.Disconnect(view.members(server).address());
    }
  }
  view_ = view;
}

bool Forwarder::IsLive(int server) const {
  return server >= 0 && server < view_.members_size() && !view_.members(server).given_up();
}

bool Forwarder::Dropped(int server) const {
  const MutexLock lock(mutex_);
  return !ended_.ok() || !IsLive(server);
}

absl::Status Forwarder::Check(const v1::PushRequest& request) const {
  const MutexLock lock(mutex_);
  const uint32_t backup = request.forward().server();
  if (std::cmp_less(backup, view_.members_size()) && std::cmp_not_equal(backup, server_)) {
    return absl::OkStatus();
  }
  return Invalid("a frame's backup must be another of the job's {} members", view_.members_size());
}

absl::Status Forwarder::Forward(const v1::PushRequest& request, const Call& call) {
  const auto backup = static_cast<int>(request.forward().server());
  FARSTEP_ASSIGN_OR_RETURN(const ByteSpans payload, call.PayloadOnHost());
  v1::PushRequest onward = request;
  onward.clear_forward();
  onward.set_forwarded(true);
  onward.set_sequence(request.forward().sequence());
  // Nobody waits for a backup's weights.
  onward.clear_expected();
  for (v1::Piece& piece : *onward.mutable_pieces()) piece.clear_expected();
  std::string address;
  {
    const MutexLock lock(mutex_);
    if (!IsLive(backup)) return absl::OkStatus();
    address = view_.members(backup).address();
    onward.mutable_stamp()->set_incarnation(view_.members(backup).incarnation());
    if (backups_[backup].frames++ == 0) backups_[backup].heard = Clock::now();
  }
  v1::PushReply reply;
  const Call forward{.request = onward,
                     .reply = reply,
                     .payload = payload,
                     .deadline = call.deadline,
                     .cancelled = [&] { return call.cancelled() || Dropped(backup); }};
  absl::Status status = peers_.Invoke(address, forward);
  // A backup that has lost the job is for rank 0 to give up on.
  while (absl::IsNotFound(status) && !forward.cancelled() && Clock::now() < call.deadline) {
    std::this_thread::sleep_for(kPollInterval);
  }
  const MutexLock lock(mutex_);
  --backups_[backup].frames;
  if (status.ok()) backups_[backup].heard = Clock::now();
  FARSTEP_RETURN_IF_ERROR(ended_);
  if (!IsLive(backup)) return absl::OkStatus();
  return absl::IsNotFound(status) ? WaitTimeout("a backup: " + MessageOf(status)) : status;
}

bool Forwarder::Answers(const v1::View& view, int server, Clock::duration patience) {
  v1::PingRequest request;
  request.mutable_stamp()->set_job(job_);
  request.mutable_stamp()->set_incarnation(view.members(server).incarnation());
  request.set_known_view(view.number());
  v1::PingReply reply;
  const absl::Status status = peers_.Invoke(
      view.members(server).address(),
      {.request = request, .reply = reply, .deadline = Clock::now() + patience, .cancelled = [&] {
         return Dropped(server);
       }});
  return !absl::IsDeadlineExceeded(status);
}

void Forwarder::Probe(int backup, Clock::duration patience) {
  const v1::View known = view();
  std::optional<int> culprit;
  if (!Answers(known, backup, patience)) {
    int third = 0;
    while (third < known.members_size() &&
           (third == backup || third == server_ || known.members(third).given_up())) {
      ++third;
    }
    const bool cut_off = third < known.members_size() && !Answers(known, third, patience / 3);
    culprit = cut_off ? server_ : backup;
  }
  const MutexLock lock(mutex_);
  backups_[backup].probed = false;
  backups_[backup].heard = Clock::now();
  if (culprit && IsLive(backup)) silent_[*culprit] = Clock::now();
}

void Forwarder::Answer(const v1::PingRequest& request, v1::PingReply& reply) {
  const MutexLock lock(mutex_);
  if (view_.number() > request.known_view()) *reply.mutable_view() = view_;
  if (!request.stamp().has_epoch()) return;
  const Clock::time_point now = Clock::now();
  for (const uint32_t server : request.silent()) {
    if (IsLive(static_cast<int>(server))) silent_[static_cast<int>(server)] = now;
  }
  if (!(request.failover() > 0)) return;
  const Clock::duration failover = Seconds(std::min(request.failover(), 1e7));
  std::erase_if(silent_, [&](const auto& said) { return now - said.second > failover / 2; });
  for (const auto& [server, when] : silent_) reply.add_silent(server);
  for (auto& [server, backup] : backups_) {
    if (backup.frames == 0 || backup.probed || now - backup.heard < failover / 5) continue;
    backup.probed = probes_.Add([this, failover, index = server] { Probe(index, failover); }).ok();
  }
}

void Forwarder::End(absl::Status reason) {
  const MutexLock lock(mutex_);
  ended_ = std::move(reason);
}

}  // namespace farstep::server
