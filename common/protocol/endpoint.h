#ifndef FARSTEP_COMMON_PROTOCOL_ENDPOINT_H_
#define FARSTEP_COMMON_PROTOCOL_ENDPOINT_H_

#include <algorithm>
#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/base/byte_spans.h"
#include "common/base/gpu_payload.h"

namespace google::protobuf {
class Message;
}  // namespace google::protobuf

namespace farstep {

class WeightTargets;
namespace v1 {
class Stamp;
}  // namespace v1

using Clock = std::chrono::steady_clock;

// How often a wait looks for a cancellation or an interrupt.
inline constexpr std::chrono::milliseconds kPollInterval{50};

// Large enough to hide the cost of a call, small enough to stay in cache.
inline constexpr int64_t kFrameBytes = 2 << 20;

// The topic whose note comes back with each commit.
inline constexpr const char* kOperatorTopic = "wish";

inline Clock::duration Seconds(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

// A little before the caller's own deadline, so that it hears what the server was waiting for.
inline Clock::time_point ServerDeadline(Clock::duration left) {
  return Clock::now() + left - std::min<Clock::duration>(left / 10, std::chrono::seconds(1));
}

// Asked during a wait. Its error ends that.
using GiveUp = std::function<absl::Status()>;

// One call of the Optimizer service. The request's type says which.
struct Call {
  // These three take the request's payload from wherever it lies.
  int64_t PayloadBytes() const;
  absl::StatusOr<ByteSpans> PayloadOnHost() const;
  absl::Status CopyPayloadTo(std::byte* to) const;

  const google::protobuf::Message& request;
  google::protobuf::Message& reply;
  // The request's payload. It is borrowed until the call returns, however it ends.
  ByteSpans payload;
  // Is given the reply's payload, once, if there is one. The parts are valid only meanwhile, and
  // may hold up the job's updates, so it must not wait for a peer.
  std::function<absl::Status(const ByteSpans&)> deliver;
  Clock::time_point deadline = Clock::time_point::max();
  std::function<bool()> cancelled = [] { return false; };
  // If not null, it takes the place of `payload`.
  GpuPayload* gpu_payload = nullptr;
  // Tells a server what has brought the call.
  std::string_view transport_name = "in-process";
  // Its payload, or its reply's, is above kMaxPayloadBytes, which only gRPC can carry.
  bool oversized = false;
  // Tells a server that the caller has shown only the read-only token.
  bool read_only = false;
};

// Null if the call's request is of another type.
template <typename Request>
const Request* RequestOf(const Call& call) {
  return dynamic_cast<const Request*>(&call.request);
}

// Null if it has none.
const v1::Stamp* StampOf(const google::protobuf::Message& request);

// Whether it is a Hold, a Meet or a Watch, of which a server may have one for every rank.
bool WaitsForRanks(const google::protobuf::Message& request);

// Something that answers calls: a server itself, or a connection to one. Thread-safe.
class Endpoint {
 public:
  virtual ~Endpoint() = default;

  // Blocks until the reply, the deadline or soon after a cancellation. Does not retry.
  virtual absl::Status Invoke(const Call& call) = 0;

  // As Invoke, for a Tether or a call that WaitsForRanks, but returns at once. It borrows the call
  // until it has called `done`, once and on any thread. Only this default takes a thread meanwhile.
  using Done = std::function<void(const absl::Status&)>;
  virtual void Begin(const Call& call, Done done);

  // Finds out, if it can by then, which transport will carry the frames.
  virtual void ChooseTransport(Clock::time_point /*deadline*/) {}

  // Only a server in this process can accept any of them. They are for the next commit.
  virtual void OfferWeights(const v1::Stamp& /*stamp*/,
                            const std::shared_ptr<WeightTargets>& /*targets*/) {}

  // These three may change with the transport, or with the first frame.
  // The number of frames worth having under way in each direction, if the way has no delay.
  virtual int Lanes() const = 0;
  // For frames in host memory.
  virtual int64_t FrameBytes() const { return kFrameBytes; }
  virtual bool OverNetwork() const { return false; }
};

// Makes the way to the server at an address.
using Connector = std::function<std::shared_ptr<Endpoint>(const std::string& address)>;

}  // namespace farstep

#endif  // FARSTEP_COMMON_PROTOCOL_ENDPOINT_H_
