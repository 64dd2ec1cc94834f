// Writing and reading one file of a checkpoint, on a server or on a trainer.

#ifndef FARSTEP_CHECKPOINT_SHARD_H_
#define FARSTEP_CHECKPOINT_SHARD_H_

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/files.h"
#include "common/protocol/state_layout.h"
#include "farstep/v1/checkpoint.pb.h"

namespace farstep::checkpoint {

uint64_t Checksum(Bytes bytes);
// Of the checksums of a list of strings. Never zero.
uint64_t ChecksumOfAll(const google::protobuf::RepeatedPtrField<std::string>& strings);

// Its layout has been checked, as RunsOf does.
int64_t BytesOf(const v1::Range& range);
void SetLayout(const StateLayout& layout, v1::Range& range);

// Ranges that follow each other in a file, and whose FIELD_STATE fits in one frame.
struct Run {
  void AddPieces(google::protobuf::RepeatedPtrField<v1::Piece>& pieces) const;

  std::vector<v1::Range> ranges;
  int64_t bytes = 0;
};

// Appends a chunk of a tensor of so many elements, as if the file had no header.
void AddChunk(uint32_t tensor, const StateLayout& layout, int64_t elements, int64_t chunk,
              v1::Shard& shard);

// Refuses ranges that are not chunks.
absl::StatusOr<std::vector<Run>> RunsOf(const v1::Shard& shard);

// Places the shard's ranges after a header, which it returns.
std::string LayOut(const v1::Manifest& manifest, v1::Shard& shard);

// Writes and syncs the file, and sets its ranges' checksums. After a failure there is no file.
using Fill = std::function<absl::Status(const Run&, std::span<std::byte>)>;
absl::Status WriteShard(const Folder& folder, const std::string& header, const Fill& fill,
                        v1::Shard& shard);

// Checks the file's size and header.
absl::StatusOr<Reader> OpenShard(const Folder& folder, const v1::Shard& shard);
// Checks the run's checksums.
absl::StatusOr<Bytes> ReadRun(const Reader& file, const Run& run, Buffer& buffer);
// Passes on each run once it has been checked.
using Visit = std::function<absl::Status(const Run&, Bytes)>;
absl::Status ReadShard(const Folder& folder, const v1::Shard& shard, const Visit& visit);

}  // namespace farstep::checkpoint

#endif  // FARSTEP_CHECKPOINT_SHARD_H_
