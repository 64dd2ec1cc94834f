// The calls of a step.

#include <algorithm>
#include <utility>

#include "common/base/status.h"
#include "server/job/job.h"

namespace farstep::server {
namespace {

// The first entry whose chunk is not `usable`, or null.
const Frame::Entry* FirstBusy(const Frame& frame, bool (StoredChunk::*usable)() const) {
  const auto busy = std::ranges::find_if_not(frame.entries(), usable, &Frame::Entry::chunk);
  return busy == frame.entries().end() ? nullptr : &*busy;
}

std::string Describe(const Frame::Entry& busy) {
  const char* work = busy.chunk->updating ? "update" : "transfer";
  return fmt::format("the {} of chunk {} of tensor {}", busy.chunk->frozen ? "checkpoint" : work,
                     busy.chunk->index, Quoted(busy.tensor->spec.name()));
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
  const MutexLock lock(mutex_);
  FARSTEP_RETURN_IF_ERROR(Await(
      call,
      [&] { return !AnyChunk(tensors, [](const StoredChunk& chunk) { return chunk.writing; }); },
      [] { return "other pushes"; }));
  Extend(tensors, block, workers_.nodes());
  return absl::OkStatus();
}

absl::Status Job::Push(const v1::PushRequest& request, v1::PushReply&, const Call& call) {
  const uint64_t attempt = request.stamp().attempt();
  Frame frame;
  const bool changes_state = request.field() != v1::FIELD_GRADIENT;
  bool extend = false;
  uint64_t version = 0;
  {
    const MutexLock lock(mutex_);
    FARSTEP_RETURN_IF_ERROR(ended_);
    FARSTEP_RETURN_IF_ERROR(machine_.CheckFrame(request).status());
    FARSTEP_ASSIGN_OR_RETURN(frame, Frame::Resolve(request.field(), request.pieces(), tensors_));
    extend = !frame.NeedExtensions().empty();
  }
  if (call.PayloadBytes() != frame.bytes()) {
    return Invalid("the frame's pieces take {} bytes, but its payload has {}", frame.bytes(),
                   call.PayloadBytes());
  }
  // Any other frame leaves its GPU before the chunks are marked, so that other ranks do not wait.
  const bool fill = call.gpu_payload != nullptr && frame.HasWholeGradients();
  FARSTEP_ASSIGN_OR_RETURN(const ByteSpans payload, fill ? ByteSpans() : call.PayloadOnHost());
  if (extend) FARSTEP_RETURN_IF_ERROR(AdmitSums(frame, call));
  {
    const MutexLock lock(mutex_);
    Delivery delivery = Delivery::kNew;
    const Frame::Entry* busy = nullptr;
    FARSTEP_RETURN_IF_ERROR(Await(
        call,
        [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
          FARSTEP_ASSIGN_OR_RETURN(delivery, machine_.CheckFrame(request));
          busy = FirstBusy(frame, request.field() == v1::FIELD_GRADIENT ? &StoredChunk::Idle
                                                                        : &StoredChunk::Editable);
          return delivery == Delivery::kRepeat || busy == nullptr;
        },
        [&] { return Describe(*busy); }));
    if (delivery == Delivery::kRepeat) {
      ++stats_.repeats;
      return absl::OkStatus();
    }
    FARSTEP_RETURN_IF_ERROR(frame.CheckRoom(attempt));
    machine_.AddFrame(request);
    if (request.field() == v1::FIELD_GRADIENT) stats_.push.Mark();
    if (request.field() != v1::FIELD_STATE) transport_names_[request.rank()] = call.transport_name;
    for (const Frame::Entry& entry : frame.entries()) entry.chunk->writing = true;
    if (changes_state) ++writes_under_way_;
    version = machine_.version();
  }
  absl::Status status =
      fill ? frame.Fill(attempt, *call.gpu_payload) : frame.Write(attempt, payload);
  // A GPU's failure costs only this attempt.
  if (!status.ok() && !fill) return Lose(status);
  const MutexLock lock(mutex_);
  for (const Frame::Entry& entry : frame.entries()) entry.chunk->writing = false;
  if (changes_state) --writes_under_way_;
  // If its repeat was answered first, the frame may be part of a commit by now.
  if (machine_.version() == version &&
      frame.ChangedAnyOf(machine_.record()->progress().tensor_steps_size())) {
    uncommitted_.Add();
  }
  if (status.ok() && request.field() == v1::FIELD_GRADIENT) {
    const Clock::time_point now = Clock::now();
    stats_.gradient_bytes += frame.bytes();
    stats_.push.Mark(now);
    stats_.decide.Reset();
    stats_.decide.Mark(now);
  }
  chunks_changed_.NotifyAll();
  return status;
}

absl::Status Job::Seal(const v1::SealRequest& request, v1::SealReply& reply, const Call& call) {
  const MutexLock lock(mutex_);
  Tensors listed;
  FARSTEP_RETURN_IF_ERROR(Await(
      call,
      [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
        FARSTEP_RETURN_IF_ERROR(machine_.CheckSeal(request));
        listed.clear();
        for (const uint32_t id : request.tensors()) {
          if (id >= tensors_.size()) {
            return Invalid("there is no tensor {} in a job of {}", id, tensors_.size());
          }
          listed.push_back(tensors_[id]);
        }
        // A frame counts as arrived from the moment that its copy begins.
        return !AnyChunk(listed, [](const StoredChunk& chunk) { return !chunk.Readable(); });
      },
      [] { return "the last frames to be stored"; }));
  for (const uint32_t id : request.tensors()) {
    const auto dropped = request.generations().find(id);
    const Chunk::GradientVersion oldest{
        machine_.attempt(), dropped == request.generations().end() ? 0 : dropped->second};
    for (const StoredChunk& chunk : tensors_[id]->chunks) {
      const std::optional<double> sum = chunk.data.SumOfSquares(oldest);
      if (!sum) {
        return OutOfOrder(
            "the gradient of tensor {} is missing from its chunk {}, or covers it unevenly",
            Quoted(tensors_[id]->spec.name()), chunk.index);
      }
      reply.add_sums(*sum);
    }
  }
  machine_.Seal(request);
  return absl::OkStatus();
}

absl::Status Job::Commit(const v1::CommitRequest& request, v1::CommitReply& reply, const Call&) {
  const MutexLock lock(mutex_);
  FARSTEP_RETURN_IF_ERROR(ended_);
  const std::shared_ptr<const v1::Record> before = machine_.record();
  FARSTEP_ASSIGN_OR_RETURN(const Delivery delivery,
                           machine_.Commit(request, static_cast<int>(tensors_.size())));
  if (delivery == Delivery::kNew) {
    uncommitted_.Accept();
    CountCommit(before->progress());
    StartUpdates();
  } else {
    ++stats_.repeats;
  }
  reply.set_operator_request(membership_.Read(kOperatorTopic));
  chunks_changed_.NotifyAll();
  return absl::OkStatus();
}

void Job::CountCommit(const v1::Progress& before) {
  const v1::Progress& after = machine_.record()->progress();
  if (!machine_.record()->tensors().empty()) {
    ++stats_.steps;
  } else if (after.step() == before.step() &&
             after.skips_in_a_row() == before.skips_in_a_row() + 1) {
    ++stats_.skips;
  }
  stats_.skips_in_a_row = after.skips_in_a_row();
  stats_.loss_scale = after.loss_scale();
  stats_.decide.Mark();
  for (PhaseTimer* timer : {&stats_.push, &stats_.decide, &stats_.update, &stats_.pull}) {
    timer->Reset();
  }
  stats_.update.Mark();
}

absl::Status Job::Discard(const v1::DiscardRequest& request, v1::DiscardReply&, const Call&) {
  const MutexLock lock(mutex_);
  FARSTEP_RETURN_IF_ERROR(ended_);
  chunks_changed_.NotifyAll();
  stats_.push.Reset();
  stats_.decide.Reset();
  const uint64_t attempt = machine_.attempt();
  FARSTEP_RETURN_IF_ERROR(machine_.Discard(request.stamp()));
  if (machine_.attempt() != attempt) uncommitted_.Abandon();
  return absl::OkStatus();
}

absl::Status Job::CheckPull(const v1::PullRequest& request, const Frame& frame) {
  if (request.snapshot() == 0) return machine_.CheckPull(request);
  if (request.field() != v1::FIELD_STATE) return Invalid("a snapshot has only FIELD_STATE");
  FARSTEP_RETURN_IF_ERROR(CheckSnapshot(request.stamp(), request.snapshot()));
  if (std::ranges::all_of(frame.entries(), &StoredChunk::frozen, &Frame::Entry::chunk)) {
    return absl::OkStatus();
  }
  return OutOfOrder("a chunk has been thawed, and has left snapshot {}", request.snapshot());
}

absl::Status Job::Pull(const v1::PullRequest& request, v1::PullReply& reply, const Call& call) {
  if (request.field() == v1::FIELD_GRADIENT) return Invalid("gradients cannot be pulled");
  const bool weights = request.field() == v1::FIELD_WEIGHT;
  Frame frame;
  {
    const MutexLock lock(mutex_);
    FARSTEP_RETURN_IF_ERROR(ended_);
    FARSTEP_RETURN_IF_ERROR(CheckPull(request, frame));
    FARSTEP_ASSIGN_OR_RETURN(frame, Frame::Resolve(request.field(), request.pieces(), tensors_));
    if (weights) stats_.pull.Mark();
    const Frame::Entry* busy = nullptr;
    FARSTEP_RETURN_IF_ERROR(Await(
        call,
        [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
          FARSTEP_RETURN_IF_ERROR(CheckPull(request, frame));
          busy = FirstBusy(frame,
                           request.snapshot() == 0 ? &StoredChunk::Readable : &StoredChunk::Steady);
          return busy == nullptr;
        },
        [&] { return Describe(*busy); }));
    frame.BeginPull();
  }
  absl::Status status = frame.Deliver(reply, call);
  if (absl::IsDataLoss(status)) status = Lose(status);
  const MutexLock lock(mutex_);
  frame.EndPull();
  if (!postponed_.empty()) QueueUpdates(std::exchange(postponed_, {}));
  if (weights && status.ok()) {
    stats_.weight_bytes += BytesSent(frame, reply);
    stats_.pull.Mark();
  }
  chunks_changed_.NotifyAll();
  return status;
}

}  // namespace farstep::server
