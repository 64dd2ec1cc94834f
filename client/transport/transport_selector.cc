#include "client/transport/transport_selector.h"

#include <algorithm>
#include <atomic>
#include <thread>
#include <utility>

#include "client/transport/data_transport.h"
#include "client/transport/grpc.h"
#include "client/transport/resolver.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/net/address.h"
#include "common/net/grpc_start.h"

namespace farstep::client {
namespace {

class TransportSelector final : public Endpoint {
 public:
  // `data_transport` may be null. Unless it is `required`, gRPC takes over if it cannot be had.
  TransportSelector(std::string address, std::shared_ptr<Endpoint> grpc,
                    std::unique_ptr<DataTransport> data_transport, bool required)
      : address_(std::move(address)),
        grpc_(std::move(grpc)),
        data_transport_(std::move(data_transport)),
        required_(required),
        carried_(data_transport_ != nullptr) {}

  void ChooseTransport(Clock::time_point deadline) override {
    if (required_ || !carried_) return;
    v1::DescribeReply unused;
    const absl::Status status = data_transport_->Connect(
        {.request = v1::DescribeRequest(), .reply = unused, .deadline = deadline});
    if (absl::IsUnimplemented(status)) FallBack();
  }

  // Through shared memory each core runs one side of a copy, and the frames that are under way must
  // stay in the cache between the two.
  int Lanes() const override {
    static const auto kCores = static_cast<int>(std::thread::hardware_concurrency());
    return OverNetwork() ? grpc_->Lanes() : std::clamp(kCores / 2, 2, 8);
  }
  int64_t FrameBytes() const override { return OverNetwork() ? kFrameBytes : kFrameBytes / 2; }
  bool OverNetwork() const override { return !carried_ || data_transport_->OverNetwork(); }

  absl::Status Invoke(const Call& call) override {
    const auto* type = call.request.GetDescriptor();
    if (!call.oversized &&
        (type == v1::PushRequest::descriptor() || type == v1::PullRequest::descriptor())) {
      return SendFrame(call);
    }
    // A job begins with this, so a refusal comes before anything is created or fenced.
    if (required_ && type == v1::DescribeRequest::descriptor()) {
      FARSTEP_RETURN_IF_ERROR(Explained(data_transport_->Connect(call)));
    }
    return grpc_->Invoke(call);
  }

  void Begin(const Call& call, Done done) override { grpc_->Begin(call, std::move(done)); }

 private:
  absl::Status SendFrame(const Call& call) {
    if (carried_) {
      const absl::Status status = data_transport_->Send(call);
      if (status.ok()) Announce(data_transport_->name());
      if (required_ || !absl::IsUnimplemented(status)) return Explained(status);
      FallBack();
    }
    absl::Status status = grpc_->Invoke(call);
    if (status.ok()) Announce("grpc");
    return status;
  }

  void FallBack() {
    if (carried_.exchange(false)) announced_ = false;
  }

  static absl::Status Explained(const absl::Status& status) {
    if (!absl::IsUnimplemented(status)) return status;
    return OutOfOrder("the transport that was asked for cannot be had: {}", MessageOf(status));
  }

  void Announce(const std::string& transport_name) {
    if (announced_.exchange(true)) return;
    Log(Severity::kNotice, fmt::format("server {}: frames travel by {}", address_, transport_name));
  }

  const std::string address_;
  const std::shared_ptr<Endpoint> grpc_;
  const std::unique_ptr<DataTransport> data_transport_;
  const bool required_;
  std::atomic<bool> carried_;
  std::atomic<bool> announced_ = false;
};

}  // namespace

absl::StatusOr<Connector> MakeConnector(const Credentials& credentials, Transport transport) {
  if (credentials.tls_ca.empty() && !credentials.tls_cert.empty()) {
    return Invalid("a client's TLS certificate needs the authority that has signed the servers'");
  }
  FARSTEP_ASSIGN_OR_RETURN(Secrets secrets, LoadSecrets(credentials));
  FARSTEP_RETURN_IF_ERROR(StartGrpc());
  if (transport == Transport::kUcx && !secrets.ca.empty()) {
    LogWarning("TLS does not cover UCX: gradients and weights will travel unencrypted");
  }
  const Connector direct([secrets = std::move(secrets), transport,
                          devices = NewUcxDevices()](const std::string& address) {
    std::shared_ptr<Endpoint> grpc = ConnectGrpc(address, secrets);
    std::unique_ptr<DataTransport> data_transport;
    if (transport == Transport::kUcx) {
      const absl::StatusOr<ServerAddress> parsed = ParseServer(address);
      data_transport = UcxTransport(*grpc, devices, parsed.ok() && parsed->address.IsLoopback());
    } else if (transport != Transport::kGrpc) {
      data_transport = ShmTransport(*grpc);
    }
    const bool required = data_transport && transport != Transport::kAuto;
    return std::make_shared<TransportSelector>(address, std::move(grpc), std::move(data_transport),
                                               required);
  });
  return Connector([direct](const std::string& address) {
    const absl::StatusOr<ServerAddress> server = ParseServer(address);
    return server.ok() && MayBeMany(*server) ? ConnectByName(*server, direct) : direct(address);
  });
}

}  // namespace farstep::client
