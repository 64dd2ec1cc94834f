#include "server/job/peers.h"

#include <algorithm>
#include <thread>

#include "common/base/status.h"
#include "common/protocol/error_detail.h"
#include "common/protocol/limits.h"
#include "server/job/await.h"

namespace farstep::server {
namespace {

constexpr std::chrono::seconds kTimeToReach{2};

absl::Status NoPeer(const std::string& address, const std::string& why) {
  return WithReason(OutOfOrder("it cannot call server {}: {}", Printable(address), why),
                    v1::REASON_NO_PEER);
}

}  // namespace

absl::Status Peers::Reach(const std::string& address, uint64_t incarnation, const Call& call) {
  {
    const MutexLock lock(mutex_);
    if (reached_.contains(incarnation)) return absl::OkStatus();
  }
  v1::DescribeReply reply;
  absl::Status status =
      Invoke(address, {.request = v1::DescribeRequest(),
                       .reply = reply,
                       .deadline = std::min(call.deadline, Clock::now() + kTimeToReach),
                       .cancelled = call.cancelled});
  if (absl::IsCancelled(status) || ReasonOf(status) == v1::REASON_NO_PEER) return status;
  if (!status.ok()) return NoPeer(address, MessageOf(status));
  if (reply.incarnation() != incarnation) {
    return NoPeer(address, "from here, another server has that address");
  }
  const MutexLock lock(mutex_);
  reached_.insert(incarnation);
  return absl::OkStatus();
}

absl::Status Peers::Invoke(const std::string& address, const Call& call) {
  if (!connect_.ok()) return NoPeer(address, MessageOf(connect_.status()));
  std::shared_ptr<Endpoint> endpoint;
  {
    const MutexLock lock(mutex_);
    if (!endpoints_.contains(address) && std::ssize(endpoints_) >= kMaxServers) endpoints_.clear();
    std::shared_ptr<Endpoint>& kept = endpoints_[address];
    if (!kept) kept = (*connect_)(address);
    endpoint = kept;
  }
  const std::string name = "server " + Printable(address);
  for (Clock::duration pause = std::chrono::microseconds(100);;
       pause = std::min<Clock::duration>(2 * pause, kPollInterval)) {
    const absl::Status status = endpoint->Invoke(call);
    if (status.ok()) return absl::OkStatus();
    if (call.cancelled()) return absl::CancelledError("the call was cancelled");
    if (!absl::IsUnavailable(status) && !absl::IsCancelled(status) &&
        !absl::IsDeadlineExceeded(status)) {
      return At(name, status);
    }
    if (call.deadline - Clock::now() <= 2 * pause) {
      return WaitTimeout(fmt::format("{} ({})", name, MessageOf(status)));
    }
    std::this_thread::sleep_for(pause);
  }
}

void Peers::Disconnect(const std::string& address) {
  const MutexLock lock(mutex_);
  endpoints_.erase(address);
}

}  // namespace farstep::server
