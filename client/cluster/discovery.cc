#include "client/cluster/discovery.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <future>
#include <optional>
#include <set>
#include <thread>

#include "absl/strings/str_join.h"
#include "client/cluster/server_client.h"
#include "client/transport/resolver.h"
#include "common/base/log.h"
#include "common/base/resources.h"
#include "common/base/status.h"
#include "common/protocol/limits.h"
#include "farstep/v1/optimizer.pb.h"

namespace farstep::client {
namespace {

// What the other family of a dual-stack name is given, once one has answered in full.
constexpr std::chrono::milliseconds kTimeForOtherFamily{250};
constexpr std::chrono::milliseconds kResolveEvery{250};

struct Probe {
  std::string address;
  bool ipv6 = false;
  std::atomic<uint64_t> incarnation = 0;  // Zero until it has answered.
  std::shared_future<absl::Status> result;
};
using Probes = std::deque<Probe>;

// Whether one family has answered in full, and the other may be just the same servers again.
bool OneFamilyCovers(const Probes& probes) {
  return std::ranges::any_of(std::array{false, true}, [&](bool ipv6) {
    std::multiset<uint64_t> own;
    for (const Probe& probe : probes) {
      if (probe.ipv6 == ipv6) own.insert(probe.incarnation);
    }
    return !own.contains(0) && 2 * own.size() >= probes.size() &&
           std::ranges::all_of(probes, [&](const Probe& probe) {
             return probe.incarnation == 0 || own.contains(probe.incarnation);
           });
  });
}

Probes Ask(const std::vector<ServerAddress>& candidates, const Connector& connect,
           Clock::time_point deadline, const std::function<bool()>& cancelled) {
  std::atomic<bool> stop = false;
  Probes probes;
  for (const ServerAddress& candidate : candidates) {
    Probe& probe = probes.emplace_back();
    probe.address = candidate.ToString();
    probe.ipv6 = candidate.address.host.starts_with('[');
    const auto describe = [&] {
      v1::DescribeReply reply;
      absl::Status status = ServerClient(probe.address, connect(probe.address))
                                .Invoke({.request = v1::DescribeRequest(),
                                         .reply = reply,
                                         .deadline = deadline,
                                         .cancelled = [&] { return stop.load(); }});
      if (status.ok()) probe.incarnation = reply.incarnation();
      return status;
    };
    const absl::Status started =
        StartThreads([&] { probe.result = std::async(std::launch::async, describe); });
    if (!started.ok()) {
      std::promise<absl::Status> failure;
      failure.set_value(started);
      probe.result = failure.get_future();
    }
  }
  Clock::time_point enough = Clock::time_point::max();
  for (const Probe& probe : probes) {
    while (probe.result.wait_for(kPollInterval) != std::future_status::ready) {
      enough = OneFamilyCovers(probes) ? std::min(enough, Clock::now() + kTimeForOtherFamily)
                                       : Clock::time_point::max();
      if (Clock::now() >= enough || (!stop && cancelled && cancelled())) stop = true;
    }
  }
  return probes;
}

}  // namespace

std::vector<Discovered> Discover(const std::string& address, const Connector& connect,
                                 Clock::duration timeout, const std::function<bool()>& cancelled) {
  const absl::StatusOr<ServerAddress> server = ParseServer(address);
  if (!server.ok() || !MayBeMany(*server)) return {{address, server.status()}};
  const Clock::time_point deadline = Clock::now() + timeout;
  // A service's name may appear a moment after its servers.
  absl::StatusOr<std::vector<ServerAddress>> candidates = Resolve(*server);
  for (; !candidates.ok(); candidates = Resolve(*server)) {
    if (Clock::now() + kResolveEvery >= deadline) return {{address, candidates.status()}};
    if (cancelled && cancelled()) return {{address, absl::CancelledError("interrupted")}};
    std::this_thread::sleep_for(kResolveEvery);
  }
  if (candidates->size() == 1) return {{address}};
  if (std::ssize(*candidates) > 2 * kMaxServers) {
    return {{address, Invalid("{} has {} addresses, and a job may have {} servers", address,
                              candidates->size(), kMaxServers)}};
  }

  const Probes probes = Ask(*candidates, connect, Clock::now() + timeout, cancelled);
  const bool covered = OneFamilyCovers(probes);
  std::vector<Discovered> found;
  std::vector<std::string> silent;
  std::set<uint64_t> seen;
  for (const Probe& probe : probes) {
    const absl::Status& status = probe.result.get();
    // Whatever refuses a call is there, and is not the server that has answered.
    const bool absent = absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) ||
                        absl::IsCancelled(status);
    if (absent && covered) {
      silent.push_back(probe.address);
    } else if (!status.ok() || seen.insert(probe.incarnation).second) {
      found.push_back({probe.address, status});
    }
  }
  if (!silent.empty()) {
    Log(Severity::kNotice,
        fmt::format("no answer from {}, which is taken for the same servers by another IP version",
                    absl::StrJoin(silent, ", ")));
  }
  if (found.size() == 1) return {{address}};
  return found;
}

absl::StatusOr<std::vector<std::string>> DiscoverAll(const std::vector<std::string>& addresses,
                                                     const JobOptions& options) {
  const auto timeout = std::min<Clock::duration>(Seconds(options.timeout), kConnectTimeout);
  std::vector<std::string> servers;
  for (const std::string& address : addresses) {
    const std::vector<Discovered> found =
        Discover(address, options.connect, timeout, options.interrupted);
    absl::Status first_error;
    int failures = 0;
    for (const auto& [server, status] : found) {
      servers.push_back(server);
      first_error.Update(status);
      failures += status.ok() ? 0 : 1;
    }
    if (found.size() == 1) {
      FARSTEP_RETURN_IF_ERROR(first_error);
      continue;
    }
    FARSTEP_RETURN_IF_ERROR(At(fmt::format("{} of the {} servers of {} cannot be used; mend them, "
                                           "or list the others by address",
                                           failures, found.size(), address),
                               first_error));
    Log(Severity::kNotice, fmt::format("{} stands for {} servers", address, found.size()));
  }
  return servers;
}

}  // namespace farstep::client
