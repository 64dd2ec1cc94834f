#include "server/store/frame.h"

#include <algorithm>
#include <cstring>
#include <iterator>

#include "common/base/status.h"
#include "common/protocol/limits.h"
#include "common/protocol/unsaved.h"
#include "server/store/quantized_piece.h"

namespace farstep::server {
namespace {

// Saves and moves read state in order, a chunk at a time.
constexpr int kChunksAhead = 2;

// Calls `work` with the chunk's state in place.
absl::Status WithState(StoredChunk& chunk, Access access, absl::FunctionRef<void()> work) {
  if (chunk.page == nullptr) {
    work();
    return absl::OkStatus();
  }
  return chunk.page->pool.Use(chunk.page, access, [&](std::byte* state) {
    chunk.data.PlaceState(state);
    work();
  });
}

void ReadAhead(const StoredChunk& chunk, Access access = Access::kChange) {
  if (chunk.page != nullptr) chunk.page->pool.ReadAhead(chunk.page, access);
}

size_t WireBytesOf(v1::Field field, const Frame::Entry& entry) {
  const Chunk& data = entry.chunk->data;
  return data.layout().WireBytes(field, entry.piece.size, data.dtype());
}

std::span<const std::byte> DeltaFor(const Frame::Entry& entry) {
  using kernels::BlockKinds;
  return entry.chunk->data.DeltaFrom(
      entry.wire->held(), entry.piece,
      entry.wire->sparse() ? BlockKinds::kSmallest : BlockKinds::kBitmapOnly);
}

}  // namespace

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
    const StateLayout& layout = chunk->data.layout();
    if (!layout.Has(field)) {
      return Invalid("tensor {} has the rule {}, and so no {}", Quoted(name), layout.Name(),
                     v1::Field_Name(field));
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
    if (IsQuantized(wire)) {
      FARSTEP_ASSIGN_OR_RETURN(const int64_t bytes, QuantizedPieceBytes(field, wire, piece));
      frame.bytes_ += bytes;
    } else {
      frame.bytes_ += layout.WireBytes(field, piece.size, chunk->data.dtype());
    }
    frame.entries_.push_back({tensor, chunk, piece, &wire, field});
    chunks.push_back(chunk);
  }
  std::ranges::sort(chunks);
  if (std::ranges::adjacent_find(chunks) != chunks.end()) {
    return Invalid("a frame names one chunk twice");
  }
  if (frame.bytes_ > kMaxPayloadBytes && pieces.size() > 1) {
    return Invalid("a frame may carry {} bytes, not {}", kMaxPayloadBytes, frame.bytes_);
  }
  return frame;
}

