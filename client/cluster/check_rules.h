#ifndef FARSTEP_CLIENT_CLUSTER_CHECK_RULES_H_
#define FARSTEP_CLIENT_CLUSTER_CHECK_RULES_H_

#include <algorithm>
#include <set>

#include "client/cluster/server_group.h"
#include "common/base/status.h"
#include "common/protocol/state_layout.h"

namespace farstep::client {

// Refuses early weights if one of the servers would ignore them.
inline absl::Status CheckEarlyWeights(ServerGroup& servers, const Descriptions& descriptions) {
  for (const int server : servers.Live()) {
    if (descriptions[server].early_weights()) continue;
    return Invalid(
        "server {} runs Farstep {}, which lacks early_weights; upgrade that server, or train "
        "without the option",
        servers.client(server).address(), Printable(descriptions[server].version()));
  }
  return absl::OkStatus();
}

// Refuses tensors whose layout or early weights one of the servers lacks. It must come before
// they are registered, since the oldest servers would accept them as plain Adam's.
inline absl::Status CheckRules(const v1::TensorList& tensors, ServerGroup& servers,
                               const Descriptions& descriptions) {
  if (std::ranges::any_of(tensors.tensors(), &v1::Tensor::early_weights)) {
    FARSTEP_RETURN_IF_ERROR(CheckEarlyWeights(servers, descriptions));
  }
  std::set<const StateLayout*> checked;
  for (const v1::Tensor& tensor : tensors.tensors()) {
    if (!checked.insert(&LayoutOf(tensor)).second) continue;
    for (const int server : servers.Live()) {
      FARSTEP_RETURN_IF_ERROR(
          At(fmt::format("server {} cannot hold tensor {}", servers.client(server).address(),
                         Quoted(tensor.name())),
             CheckServerHas(LayoutOf(tensor), descriptions[server])));
    }
  }
  return absl::OkStatus();
}

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_CLUSTER_CHECK_RULES_H_
