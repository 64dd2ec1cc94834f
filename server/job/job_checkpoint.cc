// A job's snapshot, and the calls that move its state to and from files.

#include <utility>

#include "checkpoint/shard.h"
#include "common/base/status.h"
#include "common/protocol/save_report.h"
#include "server/job/job.h"

namespace farstep::server {

absl::Status Job::CheckSnapshot(const v1::Stamp& stamp, uint64_t number) {
  FARSTEP_RETURN_IF_ERROR(machine_.CheckEpoch(stamp));
  if (!snapshot_.open || snapshot_.number != number) {
    return OutOfOrder("snapshot {} has ended: its save failed, or stalled for too long", number);
  }
  snapshot_.last_named = Clock::now();
  return absl::OkStatus();
}

void Job::Release(const std::vector<std::shared_ptr<StoredChunk>>& chunks) {
  std::vector<Update> updates;
  for (const auto& chunk : chunks) {
    chunk->frozen = false;
    if (chunk->deferred) updates.push_back({chunk, *std::exchange(chunk->deferred, std::nullopt)});
  }
  QueueUpdates(updates);
  chunks_changed_.NotifyAll();
}

void Job::EndSnapshot() {
  if (!std::exchange(snapshot_.open, false)) return;
  std::vector<std::shared_ptr<StoredChunk>> chunks;
  for (const auto& tensor : tensors_) {
    for (StoredChunk& chunk : tensor->chunks) {
      if (chunk.frozen) chunks.emplace_back(tensor, &chunk);
    }
  }
  Release(chunks);
}

void Job::CountSave(const v1::PostRequest& report) {
  const bool saved = report.topic() == kSavedTopic;
  if (!saved && report.topic() != kNotSavedTopic) return;
  if (snapshot_.number == 0 || report.note() != std::to_string(snapshot_.number)) return;
  if (std::exchange(snapshot_.reported, true)) return;
  if (saved) {
    stats_.checkpoint = snapshot_.contents;
  } else {
    ++stats_.failed_saves;
  }
}

void Job::ExpireSnapshot() {
  const MutexLock lock(mutex_);
  if (snapshot_.open && Clock::now() - snapshot_.last_named > snapshot_.lease) EndSnapshot();
}

absl::Status Job::Freeze(const v1::FreezeRequest& request, v1::FreezeReply&, const Call&) {
  if (!(request.lease() > 0 && request.lease() <= 1e8)) {
    return Invalid("a lease must be above 0 and at most 1e8 seconds, not {}", request.lease());
  }
  const MutexLock lock(mutex_);
  FARSTEP_RETURN_IF_ERROR(ended_);
  FARSTEP_RETURN_IF_ERROR(machine_.CheckEpoch(request.stamp()));
  if (request.snapshot() <= snapshot_.number) return absl::OkStatus();
  FARSTEP_RETURN_IF_ERROR(machine_.CheckVersion(request.version()));
  EndSnapshot();
  snapshot_ = {request.snapshot(), true, Seconds(request.lease()), Clock::now()};
  // Only the leader is known to have flushed its pushes.
  if (machine_.ranks() == 1) uncommitted_.Accept();
  snapshot_.contents = {machine_.record()->progress().step(), Clock::now()};
  for (const auto& tensor : tensors_) {
    for (StoredChunk& chunk : tensor->chunks) chunk.frozen = true;
  }
  return absl::OkStatus();
}

absl::Status Job::Thaw(const v1::ThawRequest& request, v1::ThawReply&, const Call&) {
  const MutexLock lock(mutex_);
  FARSTEP_RETURN_IF_ERROR(ended_);
  FARSTEP_RETURN_IF_ERROR(machine_.CheckEpoch(request.stamp()));
  if (request.snapshot() < snapshot_.number) return absl::OkStatus();
  if (request.pieces().empty()) {
    EndSnapshot();
    // Its Freeze may still be on the way.
    if (std::exchange(snapshot_.number, request.snapshot()) != request.snapshot()) {
      snapshot_.reported = false;
    }
    return absl::OkStatus();
  }
  FARSTEP_RETURN_IF_ERROR(CheckSnapshot(request.stamp(), request.snapshot()));
  FARSTEP_ASSIGN_OR_RETURN(const Frame frame,
                           Frame::Resolve(v1::FIELD_STATE, request.pieces(), tensors_));
  std::vector<std::shared_ptr<StoredChunk>> chunks;
  for (const Frame::Entry& entry : frame.entries()) chunks.emplace_back(entry.tensor, entry.chunk);
  Release(chunks);
  return absl::OkStatus();
}

// Each run is copied out and thawed before it is written, so no step waits on a chunk in the disk's
// queue.
absl::StatusOr<v1::Shard> Job::WriteShard(const v1::DumpRequest& request) {
  FARSTEP_ASSIGN_OR_RETURN(const checkpoint::Folder folder, data_dir_.Open(request.folder()));
  const auto fill = [&](const checkpoint::Run& run, std::span<std::byte> place) {
    v1::PullRequest pull;
    *pull.mutable_stamp() = request.stamp();
    pull.set_field(v1::FIELD_STATE);
    pull.set_snapshot(request.snapshot());
    run.AddPieces(*pull.mutable_pieces());
    v1::PullReply pulled;
    const auto copy = [&](const ByteSpans& parts) { return CopyExactly(parts, place); };
    FARSTEP_RETURN_IF_ERROR(
        Pull(pull, pulled, {.request = pull, .reply = pulled, .deliver = copy}));
    v1::ThawRequest thaw;
    *thaw.mutable_stamp() = request.stamp();
    thaw.set_snapshot(request.snapshot());
    *thaw.mutable_pieces() = pull.pieces();
    v1::ThawReply thawed;
    return Thaw(thaw, thawed, {.request = thaw, .reply = thawed});
  };
  v1::Shard shard = request.shard();
  FARSTEP_RETURN_IF_ERROR(checkpoint::WriteShard(folder, request.header(), fill, shard));
  return shard;
}

absl::Status Job::Dump(const v1::DumpRequest& request, v1::DumpReply& reply, const Call& call) {
  const std::string& file = request.shard().file();
  if (request.shard().ranges().empty()) return Invalid("a shard needs a range");
  bool first = false;
  {
    const MutexLock lock(mutex_);
    FARSTEP_RETURN_IF_ERROR(ended_);
    if (snapshot_.number != request.snapshot() || !snapshot_.dumps.contains(file)) {
      FARSTEP_RETURN_IF_ERROR(CheckSnapshot(request.stamp(), request.snapshot()));
      first = snapshot_.dumps.try_emplace(file).second;
    }
  }
  std::optional<absl::StatusOr<v1::Shard>> result;
  if (first) result = WriteShard(request);

  const MutexLock lock(mutex_);
  FARSTEP_RETURN_IF_ERROR(Await(
      call,
      [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
        FARSTEP_RETURN_IF_ERROR(machine_.CheckEpoch(request.stamp()));
        if (snapshot_.number != request.snapshot()) return OutOfOrder("the save was abandoned");
        if (first) snapshot_.dumps[file] = result;
        result = snapshot_.dumps[file];
        return result.has_value();
      },
      [&] { return "the disk to take " + Quoted(file); }));
  chunks_changed_.NotifyAll();
  if (!result->ok()) return result->status();
  *reply.mutable_shard() = **std::move(result);
  return absl::OkStatus();
}

absl::Status Job::Load(const v1::LoadRequest& request, v1::LoadReply&, const Call& call) {
  FARSTEP_ASSIGN_OR_RETURN(const checkpoint::Folder folder, data_dir_.Open(request.folder()));
  return checkpoint::ReadShard(folder, request.shard(),
                               [&](const checkpoint::Run& run, checkpoint::Bytes bytes) {
                                 if (call.cancelled())
                                   return absl::CancelledError("the call was cancelled");
                                 if (request.check_only()) return absl::OkStatus();
                                 v1::PushRequest push;
                                 *push.mutable_stamp() = request.stamp();
                                 push.set_field(v1::FIELD_STATE);
                                 run.AddPieces(*push.mutable_pieces());
                                 v1::PushReply pushed;
                                 return Push(push, pushed,
                                             {.request = push,
                                              .reply = pushed,
                                              .payload = {bytes},
                                              .deadline = call.deadline,
                                              .cancelled = call.cancelled});
                               });
}

}  // namespace farstep::server
