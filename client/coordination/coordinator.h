#ifndef FARSTEP_CLIENT_COORDINATION_COORDINATOR_H_
#define FARSTEP_CLIENT_COORDINATION_COORDINATOR_H_

#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "client/cluster/server_group.h"

namespace farstep::client {

// How a job's ranks agree: each proposes, rank 0 rules, and all hear the decision. They meet on the
// first server, so they need no connection to each other, and whoever is missing is named.
// Not thread-safe.
class Coordinator {
 public:
  using Rule = std::function<absl::StatusOr<v1::Decision>(std::span<const v1::Proposal>)>;

  explicit Coordinator(ServerGroup& server_group) : server_group_(server_group) {}

  // Only rank 0's `rule` is called. After an error the ranks cannot meet again.
  absl::StatusOr<v1::Decision> Exchange(const v1::Proposal& proposal, const Rule& rule);

 private:
  absl::StatusOr<v1::MeetReply> Meet(std::string note, Clock::duration timeout);

  ServerGroup& server_group_;
  uint64_t round_ = 0;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_COORDINATION_COORDINATOR_H_
