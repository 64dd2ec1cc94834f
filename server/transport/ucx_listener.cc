#include "server/transport/ucx_listener.h"

#include <future>
#include <thread>
#include <utility>
#include <vector>

#include "common/base/random.h"
#include "common/base/task_queue.h"
#include "common/protocol/error_detail.h"
#include "server/transport/envelope.h"

namespace farstep::server {
namespace {

constexpr int kIdleBuffers = 64;

}  // namespace

// One client's session, and the threads that run its calls.
class UcxListener::Connection {
 public:
  Connection(UcxListener& listener, bool read_only) : listener_(listener), read_only_(read_only) {
    ++listener_.connections_;
  }

  ~Connection() {
    if (session_) session_->Close();
    --listener_.connections_;
  }

  absl::Status Open(const std::string& address, const std::string& key) {
    FARSTEP_ASSIGN_OR_RETURN(session_, listener_.context_->NewSession([this](ucx::Message message) {
      // An honest client has far fewer under way, so it is enough that this bounds the queue.
      if (++calls_ > kMaxCallsPerConnection) {
        overloaded_ = true;
        return;
      }
      const absl::Status queued = lanes_.Add([this, message = std::move(message)] {
        Serve(message);
        --calls_;
      });
      if (!queued.ok()) overloaded_ = true;
    }));
    return session_->Join(address, key);
  }

  const std::string& address() const { return session_->address(); }
  bool ended() const { return overloaded_ || !session_->status().ok(); }
  bool overdue() const { return Clock::now() > expiry_; }

 private:
  void Serve(const ucx::Message& message) {
    v1::Envelope envelope;
    if (!envelope.ParseFromString(message.head)) envelope.Clear();
    const GiveUp give_up = [&, end = Clock::now() + TimeoutOf(envelope)] {
      if (Clock::now() < end) return session_->status();
      return WithReason(absl::DeadlineExceededError("timed out"), v1::REASON_WAIT_TIMEOUT);
    };
    if (!greeted_.exchange(true)) {
      session_->Decline(message);
      if (!session_->Flush(give_up).ok()) return;
      return session_->Send(message.call, "", {}, give_up, nullptr).IgnoreError();
    }
    AdmissionControl::Permit permit;
    ucx::Buffers::Lease buffer;
    absl::Status status = AwaitRoom(permit, envelope.caller(), give_up);
    if (status.ok() && message.offer != nullptr) status = Take(buffer, give_up);
    if (!status.ok()) {
      session_->Decline(message);
    } else if (buffer) {
      status = session_->Receive(message, buffer->data, give_up);
      buffer->spoilt = !status.ok();
    }

    size_t bytes = 0;
    const auto deliver = [&](const ByteSpans& parts) {
      if (!buffer) FARSTEP_RETURN_IF_ERROR(Take(buffer, give_up));
      bytes = SizeOf(parts);
      return CopyExactly(parts, {buffer->data, bytes});
    };
    ByteSpans payload;
    if (buffer) payload.emplace_back(buffer->data, message.payload_bytes);
    const v1::Receipt receipt =
        status.ok() ? Answer(
                          listener_.endpoint_, envelope, std::move(payload), deliver,
                          [&] { return ended(); }, session_->transport_name(), read_only_)
                    : Refusal(status);
    if (receipt.code() != 0) bytes = 0;
    if (bytes == 0) buffer.reset();
    status = session_->Send(message.call, receipt.SerializeAsString(),
                            {buffer ? buffer->data : nullptr, bytes}, give_up, nullptr);
    if (buffer) buffer->spoilt = !status.ok();
    buffer.reset();
    listener_.admission_.Leave(permit);
  }

  absl::Status Take(ucx::Buffers::Lease& buffer, const GiveUp& give_up) {
    FARSTEP_ASSIGN_OR_RETURN(buffer, listener_.buffers_.Take(give_up));
    return absl::OkStatus();
  }

  absl::Status AwaitRoom(AdmissionControl::Permit& permit, const std::string& caller,
                         const GiveUp& give_up) {
    const auto invitation = std::make_shared<std::promise<void>>();
    const std::future<void> invited = invitation->get_future();
    FARSTEP_ASSIGN_OR_RETURN(
        const bool admitted,
        listener_.admission_.Enter(permit, name_, caller.substr(0, kMaxCallerBytes),
                                   [invitation] { invitation->set_value(); }));
    while (!admitted && invited.wait_for(kPollInterval) != std::future_status::ready) {
      if (absl::Status status = give_up(); !status.ok()) {
        listener_.admission_.Withdraw(permit);
        return status;
      }
    }
    return absl::OkStatus();
  }

  UcxListener& listener_;
  const bool read_only_;
  const std::string name_ = fmt::format("ucx:{:016x}", RandomId());
  const Clock::time_point expiry_ = Clock::now() + kKeyLife;
  std::atomic<int> calls_ = 0;
  std::atomic<bool> greeted_ = false;
  std::atomic<bool> overloaded_ = false;
  std::shared_ptr<ucx::Session> session_;
  TaskQueue lanes_{kMaxCallsPerConnection};  // Last, since its calls use the rest.
};

UcxListener::UcxListener(std::shared_ptr<ucx::Context> context, Endpoint& endpoint,
                         AdmissionControl& admission)
    : context_(std::move(context)),
      endpoint_(endpoint),
      admission_(admission),
      buffers_(context_, kMaxCalls, kIdleBuffers) {}

UcxListener::~UcxListener() = default;

absl::Status UcxListener::Connect(const v1::ConnectRequest& request, v1::ConnectReply& reply,
                                  bool read_only) {
  {
    const MutexLock lock(mutex_);
    std::erase_if(expected_, [](const auto& entry) { return entry.second->overdue(); });
  }
  auto connection = std::make_unique<Connection>(*this, read_only);
  if (connections_ > kMaxUcxSessions) {
    return Busy(fmt::format("it has its limit of {} UCX connections", kMaxUcxSessions));
  }
  reply.set_key(RandomKey(kKeyBytes));
  FARSTEP_RETURN_IF_ERROR(connection->Open(request.address(), reply.key()));
  reply.set_address(connection->address());
  const MutexLock lock(mutex_);
  expected_[reply.key()] = std::move(connection);
  return absl::OkStatus();
}

absl::Status UcxListener::Tether(const v1::TetherRequest& request, const Call& call) {
  std::unique_ptr<Connection> connection;
  {
    const MutexLock lock(mutex_);
    auto entry = expected_.extract(request.key());
    if (entry.empty()) return absl::NotFoundError("no UCX connection waits with this key");
    connection = std::move(entry.mapped());
  }
  while (!connection->ended() && !call.cancelled() && Clock::now() < call.deadline) {
    std::this_thread::sleep_for(kPollInterval);
  }
  return absl::OkStatus();
}

}  // namespace farstep::server
