#include "client/transfer/pull_receiver.h"

#include <algorithm>
#include <utility>

#include "kernels/cpu/delta.h"
#include "kernels/cpu/kernels.h"

namespace farstep::client {
namespace {

// Which weight of its delta's first block is the slice's first.
int64_t SkipOf(const Slice& slice) { return slice.piece().offset() % kernels::kDeltaBlock; }

absl::Status CheckDelta(const Slice& slice, kernels::Delta delta) {
  const int64_t blocks = kernels::DeltaBlocks(SkipOf(slice) + slice.piece().size);
  if (kernels::CheckDelta(delta, blocks)) return absl::OkStatus();
  return Error(absl::StatusCode::kInternal, "the delta for chunk {} of tensor {} is malformed",
               slice.chunk, Quoted(slice.entry->spec.name()));
}

absl::Status Edited(const Slice& slice) {
  return OutOfOrder(
      "tensor {} was edited while its new weights were on their way; call synchronize() before "
      "editing weights",
      Quoted(slice.entry->spec.name()));
}

absl::Status Patch(const Slice& slice, PartReader& reader, int64_t bytes) {
  std::unique_ptr<std::byte[]> gathered;
  const std::byte* delta = reader.Peek(bytes);
  if (delta == nullptr) {
    gathered = std::make_unique_for_overwrite<std::byte[]>(bytes);
    reader.CopyTo(gathered.get(), bytes);
    delta = gathered.get();
  } else {
    reader.Skip(bytes);
  }
  FARSTEP_RETURN_IF_ERROR(CheckDelta(slice, kernels::Delta(delta, bytes)));
  kernels::ApplyDelta(kernels::Delta(delta, bytes), SkipOf(slice), slice.piece().size,
                      reinterpret_cast<uint16_t*>(slice.bytes.data()));
  return absl::OkStatus();
}

}  // namespace

PullReceiver::PullReceiver(const PlannedFrame& frame, Content content, bool guard,
                           std::function<bool()> cancelled)
    : frame_(frame),
      weights_(content != Content::kOther),
      average_(content == Content::kAverage),
      guard_(guard),
      cancelled_(std::move(cancelled)),
      arrivals_(frame.slices.size()) {}

absl::Status PullReceiver::AskForDeltas(v1::PullRequest& request) {
  std::vector<int> holding;
  for (int i = 0; i < request.pieces_size(); ++i) {
    const Slice& slice = frame_.slices[i];
    const Piece piece = slice.piece();
    if (DtypeOf(slice.entry->spec) == Dtype::kFp32 || piece.size < StagingBuffer::kLeastPatch ||
        !piece.contiguous() || reinterpret_cast<uintptr_t>(slice.bytes.data()) % 2 != 0) {
      continue;
    }
    request.mutable_pieces(i)->set_delta(true);
    request.mutable_pieces(i)->set_sparse(true);
    const Catalog::Known& known = slice.known();
    if (known.content_version != 0 && known.offset == piece.offset() && known.size == piece.size) {
      holding.push_back(i);
    }
  }
  // A guard compares the checksums later, and fails if they differ.
  std::vector<uint64_t> checksums;
  if (!guard_ && !holding.empty()) {
    BufferQueue::Lease staging;
    if (frame_.fence) {
      FARSTEP_ASSIGN_OR_RETURN(staging, frame_.fence->pool().inbound().Take(cancelled_));
    }
    FARSTEP_ASSIGN_OR_RETURN(checksums, frame_.Checksums(staging.get()));
  }
  for (const int i : holding) {
    const Catalog::Known& known = frame_.slices[i].known();
    if (!guard_ && known.checksum != checksums[i]) continue;
    request.mutable_pieces(i)->set_held(known.content_version);
    arrivals_[i].may_be_delta = true;
  }
  return absl::OkStatus();
}

absl::Status PullReceiver::Read(const v1::PullReply& reply, int64_t payload_bytes) {
  const auto count = static_cast<int>(arrivals_.size());
  const bool listed = reply.editions_size() == count && reply.delta_bytes_size() == count;
  bytes_ = 0;
  for (int i = 0; i < count; ++i) {
    Arrival& arrival = arrivals_[i];
    const int64_t dense = std::ssize(frame_.slices[i].bytes);
    arrival.content_version = listed ? reply.editions(i) : 0;
    arrival.delta_bytes = listed ? reply.delta_bytes(i) : 0;
    if (arrival.delta_bytes >= (arrival.may_be_delta ? dense : 1)) {
      return absl::InternalError("a pull was answered with a delta that it cannot use");
    }
    bytes_ += arrival.delta_bytes > 0 ? arrival.delta_bytes : dense;
  }
  if (bytes_ == payload_bytes) return absl::OkStatus();
  return Error(absl::StatusCode::kInternal, "a pull of {} bytes was answered with {}", bytes_,
               payload_bytes);
}

absl::Status PullReceiver::Deliver(const v1::PullReply& reply, const ByteSpans& payload) {
  if (delivered_) return absl::OkStatus();
  PartReader reader(payload);
  FARSTEP_RETURN_IF_ERROR(Read(reply, reader.remaining()));
  placed_ = frame_.fence ? PlaceOnGpu(reader) : PlaceOnHost(reader);
  delivered_ = true;
  return absl::OkStatus();
}

void PullReceiver::Note(size_t index, uint64_t checksum) const {
  const Slice& slice = frame_.slices[index];
  const Piece piece = slice.piece();
  slice.known() = {checksum, piece.contiguous() ? arrivals_[index].content_version : 0,
                   piece.offset(), piece.size, average_};
}

absl::Status PullReceiver::PlaceOnHost(PartReader& reader) {
  for (size_t i = 0; i < arrivals_.size(); ++i) {
    const Slice& slice = frame_.slices[i];
    const int64_t size = std::ssize(slice.bytes);
    const std::byte* weights = slice.bytes.data();
    const std::optional<uint64_t>& expected = slice.known().checksum;
    if (guard_ && expected && *expected != kernels::Checksum(weights, size)) return Edited(slice);
    if (arrivals_[i].delta_bytes > 0) {
      FARSTEP_RETURN_IF_ERROR(Patch(slice, reader, arrivals_[i].delta_bytes));
    } else if (size >= kernels::kLeastStreamBytes && reader.Peek(size) != nullptr) {
      // Weights that lie in one place need not pass through the cache twice.
      const uint64_t checksum =
          kernels::StreamCopyAndChecksum(reader.Peek(size), size, slice.bytes.data());
      reader.Skip(size);
      if (weights_) Note(i, checksum);
      continue;
    } else {
      reader.CopyTo(slice.bytes.data(), size);
    }
    if (weights_) Note(i, kernels::Checksum(weights, size));
  }
  return absl::OkStatus();
}

std::optional<ByteSpans> PullReceiver::PinDense(PartReader reader) {
  ByteSpans dense;
  for (size_t i = 0; i < arrivals_.size(); ++i) {
    Arrival& arrival = arrivals_[i];
    if (arrival.delta_bytes > 0) {
      reader.Skip(arrival.delta_bytes);
      continue;
    }
    const int64_t size = std::ssize(frame_.slices[i].bytes);
    const std::byte* whole = reader.Peek(size);
    if (whole == nullptr) return std::nullopt;
    arrival.place = dense.emplace_back(whole, size);
    reader.Skip(size);
  }
  return frame_.fence->pool().Pin(dense);
}

// Deltas are always copied, so that they are aligned, and stay as they were when they are checked.
ByteSpans PullReceiver::Stage(PartReader& reader, std::span<std::byte> room,
                              std::optional<ByteSpans> pinned) {
  std::byte* deltas = room.data();
  std::byte* dense = room.data();
  for (const Arrival& arrival : arrivals_) dense += arrival.delta_bytes;
  for (size_t i = 0; i < arrivals_.size(); ++i) {
    Arrival& arrival = arrivals_[i];
    const bool delta = arrival.delta_bytes > 0;
    const int64_t size = delta ? arrival.delta_bytes : std::ssize(frame_.slices[i].bytes);
    if (!delta && pinned) {
      reader.Skip(size);
      continue;
    }
    std::byte*& next = delta ? deltas : dense;
    reader.CopyTo(next, size);
    arrival.place = std::span(next, size);
    next += size;
  }
  return pinned ? *std::move(pinned) : ByteSpans{std::span(deltas, dense)};
}

absl::Status PullReceiver::PlaceOnGpu(PartReader& reader) {
  FARSTEP_ASSIGN_OR_RETURN(const auto staging, frame_.fence->pool().inbound().Take(cancelled_));
  const ByteSpans dense = Stage(reader, staging->room(), PinDense(reader));
  std::vector<StagingBuffer::Target> targets(arrivals_.size());
  bool plain = true;
  for (size_t i = 0; i < arrivals_.size(); ++i) {
    const Slice& slice = frame_.slices[i];
    StagingBuffer::Target& target = targets[i];
    target.bytes = slice.bytes;
    if (guard_) target.expected = slice.known().checksum;
    if (arrivals_[i].delta_bytes > 0) {
      target.delta = arrivals_[i].place;
      target.skip = SkipOf(slice);
      FARSTEP_RETURN_IF_ERROR(CheckDelta(slice, target.delta));
    }
    if (target.expected || !target.delta.empty()) plain = false;
  }
  std::vector<StagingBuffer::Outcome> outcomes(targets.size());
  if (plain) {
    FARSTEP_RETURN_IF_ERROR(staging->Store(frame_.Runs(), dense));
  } else {
    FARSTEP_ASSIGN_OR_RETURN(outcomes, staging->Apply(targets, dense));
  }
  absl::Status status;
  for (size_t i = 0; weights_ && i < arrivals_.size(); ++i) {
    const std::span<const std::byte> place = arrivals_[i].place;
    if (!outcomes[i].written) {
      status.Update(Edited(frame_.slices[i]));
    } else if (arrivals_[i].delta_bytes > 0) {
      Note(i, outcomes[i].checksum);
    } else {
      Note(i, kernels::Checksum(place.data(), std::ssize(place)));
    }
  }
  return status;
}

}  // namespace farstep::client
