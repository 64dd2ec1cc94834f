#ifndef FARSTEP_CLIENT_COORDINATION_RECRUITER_H_
#define FARSTEP_CLIENT_COORDINATION_RECRUITER_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "client/cluster/server_group.h"

namespace farstep::client {

// Looks for servers, from a thread of its own, while a job with replicas has fewer than it should:
// at the addresses that it lists, at those that it has lost, and among its spares. Thread-safe.
class Recruiter {
 public:
  struct Candidate {
    std::string address;
    v1::DescribeReply description;
  };

  // The references outlive it. `networked` is as in RankContext.
  Recruiter(const JobOptions& options, const ServerMonitor& monitor, uint64_t job, bool networked);
  ~Recruiter();

  // At most as many as the job lacks, each only once.
  std::vector<Candidate> Take();
  // Whether it lacks none, or none was to be had when it last changed.
  bool Exhausted() const;
  // That run of a server is unfit for the job.
  void Refuse(uint64_t incarnation);
  // As its thread does. Unless it is `patient`, a server that has failed may return at once.
  void Look(bool patient = true);

 private:
  struct Need {
    bool operator==(const Need&) const = default;

    uint64_t view = 0;
    int servers = 0;
  };

  Need NeedIn(const v1::View& view) const;
  std::vector<Candidate> Ask(const v1::View& view) const;
  bool IsDue(const v1::View& view, uint64_t incarnation) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Run();

  const JobOptions& options_;
  const ServerMonitor& monitor_;
  const uint64_t job_;
  const bool networked_;
  const Clock::duration failover_;
  std::atomic<bool> stopped_ = false;

  mutable Mutex mutex_;
  CondVar stopped_changed_;
  Need looked_for_ ABSL_GUARDED_BY(mutex_);
  std::vector<Candidate> found_ ABSL_GUARDED_BY(mutex_);
  std::set<uint64_t> refused_ ABSL_GUARDED_BY(mutex_);
  // By incarnation, and by how often that has been given up on: when it was first seen again.
  std::map<std::pair<uint64_t, int64_t>, Clock::time_point> returned_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_COORDINATION_RECRUITER_H_
