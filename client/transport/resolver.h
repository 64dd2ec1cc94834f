#ifndef FARSTEP_CLIENT_TRANSPORT_RESOLVER_H_
#define FARSTEP_CLIENT_TRANSPORT_RESOLVER_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/transport/transport_selector.h"
#include "common/net/address.h"

namespace farstep::client {

// Whether it is a name that may stand for several servers.
bool MayBeMany(const ServerAddress& server);

// Asks the system's resolver once. The results are pinned, and sorted by number with IPv4 first.
absl::StatusOr<std::vector<ServerAddress>> Resolve(const ServerAddress& server);

// For a name that is taken for one server. If it comes to stand for more, as when a service is
// scaled up, a new connection may reach the wrong one. This endpoint then looks among the name's
// addresses for the incarnation that the call names, and keeps to that. It does the same for a name
// that gRPC cannot resolve: that reads only /etc/hosts and DNS, and none of NSS's other sources.
std::shared_ptr<Endpoint> ConnectByName(const ServerAddress& server, Connector connect);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_TRANSPORT_RESOLVER_H_
