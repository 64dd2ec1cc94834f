// The calls that move a job's state to and from a checkpoint's files.

#include "checkpoint/convert.h"
#include "checkpoint/shard.h"
#include "common/base/status.h"
#include "server/job/job.h"

namespace farstep::server {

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
    return snapshots_.Thaw(thaw, thawed, {.request = thaw, .reply = thawed});
  };
  v1::Shard shard = request.shard();
  FARSTEP_RETURN_IF_ERROR(checkpoint::WriteShard(folder, request.header(), fill, shard));
  return shard;
}

absl::Status Job::Dump(const v1::DumpRequest& request, v1::DumpReply& reply, const Call& call) {
  return snapshots_.Dump(request, reply, call, [&] { return WriteShard(request); });
}

absl::Status Job::Load(const v1::LoadRequest& request, v1::LoadReply&, const Call& call) {
  FARSTEP_ASSIGN_OR_RETURN(const checkpoint::Folder folder, data_dir_.Open(request.folder()));
  const auto wanted = [&](uint32_t id) -> absl::StatusOr<const StateLayout*> {
    const MutexLock lock(core_.mutex);
    FARSTEP_RETURN_IF_ERROR(core_.ended);
    if (id < core_.tensors.size()) return &LayoutOf(core_.tensors[id]->spec);
    return Invalid("there is no tensor {} in a job of {}", id, core_.tensors.size());
  };
  const auto write = [&](const checkpoint::Run& run, checkpoint::Bytes bytes) {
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
  };
  return checkpoint::ReadShard(folder, request.shard(),
                               [&](const checkpoint::Run& run, checkpoint::Bytes bytes) {
                                 if (call.cancelled())
                                   return absl::CancelledError("the call was cancelled");
                                 if (request.check_only()) return absl::OkStatus();
                                 return checkpoint::VisitConverted(run, bytes, wanted, write);
                               });
}

}  // namespace farstep::server
