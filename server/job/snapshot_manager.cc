#include "server/job/snapshot_manager.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"
#include "common/protocol/save_report.h"
#include "common/protocol/unsaved.h"
#include "server/store/frame.h"

namespace farstep::server {
namespace {

constexpr size_t kUsedNumbersKept = 64;

}  // namespace

absl::Status SnapshotManager::CheckEpochIfAny(const v1::Stamp& stamp) const {
  return stamp.has_epoch() ? core_.machine.CheckEpoch(stamp) : absl::OkStatus();
}

absl::Status SnapshotManager::Check(const v1::Stamp& stamp, uint64_t number) {
  core_.AssumeLocked();
  FARSTEP_RETURN_IF_ERROR(CheckEpochIfAny(stamp));
  Snapshot& snapshot = SnapshotOf(stamp);
  if (!snapshot.open || snapshot.number != number) {
    if (!stamp.has_epoch()) return OutOfOrder("the snapshot has given way to the trainers");
    return OutOfOrder("snapshot {} has ended: its save failed, or stalled for too long", number);
  }
  snapshot.last_named = Clock::now();
  return absl::OkStatus();
}

bool SnapshotManager::HasMarks(const v1::Stamp& stamp) const {
  core_.AssumeLocked();
  return stamp.has_epoch() != operators_.open;
}

absl::Status SnapshotManager::Await(const Call& call, const Ready& ready, const Awaited& awaited) {
  core_.AssumeLocked();
  const Clock::time_point began = Clock::now();
  return core_.Await(
      call,
      [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
        if (operators_.open) {
          const Clock::time_point now = Clock::now();
          if (now - began > call.deadline - now) Close(operators_);
        }
        return ready();
      },
      awaited);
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

void SnapshotManager::Close(Snapshot& snapshot) {
  if (!std::exchange(snapshot.open, false) || operators_.open) return;
  std::vector<std::shared_ptr<StoredChunk>> chunks;
  for (const auto& tensor : tensors()) {
    for (const auto& chunk : tensor->chunks) {
      if (chunk->frozen) chunks.push_back(chunk);
    }
  }
  Release(chunks);
  before_relocation_.reset();
}

const Tensors& SnapshotManager::tensors() const {
  core_.AssumeLocked();
  return before_relocation_ ? *before_relocation_ : core_.tensors;
}

void SnapshotManager::KeepTensors() {
  core_.AssumeLocked();
  if (!before_relocation_ &&
      AnyChunk(core_.tensors, [](const StoredChunk& chunk) { return chunk.frozen; })) {
    before_relocation_ = core_.tensors;
  }
}

void SnapshotManager::End() {
  core_.AssumeLocked();
  Close(trainers_);
  Close(operators_);
}

void SnapshotManager::Reset() {
  core_.AssumeLocked();
  End();
  trainers_ = {};
}

void SnapshotManager::CountSave(const v1::PostRequest& report) {
  core_.AssumeLocked();
  const bool saved = report.topic() == kSavedTopic;
  if (!saved && report.topic() != kNotSavedTopic) return;
  Snapshot& snapshot = SnapshotOf(report.stamp());
  if (snapshot.number == 0 || report.note() != std::to_string(snapshot.number)) return;
  if (std::exchange(snapshot.reported, true)) return;
  if (saved) {
    core_.stats.checkpoint = snapshot.contents;
  } else {
    ++core_.stats.failed_saves;
  }
}

void SnapshotManager::Expire() {
  const MutexLock lock(core_.mutex);
  for (Snapshot* snapshot : {&trainers_, &operators_}) {
    if (snapshot->open && Clock::now() - snapshot->last_named > snapshot->lease) Close(*snapshot);
  }
}

SnapshotManager::Snapshot SnapshotManager::Begin(const v1::FreezeRequest& request) const {
  const Clock::time_point now = Clock::now();
  return {.number = request.snapshot(),
          .open = true,
          .lease = Seconds(request.lease()),
          .last_named = now,
          .contents = {core_.machine.record()->progress().step(), now}};
}

void SnapshotManager::NoteUsed(uint64_t number) {
  if (std::ranges::count(used_, number) > 0) return;
  if (used_.size() == kUsedNumbersKept) used_.pop_front();
  used_.push_back(number);
}

absl::Status SnapshotManager::CheckOperatorMayFreeze(uint64_t number) const {
  const bool own = operators_.open && operators_.number == number;
  if (!own && AnyChunk(tensors(), [](const StoredChunk& chunk) { return chunk.frozen; })) {
    return OutOfOrder("another save of the job is under way");
  }
  if (core_.machine.record()->progress().loading()) {
    return OutOfOrder("the job is in the middle of a load");
  }
  if (core_.uncommitted.any() || core_.writes_under_way > 0) {
    return OutOfOrder("the job holds edits of its weights or state that no step has committed");
  }
  return absl::OkStatus();
}

absl::Status SnapshotManager::FreezeForOperator(const v1::FreezeRequest& request,
                                                const Call& call) {
  const uint64_t number = request.snapshot();
  if (number == 0) return Invalid("a snapshot needs a number");
  FARSTEP_RETURN_IF_ERROR(core_.Await(
      call,
      [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return core_.machine.version() >= request.version(); },
      [&] { return fmt::format("commit {}", request.version()); }));
  if (request.version() == 0 || std::ranges::count(used_, number) > 0) {
    FARSTEP_RETURN_IF_ERROR(Check(request.stamp(), number));
    if (operators_.version >= request.version()) return absl::OkStatus();
  }
  FARSTEP_RETURN_IF_ERROR(CheckOperatorMayFreeze(number));
  Close(operators_);
  before_relocation_.reset();
  NoteUsed(number);
  operators_ = Begin(request);
  operators_.version = core_.machine.version();
  operators_.record = core_.machine.record();
  for (int id = 0; id < operators_.record->progress().tensor_steps_size(); ++id) {
    if (IsUnsaved(core_.tensors[id]->spec)) continue;
    for (const auto& chunk : core_.tensors[id]->chunks) chunk->frozen = true;
  }
  return absl::OkStatus();
}

absl::Status SnapshotManager::Freeze(const v1::FreezeRequest& request, v1::FreezeReply& reply,
                                     const Call& call) {
  if (!(request.lease() > 0 && request.lease() <= 1e8)) {
    return Invalid("a lease must be above 0 and at most 1e8 seconds, not {}", request.lease());
  }
  const MutexLock lock(core_.mutex);
  FARSTEP_RETURN_IF_ERROR(core_.ended);
  if (!request.stamp().has_epoch()) {
    FARSTEP_RETURN_IF_ERROR(FreezeForOperator(request, call));
    reply.set_version(operators_.version);
    if (!request.describe()) return absl::OkStatus();
    *reply.mutable_record() = *operators_.record;
    for (int id = 0; id < reply.record().progress().tensor_steps_size(); ++id) {
      *reply.add_tensors() = tensors()[id]->spec;
    }
    return absl::OkStatus();
  }
  FARSTEP_RETURN_IF_ERROR(core_.machine.CheckEpoch(request.stamp()));
  if (request.snapshot() <= trainers_.number) return absl::OkStatus();
  FARSTEP_RETURN_IF_ERROR(core_.machine.CheckVersion(request.version()));
  End();
  trainers_ = Begin(request);
  // Only the leader is known to have flushed its pushes.
  if (core_.machine.ranks() == 1) core_.uncommitted.Accept();
  for (const auto& tensor : core_.tensors) {
    for (const auto& chunk : tensor->chunks) chunk->frozen = true;
  }
  return absl::OkStatus();
}

absl::Status SnapshotManager::Thaw(const v1::ThawRequest& request, v1::ThawReply&, const Call&) {
  const MutexLock lock(core_.mutex);
  FARSTEP_RETURN_IF_ERROR(core_.ended);
  FARSTEP_RETURN_IF_ERROR(CheckEpochIfAny(request.stamp()));
  if (request.stamp().has_epoch() && request.snapshot() < trainers_.number) return absl::OkStatus();
  // Without pieces, its Freeze may still be on the way.
  if (request.pieces().empty() && !request.stamp().has_epoch()) {
    if (operators_.number == request.snapshot()) Close(operators_);
    NoteUsed(request.snapshot());
    return absl::OkStatus();
  }
  if (request.pieces().empty()) {
    Close(trainers_);
    if (std::exchange(trainers_.number, request.snapshot()) != request.snapshot()) {
      trainers_.reported = false;
    }
    return absl::OkStatus();
  }
  FARSTEP_RETURN_IF_ERROR(Check(request.stamp(), request.snapshot()));
  // A repeat, from a save that had thawed all of its chunks before an operator froze them.
  if (!HasMarks(request.stamp())) return absl::OkStatus();
  FARSTEP_ASSIGN_OR_RETURN(const Frame frame,
                           Frame::Resolve(v1::FIELD_STATE, request.pieces(), tensors()));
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
    Snapshot& snapshot = SnapshotOf(request.stamp());
    if (snapshot.number != request.snapshot() || !snapshot.dumps.contains(file)) {
      FARSTEP_RETURN_IF_ERROR(Check(request.stamp(), request.snapshot()));
      first = snapshot.dumps.try_emplace(file).second;
    }
  }
  std::optional<absl::StatusOr<v1::Shard>> result;
  if (first) result = write();

  const MutexLock lock(core_.mutex);
  FARSTEP_RETURN_IF_ERROR(core_.Await(
      call,
      [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
        FARSTEP_RETURN_IF_ERROR(CheckEpochIfAny(request.stamp()));
        Snapshot& snapshot = SnapshotOf(request.stamp());
        if (snapshot.number != request.snapshot()) return OutOfOrder("the save was abandoned");
        if (first) snapshot.dumps[file] = result;
        result = snapshot.dumps[file];
        return result.has_value();
      },
      [&] { return "the disk to take " + Quoted(file); }));
  core_.changed.NotifyAll();
  if (!result->ok()) return result->status();
  *reply.mutable_shard() = **std::move(result);
  return absl::OkStatus();
}

}  // namespace farstep::server
