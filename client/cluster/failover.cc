#include "client/cluster/failover.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <optional>
#include <set>

#include "common/base/status.h"

namespace farstep::client {
namespace {

using Standing = ServerClient::Standing;

std::optional<int> FirstAvailable(const ServerClients& clients, std::span<const int> candidates) {
  std::optional<int> doubtful;
  for (size_t i = 0; i < (candidates.empty() ? clients.size() : candidates.size()); ++i) {
    const int server = candidates.empty() ? static_cast<int>(i) : candidates[i];
    const Standing standing = clients[server]->standing();
    if (standing <= Standing::kMember) return server;
    if (!doubtful && standing != Standing::kGivenUp) doubtful = server;
  }
  return doubtful;
}

// Those that have not been given up on. Without replicas, only the first counts.
std::vector<int> Remaining(const ServerClients& clients) {
  if (clients[0]->standing() == Standing::kAlone) return {0};
  std::vector<int> servers(clients.size());
  std::iota(servers.begin(), servers.end(), 0);
  std::erase_if(servers, [&](int server) { return clients[server]->given_up(); });
  return servers;
}

// The first that is on another host than the first of all. Otherwise the second, if there is one.
int StandbyAmong(const ServerClients& clients, std::span<const int> servers) {
  const auto apart = std::ranges::find_if(
      servers, [&](int server) { return clients[server]->host() != clients[servers[0]]->host(); });
  return apart != servers.end() ? *apart : servers[servers.size() > 1 ? 1 : 0];
}

}  // namespace

absl::Status CallFirstAvailable(
    const ServerClients& clients, std::span<const int> candidates, const Cancelled& cancelled,
    absl::FunctionRef<absl::Status(int server, const Cancelled&)> call) {
  for (;;) {
    const std::optional<int> server = FirstAvailable(clients, candidates);
    if (!server) return absl::NotFoundError("the job has given up on every server that had this");
    std::atomic<bool> replaced = false;
    absl::Status status = call(*server, [&] {
      if (FirstAvailable(clients, candidates) != server) replaced = true;
      return replaced || cancelled();
    });
    if (!IsGivenUp(status) && !(absl::IsCancelled(status) && replaced && !cancelled())) {
      return status;
    }
  }
}

absl::Status CallFirstAndStandbys(const ServerClients& clients,
                                  absl::FunctionRef<absl::Status(int server)> call) {
  for (std::set<int> called;;) {
    const std::vector<int> servers = Remaining(clients);
    if (servers.empty()) return GivenUp();
    // The first comes last, so that what any rank has heard there is on the standbys too.
    const std::array due = {StandbyAmong(clients, servers), servers[servers.size() > 1 ? 1 : 0],
                            servers[0]};
    const auto* next =
        std::ranges::find_if(due, [&](int server) { return !called.contains(server); });
    if (next == due.end()) return absl::OkStatus();
    FARSTEP_RETURN_IF_ERROR(UnlessGivenUp(call(*next)));
    called.insert(*next);
  }
}

std::vector<int> StateKeepers(const ServerClients& clients, const ServerSet& leaving) {
  std::vector<int> servers = Remaining(clients);
  const auto stays = [&](int server) { return server >= std::ssize(leaving) || !leaving[server]; };
  const auto staying =
      std::stable_partition(servers.begin(), servers.end(), stays) - servers.begin();
  if (servers.size() < 2) return servers;
  return {servers[0],
          StandbyAmong(clients, std::span(servers).first(std::max<size_t>(staying, 2)))};
}

}  // namespace farstep::client
