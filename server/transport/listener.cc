#include "server/transport/listener.h"

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/resource_quota.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <future>
#include <map>
#include <optional>
#include <utility>

#include "common/base/mutex.h"
#include "common/base/resources.h"
#include "common/base/status.h"
#include "common/net/address.h"
#include "common/net/grpc_bytes.h"
#include "common/net/grpc_start.h"
#include "common/net/sockets.h"
#include "common/protocol/error_detail.h"
#include "common/protocol/wire.h"
#include "farstep/v1/optimizer.pb.h"
#include "server/transport/pollers.h"
#include "server/transport/reflection.h"
#include "server/transport/transport_acceptor.h"

namespace farstep::server {
namespace {

using google::protobuf::Message;
using google::protobuf::MethodDescriptor;

constexpr std::string_view kHealthCheckPath = "/grpc.health.v1.Health/Check";
constexpr const char* kServing = "\x08\x01";  // A HealthCheckResponse.
constexpr int kPayloadField = 15;
// Calls that can arrive at once without a turn in gRPC's backlog.
constexpr int kExpectedCalls = 16;
// What a call that waits for the ranks counts as until it has been read. All ranks send one at
// once.
constexpr int64_t kNoteBytes = 32 << 10;
constexpr int kPingTimeoutMs = 3'600'000;

const google::protobuf::ServiceDescriptor& Service() {
  return *v1::Stamp::descriptor()->file()->FindServiceByName("Optimizer");
}

Clock::time_point DeadlineOf(const grpc::ServerContext& context) {
  const auto now = std::chrono::system_clock::now();
  if (context.deadline() > now + std::chrono::years(10)) return Clock::time_point::max();
  return ServerDeadline(context.deadline() - now);
}

std::unique_ptr<Message> New(const google::protobuf::Descriptor* type) {
  auto* factory = google::protobuf::MessageFactory::generated_factory();
  return std::unique_ptr<Message>(factory->GetPrototype(type)->New());
}

std::optional<std::string_view> Metadata(const grpc::ServerContext& context, const char* key) {
  const auto found = context.client_metadata().find(key);
  if (found == context.client_metadata().end()) return std::nullopt;
  return std::string_view(found->second.data(), found->second.size());
}

absl::StatusOr<Rights> CheckToken(const Secrets& secrets, const grpc::ServerContext& context) {
  const auto given = Metadata(context, kAuthorizationKey);
  const Rights rights = secrets.RightsOf(given.value_or(""));
  if (rights != Rights::kNone) return rights;
  return Error(absl::StatusCode::kUnauthenticated,
               "{}; give the file that holds the server's, in $FARSTEP_TOKEN_FILE, --token-file or "
               "credentials=",
               given ? "the token is wrong" : "a token is needed");
}

std::shared_ptr<grpc::ServerCredentials> TransportOf(const Secrets& secrets) {
  if (secrets.certificate.empty()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      secrets.ca.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                         : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = secrets.ca;
  options.pem_key_cert_pairs.push_back({secrets.key, secrets.certificate});
  return grpc::SslServerCredentials(options);
}

grpc::ByteBuffer BufferOf(const std::string& bytes) {
  const grpc::Slice slice(bytes);
  return {&slice, 1};
}

// What a listener's calls share.
struct Port {
  Port(Endpoint& endpoint, Secrets secrets, const TrafficLimits& limits)
      : secrets(std::move(secrets)), admission(limits), acceptor(endpoint, admission) {
    for (int i = 0; i < Service().method_count(); ++i) {
      methods[MethodPath(*New(Service().method(i)->input_type()))] = Service().method(i);
    }
  }

  const Secrets secrets;
  std::map<std::string, const MethodDescriptor*> methods;  // By path.
  AdmissionControl admission;
  TransportAcceptor acceptor;
  // Generic, since generated code reads a request before anyone can refuse it, and copies its
  // payload into a string.
  grpc::AsyncGenericService service;
  std::unique_ptr<grpc::ServerCompletionQueue> queue;
  Pollers pollers;

  Mutex mutex;
  CondVar drained;
  int exchanges ABSL_GUARDED_BY(mutex) = 0;
};

// One call, from before it arrives until gRPC is done with it, when it deletes itself. Each step
// ends by starting one operation, whose completion may run the next step on another thread at once.
class Exchange {
 public:
  static void Expect(Port& port) {
    auto* exchange = new Exchange(port);
    exchange->context_.AsyncNotifyWhenDone(&exchange->closed_);
    port.service.RequestCall(&exchange->context_, &exchange->stream_, port.queue.get(),
                             port.queue.get(), exchange->Then(&Exchange::OnArrived));
  }

  // Takes what the queue gives.
  static void Complete(void* tag, bool ok) {
    const Event event = *static_cast<Event*>(tag);
    (event.exchange->*event.step)(ok);
  }

 private:
  using Step = void (Exchange::*)(bool ok);
  struct Event {
    Exchange* exchange;
    Step step;
  };

  explicit Exchange(Port& port) : port_(port) {
    const MutexLock lock(port_.mutex);
    ++port_.exchanges;
  }

  void* Then(Step step) {
    next_.step = step;
    return &next_;
  }

  void OnArrived(bool ok) {
    // The server has stopped, and a call that never began is not closed either.
    if (!ok) return Delete();
    Expect(port_);
    // Probes have no token, so their request is not read: a stranger could make it any size.
    if (context_.method() == kHealthCheckPath) return Reply(BufferOf(kServing));
    const absl::StatusOr<Rights> rights = CheckToken(port_.secrets, context_);
    if (!rights.ok()) return Fail(rights.status());
    read_only_ = *rights != Rights::kAll;
    if (const auto found = port_.methods.find(context_.method()); found != port_.methods.end()) {
      method_ = found->second;
    } else if (!IsReflection(context_.method())) {
      return Fail(absl::UnimplementedError("the server has no such method; compare the versions"));
    }

    const std::string peer = context_.peer();
    const std::string_view host = std::string_view(peer).substr(0, peer.rfind(':'));
    const std::string caller(
        Metadata(context_, kCallerKey).value_or(host).substr(0, kMaxCallerBytes));
    std::function<void()> invite;
    if (Metadata(context_, kAskKey)) {
      invite = [this] { stream_.SendInitialMetadata(Then(&Exchange::Read)); };
    }
    if (method_ != nullptr) request_message_ = New(method_->input_type());
    const bool brief = method_ != nullptr && WaitsForRanks(*request_message_);
    const absl::StatusOr<bool> admitted =
        port_.admission.Enter(permit_, peer, caller, invite, brief ? kNoteBytes : kMaxPayloadBytes);
    if (!admitted.ok()) return Fail(admitted.status());
    if (*admitted) invite ? invite() : Read(true);
  }

  void Read(bool ok) {
    if (!ok) return Fail(absl::CancelledError());
    stream_.Read(&request_,
                 Then(method_ != nullptr ? &Exchange::OnRequest : &Exchange::OnQuestion));
  }

  void OnRequest(bool ok) {
    if (!ok) return Fail(Invalid("the call has no request"));
    const bool pulls = method_->output_type()->FindFieldByNumber(kPayloadField) != nullptr;
    port_.admission.Charge(permit_, request_.Length() + (pulls ? kMaxPayloadBytes : 0));
    reply_message_ = New(method_->output_type());
    if (WaitsForRanks(*request_message_)) {
      // Its few bytes would keep a whole read buffer for as long as it lasts.
      const absl::Status decoded =
          Decode(ReceivedBytes(request_).parts(), *request_message_).status();
      request_.Clear();
      if (!decoded.ok()) return Conclude(decoded);
      return port_.acceptor.Begin(call_.emplace(MakeCall({})),
                                  [this](const absl::Status& status) { Conclude(status); });
    }
    static const auto* const kNoThread =
        new absl::Status(Busy("the system gives it no more threads"));
    absl::Status status = *kNoThread;
    port_.pollers.Block([&] {
      try {
        status = Answer();
      } catch (const std::exception& error) {
        status = Error(absl::StatusCode::kInternal, "the call failed: {}", error.what());
      }
    });
    request_.Clear();
    Conclude(status);
  }

  Call MakeCall(ByteSpans payload) {
    // A copy, because gRPC holds a reply for as long as its reader stalls, and a borrowed slot
    // would then hold up the job, even for the trainer that takes it over.
    const auto copy_payload = [this](const ByteSpans& parts) {
      PartReader reader(parts);
      grpc_slice slice = grpc_slice_malloc(reader.remaining());
      reader.CopyTo(GRPC_SLICE_START_PTR(slice), reader.remaining());
      reply_payload_ = grpc::Slice(slice, grpc::Slice::STEAL_REF);
      return absl::OkStatus();
    };
    return {.request = *request_message_,
            .reply = *reply_message_,
            .payload = std::move(payload),
            .deliver = copy_payload,
            .deadline = DeadlineOf(context_),
            .cancelled = [this] { return cancelled_.load(); },
            .transport_name = "grpc",
            .read_only = read_only_};
  }

  absl::Status Answer() {
    std::optional<ReceivedBytes> received(request_);
    request_.Clear();
    FARSTEP_ASSIGN_OR_RETURN(ByteSpans payload, Decode(received->parts(), *request_message_));
    if (payload.empty()) received.reset();
    return port_.acceptor.Invoke(MakeCall(std::move(payload)));
  }

  void Conclude(const absl::Status& status) {
    grpc::ByteBuffer reply;
    if (status.ok()) {
      const auto payload_bytes = static_cast<int64_t>(reply_payload_.size());
      const std::array slices = {grpc::Slice(EncodeHead(*reply_message_, payload_bytes)),
                                 reply_payload_};
      reply = grpc::ByteBuffer(slices.data(), slices.size());
    }
    reply_payload_ = {};
    request_message_.reset();
    reply_message_.reset();
    port_.admission.Charge(permit_, status.ok() ? reply.Length() : 0);
    status.ok() ? Reply(reply) : Fail(status);
  }

  // Reflection is the one stream: it lasts until the client has no more questions.
  void OnQuestion(bool ok) {
    if (!ok) return stream_.Finish(grpc::Status::OK, Then(&Exchange::OnFinished));
    const absl::StatusOr<std::string> answer = Reflect(Service(), ReceivedBytes(request_).parts());
    request_.Clear();
    if (!answer.ok()) return Fail(answer.status());
    stream_.Write(BufferOf(*answer), Then(&Exchange::Read));
  }

  void Reply(const grpc::ByteBuffer& reply) {
    stream_.WriteAndFinish(reply, {}, grpc::Status::OK, Then(&Exchange::OnFinished));
  }

  void Fail(const absl::Status& status) {
    stream_.Finish(
        {static_cast<grpc::StatusCode>(status.code()), MessageOf(status), ToGrpcDetails(status)},
        Then(&Exchange::OnFinished));
  }

  void OnFinished(bool) {
    port_.admission.Leave(permit_);
    Release();
  }

  // Runs beside the steps, at any time after the call has arrived.
  void OnClosed(bool) {
    cancelled_ = true;
    if (port_.admission.Withdraw(permit_)) Fail(absl::CancelledError());
    Release();
  }

  void Release() {
    if (--holders_ == 0) Delete();
  }

  void Delete() {
    Port& port = port_;
    delete this;
    const MutexLock lock(port.mutex);
    if (--port.exchanges == 0) port.drained.NotifyAll();
  }

  Port& port_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};
  Event next_{this, nullptr};
  Event closed_{this, &Exchange::OnClosed};
  std::atomic<int> holders_ = 2;  // The steps, and `closed_`.
  std::atomic<bool> cancelled_ = false;
  bool read_only_ = true;
  AdmissionControl::Permit permit_;
  const MethodDescriptor* method_ = nullptr;  // Null for reflection.
  grpc::ByteBuffer request_;
  std::unique_ptr<Message> request_message_;
  std::unique_ptr<Message> reply_message_;
  grpc::Slice reply_payload_;
  std::optional<Call> call_;  // One that waits without a thread.
};

class GrpcListener final : public Listener {
 public:
  GrpcListener(Endpoint& endpoint, Secrets secrets, const TrafficLimits& limits)
      : port_(endpoint, std::move(secrets), limits) {}

