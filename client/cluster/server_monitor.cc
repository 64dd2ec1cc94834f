#include "client/cluster/server_monitor.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/protocol/error_detail.h"

namespace farstep::client {
namespace {

using Standing = ServerClient::Standing;

constexpr int kTicksToFailover = 10;
// A server counts as answering if it is no later than this.
constexpr int kLateTicks = 2;

}  // namespace

Clock::duration FailoverOf(const JobOptions& options) {
  return Seconds(std::min(options.failover, options.timeout / 4));
}

ServerMonitor::ServerMonitor(const JobOptions& options, v1::Stamp stamp, v1::View view,
                             ViewDecider* decider)
    : options_(options),
      failover_(FailoverOf(options)),
      stamp_(std::move(stamp)),
      decider_(decider),
      view_number_(view.number()),
      view_(std::move(view)),
      turn_(options.rank) {}

void ServerMonitor::Stop() {
  {
    const MutexLock lock(mutex_);
    stopped_ = true;
    changed_.NotifyAll();
  }
  if (thread_.joinable()) thread_.join();
}

void ServerMonitor::Watch(const std::shared_ptr<ServerClient>& client) {
  std::shared_ptr<Endpoint> endpoint = options_.connect(client->address());
  const MutexLock lock(mutex_);
  const v1::Member& member = view_.members(size());
  client->BecomeMember(member.host(), failover_);
  servers_.push_back({client, std::move(endpoint)});
  if (member.given_up()) client->Worsen(decider_ ? Standing::kDropping : Standing::kGivenUp);
  agreed_ = false;
}

absl::Status ServerMonitor::Start() {
  return StartThreads([this] { thread_ = std::thread(&ServerMonitor::Run, this); });
}

v1::View ServerMonitor::view() const {
  const MutexLock lock(mutex_);
  return view_;
}

std::vector<v1::Draining> ServerMonitor::draining() const {
  const MutexLock lock(mutex_);
  std::vector<v1::Draining> draining;
  draining.reserve(servers_.size());
  for (const Server& server : servers_) draining.push_back(server.draining);
  return draining;
}

void ServerMonitor::SetObstacle(std::string obstacle) {
  const MutexLock lock(mutex_);
  obstacle_ = std::move(obstacle);
}

void ServerMonitor::Learn(const v1::View& view) {
  const MutexLock lock(mutex_);
  LearnLocked(view);
}

void ServerMonitor::LearnLocked(const v1::View& view) {
  if (view.number() <= view_.number() || view.members_size() < view_.members_size()) return;
  view_ = view;
  view_number_ = view.number();
  agreed_ = false;
  for (int server = 0; server < size(); ++server) {
    if (!view_.members(server).given_up()) continue;
    servers_[server].client->Worsen(decider_ ? Standing::kDropping : Standing::kGivenUp);
  }
  if (decider_ != nullptr) Enforce();
}

void ServerMonitor::Enforce() {
  if (agreed_) return;
  agreed_ = true;
  for (int server = 0; server < size(); ++server) {
    if (!IsLive(server) || servers_[server].view == view_.number()) continue;
    agreed_ = false;
    if (!servers_[server].awaited) Ping(server);
  }
  if (!agreed_) return;
  for (int server = 0; server < size(); ++server) {
    if (servers_[server].client->standing() != Standing::kDropping) continue;
    servers_[server].client->Worsen(Standing::kGivenUp);
    Ping(server);
  }
  changed_.NotifyAll();
}

absl::Status ServerMonitor::AwaitAgreement() {
  const Clock::time_point deadline = Clock::now() + Seconds(options_.timeout);
  for (;;) {
    {
      const MutexLock lock(mutex_);
      Enforce();
      // One that is let go in good order frees its memory before this returns.
      const auto done = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
        return agreed_ && std::ranges::none_of(servers_, [](const Server& server) {
                 return server.client->given_up() && server.pinging && server.unanswered == 0;
               });
      };
      if (!done()) changed_.WaitUntil(mutex_, Clock::now() + kPollInterval);
      if (done()) return absl::OkStatus();
      FARSTEP_RETURN_IF_ERROR(fenced_);
      for (int server = 0; server < size() && Clock::now() >= deadline; ++server) {
        if (!IsLive(server) || servers_[server].view == view_.number()) continue;
        return Error(absl::StatusCode::kUnavailable,
                     "server {} does not answer, and the job cannot go on without it",
                     servers_[server].client->address());
      }
    }
    if (options_.interrupted && options_.interrupted()) return absl::CancelledError("interrupted");
  }
}

void ServerMonitor::Ping(int server) {
  Server& own = servers_[server];
  if (own.pinging || stopped_) return;
  v1::PingRequest request;
  *request.mutable_stamp() = stamp_;
  request.mutable_stamp()->set_incarnation(view_.members(server).incarnation());
  request.set_known_view(view_.number());
  if (decider_ != nullptr) {
    if (own.view != view_.number()) *request.mutable_view() = view_;
    request.set_failover(std::chrono::duration<double>(failover_).count());
    request.set_obstacle(obstacle_);
  }
  for (int other = 0; other < size(); ++other) {
    if (servers_[other].client->standing() == Standing::kSilent) request.add_silent(other);
  }
  const auto ping = [this, server, request, endpoint = own.endpoint] {
    v1::PingReply reply;
    // A ping that was lost does not keep the next one from being sent for long.
    const absl::Status status = endpoint->Invoke({.request = request,
                                                  .reply = reply,
                                                  .deadline = Clock::now() + failover_ * 2 / 3,
                                                  .cancelled = [this] { return stopped_.load(); }});
    const MutexLock lock(mutex_);
    Heard(server, request, status, reply);
  };
  own.awaited = own.pinging = pings_.Add(ping).ok();
}

