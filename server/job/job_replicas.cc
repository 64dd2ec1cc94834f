// How a job with replicas takes new views, and gains and loses chunks.

#include <algorithm>
#include <map>
#include <utility>

#include "checkpoint/shard.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/protocol/decision.h"
#include "common/protocol/limits.h"
#include "server/job/job.h"

namespace farstep::server {

absl::Status Job::Join(const v1::Join& join) {
  const v1::Stamp& stamp = create_request_.stamp();
  const v1::Progress& progress = join.record().progress();
  FARSTEP_RETURN_IF_ERROR(CheckView(join.view()));
  FARSTEP_RETURN_IF_ERROR(CheckProgress(progress));
  if (core_.server >= join.view().members_size() || join.version() == 0 || stamp.attempt() == 0 ||
      progress.tensor_steps_size() != join.tensors_size()) {
    return Invalid("a server joins as a member of the view, after a commit of all the tensors");
  }
  v1::RegisterRequest registration;
  *registration.mutable_tensors() = join.tensors();
  FARSTEP_ASSIGN_OR_RETURN(
      Tensors tensors, AdmitTensors(registration, {}, {}, core_.server, join.view().members_size(),
                                    storage_, workers_));
  if (AnyChunk(tensors, [](const StoredChunk&) { return true; })) {
    return Invalid("a server has no chunk when it joins");
  }
  const MutexLock lock(core_.mutex);
  core_.machine.Join(stamp.attempt(), join.version(), join.record());
  core_.tensors = std::move(tensors);
  TakeView(join.view());
  return absl::OkStatus();
}

void Job::TakeView(const v1::View& view) {
  ServerSet live = LiveIn(view);
  for (size_t server = 0; server < core_.live.size(); ++server) {
    if (!core_.live[server] || live[server]) continue;
    LogInfo("job {}: goes on without server {}", Quoted(create_request_.name()),
            Printable(view.members(static_cast<int>(server)).address()));
  }
  core_.live = std::move(live);
  forwarder_.SetView(view);
  membership_.NoteView(view);
  publisher_.NoteView(view.number());
  core_.changed.NotifyAll();
}

absl::Status Job::Ping(const v1::PingRequest& request, v1::PingReply& reply, const Call&) {
  if (std::ssize(request.obstacle()) > kMaxReasonBytes) {
    return Invalid("an obstacle may have at most {} bytes", kMaxReasonBytes);
  }
  const MutexLock lock(core_.mutex);
  FARSTEP_RETURN_IF_ERROR(core_.ended);
  if (request.stamp().has_epoch()) {
    absl::Status epoch = core_.machine.CheckEpoch(request.stamp());
    if (absl::IsAborted(epoch)) return epoch;
    if (request.has_view() && IsNewer(request.view(), view())) {
      const v1::View& next = request.view();
      FARSTEP_RETURN_IF_ERROR(CheckView(next));
      // A newer epoch that has given this server up has not attached to it.
      if (core_.server >= next.members_size() || next.members(core_.server).given_up() ||
          next.members(core_.server).incarnation() != request.stamp().incarnation()) {
        return GivenUp();
      }
      FARSTEP_RETURN_IF_ERROR(epoch);
      if (next.members_size() < std::ssize(core_.live)) return Invalid("the view lacks members");
      TakeView(next);
    }
    FARSTEP_RETURN_IF_ERROR(epoch);
    if (request.failover() > 0) obstacle_ = request.obstacle();
  }
  forwarder_.Answer(request, reply);
  return absl::OkStatus();
}

void Job::SummarizeReplicas(v1::JobSummary& summary) const {
  if (core_.live.empty()) return;
  *summary.mutable_view() = view();
  summary.set_obstacle(obstacle_);
  summary.set_version(core_.machine.version());
  summary.clear_servers();
  for (const v1::Member& member : summary.view().members()) summary.add_servers(member.address());
  const auto live = [&](int server) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return server < std::ssize(core_.live) && core_.live[server];
  };
  Pairs pairs;
  int64_t unreplicated = 0;
  for (int id = 0; id < core_.machine.record()->progress().tensor_steps_size(); ++id) {
    const StoredTensor& tensor = *core_.tensors[id];
    for (int chunk = 0; chunk < tensor.spec.placement_size(); ++chunk) {
      const auto [primary, backup] = *pairs.insert(PairOf(tensor.spec, chunk)).first;
      if (primary != backup && live(primary) && live(backup)) continue;
      unreplicated += LayoutOf(tensor.spec).Bytes(ChunkSize(tensor.elements, chunk));
    }
  }
  for (const Pair pair : pairs) *summary.add_pairs() = ToWire(pair);
  summary.set_unreplicated_bytes(unreplicated);
}

