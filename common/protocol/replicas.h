// Where a chunk's copies are, and which of a job's servers count.

#ifndef FARSTEP_COMMON_PROTOCOL_REPLICAS_H_
#define FARSTEP_COMMON_PROTOCOL_REPLICAS_H_

#include <compare>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "farstep/v1/optimizer.pb.h"

namespace farstep {

// As v1::Pair.
struct Pair {
  bool Has(int server) const { return primary == server || backup == server; }
  auto operator<=>(const Pair&) const = default;

  int primary = 0;
  int backup = 0;
};
using Pairs = std::set<Pair>;

struct ChunkId {
  auto operator<=>(const ChunkId&) const = default;

  uint32_t tensor = 0;
  uint32_t chunk = 0;
};
inline ChunkId ChunkIdOf(const v1::Piece& piece) { return {piece.tensor(), piece.chunk()}; }
// The whole chunk.
v1::Piece PieceOf(ChunkId id);

// By a server's index.
using ServerSet = std::vector<bool>;

inline Pair PairOf(const v1::Tensor& tensor, int64_t chunk) {
  const auto index = static_cast<int>(chunk);
  const auto primary = static_cast<int>(tensor.placement(index));
  return {primary, tensor.backups().empty() ? primary : static_cast<int>(tensor.backups(index))};
}
inline Pair PairOf(const v1::Pair& pair) {
  return {static_cast<int>(pair.primary()), static_cast<int>(pair.backup())};
}
v1::Pair ToWire(Pair pair);
v1::Relocation RelocationOf(ChunkId id, Pair pair);

void AddPairs(const v1::Tensor& tensor, Pairs& pairs);
Pairs PairsOf(const v1::JobSummary& job);
// The relocation has been checked against the tensor.
void Relocate(const v1::Relocation& relocation, v1::Tensor& tensor);

// Whether there are any of these servers, and they have a copy of every chunk.
bool HaveEveryChunk(const ServerSet& servers, const Pairs& pairs);

absl::Status CheckView(const v1::View& view);
bool IsNewer(const v1::View& view, const v1::View& than);
// The members that have not been given up on.
ServerSet LiveIn(const v1::View& view);
std::vector<std::string> AddressesOf(const v1::View& view, const ServerSet& servers);

absl::Status GivenUp();

}  // namespace farstep

#endif  // FARSTEP_COMMON_PROTOCOL_REPLICAS_H_
