// Cutting a trainer's buffers into frames.

#ifndef FARSTEP_CLIENT_TRANSFER_FRAME_PLANNER_H_
#define FARSTEP_CLIENT_TRANSFER_FRAME_PLANNER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "client/base/catalog.h"
#include "client/device/gpus.h"
#include "common/protocol/replicas.h"
#include "farstep/job.h"

namespace farstep::client {

static_assert(kFrameBytes <= StagingBuffer::kMaxBytes);

// What one buffer holds of one chunk.
struct Slice {
  int tensor = 0;
  Catalog::Entry* entry = nullptr;
  int64_t chunk = 0;
  Region region;
  std::span<std::byte> bytes;  // On the GPU, if the frame has a fence.
  // Gradients only, as in v1::Piece.
  bool sum = false;
  uint32_t generation = 0;
  v1::Coding coding = v1::CODING_EXACT;
  uint64_t rounding_key = 0;  // Unless that is exact.
  std::shared_ptr<const v1::Group> expected;

  Piece piece() const { return {region, chunk}; }
  Catalog::Known& known() const { return entry->chunks[chunk]; }
};

struct PlannedFrame {
  // The slices' bytes, with neighbours in one buffer joined.
  StagingBuffer::Spans Runs() const;
  // Of each slice's bytes as they are now. `staging` is null for host memory.
  absl::StatusOr<std::vector<uint64_t>> Checksums(StagingBuffer* staging) const;

  Pair servers;
  std::vector<Slice> slices;
  int64_t bytes = 0;             // Of its payload.
  std::shared_ptr<Fence> fence;  // Null for host memory.
};

// Checks the buffers and marks their streams. Each pair of servers has frames of its own, in the
// buffers' order. A frame holds the host's memory or one stream's. `frame_bytes` is by server, for
// the host's.
absl::StatusOr<std::vector<PlannedFrame>> Plan(v1::Field field, std::span<const Buffer> buffers,
                                               Catalog& catalog, Gpus& gpus,
                                               const std::vector<int64_t>& frame_bytes,
                                               v1::Coding coding = v1::CODING_EXACT);

void AddPieces(const std::vector<Slice>& slices,
               google::protobuf::RepeatedPtrField<v1::Piece>& pieces);
// For a request that has the slices' pieces.
void AddExpectedGroups(const std::vector<Slice>& slices, v1::PushRequest& request);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_TRANSFER_FRAME_PLANNER_H_
