// Protobuf's encoding of a message with a payload, without copying the payload.

#ifndef FARSTEP_COMMON_PROTOCOL_WIRE_H_
#define FARSTEP_COMMON_PROTOCOL_WIRE_H_

#include <google/protobuf/message.h>

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "common/base/byte_spans.h"

namespace farstep {

// The bytes that, followed by the payload, encode `message` with that payload as field 15.
std::string EncodeHead(const google::protobuf::Message& message, int64_t payload_bytes);

// Parses all fields but the payload into `message`, and returns the payload as a view of `wire`.
absl::StatusOr<ByteSpans> Decode(const ByteSpans& wire, google::protobuf::Message& message);

// "/farstep.v1.Optimizer/Push" for a PushRequest.
std::string MethodPath(const google::protobuf::Message& request);

}  // namespace farstep

#endif  // FARSTEP_COMMON_PROTOCOL_WIRE_H_
