#include "client/transfer/frame_planner.h"

#include <map>

#include "common/protocol/coding.h"
#include "common/protocol/limits.h"
#include "common/protocol/state_layout.h"
#include "kernels/cpu/kernels.h"
#include "kernels/quantize.h"

namespace farstep::client {

StagingBuffer::Spans PlannedFrame::Runs() const {
  StagingBuffer::Spans runs;
  for (const Slice* last = nullptr; const Slice& slice : slices) {
    // Two buffers may touch and yet be two allocations, which no one copy can span.
    if (last != nullptr && last->tensor == slice.tensor &&
        last->region.offset == slice.region.offset &&
        std::to_address(last->bytes.end()) == slice.bytes.data()) {
      runs.back() = {runs.back().data(), runs.back().size() + slice.bytes.size()};
    } else {
      runs.push_back(slice.bytes);
    }
    last = &slice;
  }
  return runs;
}

absl::StatusOr<std::vector<uint64_t>> PlannedFrame::Checksums(StagingBuffer* staging) const {
  if (staging != nullptr) {
    StagingBuffer::Spans spans;
    spans.reserve(slices.size());
    for (const Slice& slice : slices) spans.push_back(slice.bytes);
    return staging->Checksums(spans);
  }
  std::vector<uint64_t> checksums;
  checksums.reserve(slices.size());
  for (const Slice& slice : slices) {
    checksums.push_back(kernels::Checksum(slice.bytes.data(), std::ssize(slice.bytes)));
  }
  return checksums;
}

absl::StatusOr<std::vector<PlannedFrame>> Plan(v1::Field field, std::span<const Buffer> buffers,
                                               Catalog& catalog, Gpus& gpus,
                                               const std::vector<int64_t>& frame_bytes,
                                               v1::Coding coding) {
  std::vector<PlannedFrame> frames;
  std::map<Pair, int64_t> open;  // Each one's last frame.
  Gpus::Fences fences;
  for (const Buffer& buffer : buffers) {
    FARSTEP_RETURN_IF_ERROR(catalog.CheckId(buffer.tensor));
    Catalog::Entry& entry = catalog[buffer.tensor];
    const Region region = buffer.region.value_or(Region{.run = entry.elements});
    if (const absl::Status status = CheckRegion(region, entry.elements); !status.ok()) {
      return At("tensor " + Quoted(entry.spec.name()), status);
    }
    if (region.size() == 0) continue;
    if (buffer.data == nullptr) {
      return Invalid("the buffer of tensor {} is null", Quoted(entry.spec.name()));
    }
    std::shared_ptr<Fence> fence;
    if (buffer.gpu) {
      auto admitted = gpus.Admit(*buffer.gpu, buffer.data, fences);
      if (!admitted.ok()) return At("tensor " + Quoted(entry.spec.name()), admitted.status());
      fence = *std::move(admitted);
    }
    const int64_t width = SizeOf(WireDtype(field, DtypeOf(entry.spec)));
    const int64_t end = region.offset + (region.count - 1) * region.stride + region.run;
    for (int64_t chunk = region.offset / kChunkElements; chunk < ChunkCount(end); ++chunk) {
      const Piece piece(region, chunk);
      if (piece.size == 0) continue;
      const std::span bytes(static_cast<std::byte*>(buffer.data) + piece.begin * width,
                            piece.size * width);
      const int64_t payload = coding == v1::CODING_EXACT
                                  ? std::ssize(bytes)
                                  : kernels::QuantizedBytes(piece.size, CodeBits(coding));
      const Pair servers = PairOf(entry.spec, chunk);
      // A GPU's frame costs a wait, and no core copies it that would gain from a smaller one.
      const int64_t most = fence ? kFrameBytes : frame_bytes[servers.primary];
      int64_t& last = open.try_emplace(servers, -1).first->second;
      if (last < 0 || frames[last].bytes + payload > most ||
          std::ssize(frames[last].slices) == kMaxPiecesPerFrame || frames[last].fence != fence) {
        last = std::ssize(frames);
        frames.push_back({.servers = servers, .fence = fence});
      }
      frames[last].slices.push_back({buffer.tensor, &entry, chunk, region, bytes});
      frames[last].slices.back().coding = coding;
      frames[last].bytes += payload;
    }
  }
  return frames;
}

void AddPieces(const std::vector<Slice>& slices,
               google::protobuf::RepeatedPtrField<v1::Piece>& pieces) {
  for (const Slice& slice : slices) {
    v1::Piece& piece = *pieces.Add();
    piece.set_tensor(slice.tensor);
    piece.set_chunk(static_cast<uint32_t>(slice.chunk));
    piece.set_sum(slice.sum);
    piece.set_generation(slice.generation);
    piece.set_coding(slice.coding);
    if (slice.region.size() == slice.entry->elements) continue;
    v1::Region& region = *piece.mutable_region();
    region.set_offset(slice.region.offset);
    region.set_run(slice.region.run);
    region.set_stride(slice.region.stride);
    region.set_count(slice.region.count);
  }
}

void AddExpectedGroups(const std::vector<Slice>& slices, v1::PushRequest& request) {
  std::map<const v1::Group*, uint32_t> places;
  for (int i = 0; i < request.pieces_size(); ++i) {
    const v1::Group* group = slices[i].expected.get();
    if (group == nullptr) continue;
    const auto [entry, added] = places.try_emplace(group, places.size() + 1);
    if (added) *request.add_expected() = *group;
    request.mutable_pieces(i)->set_expected(entry->second);
  }
}

}  // namespace farstep::client
