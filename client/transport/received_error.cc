#include "client/transport/received_error.h"

#include <string_view>

#include "absl/strings/match.h"
#include "common/net/address.h"
#include "common/protocol/error_detail.h"
#include "common/protocol/limits.h"

namespace farstep::client {

absl::Status ReceivedError(int code, const std::string& message, v1::ErrorDetail detail) {
  const absl::Status status(static_cast<absl::StatusCode>(code), message);
  if (detail.reason() != v1::REASON_UNSPECIFIED) return WithDetail(status, detail);

  // gRPC resets streams at random when its buffers are full. That says nothing about this call.
  if (absl::IsResourceExhausted(status) && absl::StrContains(message, "RST_STREAM")) {
    return Busy("its receive buffers are full");
  }
  // A connection that ends in the middle of a call. From a server, UNKNOWN is about a file.
  if (absl::IsUnknown(status) && message.starts_with("Stream removed")) {
    return absl::UnavailableError(message);
  }

  constexpr std::string_view kMoved = "the job has moved to ";
  if (absl::IsUnavailable(status) && absl::StrContains(message, "DNS resolution failed")) {
    detail.set_reason(v1::REASON_UNRESOLVED);
  } else if (absl::IsUnavailable(status) && message.starts_with(kBusy)) {
    detail.set_reason(v1::REASON_BUSY);
  } else if (absl::IsDeadlineExceeded(status) && message.starts_with("timed out")) {
    detail.set_reason(v1::REASON_WAIT_TIMEOUT);
  } else if (absl::IsNotFound(status) && message.starts_with("the server has restarted")) {
    detail.set_reason(v1::REASON_RESTARTED);
  } else if (absl::IsNotFound(status) && message.starts_with(kMoved)) {
    detail.set_reason(v1::REASON_MOVED);
    for (const std::string& server : SplitAddresses(message.substr(kMoved.size()))) {
      detail.add_servers(server);
    }
  }
  return WithDetail(status, detail);
}

}  // namespace farstep::client
