#ifndef FARSTEP_SERVER_JOB_SNAPSHOT_MANAGER_H_
#define FARSTEP_SERVER_JOB_SNAPSHOT_MANAGER_H_

#include <cstdint>
#include <deque>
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
// chunk, which defers that chunk's update until it is thawed. The marks are an operator's while
// its snapshot is open, and otherwise the trainers'. Thread-safe.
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
  // Whether the frozen chunks are those of the caller's snapshot.
  bool HasMarks(const v1::Stamp& stamp) const;
  // As the core's, for a call that frozen chunks may hold up. It ends an operator's snapshot rather
  // than run out of time.
  absl::Status Await(const Call& call, const Ready& ready, const Awaited& awaited);
  // The job's tensors, with the chunks that they had when they were frozen.
  const Tensors& tensors() const;
  // Precedes a relocation.
  void KeepTensors();
  // Thaws every chunk.
  void End();
  // Also forgets the trainers' number, since a new epoch counts from the start.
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
    bool reported = false;  // Its taker has said how its save ended.
    // An operator's only.
    uint64_t version = 0;
    std::shared_ptr<const v1::Record> record;
    // By file. Absent while it is being written.
    std::map<std::string, std::optional<absl::StatusOr<v1::Shard>>> dumps;
  };

  // An operator names no epoch, and is never fenced.
  absl::Status CheckEpochIfAny(const v1::Stamp& stamp) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.mutex);
  Snapshot& SnapshotOf(const v1::Stamp& stamp) ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.mutex) {
    return stamp.has_epoch() ? trainers_ : operators_;
  }
  Snapshot Begin(const v1::FreezeRequest& request) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.mutex);
  absl::Status FreezeForOperator(const v1::FreezeRequest& request, const Call& call)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.mutex);
  absl::Status CheckOperatorMayFreeze(uint64_t number) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.mutex);
  void NoteUsed(uint64_t number) ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.mutex);
  void Close(Snapshot& snapshot) ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.mutex);
  void Release(const std::vector<std::shared_ptr<StoredChunk>>& chunks)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.mutex);

  JobCore& core_;
  UpdateScheduler& updates_;
  Snapshot trainers_ ABSL_GUARDED_BY(core_.mutex);
  Snapshot operators_ ABSL_GUARDED_BY(core_.mutex);
  std::optional<Tensors> before_relocation_ ABSL_GUARDED_BY(core_.mutex);
  // The operators' latest numbers. A late Freeze must not give one of them to another version.
  std::deque<uint64_t> used_ ABSL_GUARDED_BY(core_.mutex);
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_SNAPSHOT_MANAGER_H_
