#include "client/transport/grpc.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "client/transport/data_transport.h"
#include "client/transport/received_error.h"
#include "common/base/mutex.h"
#include "common/base/random.h"
#include "common/base/resources.h"
#include "common/base/status.h"
#include "common/net/address.h"
#include "common/net/grpc_bytes.h"
#include "common/net/sockets.h"
#include "common/protocol/error_detail.h"
#include "common/protocol/wire.h"

namespace farstep::client {
namespace {

// One connection is parsed by one thread at a time, and Linux lets it have 4 MiB under way.
constexpr int kConnections = 4;
// One frame is being sent, one stored and one answered.
constexpr int kLanes = 3;
// How long gRPC may keep a call or its memory after the call should have ended.
constexpr std::chrono::milliseconds kPatience{500};
// How long calls ask first once the server was busy. Asking costs a round trip, but a refusal
// wastes the part of a frame that is already on its way.
constexpr std::chrono::seconds kAskFor{30};

// Lends memory to gRPC, and knows when it is back.
class Loans {
 public:
  grpc::Slice Lend(std::span<const std::byte> part) {
    const MutexLock lock(mutex_);
    ++open_;
    return {const_cast<std::byte*>(part.data()), part.size(), &Loans::Return, this};
  }

  bool WaitUntil(Clock::time_point deadline) {
    const MutexLock lock(mutex_);
    while (open_ > 0 && returned_.WaitUntil(mutex_, deadline)) continue;
    return open_ == 0;
  }

 private:
  static void Return(void* self) {
    auto& loans = *static_cast<Loans*>(self);
    const MutexLock lock(loans.mutex_);
    if (--loans.open_ == 0) loans.returned_.NotifyAll();
  }

  Mutex mutex_;
  CondVar returned_;
  int open_ ABSL_GUARDED_BY(mutex_) = 0;
};

grpc::ByteBuffer Encode(const Call& call, const ByteSpans& payload, Loans& loans) {
  std::vector<grpc::Slice> slices;
  slices.emplace_back(EncodeHead(call.request, SizeOf(payload)));
  for (const auto& part : payload) slices.push_back(loans.Lend(part));
  return {slices.data(), slices.size()};
}

absl::Status FromGrpc(const grpc::Status& status) {
  if (status.ok()) return absl::OkStatus();
  return ReceivedError(status.error_code(), status.error_message(),
                       FromGrpcDetails(status.error_details()));
}

bool IsBusy(const absl::Status& status) { return ReasonOf(status) == v1::REASON_BUSY; }

std::shared_ptr<grpc::Channel> NewChannel(const std::string& address, const Secrets& secrets) {
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : kGrpcArguments) arguments.SetInt(name, value);
  // Otherwise equal channels share one connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // A proxy that is set for downloads is no place for gradients.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  // Turns a connection that has gone silent into an error, and so into a retry.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 20'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000);
  const auto transport = secrets.ca.empty()
                             ? grpc::InsecureChannelCredentials()
                             : grpc::SslCredentials({secrets.ca, secrets.key, secrets.certificate});
  std::string target = address;
  if (const auto server = ParseServer(address); server.ok() && !server->name.empty()) {
    // The certificate is checked against the authority.
    arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, server->Unpinned());
    target = ServerAddress{"", server->address}.ToString();
  }
  return grpc::CreateCustomChannel("dns:///" + target, transport, arguments);
}

// The calls that are open without a thread of their own. The process has one thread for all of
// them, for as long as a connection that has made one lasts.
class OpenCalls {
 public:
  struct Open {
    Open(const Call& call, Endpoint::Done done) : call(call), done(std::move(done)) {}

    const Call& call;
    Endpoint::Done done;
    grpc::ClientContext context;
    std::unique_ptr<grpc::GenericClientAsyncResponseReader> reader;
    grpc::ByteBuffer reply;
    grpc::Status status;
    std::optional<Clock::time_point> cancelled;
  };

  static absl::StatusOr<std::shared_ptr<OpenCalls>> Shared() {
    static auto* const kMutex = new Mutex();
    static auto* const kShared = new std::weak_ptr<OpenCalls>();
    const MutexLock lock(*kMutex);
    std::shared_ptr<OpenCalls> calls = kShared->lock();
    if (calls) return calls;
    calls = std::make_shared<OpenCalls>();
    FARSTEP_RETURN_IF_ERROR(
        StartThreads([&] { calls->thread_ = std::thread(&OpenCalls::Poll, calls.get()); }));
    *kShared = calls;
    return calls;
  }

