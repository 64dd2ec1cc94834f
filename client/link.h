#ifndef FARSTEP_CLIENT_LINK_H_
#define FARSTEP_CLIENT_LINK_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "client/gauge.h"
#include "common/endpoint.h"
#include "common/lanes.h"

namespace farstep::client {

// The way to one of a job's servers. Thread-safe.
class Link {
 public:
  // `host` is JobOptions::server_host.
  Link(std::string address, std::shared_ptr<Endpoint> endpoint, std::string host = "");

  // Sends the call again, until its deadline, for as long as its outcome is unknown. Errors name
  // the server.
  absl::Status Invoke(const Call& call);

  const std::string& address() const { return address_; }
  const Endpoint& endpoint() const { return *endpoint_; }
  Gauge& gauge() { return gauge_; }
  // Whether deltas are known to save time.
  bool SlowerThanCoder() const;
  // The endpoint's, and as many more as the link holds frames during a round trip.
  int LanesWanted() const;
  // Has the transport chosen, and returns the frames that it holds during a round trip. Zero if the
  // server does not answer in time.
  int MeasureFramesInTransit(Clock::time_point deadline);

  // Apart, so that a pull that waits for an update holds up neither pushes nor the next commit.
  Lanes& control() { return control_; }
  Lanes& pushes() { return pushes_.Widen(LanesWanted()); }
  Lanes& pulls() { return pulls_.Widen(LanesWanted()); }

 private:
  absl::Status InvokeUntilDeadline(const Call& call);
  std::string Name() const;

  const std::string address_;
  const std::string host_;
  const std::shared_ptr<Endpoint> endpoint_;
  std::atomic<bool> warned_ = false;
  Gauge gauge_;
  Lanes control_{1};
  Lanes pushes_{1};
  Lanes pulls_{1};
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_LINK_H_
