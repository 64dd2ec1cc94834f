#ifndef FARSTEP_SERVER_TRANSPORT_DOORS_H_
#define FARSTEP_SERVER_TRANSPORT_DOORS_H_

#include <memory>

#include "server/transport/shm_door.h"
#include "server/transport/ucx_door.h"

namespace farstep::server {

// Stands between gRPC and an endpoint. It answers Connect and Tether, and the frames of the
// transports that those admit go to the same endpoint.
class Doors final : public Endpoint {
 public:
  // The references outlive the doors.
  Doors(Endpoint& endpoint, Traffic& traffic) : endpoint_(endpoint), traffic_(traffic) {}

  // These come before the first call. `loopback` is as for ucx::Context.
  void OpenShm();
  absl::Status OpenUcx(bool loopback);

  absl::Status Invoke(const Call& call) override;
  int Lanes() const override { return endpoint_.Lanes(); }

 private:
  absl::Status Connect(const v1::ConnectRequest& request, v1::ConnectReply& reply);

  Endpoint& endpoint_;
  Traffic& traffic_;
  absl::StatusOr<std::unique_ptr<ShmDoor>> shm_ =
      absl::UnimplementedError("the server was started with --no-shm");
  absl::StatusOr<std::unique_ptr<UcxDoor>> ucx_ =
      absl::UnimplementedError("the server was started without --ucx");
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_TRANSPORT_DOORS_H_