void ServerMonitor::Heard(int server, const v1::PingRequest& request, const absl::Status& status,
                          const v1::PingReply& reply) {
  Server& own = servers_[server];
  own.pinging = false;
  changed_.NotifyAll();
  if (!IsLive(server)) {
    const bool told = request.has_view() && request.view().members(server).given_up();
    own.dismissed = absl::IsNotFound(status) || absl::IsAborted(status);
    if (decider_ != nullptr && agreed_ && status.ok() && !told) Ping(server);
    return;
  }
  if (absl::IsAborted(status)) fenced_ = At("server " + own.client->address(), status);
  // One that has only just joined may still have an earlier member's end to tell.
  const bool stale =
      ReasonOf(status) == v1::REASON_GIVEN_UP && decider_ != nullptr && own.view == 0;
  if (IsLossOfJob(status) && !stale) own.failure = MessageOf(status);
  if (!status.ok()) return;
  own.awaited = false;
  own.unanswered = own.blamed = 0;
  own.draining = reply.draining();
  last_answer_ = ticks_;
  if (decider_ == nullptr) {
    own.client->ClearSilence();
    if (reply.has_view()) LearnLocked(reply.view());
    return;
  }
  for (const uint32_t accused : reply.silent()) {
    if (accused < servers_.size()) servers_[accused].accused = true;
  }
  if (request.has_view()) own.view = request.view().number();
  Enforce();
}

ServerSet ServerMonitor::Tick() {
  ++ticks_;
  ServerSet answering(size());
  for (int server = 0; server < size(); ++server) {
    Server& own = servers_[server];
    if (own.awaited) ++own.unanswered;
    answering[server] = IsLive(server) && own.unanswered <= kLateTicks && own.failure.empty();
  }
  const bool others_answer =
      decider_ != nullptr ? decider_->Suffice(answering) : ticks_ - last_answer_ <= kLateTicks;
  for (Server& own : servers_) {
    if (own.awaited && others_answer) ++own.blamed;
  }
  return answering;
}

void ServerMonitor::PingAll() {
  for (int server = 0; server < size(); ++server) {
    if (IsLive(server)) Ping(server);
  }
  // One at a time, since most of them never answer again.
  const auto dismissing = [](const Server& own) { return own.client->given_up() && own.pinging; };
  if (!agreed_ || std::ranges::any_of(servers_, dismissing)) return;
  for (int tried = 0; tried < size(); ++tried) {
    turn_ = (turn_ + 1) % size();
    if (!IsLive(turn_) && !servers_[turn_].dismissed) return Ping(turn_);
  }
}

void ServerMonitor::PingForOverdueCalls() {
  bool troubled = false;
  for (int server = 0; server < size(); ++server) {
    Server& own = servers_[server];
    if (!IsLive(server)) continue;
    own.overdue = own.client->Overdue() ? own.overdue + 1 : 0;
    if (own.blamed >= kTicksToFailover || !own.failure.empty())
      own.client->Worsen(Standing::kSilent);
    troubled |= own.overdue >= kLateTicks || own.awaited;
    // Seldom, since all ranks may be waiting at one server for a slow one.
    if (own.awaited || own.overdue % (kTicksToFailover / 2) == kLateTicks) Ping(server);
  }
  for (int tried = 0; troubled && tried < size(); ++tried) {
    turn_ = (turn_ + 1) % size();
    if (IsLive(turn_) && !servers_[turn_].awaited) return Ping(turn_);
  }
}

void ServerMonitor::GiveUpOnTheSilent(ServerSet answering) {
  std::vector<int> silent;
  std::vector<std::string> reasons;
  {
    const MutexLock lock(mutex_);
    for (int server = 0; server < std::ssize(answering); ++server) {
      Server& own = servers_[server];
      const bool accused = std::exchange(own.accused, false);
      if (!IsLive(server)) continue;
      std::string reason = own.failure;
      if (reason.empty() && own.blamed >= kTicksToFailover) reason = "it does not answer";
      if (reason.empty() && accused) reason = "a rank or another server cannot reach it";
      if (reason.empty()) continue;
      ServerSet rest = answering;
      rest[server] = false;
      if (!decider_->Suffice(rest)) continue;
      answering = std::move(rest);
      silent.push_back(server);
      reasons.push_back(fmt::format("server {} ({})", own.client->address(), reason));
    }
  }
  if (silent.empty()) return;
  const absl::StatusOr<v1::View> view = decider_->Decide([&](v1::View& next) {
    for (const int server : silent) next.mutable_members(server)->set_given_up(true);
  });
  const std::string names = absl::StrJoin(reasons, ", ");
  if (view.ok()) {
    LogWarning("training goes on without {}", names);
    return Learn(*view);
  }
  if (std::exchange(last_warning_, names) != names) {
    LogWarning("training cannot go on without {}: {}", names, MessageOf(view.status()));
  }
  const MutexLock lock(mutex_);
  if (absl::IsAborted(view.status())) fenced_ = view.status();
}

void ServerMonitor::Run() {
  for (;;) {
    ServerSet answering;
    {
      const MutexLock lock(mutex_);
      const Clock::time_point next = Clock::now() + failover_ / kTicksToFailover;
      while (!stopped_ && changed_.WaitUntil(mutex_, next)) continue;
      if (stopped_ || !fenced_.ok()) return;
      answering = Tick();
      decider_ != nullptr ? PingAll() : PingForOverdueCalls();
    }
    if (decider_ != nullptr) GiveUpOnTheSilent(std::move(answering));
  }
}

}  // namespace farstep::client
