#include "client/coordination/recruiter.h"

#include <algorithm>
#include <set>
#include <utility>

#include "client/cluster/discovery.h"
#include "common/base/log.h"
#include "common/net/address.h"

namespace farstep::client {
namespace {

std::string Unpinned(const std::string& address) {
  const absl::StatusOr<ServerAddress> parsed = ParseServer(address);
  return parsed.ok() ? parsed->Unpinned() : address;
}

// Those that the job has had come before its spares.
std::vector<std::string> EntriesToAsk(const JobOptions& options, const v1::View& view) {
  std::map<std::string, bool> left;
  std::vector<std::string> entries = options.servers;
  for (const v1::Member& member : view.members()) {
    left[member.address()] = member.left();
    if (member.given_up()) entries.push_back(member.address());
  }
  entries.insert(entries.end(), options.spares.begin(), options.spares.end());
  std::erase_if(entries, [&](const std::string& entry) { return left[entry]; });
  // A server that has restarted under a name may have another address.
  std::ranges::transform(entries, entries.begin(), Unpinned);
  std::set<std::string> seen;
  std::erase_if(entries, [&](const std::string& entry) { return !seen.insert(entry).second; });
  return entries;
}

}  // namespace

Recruiter::Recruiter(const JobOptions& options, const ServerMonitor& monitor, uint64_t job,
                     bool networked)
    : options_(options),
      monitor_(monitor),
      job_(job),
      networked_(networked),
      failover_(FailoverOf(options)) {
  const absl::Status started =
      StartThreads([this] { thread_ = std::thread(&Recruiter::Run, this); });
  if (!started.ok()) LogWarning("no server will be replaced: {}", MessageOf(started));
}

Recruiter::~Recruiter() {
  {
    const MutexLock lock(mutex_);
    stopped_ = true;
    stopped_changed_.NotifyAll();
  }
  if (thread_.joinable()) thread_.join();
}

Recruiter::Need Recruiter::NeedIn(const v1::View& view) const {
  const std::vector<v1::Draining> draining = monitor_.draining();
  Need need{view.number(), static_cast<int>(view.size())};
  for (int server = 0; server < view.members_size(); ++server) {
    const bool stays = server >= std::ssize(draining) || draining[server] == v1::DRAINING_NO;
    if (stays && !view.members(server).given_up()) --need.servers;
  }
  return need;
}

std::vector<Recruiter::Candidate> Recruiter::Take() {
  {
    const MutexLock lock(mutex_);
    if (found_.empty()) return {};
  }
  const Need need = NeedIn(monitor_.view());
  const MutexLock lock(mutex_);
  std::vector<Candidate> found = std::exchange(found_, {});
  const bool current = std::exchange(looked_for_, {}) == need;
  return current ? found : std::vector<Candidate>();
}

bool Recruiter::Exhausted() const {
  const Need need = NeedIn(monitor_.view());
  const MutexLock lock(mutex_);
  return need.servers <= 0 || !thread_.joinable() || (looked_for_ == need && found_.empty());
}

std::vector<Recruiter::Candidate> Recruiter::Ask(const v1::View& view) const {
  const std::vector<std::string> entries = EntriesToAsk(options_, view);
  const std::vector<std::string> members = AddressesOf(view, LiveIn(view));
  const auto stopped = [this] { return stopped_.load(); };
  std::vector<std::vector<Candidate>> answers(entries.size());
  const auto ask = [&](size_t entry) {
    std::vector<Discovered> addresses = {{entries[entry]}};
    if (networked_) addresses = Discover(entries[entry], options_.connect, failover_ / 3, stopped);
    for (const auto& [address, status] : addresses) {
      if (!status.ok() || std::ranges::count(members, address) > 0) continue;
      Candidate candidate{address};
      const absl::Status answer = ServerClient(address, options_.connect(address))
                                      .Invoke({.request = v1::DescribeRequest(),
                                               .reply = candidate.description,
                                               .deadline = Clock::now() + failover_ / 3,
                                               .cancelled = stopped});
      if (answer.ok()) answers[entry].push_back(std::move(candidate));
    }
  };
  {
    TaskQueue threads(CallThreads());
    for (size_t entry = 0; entry < entries.size(); ++entry) {
      threads.Add([&ask, entry] { ask(entry); }).IgnoreError();
    }
  }
  std::vector<Candidate> candidates;
  for (auto& some : answers) std::ranges::move(some, std::back_inserter(candidates));
  return candidates;
}

// Each return of a server that keeps failing would cost another pause.
bool Recruiter::IsDue(const v1::View& view, uint64_t incarnation) {
  const int64_t times = std::ranges::count(view.members(), incarnation, &v1::Member::incarnation);
  if (times == 0) return true;
  const auto since = returned_.try_emplace({incarnation, times}, Clock::now()).first->second;
  return Clock::now() - since >= failover_ * (int64_t{1} << std::min<int64_t>(2 * times - 2, 10));
}

void Recruiter::Look(bool patient) {
  const v1::View view = monitor_.view();
  const Need need = NeedIn(view);
  if (need.servers <= 0) return;
  std::vector<Candidate> found = Ask(view);
  std::set<uint64_t> taken;
  for (const v1::Member& member : view.members()) {
    if (!member.given_up() || member.left()) taken.insert(member.incarnation());
  }
  const auto has_namesake = [&](const v1::DescribeReply& server) {
    return std::any_of(server.jobs().begin(), server.jobs().end(), [&](const v1::JobSummary& job) {
      return job.keep() && job.name() == options_.name && job.id() != job_;
    });
  };
  const MutexLock lock(mutex_);
  std::erase_if(found, [&](const Candidate& candidate) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const v1::DescribeReply& server = candidate.description;
    return !taken.insert(server.incarnation()).second || server.draining() != v1::DRAINING_NO ||
           has_namesake(server) || refused_.contains(server.incarnation()) ||
           (patient && !IsDue(view, server.incarnation()));
  });
  found.resize(std::min<size_t>(found.size(), need.servers));
  found_ = std::move(found);
  looked_for_ = need;
}

void Recruiter::Refuse(uint64_t incarnation) {
  const MutexLock lock(mutex_);
  refused_.insert(incarnation);
}

void Recruiter::Run() {
  for (;;) {
    {
      const MutexLock lock(mutex_);
      const Clock::time_point next = Clock::now() + failover_ / 10;
      while (!stopped_ && stopped_changed_.WaitUntil(mutex_, next)) continue;
      if (stopped_) return;
    }
    Look();
  }
}

}  // namespace farstep::client
