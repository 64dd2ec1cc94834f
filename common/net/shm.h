// What both ends of the shared-memory transport share.
//
// A lane is a local socket and one buffer, and carries one call at a time. The client connects to
// the name that Connect gave, and sends the key with the buffer's descriptor; the server answers
// with the proof. From then on the two take turns: one fills the buffer with an Envelope or a
// Receipt and its payload, and sends their sizes. A client cancels a call by closing the lane.
// Neither the socket nor the buffer has a path, so they go with the processes that hold them.

#ifndef FARSTEP_COMMON_NET_SHM_H_
#define FARSTEP_COMMON_NET_SHM_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "common/base/descriptor.h"
#include "common/base/pinnable.h"
#include "common/protocol/endpoint.h"

namespace farstep {

// Not thread-safe, except for Close. Errors are UNAVAILABLE.
class ShmLane {
 public:
  static absl::StatusOr<Descriptor> Listen(const std::string& name);
  // The client's end.
  static absl::StatusOr<std::unique_ptr<ShmLane>> Connect(const std::string& name,
                                                          const std::string& key,
                                                          const std::string& proof,
                                                          const GiveUp& give_up);

  explicit ShmLane(Descriptor socket);
  ~ShmLane();

  // The server's side of Connect. `take_proof` gives a key's proof, or nothing.
  absl::Status Admit(const std::function<std::string(const std::string&)>& take_proof,
                     const GiveUp& give_up);

  // Has kMaxPayloadBytes. At the client's end, a frame's worth can be pinned.
  std::byte* payload() const { return buffer_; }
  absl::Status Send(const google::protobuf::Message& head, int64_t payload_bytes);
  // Returns the payload. `give_up` may be empty.
  absl::StatusOr<std::span<const std::byte>> Receive(google::protobuf::Message& head,
                                                     const GiveUp& give_up);

  void Close() const;
  bool closed() const;

 private:
  absl::Status Map(const Descriptor& memory);
  absl::Status Write(std::span<const std::byte> bytes, const Descriptor* attached = nullptr);
  absl::Status Read(std::span<std::byte> bytes, const GiveUp& give_up,
                    Descriptor* attached = nullptr);

  const Descriptor socket_;
  std::byte* buffer_ = nullptr;
  std::optional<Pinnable> pinnable_;
};

}  // namespace farstep

#endif  // FARSTEP_COMMON_NET_SHM_H_
