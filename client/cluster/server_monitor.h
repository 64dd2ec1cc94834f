#ifndef FARSTEP_CLIENT_CLUSTER_SERVER_MONITOR_H_
#define FARSTEP_CLIENT_CLUSTER_SERVER_MONITOR_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "client/cluster/server_client.h"
#include "client/cluster/view_decider.h"
#include "common/base/lane_pool.h"
#include "farstep/job.h"

namespace farstep::client {

// As JobOptions::failover has it.
Clock::duration FailoverOf(const JobOptions& options);

// Pings the servers of a job with replicas from a thread of its own, and keeps their clients'
// standing up to date.
//
// Rank 0 pings them all, gives up on those that are silent, and brings each view to the others.
// Anybody else pings only while a call is overdue, to learn the view and to report a server that
// only it cannot reach. Silence is counted in ticks, and only while other servers answer, so that a
// pause of this process or the loss of its own link costs no server. Thread-safe.
class ServerMonitor {
 public:
  // `stamp` has the job and any epoch. Only rank 0 has a `decider`. The references outlive it.
  ServerMonitor(const JobOptions& options, v1::Stamp stamp, v1::View view, ViewDecider* decider);
  ~ServerMonitor() { Stop(); }

  // For the view's members in turn. A client that has been given up on stays so.
  void Watch(const std::shared_ptr<ServerClient>& client);
  absl::Status Start();
  void Stop();

  v1::View view() const;
  uint64_t view_number() const { return view_number_; }
  // Takes a newer view. Rank 0 must have it from its decider.
  void Learn(const v1::View& view);

  // The rest are rank 0's.
  // Waits until every server that it watches has the view, or has been given up on.
  absl::Status AwaitAgreement();
  std::vector<v1::Draining> draining() const;
  // For the servers to show, as in v1::JobSummary.
  void SetObstacle(std::string obstacle);

 private:
  struct Server {
    std::shared_ptr<ServerClient> client;
    // A connection of its own, so that pings do not queue behind frames.
    std::shared_ptr<Endpoint> endpoint;
    bool pinging = false;
    bool awaited = false;  // Its last ping has not succeeded, or not yet.
    // In ticks: for how long that has been so, for how much of that time others answered, and for
    // how long no call to it has ended.
    int unanswered = 0;
    int blamed = 0;
    int overdue = 0;
    std::string failure;  // Why it should be given up on at once.
    bool accused = false;
    uint64_t view = 0;       // The last that it has taken.
    bool dismissed = false;  // It knows that it has been given up on.
    v1::Draining draining = v1::DRAINING_NO;
  };

  bool IsLive(int server) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !view_.members(server).given_up() && !servers_[server].client->given_up();
  }
  int size() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return static_cast<int>(servers_.size());
  }

  void Run();
  // Counts one tick, and returns the servers that answer.
  ServerSet Tick() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void PingAll() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void PingForOverdueCalls() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void GiveUpOnTheSilent(ServerSet answering) ABSL_LOCKS_EXCLUDED(mutex_);

  void Ping(int server) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Heard(int server, const v1::PingRequest& request, const absl::Status& status,
             const v1::PingReply& reply) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void LearnLocked(const v1::View& view) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Lets calls go on without the servers that the view has given up on, once they may.
  void Enforce() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const JobOptions& options_;
  const Clock::duration failover_;
  const v1::Stamp stamp_;
  ViewDecider* const decider_;
  std::atomic<uint64_t> view_number_;
  std::atomic<bool> stopped_ = false;

  mutable Mutex mutex_;
  CondVar changed_;
  v1::View view_ ABSL_GUARDED_BY(mutex_);
  bool agreed_ ABSL_GUARDED_BY(mutex_) = false;
  std::deque<Server> servers_ ABSL_GUARDED_BY(mutex_);
  int turn_ ABSL_GUARDED_BY(mutex_);  // Of the next server to ask for the view, or to dismiss.
  int64_t ticks_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t last_answer_ ABSL_GUARDED_BY(mutex_) = 0;
  std::string obstacle_ ABSL_GUARDED_BY(mutex_);
  absl::Status fenced_ ABSL_GUARDED_BY(mutex_);
  std::string last_warning_;  // The thread's.

  std::thread thread_;
  TaskQueue pings_{CallThreads()};  // Last, since its tasks use the rest.
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_CLUSTER_SERVER_MONITOR_H_
