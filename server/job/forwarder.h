#ifndef FARSTEP_SERVER_JOB_FORWARDER_H_
#define FARSTEP_SERVER_JOB_FORWARDER_H_

#include <cstdint>
#include <map>

#include "common/base/task_queue.h"
#include "farstep/v1/optimizer.pb.h"
#include "server/job/peers.h"

namespace farstep::server {

// Sends a primary's frames on to their backups, for as long as the job's view counts those, and
// keeps for rank 0 what is said of servers that are silent. It calls nothing else of the job, which
// may therefore call it with the job's mutex held, except for Forward. Thread-safe.
class Forwarder {
 public:
  // `server` is this one's index. It must have been ended before it is destroyed.
  Forwarder(Peers& peers, uint64_t job, int server) : peers_(peers), job_(job), server_(server) {}

  v1::View view() const;
  void SetView(const v1::View& view);

  // These two are for a request that has a Forward.
  absl::Status Check(const v1::PushRequest& request) const;
  // Succeeds once the backup has the frame, or has been given up on.
  absl::Status Forward(const v1::PushRequest& request, const Call& call);

  // For a ping whose epoch has been checked. Rank 0's starts a probe of each backup that is slow.
  void Answer(const v1::PingRequest& request, v1::PingReply& reply);

  void End(absl::Status reason);

 private:
  struct Backup {
    int frames = 0;           // On their way to it.
    Clock::time_point heard;  // Or when the first of those set out.
    bool probed = false;
  };

  bool IsLive(int server) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Whether calls to it should end.
  bool Dropped(int server) const ABSL_LOCKS_EXCLUDED(mutex_);
  bool Answers(const v1::View& view, int server, Clock::duration patience);
  void Probe(int backup, Clock::duration patience);

  Peers& peers_;
  const uint64_t job_;
  const int server_;
  mutable Mutex mutex_;
  v1::View view_ ABSL_GUARDED_BY(mutex_);
  std::map<int, Backup> backups_ ABSL_GUARDED_BY(mutex_);
  std::map<int, Clock::time_point> silent_ ABSL_GUARDED_BY(mutex_);  // When that was last said.
  absl::Status ended_ ABSL_GUARDED_BY(mutex_);
  TaskQueue probes_{2};  // Last, since its tasks use the rest.
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_FORWARDER_H_