void Frame::ReplaceMissingAverages(const v1::Progress& progress) {
  if (field_ != v1::FIELD_AVERAGE && field_ != v1::FIELD_AVERAGE_WEIGHT) return;
  for (Entry& entry : entries_) {
    const auto id = static_cast<int>(entry.wire->tensor());
    const bool stepped = id < progress.tensor_steps_size() && progress.tensor_steps(id) > 0;
    if (stepped && entry.chunk->data.layout().average()) continue;
    entry.field = field_ == v1::FIELD_AVERAGE ? v1::FIELD_MASTER : v1::FIELD_WEIGHT;
  }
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

bool Frame::HasWholeGradients() const {
  return field_ == v1::FIELD_GRADIENT && std::ranges::all_of(entries_, [](const Entry& entry) {
           return !entry.wire->sum() && !IsQuantized(*entry.wire) &&
                  entry.piece.size == entry.chunk->data.size();
         });
}

absl::Status Frame::CheckRoom(uint64_t attempt) const {
  if (field_ == v1::FIELD_AVERAGE_WEIGHT) return Invalid("the rounded average cannot be pushed");
  if (field_ != v1::FIELD_GRADIENT) return absl::OkStatus();
  for (const auto& [tensor, chunk, piece, wire, field] : entries_) {
    if (!chunk->data.HasRoomFor(piece, {attempt, wire->generation()}, wire->sum())) {
      return Invalid("gradients of tensor {} overlap in chunk {}, but are not marked to be summed",
                     Quoted(tensor->spec.name()), chunk->index);
    }
  }
  return absl::OkStatus();
}

absl::Status Frame::Write(uint64_t attempt, const ByteSpans& payload) {
  PartReader reader(payload);
  // For the update that gradients announce, or for the edits below.
  if (field_ != v1::FIELD_STATE) {
    for (const Entry& entry : entries_) ReadAhead(*entry.chunk);
  }
  for (const Entry& entry : entries_) {
    Chunk& data = entry.chunk->data;
    if (IsQuantized(*entry.wire)) {
      AddQuantizedGradient(*entry.wire, entry.piece, attempt, reader, data);
      continue;
    }
    if (field_ == v1::FIELD_GRADIENT) {
      data.AddGradient(entry.piece, {attempt, entry.wire->generation()}, entry.wire->sum(), reader);
      continue;
    }
    const Access access = field_ == v1::FIELD_STATE ? Access::kReplace : Access::kChange;
    FARSTEP_RETURN_IF_ERROR(WithState(*entry.chunk, access, [&] {
      if (data.Write(field_, entry.piece, reader) && !IsUnsaved(entry.tensor->spec)) {
        first_changed_ = std::min(first_changed_, entry.wire->tensor());
      }
      if (entry.chunk->Spilled() && !data.HoldsWeights()) data.CacheWeights();
    }));
  }
  return absl::OkStatus();
}

absl::Status Frame::Fill(uint64_t attempt, GpuPayload& payload) {
  bool copied = false;
  if (std::ranges::all_of(entries_, [&](const Entry& entry) {
        return entry.chunk->data.AwaitsFirst({attempt, entry.wire->generation()});
      })) {
    std::vector<std::span<std::byte>> slots;
    slots.reserve(entries_.size());
    for (const Entry& entry : entries_) slots.push_back(entry.chunk->data.BeginFill());
    FARSTEP_ASSIGN_OR_RETURN(copied, payload.CopyTo(slots));
  }
  if (!copied) {
    FARSTEP_ASSIGN_OR_RETURN(const std::span<const std::byte> staged, payload.Stage());
    return Write(attempt, {staged});
  }
  for (const Entry& entry : entries_) {
    ReadAhead(*entry.chunk);
    entry.chunk->data.EndFill({attempt, entry.wire->generation()});
  }
  return absl::OkStatus();
}

bool Frame::NeedsState(const Entry& entry) const {
  const Chunk& data = entry.chunk->data;
  if (entry.field != v1::FIELD_WEIGHT) return true;
  if (data.HoldsWeights()) return false;
  if (field_ != v1::FIELD_WEIGHT) return true;  // A pull of the average gets no delta.
  return !entry.wire->delta() || DeltaFor(entry).empty();
}

bool Frame::NeedsPage(const Entry& entry) const {
  return entry.chunk->page != nullptr && NeedsState(entry);
}

std::vector<const Frame::Entry*> Frame::AwaitingState(bool push) const {
  std::vector<const Entry*> waiting;
  for (const Entry& entry : entries_) {
    if (!entry.chunk->unwritten) continue;
    if (push ? field_ != v1::FIELD_GRADIENT || entry.chunk->data.KeepsSum() : NeedsState(entry)) {
      waiting.push_back(&entry);
    }
  }
  return waiting;
}

void Frame::BeginPull() {
  refills_.reserve(entries_.size());
  for (const Entry& entry : entries_) {
    StoredChunk& chunk = *entry.chunk;
    const bool spilled = chunk.Spilled();
    refills_.push_back(spilled && entry.field == v1::FIELD_WEIGHT && chunk.readers == 0 &&
                       !chunk.data.HoldsGradient() && NeedsPage(entry));
    chunk.writing = refills_.back();
    ++chunk.readers;
    if (field_ != v1::FIELD_WEIGHT) continue;
    const uint64_t version = chunk.data.content_version();
    if (entry.wire->held() == 0 || entry.wire->held() == version) chunk.pulled_whole = version;
    if (!chunk.code) chunk.kinds = kernels::BlockKinds::kSmallest;
    if (entry.wire->delta() && !entry.wire->sparse())
      chunk.kinds = kernels::BlockKinds::kBitmapOnly;
    // A delta in the slot would send each caller that needs whole weights to the disk.
    chunk.code = (chunk.code || entry.wire->delta()) && !(spilled && chunk.pulled_whole == version);
  }
}

void Frame::EndPull() const {
  for (size_t i = 0; i < entries_.size(); ++i) {
    --entries_[i].chunk->readers;
    if (refills_[i]) entries_[i].chunk->writing = false;
  }
}

void Frame::Read(size_t index, std::byte* to) const {
  const Entry& entry = entries_[index];
  Chunk& data = entry.chunk->data;
  if (refills_[index]) data.CacheWeights();
  if (field_ != v1::FIELD_STATE) return data.Read(entry.field, entry.piece, to);
  for (const auto array : data.StoredArrays()) to = std::ranges::copy(array, to).out;
}

absl::StatusOr<std::vector<std::unique_ptr<std::byte[]>>> Frame::ReadPaged() const {
  std::vector<std::unique_ptr<std::byte[]>> copies(entries_.size());
  std::vector<Claim> claims;
  std::vector<size_t> indices;
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (!NeedsPage(entries_[i])) continue;
    const Chunk& data = entries_[i].chunk->data;
    const bool streamed = entries_[i].field == v1::FIELD_WEIGHT
                              ? data.HoldsGradient()
                              : field_ == v1::FIELD_MASTER && !data.layout().trained();
    claims.push_back({entries_[i].chunk->page, streamed ? Access::kStream : Access::kRead});
    indices.push_back(i);
    copies[i] = std::make_unique_for_overwrite<std::byte[]>(WireBytesOf(field_, entries_[i]));
  }
  if (claims.empty()) return copies;
  BufferPool& pool = claims.front().page->pool;
  // A page is copied, since holding one while waiting for the next could empty the pool.
  const auto copy = [&](size_t claim, BufferPool::Contents contents) {
    const Entry& entry = entries_[indices[claim]];
    std::byte* to = copies[indices[claim]].get();
    if (contents.state != nullptr) {
      entry.chunk->data.PlaceState(contents.state);
      return Read(indices[claim], to);
    }
    const int64_t width = SizeOf(entry.chunk->data.dtype());
    entry.piece.ForEachRun([&](int64_t offset, int64_t done, int64_t run) {
      std::memcpy(to + done * width, contents.weights + offset * width, run * width);
    });
  };
  FARSTEP_RETURN_IF_ERROR(pool.UseEach(std::move(claims), copy));
  return copies;
}

