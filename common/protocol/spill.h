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

// A chunk's arrays are spilled, through a buffer that has room for any layout's. Its slot is not.
inline constexpr int64_t kSpillBufferBytes = kMaxChunkBytes;
inline constexpr int64_t kMostSpillBuffers = 76;

// The part of a memory budget that the tier's buffers take.
constexpr int64_t SpillPoolBytes(int64_t memory) {
  return std::clamp<int64_t>(memory / 16 / kSpillBufferBytes, 2, kMostSpillBuffers) *
         kSpillBufferBytes;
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
