#include "common/protocol/replicas.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "common/base/status.h"
#include "common/protocol/error_detail.h"
#include "common/protocol/limits.h"

namespace farstep {

v1::Pair ToWire(Pair pair) {
  v1::Pair wire;
  wire.set_primary(pair.primary);
  wire.set_backup(pair.backup);
  return wire;
}

v1::Piece PieceOf(ChunkId id) {
  v1::Piece piece;
  piece.set_tensor(id.tensor);
  piece.set_chunk(id.chunk);
  return piece;
}

v1::Relocation RelocationOf(ChunkId id, Pair pair) {
  v1::Relocation relocation;
  relocation.set_tensor(id.tensor);
  relocation.set_chunk(id.chunk);
  *relocation.mutable_pair() = ToWire(pair);
  return relocation;
}

void AddPairs(const v1::Tensor& tensor, Pairs& pairs) {
  for (int chunk = 0; chunk < tensor.placement_size(); ++chunk) pairs.insert(PairOf(tensor, chunk));
}

Pairs PairsOf(const v1::JobSummary& job) {
  Pairs pairs;
  for (const v1::Pair& pair : job.pairs()) pairs.insert(PairOf(pair));
  return pairs;
}

void Relocate(const v1::Relocation& relocation, v1::Tensor& tensor) {
  if (tensor.backups().empty()) *tensor.mutable_backups() = tensor.placement();
  tensor.set_placement(static_cast<int>(relocation.chunk()), relocation.pair().primary());
  tensor.set_backups(static_cast<int>(relocation.chunk()), relocation.pair().backup());
}

bool HaveEveryChunk(const ServerSet& servers, const Pairs& pairs) {
  const auto has = [&](int server) {
    return server >= 0 && server < std::ssize(servers) && servers[server];
  };
  return std::count(servers.begin(), servers.end(), true) > 0 &&
         std::ranges::all_of(pairs,
                             [&](Pair pair) { return has(pair.primary) || has(pair.backup); });
}

absl::Status CheckView(const v1::View& view) {
  const auto well_formed = [](const v1::Member& member) {
    return !member.address().empty() && std::ssize(member.address()) <= kMaxNameBytes &&
           std::ssize(member.host()) <= kMaxNameBytes;
  };
  if (view.number() > 0 && !view.members().empty() && view.members_size() <= kMaxServers &&
      std::all_of(view.members().begin(), view.members().end(), well_formed) &&
      std::ssize(view.folder()) <= kMaxReasonBytes &&
      std::ssize(view.divergence()) <= kMaxReasonBytes) {
    return absl::OkStatus();
  }
  return Invalid("a view needs a number, and 1 to {} members with addresses of up to {} bytes",
                 kMaxServers, kMaxNameBytes);
}

bool IsNewer(const v1::View& view, const v1::View& than) {
  const auto key = [](const v1::View& of) {
    return std::tuple(of.epoch().number(), of.epoch().id(), of.number());
  };
  return key(view) > key(than);
}

ServerSet LiveIn(const v1::View& view) {
  ServerSet live;
  for (const v1::Member& member : view.members()) live.push_back(!member.given_up());
  return live;
}

std::vector<std::string> AddressesOf(const v1::View& view, const ServerSet& servers) {
  std::vector<std::string> addresses;
  for (int server = 0; server < view.members_size(); ++server) {
    if (servers[server]) addresses.push_back(view.members(server).address());
  }
  return addresses;
}

absl::Status GivenUp() {
  return WithReason(absl::NotFoundError("the job has given up on this server"),
                    v1::REASON_GIVEN_UP);
}

}  // namespace farstep
