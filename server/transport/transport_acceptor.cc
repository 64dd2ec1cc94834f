#include "server/transport/transport_acceptor.h"

#include "common/base/log.h"
#include "common/base/status.h"

namespace farstep::server {

void TransportAcceptor::OpenShm() {
  shm_ = ShmListener::Open(endpoint_);
  if (shm_.ok()) return;
  LogWarning("trainers on this host will use gRPC ({})", MessageOf(shm_.status()));
  shm_ = absl::UnimplementedError(MessageOf(shm_.status()));
}

absl::Status TransportAcceptor::OpenUcx(bool loopback) {
  FARSTEP_ASSIGN_OR_RETURN(auto context, ucx::Context::Open(loopback));
  // Devices fail here rather than at the first client, and so does a limit on locked memory.
  FARSTEP_RETURN_IF_ERROR(context->NewSession([](const ucx::Message&) {}).status());
  FARSTEP_RETURN_IF_ERROR(ucx::Buffers(context, 1, 0).Take(absl::OkStatus).status());
  ucx_ = std::make_unique<UcxListener>(context, endpoint_, admission_);
  return absl::OkStatus();
}

absl::Status TransportAcceptor::Connect(const v1::ConnectRequest& request,
                                        v1::ConnectReply& reply) {
  switch (request.transport()) {
    case v1::TRANSPORT_SHM:
      if (shm_.ok()) (*shm_)->Connect(reply);
      return shm_.status();
    case v1::TRANSPORT_UCX:
      return ucx_.ok() ? (*ucx_)->Connect(request, reply) : ucx_.status();
    default:
      return absl::UnimplementedError("the server has no such transport; compare the versions");
  }
}

absl::Status TransportAcceptor::Invoke(const Call& call) {
  if (const auto* request = dynamic_cast<const v1::ConnectRequest*>(&call.request)) {
    return Connect(*request, static_cast<v1::ConnectReply&>(call.reply));
  }
  if (const auto* request = dynamic_cast<const v1::TetherRequest*>(&call.request)) {
    return ucx_.ok() ? (*ucx_)->Tether(*request, call) : ucx_.status();
  }
  absl::Status status = endpoint_.Invoke(call);
  if (auto* description = dynamic_cast<v1::DescribeReply*>(&call.reply)) {
    if (shm_.ok()) description->add_transports(v1::TRANSPORT_SHM);
    if (ucx_.ok()) description->add_transports(v1::TRANSPORT_UCX);
  }
  return status;
}

}  // namespace farstep::server
