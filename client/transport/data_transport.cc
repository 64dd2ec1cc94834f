#include "client/transport/data_transport.h"

#include "client/transport/received_error.h"
#include "common/base/status.h"

namespace farstep::client {

// A job's ranks share one allowance. With the epoch in its name, trainers that have frozen do not
// use up that of their successors. Nor can pulls that wait for a save use up the save's. What
// servers send each other is apart too, since the trainers' frames wait for it.
std::string CallerOf(const google::protobuf::Message& request) {
  const v1::Stamp* stamp = StampOf(request);
  if (stamp == nullptr) return "";
  const auto* snapshot = request.GetDescriptor()->FindFieldByName("snapshot");
  const bool saving = snapshot != nullptr && request.GetReflection()->HasField(request, snapshot);
  const auto* push = dynamic_cast<const v1::PushRequest*>(&request);
  const char* kind = saving                                       ? ", save"
                     : push != nullptr && push->forwarded()       ? ", forwarded"
                     : typeid(request) == typeid(v1::PingRequest) ? ", ping"
                                                                  : "";
  return fmt::format("job {:016x}, epoch {:016x}{}", stamp->job(), stamp->epoch().id(), kind);
}

GiveUp LimitsOf(const Call& call) {
  return [&call] {
    if (call.cancelled()) return absl::CancelledError("the call was cancelled");
    return Clock::now() < call.deadline ? absl::OkStatus()
                                        : absl::DeadlineExceededError("no answer");
  };
}

absl::StatusOr<v1::ConnectReply> AskToConnect(Endpoint& grpc, const v1::ConnectRequest& request,
                                              const Call& call) {
  v1::ConnectReply reply;
  FARSTEP_RETURN_IF_ERROR(grpc.Invoke({.request = request,
                                       .reply = reply,
                                       .deadline = call.deadline,
                                       .cancelled = call.cancelled}));
  return reply;
}

v1::Envelope Enclose(const Call& call) {
  v1::Envelope envelope;
  if (call.request.GetDescriptor() == v1::PushRequest::descriptor()) {
    envelope.mutable_push()->CopyFrom(call.request);
  } else {
    envelope.mutable_pull()->CopyFrom(call.request);
  }
  envelope.set_timeout(std::chrono::duration<double>(call.deadline - Clock::now()).count());
  envelope.set_caller(CallerOf(call.request));
  return envelope;
}

absl::Status Conclude(v1::Receipt& receipt, std::span<const std::byte> payload, const Call& call) {
  if (receipt.code() != 0) {
    return ReceivedError(receipt.code(), receipt.message(), receipt.detail());
  }
  if (auto* pulled = dynamic_cast<v1::PullReply*>(&call.reply))
    pulled->Swap(receipt.mutable_pull());
  return call.deliver ? call.deliver({payload}) : absl::OkStatus();
}

}  // namespace farstep::client
