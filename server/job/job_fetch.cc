// The calls that copy chunks from one server to another.

#include <algorithm>
#include <iterator>
#include <utility>

#include "common/base/status.h"
#include "common/protocol/limits.h"
#include "server/job/job.h"

namespace farstep::server {
namespace {

using PlannedPull = StagedChunks::Pull;

absl::StatusOr<std::vector<PlannedPull>> PlanFetch(const v1::FetchRequest& request,
                                                   const Tensors& tensors) {
  std::vector<PlannedPull> pulls;
  for (const v1::Piece& piece : request.pieces()) {
    if (piece.tensor() >= tensors.size() ||
        piece.chunk() >= ChunkCount(tensors[piece.tensor()]->elements)) {
      return Invalid("there is no chunk {} of tensor {}", piece.chunk(), piece.tensor());
    }
    const StoredTensor& tensor = *tensors[piece.tensor()];
    const int64_t bytes = LayoutOf(tensor.spec).Bytes(ChunkSize(tensor.elements, piece.chunk()));
    if (pulls.empty() || pulls.back().bytes + bytes > kMaxPayloadBytes ||
        pulls.back().request.pieces_size() == kMaxPiecesPerFrame) {
      v1::PullRequest& pull = pulls.emplace_back().request;
      *pull.mutable_stamp() = request.source();
      pull.set_version(request.version());
      pull.set_field(v1::FIELD_STATE);
      pull.set_fetching(true);
    }
    *pulls.back().request.add_pieces() = PieceOf(ChunkIdOf(piece));
    pulls.back().bytes += bytes;
  }
  return pulls;
}

absl::Status MalformedCopy() {
  return absl::InternalError("the chunks are not of the sizes that were expected");
}

Tensors Distinct(Tensors tensors) {
  std::ranges::sort(tensors, {}, &StoredTensor::id);
  tensors.erase(std::unique(tensors.begin(), tensors.end()), tensors.end());
  return tensors;
}

using Deliver = std::function<absl::Status(const ByteSpans&)>;

// Notes the editions of what it has pulled.
absl::Status PullState(Peers& peers, const std::string& address, PlannedPull& pull,
                       const Deliver& deliver, const Call& call) {
  v1::PullReply reply;
  FARSTEP_RETURN_IF_ERROR(peers.Invoke(address, {.request = pull.request,
                                                 .reply = reply,
                                                 .deliver = deliver,
                                                 .deadline = call.deadline,
                                                 .cancelled = call.cancelled,
                                                 .oversized = pull.bytes > kMaxPayloadBytes}));
  pull.editions.assign(reply.editions().begin(), reply.editions().end());
  return absl::OkStatus();
}

absl::Status PullStaged(Peers& peers, const StagedChunks::Batch& batch, PlannedPull& pull,
                        const Call& call) {
  FARSTEP_ASSIGN_OR_RETURN(Frame frame,
                           Frame::Resolve(v1::FIELD_STATE, pull.request.pieces(), batch.tensors));
  const auto write = [&](const ByteSpans& payload) {
    return SizeOf(payload) == frame.bytes() ? frame.Write(0, payload) : MalformedCopy();
  };
  return PullState(peers, batch.address, pull, write, call);
}

}  // namespace

absl::Status Job::Fetch(const v1::FetchRequest& request, v1::FetchReply&, const Call& call) {
  if (std::ssize(request.address()) > kMaxNameBytes) {
    return Invalid("an address may have {} bytes", kMaxNameBytes);
  }
  Tensors tensors;
  const auto check_open = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::Status {
    FARSTEP_RETURN_IF_ERROR(core_.ended);
    if (request.pieces().empty()) return core_.machine.CheckEpoch(request.stamp());
    return core_.machine.CheckAttempt(request.stamp());
  };
  {
    const MutexLock lock(core_.mutex);
    FARSTEP_RETURN_IF_ERROR(check_open());
    tensors = core_.tensors;
  }
  StagedChunks::Batch batch{request.address()};
  FARSTEP_ASSIGN_OR_RETURN(batch.pulls, PlanFetch(request, tensors));
  FARSTEP_RETURN_IF_ERROR(peers_.Reach(request.address(), request.source().incarnation(), call));
  if (batch.pulls.empty()) return absl::OkStatus();
  if (request.stage()) {
    FARSTEP_ASSIGN_OR_RETURN(batch.tensors,
                             AdmitPieces(request.pieces(), tensors, storage_, workers_));
  }
  for (PlannedPull& pull : batch.pulls) {
    const auto store = [&](const ByteSpans& payload) {
      v1::PushRequest push;
      *push.mutable_stamp() = request.stamp();
      push.set_field(v1::FIELD_STATE);
      *push.mutable_pieces() = pull.request.pieces();
      v1::PushReply pushed;
      return Store(push, {.request = push,
                          .reply = pushed,
                          .payload = payload,
                          .deadline = call.deadline,
                          .cancelled = call.cancelled});
    };
    FARSTEP_RETURN_IF_ERROR(request.stage() ? PullStaged(peers_, batch, pull, call)
                                            : PullState(peers_, batch.address, pull, store, call));
  }
  const MutexLock lock(core_.mutex);
  FARSTEP_RETURN_IF_ERROR(check_open());
  for (const PlannedPull& pull : batch.pulls) core_.stats.fetched_bytes += pull.bytes;
  if (request.stage()) staged_.fetched.push_back(std::move(batch));
  return absl::OkStatus();
}

absl::Status Job::PullSums(const v1::PullSumsRequest& request, v1::PullSumsReply& reply,
                           const Call& call) {
  Frame frame;
  ByteSpans payload;
  {
    const MutexLock lock(core_.mutex);
    FARSTEP_RETURN_IF_ERROR(core_.ended);
    FARSTEP_ASSIGN_OR_RETURN(frame,
                             Frame::Resolve(v1::FIELD_STATE, request.pieces(), core_.tensors));
    FARSTEP_RETURN_IF_ERROR(snapshots_.Await(
        call,
        [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
          FARSTEP_RETURN_IF_ERROR(core_.machine.CheckAttempt(request.stamp()));
          if (!core_.machine.sealed()) return OutOfOrder("the attempt has not been sealed");
          return std::ranges::all_of(frame.entries(), &StoredChunk::Readable, &Frame::Entry::chunk);
        },
        [] { return "the last frames to be stored"; }));
    frame.BeginPull();
    for (const Frame::Entry& entry : frame.entries()) {
      const Chunk& data = entry.chunk->data;
      const ByteSpans sum =
          core_.machine.IsSealed(entry.wire->tensor()) ? data.StoredGradient() : ByteSpans();
      reply.add_editions(data.content_version());
      reply.add_bytes(SizeOf(sum));
      payload.insert(payload.end(), sum.begin(), sum.end());
    }
  }
  absl::Status status = call.deliver(payload);
  const MutexLock lock(core_.mutex);
  frame.EndPull();
  updates_.QueuePostponed();
  core_.changed.NotifyAll();
  return status;
}

absl::Status Job::CopySums(const Frame& frame, const v1::PullSumsReply& reply,
                           const ByteSpans& payload, uint64_t attempt) {
  const std::vector<Frame::Entry>& entries = frame.entries();
  if (std::ssize(entries) != reply.bytes_size()) return MalformedCopy();
  const auto is_sum = [&](int i) {
    return reply.bytes(i) != entries[i].piece.size * SizeOf(entries[i].chunk->data.dtype());
  };
  Tensors summed;
  int64_t total = 0;
  for (int i = 0; i < reply.bytes_size(); ++i) {
    total += reply.bytes(i);
    if (reply.bytes(i) == 0 || !is_sum(i)) continue;
    if (reply.bytes(i) != 4 * entries[i].piece.size) return MalformedCopy();
    if (!entries[i].chunk->data.CanSum()) summed.push_back(entries[i].tensor);
  }
  if (total != SizeOf(payload)) return MalformedCopy();
  if (summed = Distinct(std::move(summed)); !summed.empty()) {
    FARSTEP_ASSIGN_OR_RETURN(const auto block, AdmitExtensions(summed, storage_, workers_.nodes()));
    Extend(summed, block, workers_.nodes());
  }
  PartReader reader(payload);
  for (int i = 0; i < reply.bytes_size(); ++i) {
    if (reply.bytes(i) > 0) entries[i].chunk->data.CopyGradient({attempt}, is_sum(i), reader);
  }
  return absl::OkStatus();
}

absl::Status Job::CatchUpWith(StagedChunks::Batch& batch, const v1::CatchUpRequest& request,
                              const Call& call) {
  for (PlannedPull& pull : batch.pulls) {
    FARSTEP_ASSIGN_OR_RETURN(const Frame frame,
                             Frame::Resolve(v1::FIELD_STATE, pull.request.pieces(), batch.tensors));
    v1::PullSumsRequest sums;
    *sums.mutable_stamp() = pull.request.stamp();
    *sums.mutable_pieces() = pull.request.pieces();
    v1::PullSumsReply reply;
    const auto copy = [&](const ByteSpans& payload) {
      return CopySums(frame, reply, payload, request.stamp().attempt());
    };
    FARSTEP_RETURN_IF_ERROR(peers_.Invoke(batch.address, {.request = sums,
                                                          .reply = reply,
                                                          .deliver = copy,
                                                          .deadline = call.deadline,
                                                          .cancelled = call.cancelled}));
    // An edit has come in between. None can follow the seal.
    if (!std::ranges::equal(reply.editions(), pull.editions)) {
      FARSTEP_RETURN_IF_ERROR(PullStaged(peers_, batch, pull, call));
    }
  }
  std::erase(batch.tensors, nullptr);
  if (!request.publishing()) return absl::OkStatus();
  FARSTEP_ASSIGN_OR_RETURN(const auto block,
                           AdmitPublished(batch.tensors, storage_, workers_.nodes()));
  AddPublished(batch.tensors, block, workers_.nodes());
  return absl::OkStatus();
}

absl::Status Job::CatchUp(const v1::CatchUpRequest& request, v1::CatchUpReply& reply,
                          const Call& call) {
  std::vector<StagedChunks::Batch> fetched;
  {
    const MutexLock lock(core_.mutex);
    FARSTEP_RETURN_IF_ERROR(core_.Await(
        call,
        [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
          FARSTEP_RETURN_IF_ERROR(core_.machine.CheckAttempt(request.stamp()));
          return !staged_.catching_up;
        },
        [] { return "other servers' gradients"; }));
    staged_.catching_up = true;
    fetched.swap(staged_.fetched);
  }
  absl::Status status;
  decltype(StagedChunks::ready) ready;
  for (StagedChunks::Batch& batch : fetched) {
    status = CatchUpWith(batch, request, call);
    if (!status.ok()) break;
    for (const auto& tensor : batch.tensors) {
      for (const auto& chunk : tensor->chunks) {
        ready.emplace(ChunkId{static_cast<uint32_t>(tensor->id), chunk->index}, chunk);
      }
    }
  }
  const MutexLock lock(core_.mutex);
  FARSTEP_RETURN_IF_ERROR(core_.ended);
  if (core_.machine.attempt() != request.stamp().attempt()) {
    return core_.machine.CheckAttempt(request.stamp());
  }
  staged_.catching_up = false;
  staged_.ready.merge(ready);
  core_.changed.NotifyAll();
  for (const auto& [id, chunk] : staged_.ready) *reply.add_pieces() = PieceOf(id);
  return status;
}

}  // namespace farstep::server