  ~OpenCalls() {
    queue_.Shutdown();
    if (thread_.joinable()) thread_.join();
  }

  // Its context is complete.
  void Start(std::unique_ptr<Open> open, grpc::GenericStub& stub) {
    const grpc::Slice request(open->call.request.SerializeAsString());
    const MutexLock lock(mutex_);
    Open& own = *open;
    open_.emplace(&own, std::move(open));
    own.reader =
        stub.PrepareUnaryCall(&own.context, MethodPath(own.call.request), {&request, 1}, &queue_);
    own.reader->StartCall();
    own.reader->Finish(&own.reply, &own.status, &own);
  }

 private:
  void Poll() {
    for (Clock::time_point look = Clock::now();;) {
      void* tag = nullptr;
      bool ok = false;
      const auto event =
          queue_.AsyncNext(&tag, &ok, std::chrono::system_clock::now() + kPollInterval);
      if (event == grpc::CompletionQueue::SHUTDOWN) return;
      if (event == grpc::CompletionQueue::GOT_EVENT) Finish(tag);
      if (Clock::now() < look) continue;
      look = Clock::now() + kPollInterval;
      CancelWhereAsked();
    }
  }

  void Finish(void* tag) {
    std::unique_ptr<Open> open;
    {
      const MutexLock lock(mutex_);
      open = std::move(open_.extract(tag).mapped());
    }
    absl::Status status = FromGrpc(open->status);
    if (status.ok()) status = Decode(ReceivedBytes(open->reply).parts(), open->call.reply).status();
    const Endpoint::Done done = std::move(open->done);
    open.reset();
    done(status);
  }

  void CancelWhereAsked() {
    const MutexLock lock(mutex_);
    for (const auto& [tag, open] : open_) {
      if (!open->cancelled && open->call.cancelled()) {
        open->context.TryCancel();
        open->cancelled = Clock::now();
      } else if (open->cancelled && Clock::now() - kPatience > *open->cancelled) {
        ShutDownSocketsTo(open->context.peer());
      }
    }
  }

  grpc::CompletionQueue queue_;
  Mutex mutex_;
  std::map<void*, std::unique_ptr<Open>> open_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

class GrpcConnection final : public Endpoint {
 public:
  GrpcConnection(const std::string& address, const Secrets& secrets)
      : authorization_(secrets.authorization) {
    for (int i = 0; i < kConnections; ++i) channels_.emplace_back(address, secrets);
  }

  int Lanes() const override { return kLanes; }

  absl::Status Invoke(const Call& call) override {
    Channel& channel = *std::ranges::min_element(
        channels_, {}, [](const Channel& candidate) { return candidate.calls.load(); });
    // A call without a deadline carries nothing, so it does not count as load.
    const int load = call.deadline == Clock::time_point::max() ? 0 : 1;
    channel.calls += load;
    const absl::Cleanup done = [&] { channel.calls -= load; };

    grpc::ByteBuffer reply;
    if (absl::Status status = Exchange(channel, call, reply); !status.ok()) {
      if (IsBusy(status)) ask_until_ = Clock::now() + kAskFor;
      // Once a connection has failed, calls fail without polling, and gRPC would notice only every
      // five seconds that its next try has succeeded. This wait polls.
      if (absl::IsUnavailable(status)) {
        const Clock::duration spare = (call.deadline - Clock::now()) / 4;
        channel.channel->WaitForConnected(std::chrono::system_clock::now() +
                                          std::min<Clock::duration>(kPollInterval, spare));
      }
      return status;
    }
    const ReceivedBytes received(reply);
    FARSTEP_ASSIGN_OR_RETURN(const ByteSpans payload, Decode(received.parts(), call.reply));
    return call.deliver ? call.deliver(payload) : absl::OkStatus();
  }

  void Begin(const Call& call, Done done) override {
    const absl::StatusOr<std::shared_ptr<OpenCalls>> calls = OpenCalls::Shared();
    if (!calls.ok()) return done(calls.status());
    std::call_once(began_, [&] { open_calls_ = *calls; });
    auto open = std::make_unique<OpenCalls::Open>(call, std::move(done));
    Prepare(call, open->context);
    (*calls)->Start(std::move(open), channels_.front().stub);
  }

