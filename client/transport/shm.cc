#include "common/net/shm.h"

#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "client/transport/data_transport.h"
#include "common/base/mutex.h"
#include "common/base/pinnable.h"
#include "common/base/status.h"
#include "common/protocol/limits.h"

namespace farstep::client {
namespace {

// A lane for each call that is under way.
class Shm final : public DataTransport {
 public:
  explicit Shm(Endpoint& grpc) : grpc_(grpc) {}

  std::string name() const override { return "shm"; }
  bool OverNetwork() const override { return false; }

  absl::Status Connect(const Call& call) override {
    FARSTEP_ASSIGN_OR_RETURN(auto lane, Take(call));
    Give(std::move(lane));
    return absl::OkStatus();
  }

  // A lane that fails is closed, and its buffer is never written again: the server may be reading.
  absl::Status Send(const Call& call) override {
    const int64_t bytes = call.PayloadBytes();
    if (bytes > kMaxPayloadBytes) return Invalid("a frame may carry {} bytes", kMaxPayloadBytes);
    FARSTEP_ASSIGN_OR_RETURN(auto lane, Take(call));
    const absl::Cleanup after_failure = [&] {
      if (lane == nullptr) return;
      lane->Close();
      const std::byte* buffer = lane->payload();
      failed_.KeepIfPinned(buffer, std::move(lane));
    };
    FARSTEP_RETURN_IF_ERROR(call.CopyPayloadTo(lane->payload()));
    FARSTEP_RETURN_IF_ERROR(lane->Send(Enclose(call), bytes));
    v1::Receipt receipt;
    FARSTEP_ASSIGN_OR_RETURN(const auto payload, lane->Receive(receipt, LimitsOf(call)));
    absl::Status status = Conclude(receipt, payload, call);
    Give(std::move(lane));
    return status;
  }

 private:
  absl::StatusOr<std::unique_ptr<ShmLane>> Take(const Call& call) {
    {
      // The one used last is the likeliest to be in the cache.
      const MutexLock lock(mutex_);
      if (!idle_.empty()) {
        std::unique_ptr<ShmLane> lane = std::move(idle_.back());
        idle_.pop_back();
        return lane;
      }
    }
    v1::ConnectRequest request;
    request.set_transport(v1::TRANSPORT_SHM);
    // A server that has died just after it answered is found out by the second question.
    for (bool again = true;; again = false) {
      FARSTEP_ASSIGN_OR_RETURN(const v1::ConnectReply offer, AskToConnect(grpc_, request, call));
      auto lane = ShmLane::Connect(offer.address(), offer.key(), offer.proof(), LimitsOf(call));
      if (!absl::IsUnavailable(lane.status())) return lane;
      if (!again) return absl::UnimplementedError(lane.status().message());
    }
  }

  void Give(std::unique_ptr<ShmLane> lane) {
    const MutexLock lock(mutex_);
    idle_.push_back(std::move(lane));
  }

  Endpoint& grpc_;
  DeferredUnpins failed_;
  Mutex mutex_;
  std::vector<std::unique_ptr<ShmLane>> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<DataTransport> ShmTransport(Endpoint& grpc) { return std::make_unique<Shm>(grpc); }

}  // namespace farstep::client
