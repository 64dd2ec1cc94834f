#include "server/transport/transport_acceptor.h"

#include "common/base/log.h"
#include "common/base/resources.h"
#include "common/base/status.h"

namespace farstep::server {
namespace {

template <typename... Requests>
bool IsAnyOf(const google::protobuf::Message& request) {
  return ((request.GetDescriptor() == Requests::descriptor()) || ...);
}

// A call that is not listed here is refused, so a new one needs the full token.
bool MayBeReadOnly(const google::protobuf::Message& request) {
  if (const auto* pull = dynamic_cast<const v1::PullRequest*>(&request)) {
    return pull->publication() != 0;
  }
  if (const auto* ping = dynamic_cast<const v1::PingRequest*>(&request)) {
    return !ping->stamp().has_epoch();
  }
  return IsAnyOf<v1::DescribeRequest, v1::FollowRequest, v1::LeaseRequest, v1::ConnectRequest,
                 v1::TetherRequest>(request);
}

absl::Status CheckRights(const Call& call) {
  if (!call.read_only || MayBeReadOnly(call.request)) return absl::OkStatus();
  return absl::PermissionDeniedError(
      "the token is read-only, and good only for published weights and status; for anything "
      "else, give a copy of the server's --token-file, in $FARSTEP_TOKEN_FILE, --token-file or "
      "credentials=");
}

}  // namespace

void TransportAcceptor::OpenShm() {
  shm_ = ShmListener::Open(*this);
  if (shm_.ok()) return;
  LogWarning("trainers on this host will use gRPC ({})", MessageOf(shm_.status()));
  shm_ = absl::UnimplementedError(MessageOf(shm_.status()));
}

absl::Status TransportAcceptor::OpenUcx(bool loopback) {
  FARSTEP_ASSIGN_OR_RETURN(auto context, ucx::Context::Open(loopback));
  // Devices fail here rather than at the first client, and so does a limit on locked memory.
  FARSTEP_RETURN_IF_ERROR(context->NewSession([](const ucx::Message&) {}).status());
  FARSTEP_RETURN_IF_ERROR(ucx::Buffers(context, 1, 0).Take(absl::OkStatus).status());
  return StartThreads([&] { ucx_ = std::make_unique<UcxListener>(context, *this, admission_); });
}

absl::Status TransportAcceptor::Connect(const v1::ConnectRequest& request, v1::ConnectReply& reply,
                                        bool read_only) {
  switch (request.transport()) {
    case v1::TRANSPORT_SHM:
      if (shm_.ok()) (*shm_)->Connect(reply, read_only);
      return shm_.status();
    case v1::TRANSPORT_UCX:
      return ucx_.ok() ? (*ucx_)->Connect(request, reply, read_only) : ucx_.status();
    default:
      return absl::UnimplementedError("the server has no such transport; compare the versions");
  }
}

bool TransportAcceptor::StaysOpen(const google::protobuf::Message& request) {
  return WaitsForRanks(request) || IsAnyOf<v1::TetherRequest>(request);
}

void TransportAcceptor::Begin(const Call& call, Done done) {
  if (const absl::Status rights = CheckRights(call); !rights.ok()) return done(rights);
  const auto* tether = RequestOf<v1::TetherRequest>(call);
  if (tether == nullptr) return endpoint_.Begin(call, std::move(done));
  ucx_.ok() ? (*ucx_)->Tether(tether->key(), call, std::move(done)) : done(ucx_.status());
}

absl::Status TransportAcceptor::Invoke(const Call& call) {
  FARSTEP_RETURN_IF_ERROR(CheckRights(call));
  if (const auto* request = dynamic_cast<const v1::ConnectRequest*>(&call.request)) {
    return Connect(*request, static_cast<v1::ConnectReply&>(call.reply), call.read_only);
  }
  absl::Status status = endpoint_.Invoke(call);
  if (auto* description = dynamic_cast<v1::DescribeReply*>(&call.reply)) {
    if (shm_.ok()) description->add_transports(v1::TRANSPORT_SHM);
    if (ucx_.ok()) description->add_transports(v1::TRANSPORT_UCX);
  }
  return status;
}

}  // namespace farstep::server
