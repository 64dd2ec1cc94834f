#include "client/coordination/placing.h"

#include <utility>

#include "absl/strings/str_join.h"
#include "client/cluster/check_rules.h"
#include "common/base/bytes.h"
#include "common/protocol/limits.h"
#include "common/protocol/placement.h"
#include "common/protocol/spill.h"
#include "common/protocol/state_layout.h"

namespace farstep::client {
namespace {

int64_t ChunkBytes(const v1::Tensor& tensor, int64_t elements, int64_t chunk) {
  return LayoutOf(tensor).HeldBytes(ChunkSize(elements, chunk), DtypeOf(tensor));
}

template <typename Deal>
void DealAll(v1::TensorList& added, Deal deal) {
  for (v1::Tensor& tensor : *added.mutable_tensors()) {
    const int64_t elements = *CountElements(tensor);
    for (int64_t chunk = 0; chunk < ChunkCount(elements); ++chunk) {
      deal(tensor, ChunkBytes(tensor, elements, chunk));
    }
  }
}

void PlaceOnce(v1::TensorList& added, const Catalog& catalog, std::vector<int64_t> capacities) {
  std::vector<int64_t> loads(capacities.size());
  for (const auto& [bytes, pair] : ChunksOf(catalog)) loads[pair.primary] += bytes;
  for (size_t server = 0; server < loads.size(); ++server) capacities[server] += loads[server];
  ChunkPlacer placer(std::move(capacities), std::move(loads));
  DealAll(added,
          [&](v1::Tensor& tensor, int64_t bytes) { tensor.add_placement(placer.Deal(bytes)); });
}

absl::Status PlaceTwice(v1::TensorList& added, const Catalog& catalog, ServerGroup& server_group,
                        const Descriptions& descriptions, const std::vector<int64_t>& rooms) {
  std::vector<ReplicaPlanner::Server> servers;
  servers.reserve(server_group.size());
  for (int server = 0; server < server_group.size(); ++server) {
    servers.push_back({.live = !server_group.client(server).given_up(),
                       .leaving = descriptions[server].draining() != v1::DRAINING_NO,
                       .host = server_group.client(server).host(),
                       .room = rooms[server]});
  }
  ReplicaPlanner planner(std::move(servers), ChunksOf(catalog));
  bool kept = true;
  DealAll(added, [&](v1::Tensor& tensor, int64_t bytes) {
    const Pair pair = planner.Deal(bytes);
    tensor.add_placement(pair.primary);
    tensor.add_backups(pair.backup);
    kept = kept && server_group.decider()->Keep(pair);
  });
  return kept ? absl::OkStatus() : absl::UnavailableError("two servers have failed at once");
}

}  // namespace

std::vector<ReplicaPlanner::Chunk> ChunksOf(const Catalog& catalog) {
  std::vector<ReplicaPlanner::Chunk> chunks;
  for (const Catalog::Entry& entry : catalog) {
    for (int chunk = 0; chunk < entry.spec.placement_size(); ++chunk) {
      chunks.push_back({ChunkBytes(entry.spec, entry.elements, chunk), PairOf(entry.spec, chunk)});
    }
  }
  return chunks;
}

absl::Status Place(v1::TensorList& added, const Catalog& catalog, ServerGroup& server_group) {
  FARSTEP_ASSIGN_OR_RETURN(
      const std::vector<v1::DescribeReply> servers,
      server_group.Broadcast<v1::DescribeReply>(v1::DescribeRequest(), server_group.timeout()));
  FARSTEP_RETURN_IF_ERROR(CheckRules(added, server_group, servers));
  const int copies = server_group.decider() != nullptr && server_group.Live().size() > 1 ? 2 : 1;
  int64_t needed = 0;
  int64_t slots = 0;
  int64_t parameters = 0;
  for (const v1::Tensor& tensor : added.tensors()) {
    const int64_t elements = *CountElements(tensor);
    needed += copies * LayoutOf(tensor).HeldBytes(elements, DtypeOf(tensor));
    slots += copies * LayoutOf(tensor).SlotBytes(elements, DtypeOf(tensor));
    parameters += elements;
    if (parameters > kMaxChunks * kChunkElements) {
      return Invalid("a job may have at most {} parameters", kMaxChunks * kChunkElements);
    }
  }
  int64_t free = 0;
  std::vector<Room> rooms;
  std::vector<std::string> shares;
  for (int server = 0; server < server_group.size(); ++server) {
    const v1::DescribeReply& own = servers[server];
    rooms.push_back(RoomOn(own, needed, slots));
    if (server_group.client(server).given_up()) continue;
    free += rooms.back().in_all;
    shares.push_back(fmt::format("{}: {} of {}", server_group.client(server).address(),
                                 FormatBytes(own.memory_free()), FormatBytes(own.memory_budget())));
    if (!own.has_spill()) continue;
    shares.back() += fmt::format(", and {} of {} on disk, where the {} for gradients cannot go",
                                 FormatBytes(own.spill().free()), FormatBytes(own.spill().budget()),
                                 FormatBytes(slots));
  }
  if (needed > free) {
    return Error(
        absl::StatusCode::kResourceExhausted,
        "the state of {} parameters needs {}{}, but the servers have {} free ({}); use more "
        "servers or larger ones (`farstep serve --memory`), a disk (`--spill-dir`, "
        "`--spill`), or end other jobs",
        parameters, FormatExactly(needed), copies > 1 ? " with replicas=2" : "",
        FormatExactly(free), absl::StrJoin(shares, ", "));
  }

  if (server_group.decider() != nullptr) {
    return PlaceTwice(added, catalog, server_group, servers, Shares(rooms, needed));
  }
  PlaceOnce(added, catalog, Shares(rooms, needed));
  return absl::OkStatus();
}

}  // namespace farstep::client
