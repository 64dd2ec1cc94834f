#ifndef FARSTEP_SERVER_TRANSPORT_LISTENER_H_
#define FARSTEP_SERVER_TRANSPORT_LISTENER_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/net/secrets.h"
#include "common/protocol/endpoint.h"
#include "server/transport/admission_control.h"

namespace farstep::server {

// The transports that may carry frames, beside gRPC and admitted through it.
struct Offer {
  bool shm = true;
  bool ucx = false;
};

// Serves an endpoint over gRPC, with the standard health check and reflection. A call's token and
// the limits are checked before its request is read, and it has a thread only while the endpoint
// runs it. Destruction cancels the calls that are still running, and waits for them.
class Listener {
 public:
  // `address` is HOST:PORT, where port 0 picks a free one. `endpoint` outlives the listener.
  // With a certificate it speaks TLS, and with an authority too it demands the callers' own.
  static absl::StatusOr<std::unique_ptr<Listener>> Start(const std::string& address,
                                                         Endpoint& endpoint, Secrets secrets = {},
                                                         const TrafficLimits& limits = {},
                                                         Offer offer = {});
  virtual ~Listener() = default;

  // With the port that was bound.
  virtual const std::string& address() const = 0;
  virtual AdmissionControl::Totals admission() const = 0;
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_TRANSPORT_LISTENER_H_
