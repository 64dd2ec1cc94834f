#ifndef FARSTEP_CLIENT_TRANSPORT_RECEIVED_ERROR_H_
#define FARSTEP_CLIENT_TRANSPORT_RECEIVED_ERROR_H_

#include <string>

#include "absl/status/status.h"
#include "farstep/v1/optimizer.pb.h"

namespace farstep::client {

// The status of an error that a transport has brought. Neither gRPC's own errors nor those of an
// older server have a detail, so their reason is read from the text. Nothing else may read it.
absl::Status ReceivedError(int code, const std::string& message, v1::ErrorDetail detail);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_TRANSPORT_RECEIVED_ERROR_H_
