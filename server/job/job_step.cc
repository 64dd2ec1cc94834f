// The calls of a step.

#include <algorithm>
#include <iterator>
#include <utility>

#include "checkpoint/shard.h"
#include "common/base/status.h"
#include "common/protocol/group_options.h"
#include "common/protocol/limits.h"
#include "server/job/job.h"

namespace farstep::server {
namespace {

// The first entry whose chunk is not `usable`, or null.
const Frame::Entry* FirstBusy(const Frame& frame, bool (StoredChunk::*usable)() const) {
  const auto busy = std::ranges::find_if_not(frame.entries(), usable, &Frame::Entry::chunk);
  return busy == frame.entries().end() ? nullptr : &*busy;
}

std::string Describe(const Frame::Entry& busy) {
  const char* work = busy.chunk->updating || busy.chunk->unwritten ? "update" : "transfer";
  return fmt::format("the {} of chunk {} of tensor {}", busy.chunk->frozen ? "checkpoint" : work,
                     busy.chunk->index, Quoted(busy.tensor->spec.name()));
}

absl::Status CheckExpected(const v1::PushRequest& request) {
  if (!request.expected().empty() && request.field() != v1::FIELD_GRADIENT) {
    return Invalid("only a push of gradients can expect groups");
  }
  for (const v1::Group& group : request.expected()) FARSTEP_RETURN_IF_ERROR(CheckGroup(group));
  for (const v1::Piece& piece : request.pieces()) {
    if (std::cmp_greater(piece.expected(), request.expected_size())) {
      return Invalid("a piece expects group {} of {}", piece.expected(), request.expected_size());
    }
  }
  return absl::OkStatus();
}

int64_t BytesSent(const Frame& frame, const v1::PullReply& reply) {
  int64_t bytes = frame.bytes();
  for (int i = 0; i < reply.delta_bytes_size(); ++i) {
    // Only 16-bit weights have deltas.
    if (reply.delta_bytes(i) > 0) bytes += reply.delta_bytes(i) - 2 * frame.entries()[i].piece.size;
  }
  return bytes;
}

}  // namespace

absl::Status Job::AdmitSums(const Frame& frame, const Call& call) {
  const MutexLock admitting(admission_);
  // Extensions change only under `admission_`, and another frame may have just admitted these.
  const Tensors tensors = frame.NeedExtensions();
  if (tensors.empty()) return absl::OkStatus();
  FARSTEP_ASSIGN_OR_RETURN(const auto block, AdmitExtensions(tensors, storage_, workers_.nodes()));
  const MutexLock lock(core_.mutex);
  FARSTEP_RETURN_IF_ERROR(core_.Await(
      call,
      [&] { return !AnyChunk(tensors, [](const StoredChunk& chunk) { return chunk.writing; }); },
      [] { return "other pushes"; }));
  Extend(tensors, block, workers_.nodes());
  return absl::OkStatus();
}

absl::Status Job::Push(const v1::PushRequest& request, v1::PushReply&, const Call& call) {
  if (!request.has_forward()) return Store(request, call);
  FARSTEP_RETURN_IF_ERROR(forwarder_.Check(request));
  FARSTEP_RETURN_IF_ERROR(Store(request, call));
  FARSTEP_RETURN_IF_ERROR(forwarder_.Forward(request, call));
  const MutexLock lock(core_.mutex);
  unforwarded_.Remove(request);
  core_.changed.NotifyAll();
  return absl::OkStatus();
}

absl::Status Job::Store(const v1::PushRequest& request, const Call& call) {
  const uint64_t attempt = request.stamp().attempt();
  Frame frame;
  const bool changes_state = request.field() != v1::FIELD_GRADIENT;
  bool extend = false;
  uint64_t version = 0;
  {
    const MutexLock lock(core_.mutex);
    FARSTEP_RETURN_IF_ERROR(core_.ended);
    FARSTEP_RETURN_IF_ERROR(core_.machine.CheckFrame(request).status());
    FARSTEP_ASSIGN_OR_RETURN(frame,
                             Frame::Resolve(request.field(), request.pieces(), core_.tensors));
    extend = !frame.NeedExtensions().empty();
  }
  if (call.PayloadBytes() != frame.bytes()) {
    return Invalid("the frame's pieces take {} bytes, but its payload has {}", frame.bytes(),
                   call.PayloadBytes());
  }
  FARSTEP_RETURN_IF_ERROR(CheckExpected(request));
  // Any other frame leaves its GPU before the chunks are marked, so that other ranks do not wait.
  const bool fill = call.gpu_payload != nullptr && frame.HasWholeGradients();
  FARSTEP_ASSIGN_OR_RETURN(const ByteSpans payload, fill ? ByteSpans() : call.PayloadOnHost());
  if (extend) FARSTEP_RETURN_IF_ERROR(AdmitSums(frame, call));
  {
    const MutexLock lock(core_.mutex);
    Delivery delivery = Delivery::kNew;
    bool behind = false;
    const Frame::Entry* busy = nullptr;
    FARSTEP_RETURN_IF_ERROR(snapshots_.Await(
        call,
        [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
          FARSTEP_ASSIGN_OR_RETURN(delivery, core_.machine.CheckFrame(request));
          busy = FirstBusy(frame, request.field() == v1::FIELD_GRADIENT ? &StoredChunk::Idle
                                                                        : &StoredChunk::Editable);
          if (busy == nullptr) busy = updates_.HurryState(frame, /*push=*/true);
          behind = unforwarded_.HoldUp(request, core_.live);
          return delivery == Delivery::kRepeat ||
                 (busy == nullptr && !behind && !(changes_state && publisher_.copying()));
        },
        [&]() -> std::string {
          if (busy != nullptr) return Describe(*busy);
          return behind ? "another frame to reach its backup" : "the weights to be published";
        }));
    if (delivery == Delivery::kRepeat) {
      ++core_.stats.repeats;
      return absl::OkStatus();
    }
    FARSTEP_RETURN_IF_ERROR(frame.CheckRoom(attempt));
    core_.machine.AddFrame(request);
    if (request.has_forward()) unforwarded_.Add(request);
    if (request.field() == v1::FIELD_GRADIENT) core_.stats.push.Mark();
    if (request.field() != v1::FIELD_STATE && !request.forwarded()) {
      transport_names_[request.rank()] = call.transport_name;
    }
    for (const Frame::Entry& entry : frame.entries()) {
      entry.chunk->writing = true;
      entry.chunk->expected = entry.chunk->prepared = std::nullopt;
    }
    if (changes_state) ++core_.writes_under_way;
    version = core_.machine.version();
  }
  absl::Status status =
      fill ? frame.Fill(attempt, *call.gpu_payload) : frame.Write(attempt, payload);
  // A GPU's failure costs only this attempt.
  if (!status.ok() && !fill) return Lose(status);
  const MutexLock lock(core_.mutex);
  for (const Frame::Entry& entry : frame.entries()) entry.chunk->writing = false;
  if (changes_state) --core_.writes_under_way;
  if (frame.ChangedAnyOf(kMaxTensors)) publisher_.Outdate();
  // If its repeat was answered first, the frame may be part of a commit by now.
  if (core_.machine.version() == version &&
      frame.ChangedAnyOf(core_.machine.record()->progress().tensor_steps_size())) {
    core_.uncommitted.Add();
  }
  if (status.ok() && request.field() == v1::FIELD_GRADIENT) {
    const Clock::time_point now = Clock::now();
    (request.forwarded() ? core_.stats.forwarded_bytes : core_.stats.gradient_bytes) +=
        frame.bytes();
    core_.stats.push.Mark(now);
    core_.stats.decide.Reset();
    core_.stats.decide.Mark(now);
    updates_.Expect(frame, request);
  }
  core_.changed.NotifyAll();
  return status;
}

void Job::OfferWeights(const v1::Stamp& stamp, const std::shared_ptr<WeightTargets>& targets) {
  const MutexLock lock(core_.mutex);
  if (!core_.ended.ok() || !core_.machine.CheckEpoch(stamp).ok()) return;
  for (size_t i = 0; i < targets->targets().size(); ++i) {
    const WeightTargets::Target& target = targets->targets()[i];
    if (target.tensor >= core_.tensors.size()) continue;
    StoredChunk* chunk = core_.tensors[target.tensor]->Find(target.chunk);
    // A page's slot keeps pulls from the disk, a delta is coded in the slot, and a save may put the
    // update off for long.
    if (chunk == nullptr || !chunk->Editable() || chunk->page != nullptr || chunk->code) continue;
    chunk->data.OfferWeights(targets, i);
  }
}

absl::Status Job::Seal(const v1::SealRequest& request, v1::SealReply& reply, const Call& call) {
  FARSTEP_RETURN_IF_ERROR(SealGradients(request, reply, call));
  for (const v1::Piece& piece : request.compared()) {
    FARSTEP_RETURN_IF_ERROR(AddChecksum(piece, reply, call));
  }
  return absl::OkStatus();
}

absl::Status Job::SealGradients(const v1::SealRequest& request, v1::SealReply& reply,
                                const Call& call) {
  const MutexLock lock(core_.mutex);
  Tensors listed;
  FARSTEP_RETURN_IF_ERROR(snapshots_.Await(
      call,
      [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
        FARSTEP_RETURN_IF_ERROR(core_.machine.CheckSeal(request));
        listed.clear();
        for (const uint32_t id : request.tensors()) {
          if (id >= core_.tensors.size()) {
            return Invalid("there is no tensor {} in a job of {}", id, core_.tensors.size());
          }
          listed.push_back(core_.tensors[id]);
        }
        // A commit also moves the averages of the tensors that sit it out.
        std::ranges::copy_if(core_.tensors, std::back_inserter(listed), [&](const auto& tensor) {
          return tensor->spec.average() && !request.tensors().empty();
        });
        // A frame counts as arrived from the moment that its copy begins.
        return !publisher_.copying() &&
               !AnyChunk(listed, [](const StoredChunk& chunk) { return !chunk.Readable(); });
      },
      [&] {
        return publisher_.copying() ? "the last step to be published"
                                    : "the last frames to be stored";
      }));
  for (const uint32_t id : request.tensors()) {
    const auto dropped = request.generations().find(id);
    const Chunk::GradientVersion oldest{
        core_.machine.attempt(), dropped == request.generations().end() ? 0 : dropped->second};
    for (const auto& chunk : core_.tensors[id]->chunks) {
      const std::optional<double> sum = chunk->data.SumOfSquares(oldest);
      if (!sum) {
        return OutOfOrder(
            "the gradient of tensor {} is missing from its chunk {}, or covers it unevenly",
            Quoted(core_.tensors[id]->spec.name()), chunk->index);
      }
      reply.add_sums(*sum);
    }
  }
  core_.machine.Seal(request);
  for (const ChunkId chunk : unforwarded_.abandoned()) *reply.add_unforwarded() = PieceOf(chunk);
  return absl::OkStatus();
}

absl::Status Job::Commit(const v1::CommitRequest& request, v1::CommitReply& reply,
                         const Call& call) {
  if (request.states_xxh3() != 0) {
    v1::CommitRequest whole = request;
    whole.clear_states_xxh3();
    auto& states = *whole.mutable_record()->mutable_rank_states();
    for (std::string& state : membership_.States()) states.Add(std::move(state));
    if (checkpoint::ChecksumOfAll(states) == request.states_xxh3())
      return Commit(whole, reply, call);
    return OutOfOrder("the ranks have not brought these states to this server");
  }
  Tensors replaced;  // These two after the lock, since unmapping takes long.
  StagedChunks unused;
  const MutexLock lock(core_.mutex);
  FARSTEP_RETURN_IF_ERROR(core_.ended);
  const std::shared_ptr<const v1::Record> before = core_.machine.record();
  if (core_.machine.CheckEpoch(request.stamp()).ok() &&
      request.stamp().attempt() == core_.machine.attempt()) {
    FARSTEP_RETURN_IF_ERROR(CheckRelocations(request.record()));
  }
  FARSTEP_ASSIGN_OR_RETURN(const Delivery delivery,
                           core_.machine.Commit(request, static_cast<int>(core_.tensors.size())));
  if (delivery == Delivery::kNew) {
    core_.uncommitted.Accept();
    CountCommit(before->progress());
    replaced = Relocate(request.record());
    std::swap(unused, staged_);
    unforwarded_ = {};
    updates_.Start();
    PublishCommit(before->progress());
  } else {
    ++core_.stats.repeats;
  }
  reply.set_wish(membership_.Read(kOperatorTopic));
  core_.changed.NotifyAll();
  return absl::OkStatus();
}

void Job::CountCommit(const v1::Progress& before) {
  const v1::Progress& after = core_.machine.record()->progress();
  if (!core_.machine.record()->tensors().empty()) {
    ++core_.stats.steps;
  } else if (after.step() == before.step() &&
             after.skips_in_a_row() == before.skips_in_a_row() + 1) {
    ++core_.stats.skips;
  }
  core_.stats.skips_in_a_row = after.skips_in_a_row();
  core_.stats.loss_scale = after.loss_scale();
  core_.stats.decide.Mark();
  for (PhaseTimer* timer :
       {&core_.stats.push, &core_.stats.decide, &core_.stats.update, &core_.stats.pull}) {
    timer->Reset();
  }
  core_.stats.update.Mark();
}

absl::Status Job::Discard(const v1::DiscardRequest& request, v1::DiscardReply&, const Call&) {
  StagedChunks unused;
  const MutexLock lock(core_.mutex);
  FARSTEP_RETURN_IF_ERROR(core_.ended);
  core_.changed.NotifyAll();
  core_.stats.push.Reset();
  core_.stats.decide.Reset();
  const uint64_t attempt = core_.machine.attempt();
  FARSTEP_RETURN_IF_ERROR(core_.machine.Discard(request.stamp()));
  if (core_.machine.attempt() == attempt) return absl::OkStatus();
  core_.uncommitted.Abandon();
  unforwarded_.Abandon();
  std::swap(unused, staged_);
  return absl::OkStatus();
}

absl::Status Job::CheckPull(const v1::PullRequest& request, const Frame& frame) {
  if (request.snapshot() == 0) return core_.machine.CheckPull(request);
  if (request.field() != v1::FIELD_STATE) return Invalid("a snapshot has only FIELD_STATE");
  FARSTEP_RETURN_IF_ERROR(snapshots_.Check(request.stamp(), request.snapshot()));
  if (snapshots_.HasMarks(request.stamp()) &&
      std::ranges::all_of(frame.entries(), &StoredChunk::frozen, &Frame::Entry::chunk)) {
    return absl::OkStatus();
  }
  return OutOfOrder("a chunk has been thawed, and has left snapshot {}", request.snapshot());
}

absl::Status Job::Pull(const v1::PullRequest& request, v1::PullReply& reply, const Call& call) {
  if (request.publication() != 0) return publisher_.Pull(request, reply, call);
  const absl::Status status = Read(request, reply, call, /*trainers=*/true);
  return absl::IsDataLoss(status) ? Lose(status) : status;
}

absl::Status Job::Read(const v1::PullRequest& request, v1::PullReply& reply, const Call& call,
                       bool trainers) {
  if (request.field() == v1::FIELD_GRADIENT) return Invalid("gradients cannot be pulled");
  const bool weights = trainers && IsModelField(request.field());
  Frame frame;
  {
    const MutexLock lock(core_.mutex);
    FARSTEP_RETURN_IF_ERROR(core_.ended);
    if (trainers) FARSTEP_RETURN_IF_ERROR(CheckPull(request, frame));
    const Tensors& tensors = request.snapshot() == 0 ? core_.tensors : snapshots_.tensors();
    FARSTEP_ASSIGN_OR_RETURN(frame, Frame::Resolve(request.field(), request.pieces(), tensors));
    frame.ReplaceMissingAverages(core_.machine.record()->progress());
    if (weights) core_.stats.pull.Mark();
    const Frame::Entry* busy = nullptr;
    FARSTEP_RETURN_IF_ERROR(snapshots_.Await(
        call,
        [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
          if (trainers) FARSTEP_RETURN_IF_ERROR(CheckPull(request, frame));
          busy = FirstBusy(frame,
                           request.snapshot() == 0 ? &StoredChunk::Readable : &StoredChunk::Steady);
          if (busy == nullptr) busy = updates_.HurryState(frame, /*push=*/false);
          return busy == nullptr;
        },
        [&] { return Describe(*busy); }));
    frame.BeginPull();
  }
  if (request.fetching() && request.field() == v1::FIELD_STATE) {
    for (const Frame::Entry& entry : frame.entries()) {
      reply.add_editions(entry.chunk->data.content_version());
    }
  }
  absl::Status status = frame.Deliver(reply, call);
  if (weights) publisher_.NoteTrainersPull();
  const MutexLock lock(core_.mutex);
  frame.EndPull();
  updates_.QueuePostponed();
  if (weights && status.ok()) {
    core_.stats.weight_bytes += BytesSent(frame, reply);
    core_.stats.pull.Mark();
  }
  core_.changed.NotifyAll();
  return status;
}

}  // namespace farstep::server
