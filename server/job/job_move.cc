// How a job hands its place, and the chunks that stay on this server, to its successor.

#include "common/base/status.h"
#include "server/job/job.h"

namespace farstep::server {

Tensors Job::Borrow() const {
  const std::shared_ptr<Job> lender = predecessor_.lock();
  if (!lender || !arriving_) return {};
  // The lender may itself be arriving, and moving its chunks.
  const MutexLock settled(lender->admission_);
  const MutexLock lock(lender->core_.mutex);
  return lender->arriving_ ? Tensors() : lender->core_.tensors;
}

absl::Status Job::DrainAndClose(const v1::Stamp& stamp, const absl::Status& reason,
                                const Call& call) {
  const MutexLock lock(core_.mutex);
  absl::Status status = core_.Await(
      call,
      [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
        if (stamp.has_epoch()) FARSTEP_RETURN_IF_ERROR(core_.machine.CheckEpoch(stamp));
        snapshots_.End();
        return !AnyChunk(core_.tensors, [](const StoredChunk& chunk) { return !chunk.AtRest(); });
      },
      [] { return "the job's last updates"; });
  if (!status.ok() && status != reason) return status;
  core_.ended = reason;
  membership_.Close(reason);
  return absl::OkStatus();
}

void Job::Arrive() {
  const MutexLock compacting(admission_);
  Tensors keep_alive;
  std::vector<StoredChunk*> lent;
  {
    const MutexLock lock(core_.mutex);
    if (!arriving_.exchange(false)) return;
    keep_alive = core_.tensors;
    for (const auto& tensor : core_.tensors) {
      for (const auto& chunk : tensor->chunks) {
        if (chunk->block != tensor->memory) lent.push_back(chunk.get());
      }
    }
  }
  // The holes that other chunks have left could not be given back without breaking up huge pages.
  Compact(lent, workers_.nodes());
  const MutexLock lock(core_.mutex);
  for (StoredChunk* chunk : lent) chunk->writing = false;
  core_.changed.NotifyAll();
}

}  // namespace farstep::server