 private:
  struct Channel {
    Channel(const std::string& address, const Secrets& secrets)
        : channel(NewChannel(address, secrets)), stub(channel) {}
    std::shared_ptr<grpc::Channel> channel;
    grpc::GenericStub stub;
    std::atomic<int> calls = 0;
    // Set by the first call that is answered, since only then is the address known.
    std::once_flag answered;
    std::optional<CloseOnFork> close_on_fork;
  };

  void Prepare(const Call& call, grpc::ClientContext& context) const {
    if (!authorization_.empty()) context.AddMetadata(kAuthorizationKey, authorization_);
    const std::string caller = CallerOf(call.request);
    context.AddMetadata(kCallerKey, caller.empty() ? name_ : caller);
    if (call.deadline != Clock::time_point::max()) {
      context.set_deadline(std::chrono::system_clock::now() + (call.deadline - Clock::now()));
    }
  }

  // When a server stops reading in the middle of a write, gRPC neither ends the call nor gives up
  // its memory, whatever the deadline. Shutting the socket down does both.
  absl::Status Exchange(Channel& channel, const Call& call, grpc::ByteBuffer& reply) const {
    using std::chrono::system_clock;
    FARSTEP_ASSIGN_OR_RETURN(const ByteSpans payload, call.PayloadOnHost());
    Loans loans;
    grpc::Status status;
    std::string peer;
    grpc::CompletionQueue queue;
    void* tag = nullptr;
    bool ok = false;
    {
      grpc::ClientContext context;
      Prepare(call, context);
      Clock::time_point end = call.deadline;
      const auto await = [&] {
        while (queue.AsyncNext(&tag, &ok, system_clock::now() + kPollInterval) !=
               grpc::CompletionQueue::GOT_EVENT) {
          const Clock::time_point now = Clock::now();
          if (now < end && call.cancelled()) {
            context.TryCancel();
            end = now;
          }
          if (now - kPatience > end) ShutDownSocketsTo(context.peer());
        }
        return ok;
      };
      if (Clock::now() < ask_until_.load()) {
        context.AddMetadata(kAskKey, "1");
        const auto stream = channel.stub.PrepareCall(&context, MethodPath(call.request), &queue);
        // After an operation that fails, Finish says why.
        stream->StartCall(&status);
        if (await()) {
          stream->ReadInitialMetadata(&status);
          await();
          stream->WriteLast(Encode(call, payload, loans), {}, &status);
          await();
          stream->Read(&reply, &status);
          await();
        }
        stream->Finish(&status, &status);
        await();
      } else {
        const auto reader = channel.stub.PrepareUnaryCall(&context, MethodPath(call.request),
                                                          Encode(call, payload, loans), &queue);
        reader->StartCall();
        reader->Finish(&reply, &status, &status);
        await();
      }
      if (status.ok()) {
        std::call_once(channel.answered, [&] { channel.close_on_fork.emplace(context.peer()); });
      } else {
        peer = context.peer();
      }
    }
    absl::Status outcome = FromGrpc(status);
    for (const Clock::time_point end = Clock::now() + kPatience;
         !loans.WaitUntil(Clock::now() + std::chrono::milliseconds(1));) {
      // gRPC makes progress on its sockets only while some thread polls.
      queue.AsyncNext(&tag, &ok, system_clock::now() + std::chrono::milliseconds(1));
      // A busy server still reads, but its link may be slow to take the rest of a refused frame.
      if (IsBusy(outcome) && Clock::now() < call.deadline && !call.cancelled()) continue;
      if (Clock::now() > end) ShutDownSocketsTo(peer);
    }
    return outcome;
  }

  const std::string authorization_;
  const std::string name_ = fmt::format("client {:016x}", RandomId());
  std::atomic<Clock::time_point> ask_until_ = Clock::time_point::min();
  std::once_flag began_;
  std::shared_ptr<OpenCalls> open_calls_;
  std::deque<Channel> channels_;
};

}  // namespace

std::shared_ptr<Endpoint> ConnectGrpc(const std::string& address, const Secrets& secrets) {
  return std::make_shared<GrpcConnection>(address, secrets);
}

}  // namespace farstep::client
