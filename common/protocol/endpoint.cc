#include "common/protocol/endpoint.h"

#include <thread>

#include "common/base/resources.h"
#include "common/base/status.h"
#include "farstep/v1/optimizer.pb.h"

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

const v1::Stamp* StampOf(const google::protobuf::Message& request) {
  const auto* field = request.GetDescriptor()->FindFieldByName("stamp");
  if (field == nullptr || field->message_type() != v1::Stamp::descriptor()) return nullptr;
  return &static_cast<const v1::Stamp&>(request.GetReflection()->GetMessage(request, field));
}

bool WaitsForRanks(const google::protobuf::Message& request) {
  const auto* type = request.GetDescriptor();
  return type == v1::HoldRequest::descriptor() || type == v1::MeetRequest::descriptor() ||
         type == v1::WatchRequest::descriptor();
}

void Endpoint::Begin(const Call& call, Done done) {
  const absl::Status started =
      StartThreads([&] { std::thread([this, &call, done] { done(Invoke(call)); }).detach(); });
  if (!started.ok()) done(started);
}

}  // namespace farstep
