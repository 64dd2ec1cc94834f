#ifndef FARSTEP_CLIENT_CLUSTER_CHECK_RULES_H_
#define FARSTEP_CLIENT_CLUSTER_CHECK_RULES_H_

#include <set>

#include "client/cluster/server_group.h"
#include "common/base/status.h"
#include "common/protocol/state_layout.h"

namespace farstep::client {

// Refuses tensors whose update rule one of the servers lacks. It must come before they are
// registered, since the oldest servers would accept them as Adam's.
inline absl::Status CheckRules(const v1::TensorList& tensors, ServerGroup& servers,
                               const Descriptions& descriptions) {
  std::set<v1::Rule> checked;
  for (const v1::Tensor& tensor : tensors.tensors()) {
    if (!checked.insert(tensor.rule()).second) continue;
    for (int server = 0; server < servers.size(); ++server) {
      FARSTEP_RETURN_IF_ERROR(
          At(fmt::format("server {} cannot hold tensor {}", servers.client(server).address(),
                         Quoted(tensor.name())),
             CheckServerHas(tensor.rule(), descriptions[server])));
    }
  }
  return absl::OkStatus();
}

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_CLUSTER_CHECK_RULES_H_