  ~GrpcListener() override {
    if (server_) {
      // Deferred only if there is no thread to be had.
      const auto stopped = std::async(std::launch::async | std::launch::deferred, [this] {
        server_->Shutdown(std::chrono::system_clock::now() + kPollInterval);
      });
      // gRPC finishes a write whatever the deadline, even to a client that has stopped reading.
      while (stopped.wait_for(10 * kPollInterval) == std::future_status::timeout) {
        ShutDownSocketsAt(number_);
      }
      if (stopped.wait_for(Clock::duration()) == std::future_status::deferred) {
        ShutDownSocketsAt(number_);
        stopped.wait();
      }
    }
    {
      // No operation may start on a queue that has been shut down.
      const MutexLock lock(port_.mutex);
      while (port_.exchanges > 0) port_.drained.Wait(port_.mutex);
    }
    if (port_.queue) port_.queue->Shutdown();
    port_.pollers.Join();
  }

  absl::Status Bind(const std::string& text, const TrafficLimits& limits, Offer offer) {
    FARSTEP_ASSIGN_OR_RETURN(const Address address, ParseAddress(text));
    if (offer.shm) port_.acceptor.OpenShm();
    if (offer.ucx)
      FARSTEP_RETURN_IF_ERROR(At("--ucx", port_.acceptor.OpenUcx(address.IsLoopback())));
    grpc::ServerBuilder builder;
    for (const auto& [name, value] : kGrpcArguments) builder.AddChannelArgument(name, value);
    // Otherwise a second server would share the port, and get half of the connections.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    // Notices a host that has vanished, but bears with a trainer that a debugger has stopped.
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kPingTimeoutMs);
    // Newer gRPC also gives every ping one minute by default. No public header names the setting.
    builder.AddChannelArgument("grpc.http2.ping_timeout_ms", kPingTimeoutMs);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5'000);
    // Bounds the refusals that a client leaves unread. Above the limit on calls, so that a client
    // hears of that one instead of queueing in silence.
    builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 2 * limits.calls_per_connection);
    // gRPC checks a message's size only once it has all of it.
    builder.SetResourceQuota(grpc::ResourceQuota().Resize(limits.receive_buffer_bytes));
    builder.AddListeningPort(text, TransportOf(port_.secrets), &number_);
    builder.RegisterAsyncGenericService(&port_.service);
    port_.queue = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    port_.pollers.Start([this] {
      void* tag = nullptr;
      bool ok = false;
      if (!port_.queue->Next(&tag, &ok)) return false;
      Exchange::Complete(tag, ok);
      return true;
    });
    if (!server_ || number_ == 0) {
      return Error(absl::StatusCode::kUnavailable,
                   "cannot listen on {}: the port is taken or privileged, or the address is not "
                   "this machine's{}",
                   text,
                   port_.secrets.key.empty() ? "" : ", or the TLS key is not the certificate's");
    }
    for (int i = 0; i < kExpectedCalls; ++i) Exchange::Expect(port_);
    address_ = fmt::format("{}:{}", address.host, number_);
    return absl::OkStatus();
  }

  const std::string& address() const override { return address_; }
  AdmissionControl::Totals admission() const override { return port_.admission.totals(); }

 private:
  Port port_;
  std::unique_ptr<grpc::Server> server_;
  int number_ = 0;  // Of the port.
  std::string address_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Start(const std::string& address,
                                                          Endpoint& endpoint, Secrets secrets,
                                                          const TrafficLimits& limits,
                                                          Offer offer) {
  if (!secrets.ca.empty() && secrets.certificate.empty()) {
    return Invalid("mutual TLS needs the server's own certificate too");
  }
  AllowAllDescriptors();
  FARSTEP_RETURN_IF_ERROR(StartGrpc());
  auto listener = std::make_unique<GrpcListener>(endpoint, std::move(secrets), limits);
  absl::Status bound;
  FARSTEP_RETURN_IF_ERROR(StartThreads([&] { bound = listener->Bind(address, limits, offer); }));
  FARSTEP_RETURN_IF_ERROR(bound);
  return listener;
}

}  // namespace farstep::server
