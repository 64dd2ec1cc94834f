#ifndef FARSTEP_SERVER_JOB_PEERS_H_
#define FARSTEP_SERVER_JOB_PEERS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "common/base/mutex.h"
#include "common/protocol/endpoint.h"

namespace farstep::server {

// One job's connections to other servers. Errors name the server. Thread-safe.
class Peers {
 public:
  // `connect` is as in ServerOptions, and outlives it.
  explicit Peers(const absl::StatusOr<Connector>& connect) : connect_(connect) {}

  // Succeeds if that run of the server answers soon, or has before. Otherwise REASON_NO_PEER.
  absl::Status Reach(const std::string& address, uint64_t incarnation, const Call& call);
  // Sends the call again, until its deadline, for as long as its outcome is unknown.
  absl::Status Invoke(const std::string& address, const Call& call);
  void Disconnect(const std::string& address);

 private:
  const absl::StatusOr<Connector>& connect_;
  Mutex mutex_;
  std::map<std::string, std::shared_ptr<Endpoint>> endpoints_ ABSL_GUARDED_BY(mutex_);
  std::set<uint64_t> reached_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_PEERS_H_
