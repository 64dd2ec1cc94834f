#include "common/protocol/endpoint.h"

#include "common/base/status.h"

namespace farstep {

int64_t Call::PayloadBytes() const {
  return gpu_payload != nullptr ? gpu_payload->size() : SizeOf(payload);
}

absl::StatusOr<ByteSpans> Call::PayloadOnHost() const {
  if (gpu_payload == nullptr) return payload;
  FARSTEP_ASSIGN_OR_RETURN(const std::span<const std::byte> staged, gpu_payload->Stage());
  return ByteSpans{staged};
}

absl::Status Call::CopyPayloadTo(std::byte* to) const {
  const std::span place(to, PayloadBytes());
  if (gpu_payload != nullptr) {
    FARSTEP_ASSIGN_OR_RETURN(const bool copied, gpu_payload->CopyTo({place}));
    if (copied) return absl::OkStatus();
  }
  FARSTEP_ASSIGN_OR_RETURN(const ByteSpans parts, PayloadOnHost());
  return CopyExactly(parts, place);
}

}  // namespace farstep