absl::Status Job::AddChecksum(const v1::Piece& piece, v1::SealReply& reply, const Call& call) {
  v1::PullRequest pull;
  pull.set_field(v1::FIELD_STATE);
  *pull.add_pieces() = piece;
  v1::PullReply pulled;
  const auto add = [&](const ByteSpans& parts) {
    // A spilled chunk comes in other parts than one in memory.
    const auto size = static_cast<size_t>(SizeOf(parts));
    const auto state = std::make_unique_for_overwrite<std::byte[]>(size);
    FARSTEP_RETURN_IF_ERROR(CopyExactly(parts, {state.get(), size}));
    reply.add_checksums(checkpoint::Checksum({state.get(), size}));
    return absl::OkStatus();
  };
  const absl::Status status = Read(pull, pulled,
                                   {.request = pull,
                                    .reply = pulled,
                                    .deliver = add,
                                    .deadline = call.deadline,
                                    .cancelled = call.cancelled},
                                   /*trainers=*/false);
  return absl::IsDataLoss(status) ? Lose(status) : status;
}

absl::Status Job::CheckRelocations(const v1::Record& record) const {
  for (const v1::Relocation& relocation : record.relocations()) {
    const ChunkId id{relocation.tensor(), relocation.chunk()};
    if (id.tensor >= core_.tensors.size() ||
        id.chunk >= ChunkCount(core_.tensors[id.tensor]->elements) ||
        std::max(relocation.pair().primary(), relocation.pair().backup()) >= core_.live.size()) {
      return Invalid("a relocation needs a chunk, and two of the job's members");
    }
    if (!PairOf(relocation.pair()).Has(core_.server) || core_.tensors[id.tensor]->Find(id.chunk)) {
      continue;
    }
    const auto staged = staged_.ready.find(id);
    if (staged == staged_.ready.end() ||
        (core_.machine.IsSealed(id.tensor) && !staged->second->data.HoldsGradient())) {
      return OutOfOrder("this server has not caught up with chunk {} of tensor {}", id.chunk,
                        Quoted(core_.tensors[id.tensor]->spec.name()));
    }
  }
  return absl::OkStatus();
}

Tensors Job::Relocate(const v1::Record& record) {
  if (record.relocations().empty()) return {};
  snapshots_.KeepTensors();
  Tensors before = core_.tensors;
  std::map<ChunkId, const v1::Relocation*> relocations;
  for (const v1::Relocation& each : record.relocations()) {
    relocations[{each.tensor(), each.chunk()}] = &each;
  }
  for (const auto& [id, relocation] : relocations) {
    std::shared_ptr<StoredTensor>& tensor = core_.tensors[id.tensor];
    if (tensor == before[id.tensor]) tensor = std::make_shared<StoredTensor>(*tensor);
    farstep::Relocate(*relocation, tensor->spec);
    const bool held = tensor->Find(id.chunk) != nullptr;
    if (held == PairOf(relocation->pair()).Has(core_.server)) continue;
    const auto place = std::ranges::lower_bound(tensor->chunks, id.chunk, {}, &StoredChunk::index);
    if (held) {
      ReleaseWhenUnused(**place);
      tensor->chunks.erase(place);
    } else {
      tensor->chunks.insert(place, std::move(staged_.ready.extract(id).mapped()));
    }
  }
  // They may share their memory with those that have been taken.
  for (const auto& [id, chunk] : staged_.ready) ReleaseWhenUnused(*chunk);
  return before;
}

}  // namespace farstep::server
