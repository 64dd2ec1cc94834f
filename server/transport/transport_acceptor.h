#ifndef FARSTEP_SERVER_TRANSPORT_TRANSPORT_ACCEPTOR_H_
#define FARSTEP_SERVER_TRANSPORT_TRANSPORT_ACCEPTOR_H_

#include <memory>

#include "server/transport/shm_listener.h"
#include "server/transport/ucx_listener.h"

namespace farstep::server {

// Stands between gRPC and an endpoint. It answers Connect and Tether, and the frames of the
// transports that those admit come back through it. So every call passes here, and here it is
// decided what the read-only token may do.
class TransportAcceptor final : public Endpoint {
 public:
  // The references outlive the listener.
  TransportAcceptor(Endpoint& endpoint, AdmissionControl& admission)
      : endpoint_(endpoint), admission_(admission) {}

  // These come before the first call. `loopback` is as for ucx::Context.
  void OpenShm();
  absl::Status OpenUcx(bool loopback);

  // Whether such a call is for Begin, and not for Invoke.
  static bool StaysOpen(const google::protobuf::Message& request);
  absl::Status Invoke(const Call& call) override;
  void Begin(const Call& call, Done done) override;
  int Lanes() const override { return endpoint_.Lanes(); }

 private:
  absl::Status Connect(const v1::ConnectRequest& request, v1::ConnectReply& reply, bool read_only);

  Endpoint& endpoint_;
  AdmissionControl& admission_;
  absl::StatusOr<std::unique_ptr<ShmListener>> shm_ =
      absl::UnimplementedError("the server was started with --no-shm");
  absl::StatusOr<std::unique_ptr<UcxListener>> ucx_ =
      absl::UnimplementedError("the server was started without --ucx");
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_TRANSPORT_TRANSPORT_ACCEPTOR_H_
