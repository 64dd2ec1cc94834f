// HTTP/2's windows follow gRPC's own estimate of the link, since fixed ones measure no faster.

#ifndef FARSTEP_CLIENT_TRANSPORT_GRPC_H_
#define FARSTEP_CLIENT_TRANSPORT_GRPC_H_

#include <memory>
#include <string>

#include "common/net/secrets.h"
#include "common/protocol/endpoint.h"

namespace farstep::client {

// Connects on first use, and whenever a connection breaks.
std::shared_ptr<Endpoint> ConnectGrpc(const std::string& address, const Secrets& secrets);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_TRANSPORT_GRPC_H_
