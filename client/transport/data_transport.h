// The transports that carry frames beside gRPC, and what they share with it.

#ifndef FARSTEP_CLIENT_TRANSPORT_DATA_TRANSPORT_H_
#define FARSTEP_CLIENT_TRANSPORT_DATA_TRANSPORT_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/protocol/endpoint.h"
#include "farstep/v1/optimizer.pb.h"

namespace farstep::client {

// To one server. UNIMPLEMENTED means that the transport cannot be had, and says why. Thread-safe.
class DataTransport {
 public:
  virtual ~DataTransport() = default;

  // Unless it is connected. Of the call, only the deadline and the cancellation count.
  virtual absl::Status Connect(const Call& call) = 0;
  // As Endpoint::Invoke, for a push or a pull. It connects if need be.
  virtual absl::Status Send(const Call& call) = 0;

  virtual std::string name() const = 0;
  virtual bool OverNetwork() const = 0;
};

// `grpc` admits a transport's connections, and outlives it.
std::unique_ptr<DataTransport> ShmTransport(Endpoint& grpc);

// The devices and buffers that one job's UCX transports share. They are opened on first use.
class UcxDevices;
std::shared_ptr<UcxDevices> NewUcxDevices();
std::unique_ptr<DataTransport> UcxTransport(Endpoint& grpc, std::shared_ptr<UcxDevices> devices,
                                            bool loopback);

// Whose share of a server's traffic the request counts in. Empty if it names no job.
std::string CallerOf(const google::protobuf::Message& request);

// Fails once the call is cancelled or past its deadline. It borrows the call.
GiveUp LimitsOf(const Call& call);

absl::StatusOr<v1::ConnectReply> AskToConnect(Endpoint& grpc, const v1::ConnectRequest& request,
                                              const Call& call);
v1::Envelope Enclose(const Call& call);
// Hands the call its reply and its payload, or returns the server's refusal.
absl::Status Conclude(v1::Receipt& receipt, std::span<const std::byte> payload, const Call& call);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_TRANSPORT_DATA_TRANSPORT_H_
