#include "server/job/snapshot_manager.h"

#include <utility>

#include "common/base/status.h"
#include "common/protocol/save_report.h"
#include "server/store/frame.h"

namespace farstep::server {

absl::Status SnapshotManager::Check(const v1::Stamp& stamp, uint64_t number) {
  core_.AssumeLocked();
  FARSTEP_RETURN_IF_ERROR(core_.machine.CheckEpoch(stamp));
  if (!snapshot_.open || snapshot_.number != number) {
    return OutOfOrder("snapshot {} has ended: its save failed, or stalled for too long", number);
  }
  snapshot_.last_named = Clock::now();
  return absl::OkStatus();
}

void SnapshotManager::Release(const std::vector<std::shared_ptr<StoredChunk>>& chunks) {
  std::vector<UpdateScheduler::Update> updates;
  for (const auto& chunk : chunks) {
    chunk->frozen = false;
    if (chunk->deferred) updates.push_back({chunk, *std::exchange(chunk->deferred, std::nullopt)});
  }
  updates_.Queue(updates);
  core_.changed.NotifyAll();
}

void SnapshotManager::End() {
  core_.AssumeLocked();
  if (!std::exchange(snapshot_.open, false)) return;
  std::vector<std::shared_ptr<StoredChunk>> chunks;
  for (const auto& tensor : core_.tensors) {
    for (StoredChunk& chunk : tensor->chunks) {
      if (chunk.frozen) chunks.emplace_back(tensor, &chunk);
    }
  }
  Release(chunks);
}

void SnapshotManager::Reset() {
  core_.AssumeLocked();
  End();
  snapshot_ = {};
}

void SnapshotManager::CountSave(const v1::PostRequest& report) {
  core_.AssumeLocked();
  const bool saved = report.topic() == kSavedTopic;
  if (!saved && report.topic() != kNotSavedTopic) return;
  if (snapshot_.number == 0 || report.note() != std::to_string(snapshot_.number)) return;
  if (std::exchange(snapshot_.reported, true)) return;
  if (saved) {
    core_.stats.checkpoint = snapshot_.contents;
  } else {
    ++core_.stats.failed_saves;
  }
}

void SnapshotManager::Expire() {
  const MutexLock lock(core_.mutex);
  if (snapshot_.open && Clock::now() - snapshot_.last_named > snapshot_.lease) End();
}

absl::Status SnapshotManager::Freeze(const v1::FreezeRequest& request, v1::FreezeReply&,
                                     const Call&) {
  if (!(request.lease() > 0 && request.lease() <= 1e8)) {
    return Invalid("a lease must be above 0 and at most 1e8 seconds, not {}", request.lease());
  }
  const MutexLock lock(core_.mutex);
  FARSTEP_RETURN_IF_ERROR(core_.ended);
  FARSTEP_RETURN_IF_ERROR(core_.machine.CheckEpoch(request.stamp()));
  if (request.snapshot() <= snapshot_.number) return absl::OkStatus();
  FARSTEP_RETURN_IF_ERROR(core_.machine.CheckVersion(request.version()));
  End();
  snapshot_ = {request.snapshot(), true, Seconds(request.lease()), Clock::now()};
  // Only the leader is known to have flushed its pushes.
  if (core_.machine.ranks() == 1) core_.uncommitted.Accept();
  snapshot_.contents = {core_.machine.record()->progress().step(), Clock::now()};
  for (const auto& tensor : core_.tensors) {
    for (StoredChunk& chunk : tensor->chunks) chunk.frozen = true;
  }
  return absl::OkStatus();
}

absl::Status SnapshotManager::Thaw(const v1::ThawRequest& request, v1::ThawReply&, const Call&) {
  const MutexLock lock(core_.mutex);
  FARSTEP_RETURN_IF_ERROR(core_.ended);
  FARSTEP_RETURN_IF_ERROR(core_.machine.CheckEpoch(request.stamp()));
  if (request.snapshot() < snapshot_.number) return absl::OkStatus();
  if (request.pieces().empty()) {
    End();
    // Its Freeze may still be on the way.
    if (std::exchange(snapshot_.number, request.snapshot()) != request.snapshot()) {
      snapshot_.reported = false;
    }
    return absl::OkStatus();
  }
  FARSTEP_RETURN_IF_ERROR(Check(request.stamp(), request.snapshot()));
  FARSTEP_ASSIGN_OR_RETURN(const Frame frame,
                           Frame::Resolve(v1::FIELD_STATE, request.pieces(), core_.tensors));
  std::vector<std::shared_ptr<StoredChunk>> chunks;
  for (const Frame::Entry& entry : frame.entries()) chunks.emplace_back(entry.tensor, entry.chunk);
  Release(chunks);
  return absl::OkStatus();
}

absl::Status SnapshotManager::Dump(const v1::DumpRequest& request, v1::DumpReply& reply,
                                   const Call& call,
                                   absl::FunctionRef<absl::StatusOr<v1::Shard>()> write) {
  const std::string& file = request.shard().file();
  if (request.shard().ranges().empty()) return Invalid("a shard needs a range");
  bool first = false;
  {
    const MutexLock lock(core_.mutex);
    FARSTEP_RETURN_IF_ERROR(core_.ended);
    if (snapshot_.number != request.snapshot() || !snapshot_.dumps.contains(file)) {
      FARSTEP_RETURN_IF_ERROR(Check(request.stamp(), request.snapshot()));
      first = snapshot_.dumps.try_emplace(file).second;
    }
  }
  std::optional<absl::StatusOr<v1::Shard>> result;
  if (first) result = write();

  const MutexLock lock(core_.mutex);
  FARSTEP_RETURN_IF_ERROR(core_.Await(
      call,
      [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
        FARSTEP_RETURN_IF_ERROR(core_.machine.CheckEpoch(request.stamp()));
        if (snapshot_.number != request.snapshot()) return OutOfOrder("the save was abandoned");
        if (first) snapshot_.dumps[file] = result;
        result = snapshot_.dumps[file];
        return result.has_value();
      },
      [&] { return "the disk to take " + Quoted(file); }));
  core_.changed.NotifyAll();
  if (!result->ok()) return result->status();
  *reply.mutable_shard() = **std::move(result);
  return absl::OkStatus();
}

}  // namespace farstep::server
