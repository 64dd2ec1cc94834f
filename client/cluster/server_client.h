#ifndef FARSTEP_CLIENT_CLUSTER_SERVER_CLIENT_H_
#define FARSTEP_CLIENT_CLUSTER_SERVER_CLIENT_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "client/cluster/bandwidth_estimator.h"
#include "common/base/task_queue.h"
#include "common/protocol/endpoint.h"

namespace farstep::client {

// The way to one of a job's servers. Thread-safe.
class ServerClient {
 public:
  // `host` is JobOptions::server_host.
  ServerClient(std::string address, std::shared_ptr<Endpoint> endpoint, std::string host = "");

  // Sends the call again, until its deadline, for as long as its outcome is unknown. Errors name
  // the server.
  absl::Status Invoke(const Call& call);

  const std::string& address() const { return address_; }
  Endpoint& endpoint() const { return *endpoint_; }
  BandwidthEstimator& bandwidth() { return bandwidth_; }
  // Whether deltas are known to save time.
  bool SlowerThanCoder() const;
  // The endpoint's, and as many more as the link holds frames during a round trip.
  int LanesWanted() const;
  // Has the transport chosen, and returns the frames that it holds during a round trip. Zero if the
  // server does not answer in time.
  int MeasureFramesInTransit(Clock::time_point deadline);

  // Apart, so that a pull that waits for an update holds up neither pushes nor the next commit.
  TaskQueue& control() { return control_; }
  TaskQueue& pushes() { return pushes_.Widen(LanesWanted()); }
  TaskQueue& pulls() { return pulls_.Widen(LanesWanted()); }

 private:
  absl::Status InvokeUntilDeadline(const Call& call);
  std::string Name() const;

  const std::string address_;
  const std::string host_;
  const std::shared_ptr<Endpoint> endpoint_;
  std::atomic<bool> warned_ = false;
  BandwidthEstimator bandwidth_;
  TaskQueue control_{1};
  TaskQueue pushes_{1};
  TaskQueue pulls_{1};
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_CLUSTER_SERVER_CLIENT_H_
