#ifndef FARSTEP_COMMON_NET_GRPC_START_H_
#define FARSTEP_COMMON_NET_GRPC_START_H_

#include "absl/status/status.h"

namespace farstep {

// Comes before any other use of gRPC, which then runs until the process ends. Fails, and may be
// tried again, if the process lacks the threads or descriptors for that. Thread-safe.
absl::Status StartGrpc();

}  // namespace farstep

#endif  // FARSTEP_COMMON_NET_GRPC_START_H_
