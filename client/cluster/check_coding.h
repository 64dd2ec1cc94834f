#ifndef FARSTEP_CLIENT_CLUSTER_CHECK_CODING_H_
#define FARSTEP_CLIENT_CLUSTER_CHECK_CODING_H_

#include <algorithm>

#include "client/cluster/server_group.h"
#include "common/base/status.h"
#include "common/protocol/coding.h"

namespace farstep::client {

// Refuses a server that could not decode the job's gradients.
inline absl::Status CheckServersDecode(ServerGroup& servers, const Descriptions& descriptions) {
  const Gradients gradients = servers.options().gradients;
  if (gradients == Gradients::kExact) return absl::OkStatus();
  for (const int server : servers.Live()) {
    if (std::ranges::count(descriptions[server].codings(), CodingOf(gradients)) > 0) continue;
    return Invalid(
        R"(server {} runs Farstep {}, which lacks gradients="{}"; upgrade that server, or use "exact")",
        servers.client(server).address(), Printable(descriptions[server].version()),
        NameOf(gradients));
  }
  return absl::OkStatus();
}

// Refuses a rank whose gradients are not in the form for which rank 0 has checked the servers.
inline absl::Status CheckRanksCodeAlike(const ServerGroup& servers) {
  const JobOptions& options = servers.options();
  if (servers.join_info().coding() == CodingOf(options.gradients)) return absl::OkStatus();
  return Invalid(R"(rank {} has gradients="{}", and rank 0 has not; give every rank the same)",
                 options.rank, NameOf(options.gradients));
}

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_CLUSTER_CHECK_CODING_H_
