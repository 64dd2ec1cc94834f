#ifndef FARSTEP_CLIENT_CLUSTER_SERVER_CLIENT_H_
#define FARSTEP_CLIENT_CLUSTER_SERVER_CLIENT_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "client/cluster/bandwidth_estimator.h"
#include "common/protocol/endpoint.h"

namespace farstep::client {

// The way to one of a job's servers. Thread-safe.
class ServerClient {
 public:
  // What the job makes of the server.
  enum class Standing : uint8_t {
    kAlone,  // The job has no replicas.
    kMember,
    kSilent,    // To this rank, which is not rank 0. Reads try the other copy first.
    kDropping,  // Rank 0 has given up on it, and is telling the others. Calls wait for that.
    kGivenUp,
  };

  // `hosted_by` is JobOptions::server_host.
  ServerClient(std::string address, std::shared_ptr<Endpoint> endpoint, std::string hosted_by = "");

  // Sends the call again, until its deadline, for as long as its outcome is unknown. Errors name
  // the server. It ends with GivenUp() as soon as that is the server's standing, and never else.
  absl::Status Invoke(const Call& call);

  // Precedes any call that another thread makes. `host` is as in v1::Member.
  void BecomeMember(std::string host, Clock::duration failover);
  const std::string& host() const { return host_; }
  Standing standing() const { return standing_; }
  bool given_up() const { return standing_ == Standing::kGivenUp; }
  // These three are for one thread at a time.
  void Worsen(Standing standing) { standing_ = std::max(standing_.load(), standing); }
  void ClearSilence();
  // Whether a member has calls under way, and none has succeeded since this was last asked.
  bool Overdue() { return !answered_.exchange(false) && calls_ > 0; }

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

 private:
  absl::Status InvokeMember(const Call& call);
  absl::Status InvokeAcrossPauses(const Call& call);
  absl::Status InvokeUntilDeadline(const Call& call);
  std::string Name() const;

  const std::string address_;
  const std::string hosted_by_;
  const std::shared_ptr<Endpoint> endpoint_;
  std::atomic<bool> warned_ = false;
  BandwidthEstimator bandwidth_;
  std::string host_;
  Clock::duration failover_{};
  std::atomic<Standing> standing_ = Standing::kAlone;
  std::atomic<int> calls_ = 0;
  std::atomic<bool> answered_ = false;
};

// By the servers' indices. Work in the background keeps a copy, since the list may grow.
using ServerClients = std::vector<std::shared_ptr<ServerClient>>;

// Whether a server says that it no longer has a job that its trainers have not ended.
bool IsLossOfJob(const absl::Status& status);
bool IsGivenUp(const absl::Status& status);
inline absl::Status UnlessGivenUp(absl::Status status) {
  return IsGivenUp(status) ? absl::OkStatus() : std::move(status);
}

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_CLUSTER_SERVER_CLIENT_H_
