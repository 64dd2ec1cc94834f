#include "server/transport/ucx_listener.h"

#include <list>
#include <utility>
#include <vector>

#include "common/base/random.h"
#include "common/protocol/error_detail.h"
#include "server/transport/envelope.h"

namespace farstep::server {
namespace {

constexpr int kIdleBuffers = 64;

absl::Status FrameTimedOut() {
  return WithReason(absl::DeadlineExceededError("timed out"), v1::REASON_WAIT_TIMEOUT);
}

}  // namespace

// One client's session, and its frames that are under way.
class UcxListener::Connection {
 public:
  Connection(UcxListener& listener, bool read_only) : listener_(listener), read_only_(read_only) {
    ++listener_.connections_;
  }

  ~Connection() {
    if (session_) {
      session_->Close();
      Expire();
      const MutexLock lock(mutex_);
      while (!frames_.empty()) emptied_.Wait(mutex_);
    }
    --listener_.connections_;
  }

  absl::Status Open(const std::string& address, const std::string& key) {
    FARSTEP_ASSIGN_OR_RETURN(session_, listener_.context_->NewSession([this](ucx::Message message) {
      Admit(std::move(message));
    }));
    return session_->Join(address, key);
  }

  const std::string& address() const { return session_->address(); }

  // Refuses the frames that have waited for room for too long. False once the session is closing.
  bool Expire() {
    const Clock::time_point now = Clock::now();
    if (tether == nullptr ? now > expiry_ : tether->cancelled() || now >= tether->deadline) {
      session_->Stop();
    }
    const bool open = !ended();
    std::vector<Frames::iterator> refused;
    {
      const MutexLock lock(mutex_);
      for (auto frame = frames_.begin(); frame != frames_.end(); ++frame) {
        if ((!open || now >= frame->end) && listener_.admission_.Withdraw(frame->permit)) {
          refused.push_back(frame);
        }
      }
    }
    for (const auto frame : refused) Start(frame, FrameTimedOut());
    return open;
  }

  // Guarded by the listener's mutex.
  const Call* tether = nullptr;
  Endpoint::Done untether;

 private:
  struct Frame {
    ucx::Message message;
    v1::Envelope envelope;
    Clock::time_point end;
    bool greeting = false;
    AdmissionControl::Permit permit;
  };
  using Frames = std::list<Frame>;

  bool ended() const { return !session_->status().ok(); }

  void Admit(ucx::Message message) {
    v1::Envelope envelope;
    if (!envelope.ParseFromString(message.head)) envelope.Clear();
    const Clock::time_point end = Clock::now() + TimeoutOf(envelope);
    const std::string caller = envelope.caller().substr(0, kMaxCallerBytes);
    const bool greeting = !std::exchange(greeted_, true);
    Frames::iterator frame;
    {
      const MutexLock lock(mutex_);
      // An honest client has far fewer under way, so it is enough that this bounds them.
      if (frames_.size() == kMaxCallsPerConnection) return session_->Stop();
      frame =
          frames_.insert(frames_.end(), {std::move(message), std::move(envelope), end, greeting});
    }
    const auto start = [this, frame] { Start(frame, absl::OkStatus()); };
    if (greeting) return start();
    const absl::StatusOr<bool> admitted =
        listener_.admission_.Enter(frame->permit, name_, caller, start);
    if (!admitted.ok() || *admitted) Start(frame, admitted.status());
  }

  // `admitted` is what it is refused with, or OK.
  void Start(Frames::iterator frame, const absl::Status& admitted) {
    const absl::Status queued = listener_.frames_.Add([this, frame, admitted] {
      // It would otherwise keep the name of the thread that has started it.
      [[maybe_unused]] static thread_local const int kNamed =
          pthread_setname_np(pthread_self(), "farstep-frames");
      Serve(*frame, admitted);
      End(frame);
    });
    if (queued.ok()) return;
    session_->Stop();
    End(frame);
  }

  void End(Frames::iterator frame) {
    listener_.admission_.Leave(frame->permit);
    const MutexLock lock(mutex_);
    frames_.erase(frame);
    if (frames_.empty()) emptied_.NotifyAll();
  }

