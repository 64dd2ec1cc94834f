// What clients and planners must know of a server's disk tier.

#ifndef FARSTEP_COMMON_PROTOCOL_SPILL_H_
#define FARSTEP_COMMON_PROTOCOL_SPILL_H_

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "common/protocol/state_layout.h"
#include "farstep/types.h"
#include "farstep/v1/optimizer.pb.h"

namespace farstep {

// A smaller chunk stays in memory, since a transfer would cost more than it is worth.
inline constexpr int64_t kLeastSpilledElements = 4096;

// A chunk's arrays are spilled through a buffer, and its slot is not. Buffers have room for the
// default layout, until the server is given a chunk that needs more. Then they take any.
inline constexpr int64_t kSpillBufferBytes = StateLayout().Bytes(kChunkElements);
inline constexpr int64_t kMostSpillBuffers = 128;

// The part of a memory budget that the tier's buffers take, with pages of up to so many bytes.
constexpr int64_t SpillPoolBytes(int64_t memory, int64_t page = kSpillBufferBytes) {
  const int64_t buffer = page <= kSpillBufferBytes ? kSpillBufferBytes : kMaxChunkBytes;
  const int64_t share = std::min(memory / 16, kMostSpillBuffers * kSpillBufferBytes);
  return std::max<int64_t>(share / buffer, 2) * buffer;
}

// The bytes of a job's state that a server could take.
struct Room {
  int64_t in_memory = 0;
  int64_t in_all = 0;
};

// For `state` bytes in all, of which `slots` are never spilled.
Room RoomOn(const v1::DescribeReply& server, int64_t state, int64_t slots);

// The proportions in which to deal `state` bytes: memory first, and disks for the rest.
std::vector<int64_t> Shares(std::span<const Room> rooms, int64_t state);

}  // namespace farstep

#endif  // FARSTEP_COMMON_PROTOCOL_SPILL_H_
