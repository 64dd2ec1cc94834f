#include "client/cluster/server_client.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/protocol/error_detail.h"
#include "common/protocol/replicas.h"
#include "farstep/v1/optimizer.pb.h"

namespace farstep::client {
namespace {

constexpr std::chrono::seconds kWarnAfter{3};
// A call that times out this long after its deadline shows that this process was suspended, and
// says nothing of the server.
constexpr std::chrono::seconds kLatestTimeout{3};
constexpr int kMostLanes = 16;
// 25 Gb/s, for a link that has carried too little to be measured.
constexpr double kAssumedBytesPerSecond = 25e9 / 8;

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace

ServerClient::ServerClient(std::string address, std::shared_ptr<Endpoint> endpoint,
                           std::string hosted_by)
    : address_(std::move(address)),
      hosted_by_(std::move(hosted_by)),
      endpoint_(std::move(endpoint)) {}

std::string ServerClient::Name() const {
  return "server " + address_ + (hosted_by_.empty() ? "" : " (hosted by " + hosted_by_ + ")");
}

bool ServerClient::SlowerThanCoder() const {
  const std::optional<double> rate = bandwidth_.BytesPerSecond();
  if (!rate || !endpoint_->OverNetwork()) return false;
  static const auto kCores = static_cast<int>(std::thread::hardware_concurrency());
  return *rate < CoderBytesPerSecond() * std::clamp(kCores, 1, endpoint_->Lanes());
}

int ServerClient::LanesWanted() const {
  const double frames = endpoint_->OverNetwork() ? bandwidth_.BytesInFlight() / kFrameBytes : 0;
  return std::min(endpoint_->Lanes() + static_cast<int>(std::min<double>(frames, kMostLanes)),
                  kMostLanes);
}

int ServerClient::MeasureFramesInTransit(Clock::time_point deadline) {
  endpoint_->ChooseTransport(deadline);
  if (!endpoint_->OverNetwork()) return 0;
  // The first may have to connect.
  for (int call = 0; call < 2; ++call) {
    v1::DescribeReply reply;
    if (!Invoke({.request = v1::DescribeRequest(), .reply = reply, .deadline = deadline}).ok())
      return 0;
  }
  const double frames = bandwidth_.BytesInFlight(kAssumedBytesPerSecond) / kFrameBytes;
  return static_cast<int>(std::min<double>(frames, kMostLanes));
}

bool IsLossOfJob(const absl::Status& status) {
  const v1::Reason reason = ReasonOf(status);
  return reason == v1::REASON_RESTARTED || reason == v1::REASON_STATE_LOST ||
         reason == v1::REASON_GIVEN_UP;
}

// A server's own word for it is never passed on as it is: the error then names the server.
bool IsGivenUp(const absl::Status& status) { return !status.ok() && status == GivenUp(); }

void ServerClient::BecomeMember(std::string host, Clock::duration failover) {
  host_ = std::move(host);
  failover_ = failover;
  Worsen(Standing::kMember);
}

void ServerClient::ClearSilence() {
  if (standing_ == Standing::kSilent) standing_ = Standing::kMember;
}

absl::Status ServerClient::Invoke(const Call& call) {
  if (standing_ == Standing::kAlone) return InvokeAcrossPauses(call);
  ++calls_;
  absl::Status status = InvokeMember(call);
  if (status.ok()) answered_ = true;
  --calls_;
  return status;
}

absl::Status ServerClient::InvokeMember(const Call& call) {
  const auto dropped = [this] { return standing_ >= Standing::kDropping; };
  absl::Status status;
  if (!dropped()) {
    Call own = call;
    own.cancelled = [&] { return dropped() || call.cancelled(); };
    status = InvokeAcrossPauses(own);
    if (status.ok() || !(dropped() || IsLossOfJob(status))) return status;
  }
  // A server that has lost the job is given up on, unless the job has lost another one too.
  const Clock::time_point hopeless = std::min(call.deadline, Clock::now() + 3 * failover_);
  while (!given_up()) {
    if (call.cancelled()) return absl::CancelledError("the call was cancelled");
    if (!dropped() && Clock::now() >= hopeless) return status;
    if (dropped() && Clock::now() >= call.deadline) {
      return Error(absl::StatusCode::kUnavailable,
                   "{} has failed, and not all of the job's other servers answer", Name());
    }
    std::this_thread::sleep_for(kPollInterval / 5);
  }
  return GivenUp();
}

absl::Status ServerClient::InvokeAcrossPauses(const Call& call) {
  const Clock::time_point start = Clock::now();
  absl::Status status = InvokeUntilDeadline(call);
  if (!absl::IsDeadlineExceeded(status) && !absl::IsUnavailable(status)) return status;
  if (Clock::now() - kLatestTimeout < call.deadline) return status;
  Call again = call;
  again.deadline = Clock::now() + (call.deadline - start);
  return InvokeUntilDeadline(again);
}

absl::Status ServerClient::InvokeUntilDeadline(const Call& call) {
  const Clock::time_point start = Clock::now();
  for (Clock::duration pause = std::chrono::microseconds(100);;
       pause = std::min<Clock::duration>(2 * pause, kPollInterval)) {
    absl::Status status = endpoint_->Invoke(call);
    if (status.ok()) {
      warned_ = false;
      bandwidth_.Answered(Clock::now() - start);
      return status;
    }
    if (call.cancelled()) return absl::CancelledError("the call was cancelled");
    if (absl::IsDeadlineExceeded(status)) {
      const bool answered = ReasonOf(status) == v1::REASON_WAIT_TIMEOUT;
      return Reworded(status,
                      fmt::format("{}: {} after {:.1f} s", Name(),
                                  answered ? MessageOf(status) : "no answer", SecondsSince(start)));
    }
    // A server that shuts down cancels its calls.
    if (!absl::IsUnavailable(status) && !absl::IsCancelled(status)) {
      return At(Name(), status);
    }
    // Stopping early keeps the cause, which a last try would replace with a timeout.
    if (call.deadline - Clock::now() <= 2 * pause) {
      if (ReasonOf(status) == v1::REASON_BUSY) {
        return Reworded(status, fmt::format("{} has had no room for {:.1f} s ({})", Name(),
                                            SecondsSince(start), MessageOf(status)));
      }
      const char* advice =
          hosted_by_.empty()
              ? "check that `farstep serve` runs there, with TLS settings that match this side's"
              : "look there for the first error";
      return WithDetail(
          Error(absl::StatusCode::kUnavailable, "{} has been out of reach for {:.1f} s; {} ({})",
                Name(), SecondsSince(start), advice, MessageOf(status)),
          DetailOf(status));
    }
    const bool endless = call.deadline == Clock::time_point::max();
    if (!endless && Clock::now() - start > kWarnAfter + failover_ && !warned_.exchange(true)) {
      LogWarning("{} is out of reach; trying for {:.0f} s more", Name(),
                 -SecondsSince(call.deadline));
    }
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace farstep::client
