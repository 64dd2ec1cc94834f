#ifndef FARSTEP_CLIENT_TRANSPORT_TRANSPORT_SELECTOR_H_
#define FARSTEP_CLIENT_TRANSPORT_TRANSPORT_SELECTOR_H_

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/protocol/endpoint.h"
#include "farstep/credentials.h"
#include "farstep/types.h"

namespace farstep::client {

// Reads the credentials. Each endpoint sends frames by `transport` and all else by gRPC. One that
// was asked for and cannot be had is FAILED_PRECONDITION from the first Describe or frame on.
absl::StatusOr<Connector> MakeConnector(const Credentials& credentials,
                                        Transport transport = Transport::kGrpc);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_TRANSPORT_TRANSPORT_SELECTOR_H_
