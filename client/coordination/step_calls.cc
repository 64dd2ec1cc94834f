#include "client/coordination/step_calls.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "checkpoint/shard.h"
#include "client/base/proto_convert.h"

namespace farstep::client {
namespace {

// Every chunk's state is compared at least once in so many commits.
constexpr int64_t kCommitsPerSweep = 1024;
// Fewer take less time to send than the two keepers' calls take one after the other.
constexpr size_t kFewStateBytes = 64 << 10;

std::vector<ChunkId> ChunksToCompare(const Catalog& catalog, uint64_t version) {
  int64_t chunks = 0;
  for (const Catalog::Entry& entry : catalog) chunks += entry.spec.placement_size();
  const int64_t count = (chunks + kCommitsPerSweep - 1) / kCommitsPerSweep;
  std::vector<ChunkId> chosen;
  if (chunks == 0) return chosen;
  int64_t next = static_cast<int64_t>(version % ((chunks + count - 1) / count)) * count;
  for (uint32_t id = 0; std::cmp_less(id, catalog.size()); ++id) {
    const int size = catalog[id].spec.placement_size();
    for (; next < size && std::ssize(chosen) < count; ++next) {
      chosen.push_back({id, static_cast<uint32_t>(next)});
    }
    next -= size;
  }
  return chosen;
}

// Goes through what the servers have said of their chunks, in the order in which they were asked.
class SealReader {
 public:
  SealReader(ServerGroup& servers, const Catalog& catalog, std::vector<v1::SealReply> replies)
      : servers_(servers), catalog_(catalog), replies_(std::move(replies)), live_(replies_.size()) {
    for (const int server : servers.Live()) {
      live_[server] = true;
      for (const v1::Piece& piece : replies_[server].unforwarded()) {
        const ChunkId id = ChunkIdOf(piece);
        // Its tensor may have been dropped since.
        if (std::cmp_less(id.tensor, catalog.size()) &&
            id.chunk < catalog[id.tensor].chunks.size() &&
            PairOf(catalog[id.tensor].spec, id.chunk).primary == server) {
          unforwarded.insert(id);
        }
      }
    }
  }

  // The next value of each of the chunk's copies, which must be the same.
  template <typename Field>
  auto Next(ChunkId id, Field field, std::vector<int>& cursors, const char* what)
      -> absl::StatusOr<std::decay_t<decltype(field(v1::SealReply())[0])>> {
    const Pair pair = PairOf(catalog_[id.tensor].spec, id.chunk);
    std::optional<std::decay_t<decltype(field(v1::SealReply())[0])>> first;
    for (const int server : {pair.primary, pair.backup}) {
      if (!live_[server] || (first && pair.primary == pair.backup)) continue;
      const auto& values = field(replies_[server]);
      if (cursors[server] == values.size()) {
        return Error(absl::StatusCode::kInternal, "server {} reported too few chunks",
                     servers_.client(server).address());
      }
      const auto value = values[cursors[server]++];
      if (!first) first = value;
      if (std::bit_cast<uint64_t>(*first) != std::bit_cast<uint64_t>(value) &&
          !unforwarded.contains(id)) {
        return Diverged(id, pair, what);
      }
    }
    if (!first) return absl::InternalError("the job has given up on both copies of a chunk");
    return *first;
  }

  std::set<ChunkId> unforwarded;

 private:
  absl::Status Diverged(ChunkId id, Pair pair, const char* what) {
    const std::string where = Shortened(
        fmt::format("servers {} and {} differ in the {} of chunk {} of tensor {}",
                    servers_.client(pair.primary).address(), servers_.client(pair.backup).address(),
                    what, id.chunk, catalog_[id.tensor].spec.name()));
    FARSTEP_RETURN_IF_ERROR(
        servers_.ChangeView([&](v1::View& view) { view.set_divergence(where); }));
    return Error(
        absl::StatusCode::kDataLoss,
        "{}, so one of them is wrong; check their memory and their builds, then resume the "
        "job from a checkpoint",
        where);
  }

