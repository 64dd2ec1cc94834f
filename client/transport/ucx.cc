#include <array>
#include <atomic>
#include <future>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "client/transport/data_transport.h"
#include "common/base/log.h"
#include "common/base/mutex.h"
#include "common/base/status.h"
#include "common/net/ucx/buffers.h"
#include "common/protocol/error_detail.h"
#include "common/protocol/limits.h"

namespace farstep::client {

class UcxDevices {
 public:
  struct Opened {
    static constexpr int kBuffers = 16;

    explicit Opened(const std::shared_ptr<ucx::Context>& given)
        : context(given), outbound(given, kBuffers, kBuffers), inbound(given, kBuffers, kBuffers) {}

    const std::shared_ptr<ucx::Context> context;
    // Apart, since a push may wait on the server for a save's pulls.
    ucx::Buffers outbound;
    ucx::Buffers inbound;
  };

  absl::StatusOr<Opened*> Open(bool loopback) {
    const MutexLock lock(mutex_);
    std::optional<Opened>& opened = opened_[loopback ? 1 : 0];
    if (opened) return &*opened;
    FARSTEP_ASSIGN_OR_RETURN(const auto context, ucx::Context::Open(loopback));
    return &opened.emplace(context);
  }

 private:
  Mutex mutex_;
  std::array<std::optional<Opened>, 2> opened_ ABSL_GUARDED_BY(mutex_);
};

namespace {

// One session with a server. It ends with the first call that is given up, which cancels the others
// there too; those are sent again on the next. Thread-safe, once it is open.
class Line {
 public:
  explicit Line(UcxDevices::Opened& devices) : devices_(devices) {}

  ~Line() {
    if (session_) session_->Close();
    if (untethered_.valid()) untethered_.wait();
  }

  absl::Status Open(Endpoint& grpc, const Call& call) {
    FARSTEP_ASSIGN_OR_RETURN(session_, devices_.context->NewSession([this](ucx::Message message) {
      const MutexLock lock(mutex_);
      if (auto waiter = waiters_.extract(message.call))
        waiter.mapped().set_value(std::move(message));
    }));
    v1::ConnectRequest request;
    request.set_transport(v1::TRANSPORT_UCX);
    request.set_address(session_->address());
    FARSTEP_ASSIGN_OR_RETURN(const v1::ConnectReply offer, AskToConnect(grpc, request, call));
    FARSTEP_RETURN_IF_ERROR(Tether(grpc, offer.key()));
    FARSTEP_RETURN_IF_ERROR(session_->Join(offer.address(), offer.key()));
    absl::Status status = session_->Flush(LimitsOf(call));
    // The greeting. Its answer says that the server's side is wired up too.
    v1::PushReply unused;
    if (status.ok()) {
      status = Send({.request = v1::PushRequest(),
                     .reply = unused,
                     .deadline = call.deadline,
                     .cancelled = call.cancelled});
    }
    if (!absl::IsDeadlineExceeded(status)) return status;
    return WithReason(
        Error(status.code(),
              "timed out waiting for {} to connect (set UCX_NET_DEVICES, on both ends, to "
              "devices that reach each other)",
              transport_name()),
        v1::REASON_WAIT_TIMEOUT);
  }

  bool alive() const { return session_->status().ok(); }
  const std::string& transport_name() const { return session_->transport_name(); }

  absl::Status Send(const Call& call) {
    v1::Receipt receipt;
    ucx::Buffers::Lease buffer;
    const absl::StatusOr<int64_t> bytes = Exchange(call, receipt, buffer);
    if (bytes.ok())
      return Conclude(receipt, std::span(buffer ? buffer->data : nullptr, *bytes), call);
    session_->Close();
    // Another call that began with this one may have been the first to run out of time.
    const bool late = call.deadline - Clock::now() < 2 * kPollInterval;
    return late && absl::IsUnavailable(bytes.status()) ? absl::DeadlineExceededError("no answer")
                                                       : bytes.status();
  }

 private:
  // The session and this call end together.
  absl::Status Tether(Endpoint& grpc, const std::string& key) {
    tether_request_.set_key(key);
    const auto ended = std::make_shared<std::promise<absl::Status>>();
    untethered_ = ended->get_future();
    grpc.Begin(tether_, [this, ended](const absl::Status& status) {
      session_->Stop();
      ended->set_value(status);
    });
    // Any other failure is that of the connection, and is tried again.
    const absl::Status status = alive() ? absl::OkStatus() : untethered_.get();
    return absl::IsResourceExhausted(status) ? status : absl::OkStatus();
  }

  // Returns the size of the reply's payload, which is then in `buffer`.
  absl::StatusOr<int64_t> Exchange(const Call& call, v1::Receipt& receipt,
                                   ucx::Buffers::Lease& buffer) {
    const GiveUp limits = LimitsOf(call);
    const GiveUp give_up = [&] {
      FARSTEP_RETURN_IF_ERROR(limits());
      return session_->status();
    };
    const uint64_t number = ++calls_;
    std::future<ucx::Message> answer;
    {
      const MutexLock lock(mutex_);
      answer = waiters_[number].get_future();
    }
    FARSTEP_RETURN_IF_ERROR(Post(number, call, give_up));
    while (answer.wait_for(kPollInterval) != std::future_status::ready) {
      FARSTEP_RETURN_IF_ERROR(give_up());
    }
    const ucx::Message message = answer.get();
    if (!receipt.ParseFromString(message.head)) return absl::InternalError("a malformed receipt");
    if (message.offer != nullptr) {
      FARSTEP_ASSIGN_OR_RETURN(buffer, devices_.inbound.Take(give_up));
      const absl::Status status = session_->Receive(message, buffer->data, give_up);
      buffer->spoilt = !status.ok();
      FARSTEP_RETURN_IF_ERROR(status);
    }
    return message.payload_bytes;
  }

