#ifndef FARSTEP_CLIENT_COORDINATION_CHUNK_STAGER_H_
#define FARSTEP_CLIENT_COORDINATION_CHUNK_STAGER_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "client/base/catalog.h"
#include "client/transfer/state_copier.h"
#include "common/protocol/replica_planner.h"

namespace farstep::client {

// One attempt's share of the copies that a job with replicas lacks. It plans them, and has the
// servers stage as many as they can beside the trainers' work. Not thread-safe.
class ChunkStager {
 public:
  // What a plan and its execution have shown.
  struct Result {
    bool planned_any = false;
    int64_t unplaced = 0;  // As in ReplicaPlanner.
    absl::Status failure;  // The first.
    // The chunks that have caught up, and their new servers.
    std::map<ChunkId, Pair> ready;
  };

  // Starts at once, on `thread`. `members` lacks only the rooms. `effort` is at most 1, and scales
  // the work down for slow links.
  ChunkStager(ServerGroup& servers, const Catalog& catalog,
              std::vector<ReplicaPlanner::Server> members, double effort, TaskQueue& thread);
  ~ChunkStager() { batch_->Cancel(); }

  // Lets it go on for as long as it would beside a slow step.
  absl::Status AwaitStaged() { return batch_->Wait(); }
  // Follows the seal. Each server still copies a first batch, so short steps make headway too.
  absl::StatusOr<Result> CatchUp(bool publishing);

 private:
  absl::Status Stage();
  absl::Status Plan();
  std::vector<StateCopier::Task> Tasks();
  void Fetch(std::span<const ReplicaPlanner::Copy> copies, const Batch& batch);

  ServerGroup& servers_;
  const std::shared_ptr<Batch> batch_;
  const StateCopier copier_;
  std::vector<ReplicaPlanner::Server> members_;
  const std::vector<ReplicaPlanner::Chunk> chunks_;
  std::vector<ChunkId> ids_;  // Of those.
  int64_t slot_bytes_ = 0;
  const double effort_;
  std::vector<ReplicaPlanner::Copy> copies_;
  std::atomic<bool> sealed_ = false;

  Mutex mutex_;
  Result result_ ABSL_GUARDED_BY(mutex_);
  std::map<int, std::map<ChunkId, Pair>> staged_ ABSL_GUARDED_BY(mutex_);  // By target.
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_COORDINATION_CHUNK_STAGER_H_