absl::Status Frame::Deliver(v1::PullReply& reply, const Call& call) const {
  FARSTEP_ASSIGN_OR_RETURN(auto computed, ReadPaged());
  if (field_ == v1::FIELD_STATE) {
    const Entry& last = entries_.back();
    const auto& chunks = last.tensor->chunks;
    auto next = std::ranges::upper_bound(chunks, last.chunk->index, {}, &StoredChunk::index);
    for (int i = 0; i < kChunksAhead && next != chunks.end(); ++i) {
      ReadAhead(**next++, Access::kRead);
    }
  }

  const bool deltas =
      field_ == v1::FIELD_WEIGHT && std::ranges::any_of(entries_, &v1::Piece::delta, &Entry::wire);
  ByteSpans parts;
  for (size_t i = 0; i < entries_.size(); ++i) {
    const auto& [tensor, chunk, piece, wire, field] = entries_[i];
    const bool paged = computed[i] != nullptr;
    if (field_ == v1::FIELD_STATE && !paged) {
      std::ranges::copy(chunk->data.StoredArrays(), std::back_inserter(parts));
      continue;
    }
    std::span<const std::byte> part;
    if (deltas) {
      part = DeltaFor(entries_[i]);
      reply.add_editions(chunk->data.content_version());
      reply.add_delta_bytes(part.size());
    }
    if (part.empty() && !paged) part = chunk->data.View(field, piece);
    if (part.empty()) {
      const size_t bytes = WireBytesOf(field_, entries_[i]);
      if (!paged) {
        computed[i] = std::make_unique_for_overwrite<std::byte[]>(bytes);
        Read(i, computed[i].get());
      }
      part = {computed[i].get(), bytes};
    }
    parts.push_back(part);
  }
  return call.deliver(parts);
}

}  // namespace farstep::server
