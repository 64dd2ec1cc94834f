#include "server/frame.h"

#include <algorithm>

#include "common/limits.h"
#include "common/status.h"

namespace farstep::server {

absl::StatusOr<Frame> Frame::Resolve(v1::Field field, const WirePieces& pieces,
                                     const Tensors& tensors) {
  if (field == v1::FIELD_UNSPECIFIED || !v1::Field_IsValid(field)) {
    return Invalid("there is no field {}", static_cast<int>(field));
  }
  if (pieces.empty() || pieces.size() > kMaxPiecesPerFrame) {
    return Invalid("a frame must have 1 to {} pieces, not {}", kMaxPiecesPerFrame, pieces.size());
  }
  Frame frame;
  frame.field_ = field;
  frame.entries_.reserve(pieces.size());
  std::vector<const StoredChunk*> chunks;
  for (const v1::Piece& wire : pieces) {
    if (wire.tensor() >= tensors.size()) {
      return Invalid("there is no tensor {} in a job of {}", wire.tensor(), tensors.size());
    }
    const std::shared_ptr<StoredTensor>& tensor = tensors[wire.tensor()];
    const std::string& name = tensor->spec.name();
    StoredChunk* chunk = tensor->Find(wire.chunk());
    if (chunk == nullptr) {
      return Invalid("chunk {} of tensor {} is not on this server", wire.chunk(), Quoted(name));
    }
    Region region{.run = tensor->elements};
    if (wire.has_region()) {
      if (field == v1::FIELD_STATE) return Invalid("FIELD_STATE travels in whole chunks");
      const v1::Region& given = wire.region();
      region = {given.offset(), given.run(), given.stride(), given.count()};
      FARSTEP_RETURN_IF_ERROR(At("tensor " + Quoted(name), CheckRegion(region, tensor->elements)));
    }
    const Piece piece(region, wire.chunk());
    if (piece.size == 0) {
      return Invalid("a region of tensor {} misses its chunk {}", Quoted(name), wire.chunk());
    }
    frame.bytes_ += piece.size * WireBytes(field, chunk->data.dtype());
    frame.entries_.push_back({tensor, chunk, piece, &wire});
    chunks.push_back(chunk);
  }
  std::ranges::sort(chunks);
  if (std::ranges::adjacent_find(chunks) != chunks.end()) {
    return Invalid("a frame names one chunk twice");
  }
  if (frame.bytes_ > kMaxPayloadBytes) {
    return Invalid("a frame may carry {} bytes, not {}", kMaxPayloadBytes, frame.bytes_);
  }
  return frame;
}

Tensors Frame::NeedExtensions() const {
  Tensors tensors;
  if (field_ != v1::FIELD_GRADIENT) return tensors;
  for (const Entry& entry : entries_) {
    if (entry.wire->sum() && !entry.chunk->data.CanSum()) tensors.push_back(entry.tensor);
  }
  std::ranges::sort(tensors);
  tensors.erase(std::unique(tensors.begin(), tensors.end()), tensors.end());
  return tensors;
}

absl::Status Frame::CheckRoom(uint64_t attempt) const {
  if (field_ != v1::FIELD_GRADIENT) return absl::OkStatus();
  for (const auto& [tensor, chunk, piece, wire] : entries_) {
    if (!chunk->data.HasRoomFor(piece, {attempt, wire->generation()}, wire->sum())) {
      return Invalid("gradients of tensor {} overlap in chunk {}, but are not marked to be summed",
                     Quoted(tensor->spec.name()), chunk->index);
    }
  }
  return absl::OkStatus();
}

void Frame::Write(uint64_t attempt, const Parts& payload) const {
  PartReader reader(payload);
  for (const auto& [tensor, chunk, piece, wire] : entries_) {
    if (field_ == v1::FIELD_GRADIENT) {
      chunk->data.AddGradient(piece, {attempt, wire->generation()}, wire->sum(), reader);
    } else {
      chunk->data.Write(field_, piece, reader);
    }
  }
}

absl::Status Frame::Deliver(v1::PullReply& reply, const Call& call) const {
  const bool deltas =
      field_ == v1::FIELD_WEIGHT && std::ranges::any_of(entries_, &v1::Piece::delta, &Entry::wire);
  Parts parts;
  std::vector<std::unique_ptr<std::byte[]>> computed;
  for (const auto& [tensor, chunk, piece, wire] : entries_) {
    if (field_ == v1::FIELD_STATE) {
      for (const v1::Field each : kStateFields) parts.push_back(chunk->data.View(each, piece));
      continue;
    }
    std::span<const std::byte> part;
    if (deltas) {
      part = chunk->data.DeltaFrom(wire->held(), piece);
      reply.add_editions(chunk->data.edition());
      reply.add_delta_bytes(part.size());
    }
    if (part.empty()) part = chunk->data.View(field_, piece);
    if (part.empty()) {
      const size_t bytes = piece.size * WireBytes(field_, chunk->data.dtype());
      computed.push_back(std::make_unique_for_overwrite<std::byte[]>(bytes));
      chunk->data.Read(field_, piece, computed.back().get());
      part = {computed.back().get(), bytes};
    }
    parts.push_back(part);
  }
  return call.deliver(parts);
}

}  // namespace farstep::server