  void Serve(const Frame& frame, absl::Status status) {
    const ucx::Message& message = frame.message;
    const GiveUp give_up = [&] {
      return Clock::now() < frame.end ? session_->status() : FrameTimedOut();
    };
    if (frame.greeting) {
      session_->Decline(message);
      if (!session_->Flush(give_up).ok()) return;
      return session_->Send(message.call, "", {}, give_up, nullptr).IgnoreError();
    }
    ucx::Buffers::Lease buffer;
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
                          listener_.endpoint_, frame.envelope, std::move(payload), deliver,
                          [&] { return ended(); }, session_->transport_name(), read_only_)
                    : Refusal(status);
    if (receipt.code() != 0) bytes = 0;
    if (bytes == 0) buffer.reset();
    status = session_->Send(message.call, receipt.SerializeAsString(),
                            {buffer ? buffer->data : nullptr, bytes}, give_up, nullptr);
    if (buffer) buffer->spoilt = !status.ok();
  }

  absl::Status Take(ucx::Buffers::Lease& buffer, const GiveUp& give_up) {
    FARSTEP_ASSIGN_OR_RETURN(buffer, listener_.buffers_.Take(give_up));
    return absl::OkStatus();
  }

  UcxListener& listener_;
  const bool read_only_;
  const std::string name_ = fmt::format("ucx:{:016x}", RandomId());
  const Clock::time_point expiry_ = Clock::now() + kKeyLife;
  bool greeted_ = false;  // The inbox's own.
  std::shared_ptr<ucx::Session> session_;
  Mutex mutex_;
  CondVar emptied_;
  Frames frames_ ABSL_GUARDED_BY(mutex_);
};

UcxListener::UcxListener(std::shared_ptr<ucx::Context> context, Endpoint& endpoint,
                         AdmissionControl& admission)
    : context_(std::move(context)),
      endpoint_(endpoint),
      admission_(admission),
      buffers_(context_, kMaxCalls, kIdleBuffers) {}

UcxListener::~UcxListener() {
  {
    const MutexLock lock(mutex_);
    closing_ = true;
    closed_.NotifyAll();
  }
  sweeper_.join();
}

absl::Status UcxListener::Connect(const v1::ConnectRequest& request, v1::ConnectReply& reply,
                                  bool read_only) {
  auto connection = std::make_unique<Connection>(*this, read_only);
  if (connections_ > kMaxUcxSessions) {
    return Busy(fmt::format("it has its limit of {} UCX connections", kMaxUcxSessions));
  }
  reply.set_key(RandomKey(kKeyBytes));
  FARSTEP_RETURN_IF_ERROR(connection->Open(request.address(), reply.key()));
  reply.set_address(connection->address());
  const MutexLock lock(mutex_);
  by_key_[reply.key()] = std::move(connection);
  return absl::OkStatus();
}

void UcxListener::Tether(const std::string& key, const Call& call, Endpoint::Done done) {
  {
    const MutexLock lock(mutex_);
    const auto entry = by_key_.find(key);
    if (entry != by_key_.end() && entry->second->tether == nullptr) {
      entry->second->tether = &call;
      entry->second->untether = std::move(done);
      return;
    }
  }
  done(absl::NotFoundError("no UCX connection waits with this key"));
}

void UcxListener::Sweep() {
  for (;;) {
    std::vector<std::unique_ptr<Connection>> ended;
    {
      const MutexLock lock(mutex_);
      if (!closing_) closed_.WaitUntil(mutex_, Clock::now() + kPollInterval);
      if (closing_) return;
      for (auto& [key, connection] : by_key_) {
        if (!connection->Expire()) ended.push_back(std::move(connection));
      }
      std::erase_if(by_key_, [](const auto& entry) { return entry.second == nullptr; });
    }
    for (std::unique_ptr<Connection>& connection : ended) {
      const Endpoint::Done done = std::move(connection->untether);
      connection.reset();
      if (done) done(absl::OkStatus());
    }
  }
}

}  // namespace farstep::server
