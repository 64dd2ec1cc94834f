#ifndef FARSTEP_SERVER_JOB_UPDATE_SCHEDULER_H_
#define FARSTEP_SERVER_JOB_UPDATE_SCHEDULER_H_

#include <atomic>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "server/job/job_core.h"

namespace farstep::server {

// Runs the updates that a job's commits start. No worker ever waits: a chunk's update is set aside
// while a snapshot or a pull has the chunk, or the disk has its page. Thread-safe.
class UpdateScheduler {
 public:
  // What it needs of the job that owns it.
  struct Owner {
    // Returns what keeps the job, and so this object, alive for a task that is queued.
    std::function<std::shared_ptr<void>()> keep_alive;
    // Is told, with no lock held, that a page has failed.
    std::function<void(const absl::Status& cause)> page_failed;
  };

  // A chunk's share of a commit.
  struct Update {
    std::shared_ptr<StoredChunk> chunk;  // Keeps its tensor alive.
    UpdateStep step;
  };

  // The references outlive it.
  UpdateScheduler(JobCore& core, Workers& workers, Owner owner)
      : core_(core), workers_(workers), owner_(std::move(owner)) {}

  // These three need the core's mutex.
  // Marks the chunks of the last commit as updating, and queues those that are not frozen.
  void Start();
  // For chunks that are marked as updating, and not frozen.
  void Queue(const std::vector<Update>& updates);
  // Queues the updates whose chunks no pull is reading any more.
  void QueuePostponed();

  // Updates that have not begun never will.
  void Cancel() { cancelled_ = true; }

 private:
  void Run(const std::vector<Update>& updates) ABSL_LOCKS_EXCLUDED(core_.mutex);
  // These two take at least one chunk, all with pages. Each update runs once its page is held.
  void ClaimPages(const std::vector<Update>& updates);
  void RunHeld(const Update& update) ABSL_LOCKS_EXCLUDED(core_.mutex);

  JobCore& core_;
  Workers& workers_;
  const Owner owner_;
  std::atomic<bool> cancelled_ = false;
  std::vector<Update> postponed_ ABSL_GUARDED_BY(core_.mutex);  // Until their chunks' pulls end.
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_UPDATE_SCHEDULER_H_
