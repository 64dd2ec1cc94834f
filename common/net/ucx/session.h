// What both ends of the UCX transport share.
//
// A session joins one UCX worker to one other, whose address came through Connect. Each message is
// an Envelope or a Receipt in the headers of active messages, and its payload follows by
// rendezvous, once the receiver has a registered buffer for it. Nobody is given a key to another's
// memory outside a rendezvous. Having a worker to itself, a session can be ended whatever its peer
// does. The client's first Envelope is only a greeting: it is not run, and is answered once the
// server's side is wired up.

#ifndef FARSTEP_COMMON_NET_UCX_SESSION_H_
#define FARSTEP_COMMON_NET_UCX_SESSION_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "common/protocol/endpoint.h"

namespace farstep::ucx {

struct Message {
  uint64_t call = 0;
  std::string head;
  int64_t payload_bytes = 0;
  // Not null if there is a payload. Its sender waits for Receive or Decline.
  void* offer = nullptr;
};

// Thread-safe. A call that blocks asks `give_up` now and then. If that fails, or the transfer does,
// the session is closed by the time that the call returns. Its other calls are then UNAVAILABLE.
class Session {
 public:
  // Runs on a thread that sessions share, and must not block.
  using Inbox = std::function<void(Message)>;

  virtual ~Session() = default;

  virtual const std::string& address() const = 0;
  // Messages without the key are dropped. UNIMPLEMENTED if no device leads to that address.
  virtual absl::Status Join(const std::string& address, const std::string& key) = 0;
  // Waits until the peer has answered the wire-up. Both sides must, soon after Join and before any
  // payload.
  virtual absl::Status Flush(const GiveUp& give_up) = 0;
  // After Join: "ucx", and the transports and devices that UCX has chosen for payloads.
  virtual const std::string& transport_name() const = 0;

  // Returns once the payload's memory is free. If `enter_gpu` is set, that memory is a GPU's, and
  // this makes that GPU the current one of the thread that calls it.
  virtual absl::Status Send(uint64_t call, const std::string& head,
                            std::span<const std::byte> payload, const GiveUp& give_up,
                            const std::function<void()>& enter_gpu) = 0;
  // `to` has room for the payload.
  virtual absl::Status Receive(const Message& message, std::byte* to, const GiveUp& give_up) = 0;
  virtual void Decline(const Message& message) = 0;

  // Begins to close it, and returns at once.
  virtual void Stop() = 0;
  // Afterwards this process touches no memory for the session, and the inbox is not called.
  virtual void Close() = 0;
  // Why it is closing, or OK.
  virtual absl::Status status() const = 0;
};

// The devices that UCX may use. Its sessions and registrations keep it alive. Thread-safe.
class Context {
 public:
  // Loads the library if need be. With `loopback`, no other network device is opened unless
  // UCX_NET_DEVICES names it. Errors are UNIMPLEMENTED, or those of common/base/resources.h.
  static absl::StatusOr<std::shared_ptr<Context>> Open(bool loopback);
  virtual ~Context() = default;

  // Allocates a little memory on the calling thread's current GPU, and returns UCX's report of the
  // devices that could register it. Empty if this UCX does not know CUDA.
  virtual std::string ProbeGpuMemory() = 0;
  virtual absl::StatusOr<std::shared_ptr<Session>> NewSession(Session::Inbox inbox) = 0;
  // For as long as the result is held.
  virtual absl::StatusOr<std::shared_ptr<void>> Register(std::span<std::byte> memory) = 0;
};

// Whether a network card among a session's `lane_names` can read a GPU's memory (GPUDirect
// RDMA), going by the `report` of Context::ProbeGpuMemory. `root` is where /sys lies.
bool ReadsGpuMemory(const std::string& lane_names, const std::string& report,
                    const std::string& root = "");

}  // namespace farstep::ucx

#endif  // FARSTEP_COMMON_NET_UCX_SESSION_H_
