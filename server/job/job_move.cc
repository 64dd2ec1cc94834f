// How a job hands its place, and the chunks that stay on this server, to its successor.

#include "common/base/status.h"
#include "server/job/job.h"

namespace farstep::server {

Tensors Job::Borrow() const {
  const std::shared_ptr<Job> lender = predecessor_.lock();
  if (!lender || !arriving_) return {};
  // The lender may itself be arriving, and moving its chunks.
  const MutexLock settled(lender->admission_);
  const MutexLock lock(lender->mutex_);
  return lender->arriving_ ? Tensors() : lender->tensors_;
}

absl::Status Job::DrainAndClose(const v1::Stamp& stamp, const absl::Status& reason,
                                const Call& call) {
  const MutexLock lock(mutex_);
  absl::Status status = Await(
      call,
      [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
        if (stamp.has_epoch()) FARSTEP_RETURN_IF_ERROR(machine_.CheckEpoch(stamp));
        EndSnapshot();
        return !AnyChunk(tensors_, [](const StoredChunk& chunk) { return !chunk.Idle(); });
      },
      [] { return "the job's last updates"; });
  if (!status.ok() && status != reason) return status;
  ended_ = reason;
  membership_.Close(reason);
  return absl::OkStatus();
}

void Job::Arrive() {
  const MutexLock compacting(admission_);
  Tensors keep_alive;
  std::vector<StoredChunk*> lent;
  {
    const MutexLock lock(mutex_);
    if (!arriving_.exchange(false)) return;
    keep_alive = tensors_;
    for (const auto& tensor : tensors_) {
      for (StoredChunk& chunk : tensor->chunks) {
        if (chunk.block != tensor->memory) lent.push_back(&chunk);
      }
    }
  }
  // The holes that other chunks have left could not be given back without breaking up huge pages.
  Compact(lent, workers_.nodes());
  const MutexLock lock(mutex_);
  for (StoredChunk* chunk : lent) chunk->writing = false;
  chunks_changed_.NotifyAll();
}

}  // namespace farstep::server
