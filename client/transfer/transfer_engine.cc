#include "client/transfer/transfer_engine.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "client/device/payload.h"
#include "client/transfer/quantized_frame.h"
#include "common/protocol/coding.h"
#include "common/protocol/state_layout.h"

namespace farstep::client {
namespace {

// A frame that is forwarded is sent and stored twice before it is answered.
constexpr int kLanesToForward = 2;

std::vector<int64_t> FrameBytesOf(ServerGroup& server_group) {
  std::vector<int64_t> bytes(server_group.size());
  for (int server = 0; server < server_group.size(); ++server) {
    bytes[server] = server_group.client(server).endpoint().FrameBytes();
  }
  return bytes;
}

std::shared_ptr<Batch> FailedBatch(const absl::Status& status) {
  auto batch = std::make_shared<Batch>(1, nullptr);
  batch->Fail(status);
  return batch;
}

// Null for host memory.
absl::StatusOr<BufferQueue::Lease> TakeOutboundBuffer(const PlannedFrame& frame,
                                                      const Batch& batch) {
  if (!frame.fence) return BufferQueue::Lease();
  return frame.fence->pool().outbound().Take([&] { return batch.failed(); });
}

}  // namespace

TransferEngine::TransferEngine(ServerGroup& server_group, Catalog& catalog, Gpus& gpus,
                               const v1::Progress& progress, Traffic earlier)
    : server_group_(server_group),
      catalog_(catalog),
      gpus_(gpus),
      progress_(progress),
      sequences_(server_group.size()),
      pushed_(earlier.pushed),
      pulled_(earlier.pulled) {}

Transfer TransferEngine::Failed(const absl::Status& status) {
  return Transfer(FailedBatch(status));
}

int TransferEngine::FirstOf(Pair servers) const {
  return server_group_.client(servers.primary).given_up() ? servers.backup : servers.primary;
}

void TransferEngine::Address(v1::Stamp& stamp, int server) const {
  stamp.set_incarnation(server_group_.join_info().incarnations(server));
}

std::shared_ptr<Batch> TransferEngine::Queue(std::vector<PlannedFrame> frames, LanePool& pool,
                                             const Work& work) {
  auto batch =
      std::make_shared<Batch>(frames.size(), server_group_.options().interrupted, waiters_);
  for (PlannedFrame& frame : frames) {
    const int server = FirstOf(frame.servers);
    const bool forwarded = &pool == &server_group_.pushes() && server != frame.servers.backup;
    const int lanes =
        server_group_.client(server).LanesWanted() + (forwarded ? kLanesToForward : 0);
    auto task = [batch, work, frame = std::move(frame), stamp = server_group_.Stamp(server),
                 timeout = server_group_.timeout()]() mutable {
      batch->Run([&] {
        if (frame.fence) {
          FARSTEP_RETURN_IF_ERROR(frame.fence->Await(timeout, [&] { return batch->failed(); }));
        }
        return work(frame, stamp, *batch);
      });
    };
    const absl::Status queued = pool.Add(server, lanes, std::move(task));
    if (!queued.ok()) batch->Fail(queued);
  }
  return batch;
}

void TransferEngine::MarkGradients(std::vector<PlannedFrame>& frames, bool sum) {
  for (PlannedFrame& frame : frames) {
    for (Slice& slice : frame.slices) {
      Pushed& pushed = gradients_[slice.tensor];
      pushed.chunks.resize(slice.entry->chunks.size());
      slice.generation = pushed.generation;
      const uint32_t pass = pushed.chunks[slice.chunk]++;
      slice.sum = sum || pass > 0;
      if (slice.entry->spec.early_weights()) slice.expected = forecast_.For(slice.tensor);
      if (slice.coding == v1::CODING_EXACT) continue;
      const int contributor = slice.entry->contributor.value_or(server_group_.options().rank);
      slice.rounding_key =
          RoundingKey(slice, progress_.tensor_steps(slice.tensor), contributor, pass);
    }
  }
}

Transfer TransferEngine::Push(v1::Field field, std::span<const Buffer> buffers, bool sum) {
  WithdrawOffer();
  while (!pushes_.empty() && pushes_.front()->Done() && !pushes_.front()->failed()) {
    pushes_.pop_front();
  }
  const v1::Coding coding =
      field == v1::FIELD_GRADIENT ? CodingOf(server_group_.options().gradients) : v1::CODING_EXACT;
  auto frames = Plan(field, buffers, catalog_, gpus_, FrameBytesOf(server_group_), coding);
  if (!frames.ok()) return Transfer(pushes_.emplace_back(FailedBatch(frames.status())));
  if (field == v1::FIELD_GRADIENT) MarkGradients(*frames, sum);
  Work work;
  if (field == v1::FIELD_WEIGHT) {
    work = [this, search = std::make_shared<EditSearch>(*frames, chunk_locks_)](
               PlannedFrame& frame, const v1::Stamp& stamp, const Batch& batch) {
      return SendEdits(frame, *search, stamp, batch);
    };
  } else {
    work = [this, field](const PlannedFrame& frame, const v1::Stamp& stamp, const Batch& batch) {
      FARSTEP_ASSIGN_OR_RETURN(const BufferQueue::Lease staging, TakeOutboundBuffer(frame, batch));
      return Send(field, frame, staging.get(), stamp, batch);
    };
  }
  return Transfer(pushes_.emplace_back(Queue(*std::move(frames), server_group_.pushes(), work)));
}

Transfer TransferEngine::Pull(v1::Field field, std::span<const Buffer> buffers, bool guard) {
  if (field != v1::FIELD_WEIGHT || std::exchange(offer_pulled_, true)) WithdrawOffer();
  while (!pulls_.empty() && pulls_.front()->Done()) pulls_.pop_front();
  auto frames = Plan(field, buffers, catalog_, gpus_, FrameBytesOf(server_group_));
  if (!frames.ok()) return Failed(frames.status());
  return Transfer(pulls_.emplace_back(
      Queue(*std::move(frames), server_group_.pulls(),
            [this, field, guard, version = server_group_.version, offer = offer_](
                PlannedFrame& frame, const v1::Stamp& stamp, const Batch& batch) {
              if (offer) pulled_ += offer->RemoveFilled(frame, [&] { return batch.failed(); });
              if (frame.slices.empty()) return absl::OkStatus();
              v1::PullRequest request;
              *request.mutable_stamp() = stamp;
              request.set_version(version);
              request.set_field(field);
              AddPieces(frame.slices, *request.mutable_pieces());
              return Receive(request, frame, ReceivingOf(field, guard, frame.servers), batch);
            })));
}

TransferEngine::Receiving TransferEngine::ReceivingOf(v1::Field field, bool guard,
                                                      Pair servers) const {
  using Content = PullReceiver::Content;
  if (field != v1::FIELD_WEIGHT) {
    return {field == v1::FIELD_AVERAGE_WEIGHT ? Content::kAverage : Content::kOther, guard};
  }
  const Deltas deltas = server_group_.options().deltas;
  return {Content::kWeights, guard,
          deltas == Deltas::kOn || (deltas == Deltas::kAuto &&
                                    server_group_.client(FirstOf(servers)).SlowerThanCoder())};
}

Transfer TransferEngine::PullPublished(const v1::PullRequest& common,
                                       std::span<const Buffer> buffers, bool deltas) {
  while (!pulls_.empty() && pulls_.front()->Done()) pulls_.pop_front();
  auto frames = Plan(common.field(), buffers, catalog_, gpus_, FrameBytesOf(server_group_));
  if (!frames.ok()) return Failed(frames.status());
  const Receiving receiving{
      .content = deltas ? PullReceiver::Content::kWeights : PullReceiver::Content::kOther,
      .deltas = deltas};
  return Transfer(pulls_.emplace_back(Queue(
      *std::move(frames), server_group_.pulls(),
      [this, common, receiving](PlannedFrame& frame, const v1::Stamp& stamp, const Batch& batch) {
        v1::PullRequest request = common;
        *request.mutable_stamp() = stamp;
        AddPieces(frame.slices, *request.mutable_pieces());
        return Receive(request, frame, receiving, batch);
      })));
}

void TransferEngine::OfferWeights(std::span<const Buffer> weights) {
  WithdrawOffer();
  const auto frames = Plan(v1::FIELD_WEIGHT, weights, catalog_, gpus_, FrameBytesOf(server_group_));
  if (!frames.ok()) return;  // The pull reports it.
  offer_ = std::make_shared<OfferedWeights>(*frames);
  offer_pulled_ = false;
  // Two copies would both write them.
  for (int server = 0; server < server_group_.size() && !server_group_.monitor(); ++server) {
    server_group_.client(server).endpoint().OfferWeights(server_group_.Stamp(server),
                                                         offer_->targets());
  }
}

void TransferEngine::WithdrawOffer() {
  if (offer_) std::exchange(offer_, nullptr)->Withdraw();
}

absl::Status TransferEngine::Invoke(ServerClient& client, Call call, const Batch& batch) const {
  // The timeout counts from when the trainer begins to wait. An earlier one might be heard of only
  // after the stall has ended.
  const Clock::duration timeout = server_group_.timeout();
  std::atomic<Clock::time_point> last_unawaited = Clock::now();
  call.cancelled = [&, cancelled = std::move(call.cancelled)] {
    if (!batch.Awaited(timeout / 2)) last_unawaited = Clock::now();
    return cancelled();
  };
  for (absl::Status first_timeout;;) {
    const Clock::time_point since = last_unawaited;
    call.deadline = since + timeout;
    absl::Status status = client.Invoke(call);
    if (!absl::IsDeadlineExceeded(status) && !absl::IsUnavailable(status)) return status;
    first_timeout.Update(status);
    if (last_unawaited.load() - since < timeout / 5) return first_timeout;
  }
}

absl::Status TransferEngine::SendToPair(Pair servers, v1::PushRequest& request, const Call& call,
                                        const Batch& batch) {
  const auto send = [&](int server) {
    ServerClient& client = server_group_.client(server);
    Address(*request.mutable_stamp(), server);
    client.bandwidth().Begin(Clock::now());
    absl::Status status = Invoke(client, call, batch);
    client.bandwidth().End(Clock::now(), status.ok() ? call.PayloadBytes() : 0);
    return status;
  };
  const int first = FirstOf(servers);
  request.set_sequence(sequences_[first]++);
  if (first == servers.backup || server_group_.client(servers.backup).given_up())
    return send(first);
  request.mutable_forward()->set_server(servers.backup);
  request.mutable_forward()->set_sequence(sequences_[servers.backup]++);
  if (absl::Status status = send(first); !IsGivenUp(status)) return status;
  // The backup knows it by that sequence, if the primary has come to forward it.
  request.set_sequence(request.forward().sequence());
  request.clear_forward();
  return send(servers.backup);
}

absl::Status TransferEngine::Send(v1::Field field, const PlannedFrame& frame,
                                  StagingBuffer* staging, const v1::Stamp& stamp,
                                  const Batch& batch) {
  ByteSpans on_host;
  std::optional<StagedPayload> on_gpu;
  std::unique_ptr<std::byte[]> quantized;
  const bool exact = frame.slices.front().coding == v1::CODING_EXACT;
  if (staging != nullptr && exact) {
    on_gpu.emplace(frame.fence->pool(), *staging, frame.Runs());
  } else if (staging != nullptr) {
    on_gpu.emplace(QuantizeOnGpu(frame, *staging));
  } else if (!exact) {
    quantized = QuantizeOnHost(frame);
    on_host.emplace_back(quantized.get(), frame.bytes);
  } else {
    for (const Slice& slice : frame.slices) on_host.push_back(slice.bytes);
  }
  // The frame may count as arrived by then, so it must not be sent again.
  const auto gpu_failed = [&] { return on_gpu && !on_gpu->status().ok(); };
  v1::PushRequest request;
  *request.mutable_stamp() = stamp;
  request.set_rank(server_group_.options().rank);
  request.set_field(field);
  AddPieces(frame.slices, *request.mutable_pieces());
  AddExpectedGroups(frame.slices, request);
  v1::PushReply reply;
  const Call call{.request = request,
                  .reply = reply,
                  .payload = std::move(on_host),
                  .cancelled = [&] { return batch.failed() || gpu_failed(); },
                  .gpu_payload = on_gpu ? &*on_gpu : nullptr};
  const absl::Status status = SendToPair(frame.servers, request, call, batch);
  if (on_gpu) FARSTEP_RETURN_IF_ERROR(on_gpu->status());
  FARSTEP_RETURN_IF_ERROR(status);
  if (field == v1::FIELD_GRADIENT || field == v1::FIELD_WEIGHT) pushed_ += call.PayloadBytes();
  return absl::OkStatus();
}

absl::Status TransferEngine::SendEdits(PlannedFrame& frame, EditSearch& search,
                                       const v1::Stamp& stamp, const Batch& batch) {
  const auto cancelled = [&] { return batch.failed(); };
  if (frame.fence) {
    FARSTEP_ASSIGN_OR_RETURN(const bool found, search.Finds(frame, cancelled));
    if (!found) return absl::OkStatus();
  }
  // A pull may have come since the search, so the checksums are taken under this claim.
  FARSTEP_ASSIGN_OR_RETURN(const auto claim, chunk_locks_.Claim(frame, cancelled));
  FARSTEP_ASSIGN_OR_RETURN(const BufferQueue::Lease staging, TakeOutboundBuffer(frame, batch));
  FARSTEP_ASSIGN_OR_RETURN(std::vector<uint64_t> checksums, frame.Checksums(staging.get()));
  size_t edited = 0;
  for (size_t i = 0; i < checksums.size(); ++i) {
    if (frame.slices[i].known().checksum == checksums[i]) continue;
    if (frame.slices[i].known().average) {
      return OutOfOrder(
          "tensor {} was edited while it held its average; pull its weights before editing them",
          Quoted(frame.slices[i].entry->spec.name()));
    }
    // If the outcome stays unknown, the masters match neither the old weights nor the new.
    frame.slices[i].known() = {};
    frame.slices[edited] = frame.slices[i];
    checksums[edited++] = checksums[i];
  }
  if (edited == 0) return absl::OkStatus();
  frame.slices.resize(edited);
  FARSTEP_RETURN_IF_ERROR(Send(v1::FIELD_WEIGHT, frame, staging.get(), stamp, batch));
  for (size_t i = 0; i < edited; ++i) frame.slices[i].known() = {checksums[i]};
  return absl::OkStatus();
}

absl::Status TransferEngine::Receive(v1::PullRequest& request, const PlannedFrame& frame,
                                     const Receiving& receiving, const Batch& batch) {
  const auto cancelled = [&] { return batch.failed(); };
  std::shared_ptr<void> claim;
  if (receiving.content != PullReceiver::Content::kOther) {
    FARSTEP_ASSIGN_OR_RETURN(claim, chunk_locks_.Claim(frame, cancelled));
  }
  PullReceiver receiver(frame, receiving.content, receiving.guard, cancelled);
  if (receiving.deltas) FARSTEP_RETURN_IF_ERROR(receiver.AskForDeltas(request));
  v1::PullReply reply;
  const auto deliver = [&](const ByteSpans& payload) { return receiver.Deliver(reply, payload); };
  const auto pull = [&](int server, const Cancelled& ended) {
    Address(*request.mutable_stamp(), server);
    return Invoke(server_group_.client(server),
                  {.request = request, .reply = reply, .deliver = deliver, .cancelled = ended},
                  batch);
  };
  FARSTEP_RETURN_IF_ERROR(
      CallFirstAvailable(server_group_.clients(),
                         std::array{frame.servers.primary, frame.servers.backup}, cancelled, pull));
  if (IsModelField(request.field())) pulled_ += receiver.bytes();
  return receiver.status();
}

bool TransferEngine::HasPushed() const {
  return std::ranges::any_of(gradients_,
                             [](const auto& each) { return !each.second.chunks.empty(); });
}

void TransferEngine::DropGradient(int tensor) {
  Pushed& pushed = gradients_[tensor];
  pushed = {.generation = pushed.generation + 1};
}

void TransferEngine::ListGenerations(google::protobuf::Map<uint32_t, uint32_t>& generations) const {
  for (const auto& [tensor, pushed] : gradients_) generations[tensor] = pushed.generation;
}

absl::Status TransferEngine::FlushPushes() {
  for (; !pushes_.empty(); pushes_.pop_front()) FARSTEP_RETURN_IF_ERROR(pushes_.front()->Wait());
  return absl::OkStatus();
}

bool TransferEngine::Delivered() const {
  return std::ranges::all_of(pushes_,
                             [](const auto& push) { return push->Done() && !push->failed(); });
}

absl::Status TransferEngine::Flush() {
  FARSTEP_RETURN_IF_ERROR(FlushPushes());
  for (; !pulls_.empty(); pulls_.pop_front()) {
    // A pull's failure is for its own waiter, unless it happens during this wait.
    if (!pulls_.front()->Done()) FARSTEP_RETURN_IF_ERROR(pulls_.front()->Wait());
  }
  return absl::OkStatus();
}

void TransferEngine::Cancel() {
  // All fail before any is awaited, so that they end side by side.
  for (const auto* batches : {&pushes_, &pulls_}) {
    for (const auto& batch : *batches) batch->Fail(absl::CancelledError("the step was abandoned"));
  }
  WithdrawOffer();
  for (auto* batches : {&pushes_, &pulls_}) {
    for (const auto& batch : std::exchange(*batches, {})) batch->Cancel();
  }
}

void TransferEngine::NextAttempt() {
  sequences_ = std::vector<std::atomic<uint64_t>>(server_group_.size());
  gradients_.clear();
  forecast_.Clear();
}

}  // namespace farstep::client
