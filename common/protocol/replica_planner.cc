#include "common/protocol/replica_planner.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace farstep {
namespace {

enum Stage : uint8_t { kSingle, kLeaving, kOneHost, kShares, kStages };

// A step through all of `count` indices that soon lands in every part of the model, so that a
// newcomer's link is busy during every layer.
size_t ScatteringStride(size_t count) {
  auto stride = static_cast<size_t>(0.618 * static_cast<double>(count)) + 1;
  while (std::gcd(stride, count) > 1) ++stride;
  return stride;
}

}  // namespace

ReplicaPlanner::ReplicaPlanner(std::vector<Server> servers, std::span<const Chunk> chunks)
    : servers_(std::move(servers)), loads_(servers_.size()), served_(servers_.size()) {
  for (const Chunk& chunk : chunks) Count(chunk, 1);
  for (size_t server = 0; server < servers_.size(); ++server) {
    capacities_.push_back(std::max<int64_t>(loads_[server] + servers_[server].room, 1));
  }
}

double ReplicaPlanner::Fullness(const std::vector<int64_t>& loads, int server, int64_t more) const {
  return static_cast<double>(loads[server] + more) / static_cast<double>(capacities_[server]);
}

void ReplicaPlanner::Count(const Chunk& chunk, int sign) {
  const auto [primary, backup] = chunk.pair;
  loads_[primary] += sign * chunk.bytes;
  if (backup != primary) loads_[backup] += sign * chunk.bytes;
  served_[servers_[primary].live ? primary : backup] += sign * chunk.bytes;
}

template <typename Wanted>
std::optional<int> ReplicaPlanner::Choose(int64_t bytes, std::optional<int> other,
                                          Wanted wanted) const {
  const auto cost = [&](int server) {
    return std::pair(other && OnOneHost(server, *other), Fullness(loads_, server, bytes));
  };
  std::optional<int> best;
  for (int server = 0; server < std::ssize(servers_); ++server) {
    if (!Stays(server) || server == other || !wanted(server)) continue;
    if (!best || cost(server) < cost(*best)) best = server;
  }
  return best;
}

Pair ReplicaPlanner::Assign(int64_t bytes, int a, int b) {
  const bool swapped = Fullness(served_, b, bytes) < Fullness(served_, a, bytes);
  const Pair pair = swapped ? Pair{b, a} : Pair{a, b};
  Count({bytes, pair}, 1);
  return pair;
}

Pair ReplicaPlanner::Deal(int64_t bytes) {
  const auto any = [](int) { return true; };
  const auto live = std::ranges::find_if(servers_, &Server::live) - servers_.begin();
  const int first = Choose(bytes, std::nullopt, any).value_or(live);
  return Assign(bytes, first, Choose(bytes, first, any).value_or(first));
}

ReplicaPlanner::Copy ReplicaPlanner::Replace(size_t index, const Chunk& chunk, int kept,
                                             int target) {
  Count(chunk, -1);
  const int source = servers_[chunk.pair.primary].live ? chunk.pair.primary : chunk.pair.backup;
  return {index, source, target, Assign(chunk.bytes, kept, target)};
}

std::optional<ReplicaPlanner::Copy> ReplicaPlanner::Improve(size_t index, const Chunk& chunk,
                                                            int stage) {
  int kept = chunk.pair.primary;
  int other = chunk.pair.backup;
  const auto worth = [&](int server) {
    return std::tuple(servers_[server].live, Stays(server), -Fullness(loads_, server, 0));
  };
  if (worth(other) > worth(kept)) std::swap(kept, other);
  const bool single = kept == other || !servers_[other].live;
  const int due = single ? kSingle : Stays(other) ? kOneHost : kLeaving;
  if (stage != due && (stage != kShares || due != kOneHost)) return std::nullopt;

  const std::optional<int> target = Choose(chunk.bytes, kept, [&](int server) {
    if (chunk.pair.Has(server) || Fullness(loads_, server, chunk.bytes) > 1) return false;
    if (stage == kOneHost) return OnOneHost(kept, other) && !OnOneHost(kept, server);
    if (stage != kShares) return true;
    // Between newcomers, chunks go only to the later one, so that none goes back and forth.
    return servers_[server].newcomer && (!servers_[other].newcomer || other < server) &&
           (OnOneHost(kept, other) || !OnOneHost(kept, server)) &&
           Fullness(loads_, server, chunk.bytes) < Fullness(loads_, other, 0);
  });
  if (target) return Replace(index, chunk, kept, *target);
  if (stage <= kLeaving) unplaced_ += chunk.bytes;
  return std::nullopt;
}

std::vector<ReplicaPlanner::Copy> ReplicaPlanner::Mend(std::span<const Chunk> chunks) {
  std::vector<Copy> copies;
  std::vector<bool> planned(chunks.size());
  for (int stage = 0; stage < kStages && !chunks.empty(); ++stage) {
    const size_t stride = stage == kShares ? ScatteringStride(chunks.size()) : 1;
    for (size_t turn = 0; turn < chunks.size(); ++turn) {
      const size_t index = turn * stride % chunks.size();
      if (planned[index]) continue;
      if (const std::optional<Copy> copy = Improve(index, chunks[index], stage)) {
        planned[index] = true;
        copies.push_back(*copy);
      }
    }
  }
  return copies;
}

}  // namespace farstep
