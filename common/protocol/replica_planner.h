#ifndef FARSTEP_COMMON_PROTOCOL_REPLICA_PLANNER_H_
#define FARSTEP_COMMON_PROTOCOL_REPLICA_PLANNER_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/protocol/replicas.h"

namespace farstep {

// Chooses the two servers of each chunk: on different hosts where it can, with the copies in
// proportion to the servers' capacities, and so the primaries. Not thread-safe.
class ReplicaPlanner {
 public:
  struct Server {
    bool live = true;
    bool leaving = false;   // It gives up its copies, and takes none.
    bool newcomer = false;  // It takes its share from the others.
    std::string host;
    int64_t room = 0;  // Beyond what it holds.
  };
  struct Chunk {
    int64_t bytes = 0;
    Pair pair;
  };
  // One more copy of a chunk, which may take the place of another.
  struct Copy {
    size_t chunk = 0;
    int source = 0;
    int target = 0;
    Pair pair;
  };

  // Some server is live, and each of the chunks has a copy on one.
  ReplicaPlanner(std::vector<Server> servers, std::span<const Chunk> chunks);

  // For a new chunk. It goes beyond a server's room rather than put both copies on one host.
  Pair Deal(int64_t bytes);

  // For the constructor's chunks, the most urgent first: those with one copy, those on servers that
  // are leaving, those with both on one host, and the newcomers' shares. At most one for each.
  std::vector<Copy> Mend(std::span<const Chunk> chunks);
  // After that: the bytes that need another copy, for which no server has room.
  int64_t unplaced() const { return unplaced_; }

 private:
  bool Stays(int server) const { return servers_[server].live && !servers_[server].leaving; }
  bool OnOneHost(int a, int b) const { return servers_[a].host == servers_[b].host; }
  double Fullness(const std::vector<int64_t>& loads, int server, int64_t more) const;
  // The best server that stays and is `wanted`, for a copy beside one on `other`, if that is given.
  template <typename Wanted>
  std::optional<int> Choose(int64_t bytes, std::optional<int> other, Wanted wanted) const;
  void Count(const Chunk& chunk, int sign);
  // Counts the chunk on the two, and makes the one with fewer primaries its primary.
  Pair Assign(int64_t bytes, int a, int b);
  Copy Replace(size_t index, const Chunk& chunk, int kept, int target);
  std::optional<Copy> Improve(size_t index, const Chunk& chunk, int stage);

  std::vector<Server> servers_;
  std::vector<int64_t> capacities_;
  std::vector<int64_t> loads_;
  std::vector<int64_t> served_;  // The bytes of which each is the primary, or the only holder.
  int64_t unplaced_ = 0;
};

}  // namespace farstep

#endif  // FARSTEP_COMMON_PROTOCOL_REPLICA_PLANNER_H_
