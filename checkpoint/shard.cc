#include "checkpoint/shard.h"

#include <xxhash.h>
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>  // The same functions, with AVX2 where the CPU has it.
#endif

#include "absl/cleanup/cleanup.h"
#include "checkpoint/damage.h"
#include "checkpoint/safetensors.h"
#include "common/base/status.h"
#include "common/protocol/layout.h"
#include "common/protocol/limits.h"
#include "common/protocol/state_layout.h"

namespace farstep::checkpoint {

uint64_t ChecksumOfAll(const google::protobuf::RepeatedPtrField<std::string>& strings) {
  std::vector<uint64_t> checksums;
  for (const std::string& each : strings) checksums.push_back(Checksum(AsBytes(each)));
  return Checksum(std::as_bytes(std::span(checksums))) | 1;
}

int64_t BytesOf(const v1::Range& range) { return LayoutOf(range).Bytes(range.size()); }

void SetLayout(const StateLayout& layout, v1::Range& range) {
  range.set_rule(layout.rule());
  range.set_moments(layout.moments());
  range.set_average(layout.average());
}

uint64_t Checksum(Bytes bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

void Run::AddPieces(google::protobuf::RepeatedPtrField<v1::Piece>& pieces) const {
  for (const v1::Range& range : ranges) {
    v1::Piece& piece = *pieces.Add();
    piece.set_tensor(range.tensor());
    piece.set_chunk(static_cast<uint32_t>(range.begin() / kChunkElements));
  }
}

void AddChunk(uint32_t tensor, const StateLayout& layout, int64_t elements, int64_t chunk,
              v1::Shard& shard) {
  v1::Range& range = *shard.add_ranges();
  range.set_tensor(tensor);
  SetLayout(layout, range);
  range.set_begin(chunk * kChunkElements);
  range.set_size(ChunkSize(elements, chunk));
  range.set_offset(shard.bytes());
  shard.set_bytes(shard.bytes() + BytesOf(range));
}

absl::StatusOr<std::vector<Run>> RunsOf(const v1::Shard& shard) {
  std::vector<Run> runs;
  for (const v1::Range& range : shard.ranges()) {
    FARSTEP_RETURN_IF_ERROR(CheckLayout(range.rule(), range.moments(), range.average()));
    if (range.begin() < 0 || range.begin() % kChunkElements != 0 ||
        range.begin() / kChunkElements >= kMaxChunks || range.size() < 1 ||
        range.size() > kChunkElements || range.offset() < 0) {
      return Invalid("{} elements from {} are not a chunk", range.size(), range.begin());
    }
    if (runs.empty() || range.offset() - runs.back().ranges[0].offset() != runs.back().bytes ||
        runs.back().bytes + BytesOf(range) > kMaxPayloadBytes ||
        std::ssize(runs.back().ranges) == kMaxPiecesPerFrame) {
      runs.emplace_back();
    }
    runs.back().ranges.push_back(range);
    runs.back().bytes += BytesOf(range);
  }
  return runs;
}

std::string LayOut(const v1::Manifest& manifest, v1::Shard& shard) {
  std::vector<Entry> entries;
  for (const v1::Range& range : shard.ranges()) {
    const std::string& name = manifest.tensors(static_cast<int>(range.tensor())).name();
    Entry& entry = entries.emplace_back(
        Entry{fmt::format("{}[{}:{}]", name, range.begin(), range.begin() + range.size()),
              "U8",
              {BytesOf(range)},
              BytesOf(range)});
    if (range.moments() != v1::MOMENTS_FP32) continue;
    entry.dtype = "F32";
    entry.shape = {std::ssize(LayoutOf(range).arrays()), range.size()};
  }
  std::string header = EncodeHeader(entries);
  shard.set_header_bytes(std::ssize(header));
  shard.set_header_xxh3(Checksum(AsBytes(header)));
  shard.set_bytes(shard.header_bytes());
  for (v1::Range& range : *shard.mutable_ranges()) {
    range.set_offset(shard.bytes());
    shard.set_bytes(shard.bytes() + BytesOf(range));
  }
  return header;
}

absl::Status WriteShard(const Folder& folder, const std::string& header, const Fill& fill,
                        v1::Shard& shard) {
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<Run> runs, RunsOf(shard));
  FARSTEP_ASSIGN_OR_RETURN(Writer file, folder.Create(shard.file()));
  absl::Cleanup remove = [&] { folder.Remove(shard.file()); };
  FARSTEP_RETURN_IF_ERROR(file.Append(AsBytes(header)));
  int next = 0;
  for (const Run& run : runs) {
    FARSTEP_ASSIGN_OR_RETURN(std::span<std::byte> place, file.Extend(run.bytes));
    FARSTEP_RETURN_IF_ERROR(fill(run, place));
    for (const v1::Range& range : run.ranges) {
      shard.mutable_ranges(next++)->set_xxh3(Checksum(place.first(BytesOf(range))));
      place = place.subspan(BytesOf(range));
    }
  }
  FARSTEP_RETURN_IF_ERROR(file.Finish());
  std::move(remove).Cancel();
  return absl::OkStatus();
}

absl::StatusOr<Reader> OpenShard(const Folder& folder, const v1::Shard& shard) {
  FARSTEP_ASSIGN_OR_RETURN(Reader file, folder.Read(shard.file()));
  if (file.size() != shard.bytes()) {
    return Damaged("{} is {}: it has {} bytes, not {}", Quoted(file.path()),
                   file.size() < shard.bytes() ? "truncated" : "damaged", file.size(),
                   shard.bytes());
  }
  const auto damaged = [&] {
    return Damaged("{} is damaged: its header fails its checksum", Quoted(file.path()));
  };
  if (shard.header_bytes() > kMaxMessageBytes) return damaged();
  Buffer buffer;
  FARSTEP_ASSIGN_OR_RETURN(const Bytes header, file.Read(0, shard.header_bytes(), buffer));
  if (Checksum(header) != shard.header_xxh3()) return damaged();
  return file;
}

absl::StatusOr<Bytes> ReadRun(const Reader& file, const Run& run, Buffer& buffer) {
  const int64_t start = run.ranges[0].offset();
  FARSTEP_ASSIGN_OR_RETURN(const Bytes bytes, file.Read(start, run.bytes, buffer));
  for (const v1::Range& range : run.ranges) {
    if (Checksum(bytes.subspan(range.offset() - start, BytesOf(range))) != range.xxh3()) {
      return Damaged("{} is damaged: bytes {} to {} fail their checksum", Quoted(file.path()),
                     range.offset(), range.offset() + BytesOf(range));
    }
  }
  return bytes;
}

absl::Status ReadShard(const Folder& folder, const v1::Shard& shard, const Visit& visit) {
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<Run> runs, RunsOf(shard));
  FARSTEP_ASSIGN_OR_RETURN(const Reader file, OpenShard(folder, shard));
  Buffer buffer;
  for (const Run& run : runs) {
    FARSTEP_ASSIGN_OR_RETURN(const Bytes bytes, ReadRun(file, run, buffer));
    FARSTEP_RETURN_IF_ERROR(visit(run, bytes));
  }
  return absl::OkStatus();
}

}  // namespace farstep::checkpoint
