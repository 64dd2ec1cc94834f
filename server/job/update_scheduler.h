#ifndef FARSTEP_SERVER_JOB_UPDATE_SCHEDULER_H_
#define FARSTEP_SERVER_JOB_UPDATE_SCHEDULER_H_

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "server/job/job_core.h"
#include "server/store/frame.h"

namespace farstep::server {

// Runs the updates that a job's commits start. No worker ever waits: a chunk's update is set aside
// while a snapshot or a pull has the chunk, or the disk has its page.
//
// With early weights an update is two passes. The first computes the weights, and ends the update
// as far as pulls of those can tell. The second writes the state. It starts once all first passes
// are over, or sooner for a call that needs the state. A first pass also runs before the commit if
// a push says which options to expect. The commit repeats it if they turn out otherwise.
//
// Thread-safe.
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
    std::shared_ptr<StoredChunk> chunk;
    UpdateStep step;
  };

  // The references outlive it.
  UpdateScheduler(JobCore& core, Workers& workers, Owner owner)
      : core_(core), workers_(workers), owner_(std::move(owner)) {}

  // These five need the core's mutex.
  // Marks the chunks of the last commit as updating, and queues those that are not frozen.
  void Start();
  // For chunks that are marked as updating, and not frozen.
  void Queue(const std::vector<Update>& updates);
  // Queues the updates whose chunks nobody is reading any more.
  void QueuePostponed();
  // Has the state written that the frame needs, and returns an entry that waits for it, or null.
  // The frame's chunks are otherwise ready for it.
  const Frame::Entry* HurryState(const Frame& frame, bool push);
  // For a push that has been stored, and whose expected groups have been checked.
  void Expect(const Frame& frame, const v1::PushRequest& request);

  // Updates that have not begun never will.
  void Cancel() { cancelled_ = true; }

 private:
  using Chunks = std::vector<std::shared_ptr<StoredChunk>>;

  // What a worker does to one chunk, in this order.
  struct Work {
    bool NeedsPage() const { return chunk->page && (write_state || update || prepare); }
    Access access() const { return write_state || update ? Access::kChange : Access::kRead; }
    void Perform() const;

    std::shared_ptr<StoredChunk> chunk;
    std::optional<UpdateStep> write_state;
    UpdateStep step;  // Of the rest.
    bool code = false;
    kernels::BlockKinds kinds = kernels::BlockKinds::kSmallest;
    bool update = false;  // In one pass.
    bool prepare = false;
    bool publish = false;
  };

  // These two claim the chunk. The second finds what is due between commits, which may be nothing.
  Work Plan(const Update& update) ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.mutex);
  std::optional<Work> PlanBetweenCommits(const std::shared_ptr<StoredChunk>& chunk)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.mutex);
  void QueueBetweenCommits(const Chunks& chunks);
  // Has the workers call `run` for groups of the items, in order and on their chunks' nodes.
  template <typename Item, typename RunGroup>
  void Dispatch(const std::vector<Item>& items, RunGroup run);

  void Run(const std::vector<Work>& works) ABSL_LOCKS_EXCLUDED(core_.mutex);
  // These two take at least one chunk, all with pages. Each work runs once its page is held.
  void ClaimPages(const std::vector<Work>& works);
  void RunHeld(const Work& work) ABSL_LOCKS_EXCLUDED(core_.mutex);
  void Finish(const std::vector<const Work*>& works) ABSL_LOCKS_EXCLUDED(core_.mutex);

  JobCore& core_;
  Workers& workers_;
  const Owner owner_;
  std::atomic<bool> cancelled_ = false;
  std::vector<Update> postponed_ ABSL_GUARDED_BY(core_.mutex);  // Until their chunks are free.
  int64_t unpublished_ ABSL_GUARDED_BY(core_.mutex) = 0;        // First passes that are queued.
  Chunks published_ ABSL_GUARDED_BY(core_.mutex);  // Their second passes wait for those.
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_UPDATE_SCHEDULER_H_