  absl::Status Post(uint64_t number, const Call& call, const GiveUp& give_up) {
    const size_t bytes = call.PayloadBytes();
    const std::string head = Enclose(call).SerializeAsString();
    if (bytes > kMaxPayloadBytes) return Invalid("a frame may carry {} bytes", kMaxPayloadBytes);
    if (bytes == 0) return session_->Send(number, head, {}, give_up, nullptr);
    if (SendsFromGpu(call)) {
      GpuPayload& payload = *call.gpu_payload;
      FARSTEP_ASSIGN_OR_RETURN(const std::span<const std::byte> gathered, payload.Gather());
      return session_->Send(number, head, gathered, give_up, [&] { payload.EnterGpu(); });
    }
    FARSTEP_ASSIGN_OR_RETURN(const ucx::Buffers::Lease buffer, devices_.outbound.Take(give_up));
    FARSTEP_RETURN_IF_ERROR(call.CopyPayloadTo(buffer->data));
    absl::Status status = session_->Send(number, head, {buffer->data, bytes}, give_up, nullptr);
    buffer->spoilt = !status.ok();
    return status;
  }

  // The server may still read a failed push's memory on the GPU once that holds other bytes. That
  // does no harm only to a gradient, whose attempt is then discarded.
  bool SendsFromGpu(const Call& call) {
    const auto* push = dynamic_cast<const v1::PushRequest*>(&call.request);
    if (call.gpu_payload == nullptr || push == nullptr || push->field() != v1::FIELD_GRADIENT)
      return false;
    std::call_once(probed_, [&] {
      call.gpu_payload->EnterGpu();
      const std::string report = devices_.context->ProbeGpuMemory();
      gpu_direct_ = ucx::ReadsGpuMemory(transport_name(), report);
      if (report.empty()) return;
      Log(Severity::kNotice,
          fmt::format("{}: {}", transport_name(),
                      gpu_direct_ ? "gradients leave the GPU by GPUDirect RDMA"
                                  : "no GPUDirect RDMA, so gradients pass through the host"));
    });
    return gpu_direct_;
  }

  UcxDevices::Opened& devices_;
  std::once_flag probed_;
  bool gpu_direct_ = false;
  std::atomic<uint64_t> calls_ = 0;
  Mutex mutex_;
  std::map<uint64_t, std::promise<ucx::Message>> waiters_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<ucx::Session> session_;
  v1::TetherRequest tether_request_;
  v1::TetherReply tether_reply_;
  const Call tether_{
      .request = tether_request_, .reply = tether_reply_, .cancelled = [this] { return !alive(); }};
  std::future<absl::Status> untethered_;
};

class Ucx final : public DataTransport {
 public:
  Ucx(Endpoint& grpc, std::shared_ptr<UcxDevices> devices, bool loopback)
      : grpc_(grpc), devices_(std::move(devices)), loopback_(loopback) {}

  std::string name() const override {
    const MutexLock lock(mutex_);
    return line_ ? line_->transport_name() : "ucx";
  }
  bool OverNetwork() const override { return true; }

  absl::Status Connect(const Call& call) override { return LineFor(call).status(); }

  absl::Status Send(const Call& call) override {
    FARSTEP_ASSIGN_OR_RETURN(const std::shared_ptr<Line> line, LineFor(call));
    return line->Send(call);
  }

 private:
  // One caller opens it, and the others wait within their own limits.
  absl::StatusOr<std::shared_ptr<Line>> LineFor(const Call& call) {
    {
      const MutexLock lock(mutex_);
      while (opening_) {
        FARSTEP_RETURN_IF_ERROR(LimitsOf(call)());
        opened_.WaitUntil(mutex_, Clock::now() + kPollInterval);
      }
      if (line_ && line_->alive()) return line_;
      opening_ = true;
    }
    const absl::Cleanup done = [&] {
      const MutexLock lock(mutex_);
      opening_ = false;
      opened_.NotifyAll();
    };
    FARSTEP_ASSIGN_OR_RETURN(UcxDevices::Opened* const devices, devices_->Open(loopback_));
    auto line = std::make_shared<Line>(*devices);
    FARSTEP_RETURN_IF_ERROR(line->Open(grpc_, call));
    const MutexLock lock(mutex_);
    line_.swap(line);
    return line_;
  }

  Endpoint& grpc_;
  const std::shared_ptr<UcxDevices> devices_;
  const bool loopback_;
  mutable Mutex mutex_;
  CondVar opened_;
  bool opening_ ABSL_GUARDED_BY(mutex_) = false;
  std::shared_ptr<Line> line_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<UcxDevices> NewUcxDevices() { return std::make_shared<UcxDevices>(); }

std::unique_ptr<DataTransport> UcxTransport(Endpoint& grpc, std::shared_ptr<UcxDevices> devices,
                                            bool loopback) {
  return std::make_unique<Ucx>(grpc, std::move(devices), loopback);
}

}  // namespace farstep::client