  ServerGroup& servers_;
  const Catalog& catalog_;
  const std::vector<v1::SealReply> replies_;
  ServerSet live_;
};

}  // namespace

absl::StatusOr<Sealed> SealAll(ServerGroup& servers, const Catalog& catalog,
                               std::span<const v1::Proposal> proposals, const v1::Record& draft) {
  v1::SealRequest request;
  *request.mutable_tensors() = draft.tensors();
  for (const v1::Proposal& proposal : proposals) {
    for (const auto& [tensor, generation] : proposal.step().generations()) {
      if (generation > 0) (*request.mutable_generations())[tensor] = generation;
    }
  }
  // A load that has failed may have reached one copy only.
  const bool comparing = servers.decider() != nullptr && !draft.tensors().empty();
  const std::vector<ChunkId> compared =
      comparing ? ChunksToCompare(catalog, servers.version) : std::vector<ChunkId>();
  const auto adjust = [&](int server, v1::SealRequest& own) {
    own.mutable_frames()->Resize(servers.options().ranks, 0);
    for (int rank = 0; rank < std::ssize(proposals); ++rank) {
      // A rank has sent nothing to a server that has only just joined.
      const auto& frames = proposals[rank].step().frames();
      if (server < frames.size()) own.set_frames(rank, frames[server]);
    }
    for (const ChunkId id : compared) {
      if (PairOf(catalog[id.tensor].spec, id.chunk).Has(server)) *own.add_compared() = PieceOf(id);
    }
  };
  FARSTEP_ASSIGN_OR_RETURN(std::vector<v1::SealReply> replies,
                           servers.Broadcast<v1::SealReply>(request, servers.timeout(), adjust));

  SealReader reader(servers, catalog, std::move(replies));
  const auto sums = [](const v1::SealReply& reply) -> const auto& { return reply.sums(); };
  const auto checksums = [](const v1::SealReply& reply) -> const auto& {
    return reply.checksums();
  };
  Sealed sealed{.unforwarded = reader.unforwarded};
  // In chunk order, so that the norm does not depend on the placement.
  std::vector<int> cursors(servers.size());
  for (const uint32_t tensor : draft.tensors()) {
    double& total = sealed.squares.emplace_back();
    for (uint32_t chunk = 0; chunk < catalog[tensor].chunks.size(); ++chunk) {
      FARSTEP_ASSIGN_OR_RETURN(const double sum,
                               reader.Next({tensor, chunk}, sums, cursors, "gradient"));
      total += sum;
    }
  }
  std::ranges::fill(cursors, 0);
  for (const ChunkId id : compared) {
    FARSTEP_RETURN_IF_ERROR(reader.Next(id, checksums, cursors, "state").status());
  }
  return sealed;
}

absl::StatusOr<std::vector<v1::CommitReply>> CommitAll(ServerGroup& servers,
                                                       v1::CommitRequest& request,
                                                       const ServerSet& leaving) {
  std::vector<v1::CommitReply> replies(servers.size());
  ServerSet committed(servers.size());
  const auto commit = [&](std::vector<int> some) -> absl::StatusOr<bool> {
    std::erase_if(some, [&](int server) { return committed[server]; });
    FARSTEP_ASSIGN_OR_RETURN(auto own,
                             servers.SendTo<v1::CommitReply>(some, request, servers.timeout()));
    for (const int server : some) {
      replies[server] = std::move(own[server]);
      committed[server] = true;
    }
    return !some.empty();
  };
  v1::Record& record = *request.mutable_record();
  google::protobuf::RepeatedPtrField<std::string> states;
  states.Swap(record.mutable_rank_states());
  const absl::Cleanup restore = [&] {
    if (!states.empty()) states.Swap(record.mutable_rank_states());
    record.clear_states_elsewhere();
  };
  // The server where the ranks have met need not be sent what they have brought it.
  const std::vector<int> keepers = StateKeepers(servers.clients(), leaving);
  if (servers.options().ranks > 1 && servers.join_info().roles() && !keepers.empty() &&
      states.SpaceUsedExcludingSelfLong() > kFewStateBytes) {
    request.set_states_xxh3(checkpoint::ChecksumOfAll(states));
    const absl::Status status = commit({keepers[0]}).status();
    request.clear_states_xxh3();
    if (!absl::IsFailedPrecondition(status)) FARSTEP_RETURN_IF_ERROR(status);
  }
  states.Swap(record.mutable_rank_states());
  // Again if one of them is given up on meanwhile.
  for (bool sent = true; sent;) {
    FARSTEP_ASSIGN_OR_RETURN(sent, commit(StateKeepers(servers.clients(), leaving)));
  }
  states.Swap(record.mutable_rank_states());
  record.set_states_elsewhere(!states.empty());
  FARSTEP_RETURN_IF_ERROR(commit(servers.Live()).status());
  return replies;
}

}  // namespace farstep::client
