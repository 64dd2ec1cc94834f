#include "tests/simulation/network.h"

#include <utility>

#include "common/base/status.h"
#include "tests/simulation/scheduler.h"

namespace farstep::simulation {
namespace {

enum Mishap : uint8_t { kLostRequest, kLostReply, kRepeat, kLate, kSlow, kMishaps };

absl::Status Broken() { return absl::UnavailableError("the connection broke"); }

}  // namespace

Clock::duration UpTo(double seconds) {
  return Clock::duration(Random(Seconds(seconds).count() + 1));
}

struct Network::Message {
  explicit Message(const Call& call) : request(call.request.New()), reply(call.reply.New()) {
    request->CopyFrom(call.request);
    for (const auto& part : call.payload) payload.insert(payload.end(), part.begin(), part.end());
  }

  std::unique_ptr<google::protobuf::Message> request;
  std::unique_ptr<google::protobuf::Message> reply;
  std::vector<std::byte> payload;
  std::vector<std::byte> reply_payload;
};

class Network::Line final : public Endpoint {
 public:
  Line(Network& network, std::shared_ptr<Process> caller, int server)
      : network_(network), caller_(std::move(caller)), server_(server) {}

  int Lanes() const override { return 2; }
  absl::Status Invoke(const Call& call) override { return network_.Carry(caller_, server_, call); }

 private:
  Network& network_;
  const std::shared_ptr<Process> caller_;
  const int server_;
};

Network::Network(std::vector<std::string> hosts, int mishaps_one_in)
    : hosts_(std::move(hosts)), mishaps_one_in_(mishaps_one_in), servers_(hosts_.size()) {
  for (int server = 0; server < size(); ++server) Start(server);
}

Network::~Network() {
  closing_ = true;
  for (int server = 0; server < size(); ++server) Kill(server);
  while (!repeats_.empty()) {
    for (std::thread& repeat : std::exchange(repeats_, {})) repeat.join();
  }
  // A server's own threads may still be calling another one.
  std::this_thread::sleep_for(4 * kPollInterval);
  killed_.clear();
}

Connector Network::From(const std::shared_ptr<Process>& process) {
  return [this, process](const std::string& address) {
    return std::make_shared<Line>(*this, process, std::stoi(address));
  };
}

void Network::Start(int server) {
  const auto process = std::make_shared<Process>(Process{.server = server});
  auto started = std::make_shared<server::Server>(
      server::ServerOptions{.memory = 64 << 20,
                            .threads = 1,
                            .available = [] { return int64_t{1} << 30; },
                            .host = hosts_[server],
                            .connect = From(process)});
  servers_[server] = {process, std::move(started)};
}

void Network::Kill(int server) {
  if (!IsUp(server)) return;
  const Running running = std::exchange(servers_[server], {});
  running.process->dead = true;
  killed_.push_back(running.server);
  // The caller may be one of that server's own threads, with a lock held.
  repeats_.emplace_back([stopped = running.server] { stopped->Stop(); });
}

absl::Status Network::Tell(int server, const Call& call) const {
  const std::shared_ptr<server::Server> running = servers_[server].server;
  return running ? running->Invoke(call) : Broken();
}

v1::DescribeReply Network::Describe(int server) const {
  v1::DescribeReply reply;
  Tell(server, {.request = v1::DescribeRequest(), .reply = reply}).IgnoreError();
  return reply;
}

absl::Status Network::AwaitLink(const Process& caller, int server, const Call& call) const {
  std::this_thread::sleep_for(UpTo(300e-6));
  for (;;) {
    if (caller.dead || closing_) return absl::AbortedError("the process was killed");
    if (!cut || !cut(caller, server)) return absl::OkStatus();
    if (call.cancelled()) return absl::CancelledError("the call was cancelled");
    if (Clock::now() >= call.deadline) return absl::DeadlineExceededError("no answer");
    std::this_thread::sleep_until(std::min(call.deadline, Clock::now() + kPollInterval));
  }
}

absl::Status Network::Handle(int server, Message& message, const Call& limits) {
  const Running running = servers_[server];
  if (!running.server) return absl::UnavailableError("connection refused");
  const auto keep = [&](const ByteSpans& parts) {
    for (const auto& part : parts) {
      message.reply_payload.insert(message.reply_payload.end(), part.begin(), part.end());
    }
    return absl::OkStatus();
  };
  const bool endless = limits.deadline == Clock::time_point::max();
  absl::Status status = running.server->Invoke(
      {.request = *message.request,
       .reply = *message.reply,
       .payload = {message.payload},
       .deliver = keep,
       .deadline = endless ? limits.deadline : ServerDeadline(limits.deadline - Clock::now()),
       .cancelled = limits.cancelled});
  if (on_message && !endless && message.request->GetDescriptor() != v1::PingRequest::descriptor())
    on_message();
  return running.process->dead ? Broken() : status;
}

void Network::RepeatLater(const std::shared_ptr<Process>& caller, int server, const Call& call) {
  repeats_.emplace_back([this, caller, server, message = std::make_shared<Message>(call)] {
    const Clock::time_point due = Clock::now() + UpTo(Random(4) == 0 ? 8 : 0.003);
    while (!closing_ && Clock::now() < due) {
      std::this_thread::sleep_until(std::min(due, Clock::now() + std::chrono::seconds(1)));
    }
    if (closing_ || (cut && cut(*caller, server))) return;
    Handle(server, *message,
           {.request = *message->request,
            .reply = *message->reply,
            .deadline = Clock::now() + std::chrono::milliseconds(200)})
        .IgnoreError();
  });
}

absl::Status Network::Carry(const std::shared_ptr<Process>& caller, int server, const Call& call) {
  if (on_message && typeid(call.request) != typeid(v1::PingRequest)) on_message();
  FARSTEP_RETURN_IF_ERROR(AwaitLink(*caller, server, call));
  const bool fails = mishaps_one_in_ > 0 && Random(mishaps_one_in_) == 0;
  const uint64_t mishap = fails ? Random(kMishaps) : uint64_t{kMishaps};
  if (mishap == kRepeat || mishap == kLate) RepeatLater(caller, server, call);
  if (mishap == kLostRequest || mishap == kLate) return Broken();
  if (mishap == kSlow) std::this_thread::sleep_for(UpTo(0.1));

  Message message(call);
  Call limits = call;
  limits.cancelled = [&] { return caller->dead || call.cancelled(); };
  absl::Status status = Handle(server, message, limits);
  FARSTEP_RETURN_IF_ERROR(AwaitLink(*caller, server, call));
  if (mishap == kLostReply) return Broken();
  FARSTEP_RETURN_IF_ERROR(status);
  call.reply.CopyFrom(*message.reply);
  return call.deliver ? call.deliver({message.reply_payload}) : absl::OkStatus();
}

}  // namespace farstep::simulation
