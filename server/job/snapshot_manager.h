#ifndef FARSTEP_SERVER_JOB_SNAPSHOT_MANAGER_H_
#define FARSTEP_SERVER_JOB_SNAPSHOT_MANAGER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/job/job_core.h"
#include "server/job/update_scheduler.h"

namespace farstep::server {

// A job's snapshot, from which a checkpoint is written while steps go on. It is a mark on each
// chunk, which defers that chunk's update until it is thawed. Thread-safe.
class SnapshotManager {
 public:
  // The references outlive it.
  SnapshotManager(JobCore& core, UpdateScheduler& updates) : core_(core), updates_(updates) {}

  // The calls of the same names. optimizer.proto has their contracts.
  absl::Status Freeze(const v1::FreezeRequest& request, v1::FreezeReply& reply, const Call& call);
  absl::Status Thaw(const v1::ThawRequest& request, v1::ThawReply& reply, const Call& call);
  // The first request for a file calls `write`, with no lock held. A repeat waits for its result.
  absl::Status Dump(const v1::DumpRequest& request, v1::DumpReply& reply, const Call& call,
                    absl::FunctionRef<absl::StatusOr<v1::Shard>()> write);

  // Ends a snapshot whose lease has run out.
  void Expire() ABSL_LOCKS_EXCLUDED(core_.mutex);

  // The rest need the core's mutex.
  // Refuses any snapshot but the open one, whose lease it renews.
  absl::Status Check(const v1::Stamp& stamp, uint64_t number);
  // Thaws every chunk.
  void End();
  // Also forgets its number, since a new epoch counts from the start.
  void Reset();
  // Counts the save in the job's stats, if the note reports the end of this snapshot's.
  void CountSave(const v1::PostRequest& report);

 private:
  struct Snapshot {
    uint64_t number = 0;
    bool open = false;
    Clock::duration lease{};
    Clock::time_point last_named;
    JobStats::Checkpoint contents;
    bool reported = false;  // The leader has said how its save ended.
    // By file. Absent while it is being written.
    std::map<std::string, std::optional<absl::StatusOr<v1::Shard>>> dumps;
  };

  void Release(const std::vector<std::shared_ptr<StoredChunk>>& chunks)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.mutex);

  JobCore& core_;
  UpdateScheduler& updates_;
  Snapshot snapshot_ ABSL_GUARDED_BY(core_.mutex);
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_SNAPSHOT_MANAGER_H_
