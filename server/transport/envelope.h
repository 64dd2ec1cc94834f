#ifndef FARSTEP_SERVER_TRANSPORT_ENVELOPE_H_
#define FARSTEP_SERVER_TRANSPORT_ENVELOPE_H_

#include <exception>
#include <utility>

#include "common/base/status.h"
#include "common/protocol/endpoint.h"
#include "common/protocol/error_detail.h"
#include "common/protocol/limits.h"
#include "farstep/v1/optimizer.pb.h"

namespace farstep::server {

// How long a key from Connect stays good, unused.
inline constexpr std::chrono::seconds kKeyLife{60};

inline Clock::duration TimeoutOf(const v1::Envelope& envelope) {
  return Seconds(envelope.timeout() > 0 ? std::min(envelope.timeout(), 1e8) : 0);
}

inline v1::Receipt Refusal(const absl::Status& status) {
  v1::Receipt receipt;
  receipt.set_code(status.raw_code());
  receipt.set_message(MessageOf(status));
  *receipt.mutable_detail() = DetailOf(status);
  return receipt;
}

// Runs the call in an envelope. The other arguments are as in Call.
inline v1::Receipt Answer(Endpoint& endpoint, const v1::Envelope& envelope, ByteSpans payload,
                          const std::function<absl::Status(const ByteSpans&)>& deliver,
                          std::function<bool()> cancelled, std::string_view transport_name,
                          bool read_only) try {
  using google::protobuf::Message;
  const bool pull = envelope.has_pull();
  if (!pull && !envelope.has_push()) return Refusal(Invalid("only frames travel this way"));
  const auto deliver_frame = [&](const ByteSpans& parts) {
    if (std::cmp_less_equal(SizeOf(parts), kMaxPayloadBytes)) return deliver(parts);
    return Invalid("only gRPC carries more than {} bytes", kMaxPayloadBytes);
  };
  v1::Receipt receipt;
  v1::PushReply pushed;
  const absl::Status status = endpoint.Invoke(
      {.request = pull ? static_cast<const Message&>(envelope.pull()) : envelope.push(),
       .reply = pull ? static_cast<Message&>(*receipt.mutable_pull()) : pushed,
       .payload = std::move(payload),
       .deliver = deliver_frame,
       .deadline = ServerDeadline(TimeoutOf(envelope)),
       .cancelled = std::move(cancelled),
       .transport_name = transport_name,
       .read_only = read_only});
  return status.ok() ? receipt : Refusal(status);
} catch (const std::exception& error) {
  return Refusal(Error(absl::StatusCode::kInternal, "the call failed: {}", error.what()));
}

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_TRANSPORT_ENVELOPE_H_
