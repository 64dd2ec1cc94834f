// What both ends of the gRPC transport share.

#ifndef FARSTEP_COMMON_NET_GRPC_BYTES_H_
#define FARSTEP_COMMON_NET_GRPC_BYTES_H_

#include <grpc/grpc.h>
#include <grpcpp/support/byte_buffer.h>

#include <array>
#include <utility>
#include <vector>

#include "common/base/byte_spans.h"
#include "common/protocol/limits.h"

namespace farstep {

// Channel arguments for both ends.
inline constexpr std::array kGrpcArguments = {
    std::pair{GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, kMaxMessageBytes},
    // An error's text travels as metadata, at up to three bytes for each of its own.
    std::pair{GRPC_ARG_MAX_METADATA_SIZE, 16 * kMaxReasonBytes},
    std::pair{GRPC_ARG_HTTP2_MAX_FRAME_SIZE, (16 << 20) - 1},
    // Reads of this size are still in cache when they are copied to their place.
    std::pair{GRPC_ARG_TCP_MIN_READ_CHUNK_SIZE, 256 << 10},
    std::pair{GRPC_ARG_TCP_MAX_READ_CHUNK_SIZE, 256 << 10},
    std::pair{GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
};

// Metadata that names whose share of the server's traffic a call counts in. Absent: its host's.
inline constexpr const char* kCallerKey = "farstep-caller";
// Metadata by which a call asks first: it holds its request back until the server's initial
// metadata arrives. A busy server lets such a call wait, since it takes next to no memory.
inline constexpr const char* kAskKey = "farstep-ask";

// A received message, seen as parts.
class ReceivedBytes {
 public:
  explicit ReceivedBytes(const grpc::ByteBuffer& buffer) {
    // A buffer that cannot be read gives no slices, which is an empty message.
    buffer.Dump(&slices_).IgnoreError();
    for (const grpc::Slice& slice : slices_) {
      parts_.push_back(std::as_bytes(std::span(slice.begin(), slice.size())));
    }
  }

  const ByteSpans& parts() const { return parts_; }

 private:
  std::vector<grpc::Slice> slices_;
  ByteSpans parts_;
};

}  // namespace farstep

#endif  // FARSTEP_COMMON_NET_GRPC_BYTES_H_
