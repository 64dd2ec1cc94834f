#include "client/transport/resolver.h"

#include <arpa/inet.h>
#include <netdb.h>

#include <array>
#include <atomic>
#include <map>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "client/transport/data_transport.h"
#include "common/base/mutex.h"
#include "common/base/status.h"
#include "common/protocol/error_detail.h"

namespace farstep::client {
namespace {

constexpr std::chrono::seconds kTimeToDescribe{2};

class NamedServer final : public Endpoint {
 public:
  NamedServer(ServerAddress server, Connector connect)
      : server_(std::move(server)),
        connect_(std::move(connect)),
        by_name_(connect_(server_.ToString())),
        current_(by_name_.get()) {}

  void ChooseTransport(Clock::time_point deadline) override {
    current_.load()->ChooseTransport(deadline);
  }
  int Lanes() const override { return current_.load()->Lanes(); }
  int64_t FrameBytes() const override { return current_.load()->FrameBytes(); }
  bool OverNetwork() const override { return current_.load()->OverNetwork(); }

  absl::Status Invoke(const Call& call) override {
    Endpoint* tried = current_;
    absl::Status status = tried->Invoke(call);
    if (status.ok() || tried != by_name_.get()) return status;
    const bool unresolved = ReasonOf(status) == v1::REASON_UNRESOLVED;
    const bool mistaken = ReasonOf(status) == v1::REASON_RESTARTED;
    return (unresolved || mistaken) && Pin(call, unresolved) ? current_.load()->Invoke(call)
                                                             : status;
  }

  // Pinning blocks, so it is left to a call that has a thread.
  void Begin(const Call& call, Done done) override {
    Endpoint* tried = current_;
    if (tried != by_name_.get()) return tried->Begin(call, std::move(done));
    tried->Begin(call, [this, &call, done = std::move(done)](const absl::Status& status) {
      const v1::Reason reason = ReasonOf(status);
      if (reason != v1::REASON_UNRESOLVED && reason != v1::REASON_RESTARTED) return done(status);
      Endpoint::Begin(call, done);
    });
  }

 private:
  // As the incarnation that the stamp names, if there is one. Without one, a refusal is an answer.
  static bool Answers(Endpoint& endpoint, const v1::Stamp* stamp, const Call& call) {
    v1::DescribeReply reply;
    const absl::Status status =
        endpoint.Invoke({.request = v1::DescribeRequest(),
                         .reply = reply,
                         .deadline = std::min(call.deadline, Clock::now() + kTimeToDescribe),
                         .cancelled = call.cancelled});
    if (stamp == nullptr) return status.ok() || absl::IsUnauthenticated(status);
    return status.ok() && reply.incarnation() == stamp->incarnation();
  }

  bool Pin(const Call& call, bool unresolved) {
    const MutexLock lock(mutex_);
    if (pinned_) return true;
    const v1::Stamp* stamp = StampOf(call.request);
    const absl::StatusOr<std::vector<ServerAddress>> candidates = Resolve(server_);
    if (!candidates.ok()) return false;
    const bool single = candidates->size() == 1;
    if (!unresolved && (stamp == nullptr || single)) return false;
    for (const ServerAddress& candidate : *candidates) {
      std::shared_ptr<Endpoint> endpoint = connect_(candidate.ToString());
      if (!single && !Answers(*endpoint, stamp, call)) continue;
      pinned_ = std::move(endpoint);
      current_ = pinned_.get();
      return true;
    }
    return false;
  }

  const ServerAddress server_;
  const Connector connect_;
  const std::shared_ptr<Endpoint> by_name_;
  Mutex mutex_;
  std::shared_ptr<Endpoint> pinned_ ABSL_GUARDED_BY(mutex_);
  std::atomic<Endpoint*> current_;
};

}  // namespace

bool MayBeMany(const ServerAddress& server) {
  const std::string& host = server.address.host;
  in_addr number{};
  return server.name.empty() && host != "localhost" && !host.starts_with('[') &&
         inet_pton(AF_INET, host.c_str(), &number) != 1;
}

absl::StatusOr<std::vector<ServerAddress>> Resolve(const ServerAddress& server) {
  const auto& [name, port] = server.address;
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  if (const int error = getaddrinfo(name.c_str(), nullptr, &hints, &list); error != 0) {
    return WithReason(
        Error(absl::StatusCode::kUnavailable,
              "server {}: cannot resolve {} ({}); check its spelling, and this host's DNS",
              server.ToString(), Quoted(name), gai_strerror(error)),
        v1::REASON_UNRESOLVED);
  }
  const absl::Cleanup release = [&] { freeaddrinfo(list); };
  // A socket address is its family and then its number, high byte first.
  std::map<std::string, std::string> hosts;
  for (const addrinfo* entry = list; entry != nullptr; entry = entry->ai_next) {
    std::array<char, NI_MAXHOST> host{};
    getnameinfo(entry->ai_addr, entry->ai_addrlen, host.data(), host.size(), nullptr, 0,
                NI_NUMERICHOST);
    hosts[{reinterpret_cast<const char*>(entry->ai_addr), entry->ai_addrlen}] =
        entry->ai_family == AF_INET6 ? fmt::format("[{}]", host.data()) : host.data();
  }
  std::vector<ServerAddress> servers;
  servers.reserve(hosts.size());
  for (const auto& [key, host] : hosts) servers.push_back({name, {host, port}});
  return servers;
}

std::shared_ptr<Endpoint> ConnectByName(const ServerAddress& server, Connector connect) {
  return std::make_shared<NamedServer>(server, std::move(connect));
}

}  // namespace farstep::client
