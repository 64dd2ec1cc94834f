// What a server refuses. docs/reference.md lists the main ones for users.

#ifndef FARSTEP_COMMON_PROTOCOL_LIMITS_H_
#define FARSTEP_COMMON_PROTOCOL_LIMITS_H_

#include <cstdint>

namespace farstep {

inline constexpr int kMaxMessageBytes = 64 << 20;
// Only the FIELD_STATE of one chunk may be larger.
inline constexpr int64_t kMaxPayloadBytes = 4 << 20;
inline constexpr int kMaxPiecesPerFrame = 4096;
// A frame's Envelope or Receipt.
inline constexpr int kMaxHeadBytes = 1 << 20;
// The key and the proof of Connect.
inline constexpr int kKeyBytes = 16;
// How far a frame may run ahead of the oldest one that has not arrived.
inline constexpr uint64_t kMaxFramesAhead = 1 << 16;

inline constexpr int kMaxJobs = 1024;
inline constexpr int kMaxServers = 1024;
inline constexpr int kMaxRanks = 4096;
// Of the sets of ranks that meet apart, on average over a job's ranks.
inline constexpr int kMaxSetsPerRank = 8;
// Of one job. Beyond it, a server forgets the one that has been silent longest.
inline constexpr int kMaxReaders = 4096;
inline constexpr int kMaxRanksInDetail = 1024;
inline constexpr int kMaxTensors = 1 << 18;
inline constexpr int64_t kMaxChunks = 1 << 22;  // Of one job: 1.1e12 parameters.
inline constexpr int kMaxDimensions = 32;
inline constexpr int kMaxNameBytes = 512;
inline constexpr int kMaxReasonBytes = 4096;

// Traffic. server/transport/admission_control.h says how callers share it, and deploy/README.md
// lists it for users. A refusal for any of these is UNAVAILABLE, and its text begins with kBusy.
inline constexpr const char* kBusy = "the server is busy";
inline constexpr int kMaxCallsPerConnection = 128;
inline constexpr int kMaxCallerBytes = 64;
inline constexpr int kMaxShmLanes = 4096;
inline constexpr int kMaxUcxSessions = 1024;
// One job's share covers a Hold and a Meet for every rank, and its frames.
inline constexpr int kMaxCalls = 4 * kMaxRanks;
inline constexpr int kMaxWaitingCalls = 16 * kMaxRanks;
inline constexpr int64_t kMaxBytesInFlight = int64_t{1} << 30;
// All that gRPC allocates to receive, including what idle connections keep for their next read.
inline constexpr int64_t kMaxReceiveBufferBytes = int64_t{2} << 30;

}  // namespace farstep

#endif  // FARSTEP_COMMON_PROTOCOL_LIMITS_H_
