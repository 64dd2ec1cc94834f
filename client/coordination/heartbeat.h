// How others wait for work of the leader's that may take any time: it posts a beat now and then, so
// that a timeout still means that it is stuck or gone.

#ifndef FARSTEP_CLIENT_COORDINATION_HEARTBEAT_H_
#define FARSTEP_CLIENT_COORDINATION_HEARTBEAT_H_

#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cluster/server_group.h"
#include "common/base/mutex.h"
#include "farstep/v1/ranks.pb.h"

namespace farstep::client {

// A topic on the first of some servers, and on its standbys.
struct Topic {
  static Topic OfJob(const ServerGroup& servers, std::string name);

  // `number` is as in v1::PostRequest.
  absl::Status Post(const std::string& note, Clock::duration timeout, uint64_t number = 0) const;
  // Returns the note once it is not `seen`.
  absl::StatusOr<std::string> Watch(const std::string& seen, Clock::duration timeout,
                                    const std::function<bool()>& cancelled) const;
  // Waits for as long as beats come, and returns the work's result.
  absl::StatusOr<v1::Refusal> Follow(Clock::duration timeout,
                                     const std::function<bool()>& cancelled) const;

  ServerClients clients;
  std::vector<v1::Stamp> stamps;
  std::string name;
};

// Beats until it is destroyed.
class Heartbeat {
 public:
  Heartbeat(Topic topic, Clock::duration timeout);
  ~Heartbeat() { Stop(); }

  // Tells the followers. If that fails, they time out.
  void Finish(const absl::Status& result);

 private:
  void Beat();
  void Stop();

  const Topic topic_;
  const Clock::duration timeout_;
  Mutex mutex_;
  CondVar stopped_changed_;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_COORDINATION_HEARTBEAT_H_
