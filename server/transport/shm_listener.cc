#include "server/transport/shm_listener.h"

#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include "common/base/random.h"
#include "common/protocol/limits.h"
#include "server/transport/envelope.h"

namespace farstep::server {
namespace {

constexpr int kMaxUnproven = 256;
constexpr std::chrono::seconds kTimeToShowKey{5};

}  // namespace

absl::StatusOr<std::unique_ptr<ShmListener>> ShmListener::Open(Endpoint& endpoint) {
  std::string name = fmt::format("farstep-{:016x}", RandomId());
  FARSTEP_ASSIGN_OR_RETURN(Descriptor socket, ShmLane::Listen(name));
  return std::unique_ptr<ShmListener>(
      new ShmListener(endpoint, std::move(name), std::move(socket)));
}

ShmListener::ShmListener(Endpoint& endpoint, std::string name, Descriptor socket)
    : endpoint_(endpoint), name_(std::move(name)), socket_(std::move(socket)) {
  pollers_.Start([this] { return AcceptOne(); });
}

ShmListener::~ShmListener() {
  {
    const MutexLock lock(mutex_);
    closing_ = true;
    for (const ShmLane* lane : lanes_) lane->Close();
  }
  shutdown(socket_.get(), SHUT_RDWR);
  pollers_.Join();
}

void ShmListener::Connect(v1::ConnectReply& reply, bool read_only) {
  reply.set_address(name_);
  reply.set_key(RandomKey(kKeyBytes));
  reply.set_proof(RandomKey(kKeyBytes));
  const MutexLock lock(mutex_);
  if (std::ssize(offers_) == kMaxShmLanes) offers_.pop_front();
  offers_.push_back({reply.key(), reply.proof(), Clock::now() + kKeyLife, read_only});
}

ShmListener::Offer ShmListener::TakeOffer(const std::string& key) {
  const MutexLock lock(mutex_);
  std::erase_if(offers_, [now = Clock::now()](const Offer& old) { return old.expiry < now; });
  const auto offer = std::ranges::find(offers_, key, &Offer::key);
  if (offer == offers_.end()) return {};
  Offer taken = std::move(*offer);
  offers_.erase(offer);
  return taken;
}

bool ShmListener::AcceptOne() {
  Descriptor socket(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC));
  const bool accepted = socket.get() >= 0;
  ShmLane lane(std::move(socket));
  {
    const MutexLock lock(mutex_);
    if (closing_) return false;
    if (unproven_ >= kMaxUnproven || std::ssize(lanes_) == kMaxShmLanes) return true;
    if (accepted) lanes_.insert(&lane);
  }
  // Such as for lack of descriptors, which another try at once would not find.
  if (!accepted) std::this_thread::sleep_for(kPollInterval);
  if (accepted) pollers_.Block([&] { Serve(lane); });
  const MutexLock lock(mutex_);
  lanes_.erase(&lane);
  return true;
}

void ShmListener::Serve(ShmLane& lane) {
  const auto count_stranger = [&](int change) {
    const MutexLock lock(mutex_);
    unproven_ += change;
  };
  Offer offer;
  const auto take_proof = [&](const std::string& key) {
    offer = TakeOffer(key);
    return offer.proof;
  };
  count_stranger(1);
  const absl::Status admitted = lane.Admit(take_proof, [end = Clock::now() + kTimeToShowKey] {
    return Clock::now() < end ? absl::OkStatus() : absl::DeadlineExceededError("");
  });
  count_stranger(-1);
  if (!admitted.ok()) return;

  for (v1::Envelope envelope;;) {
    const auto payload = lane.Receive(envelope, nullptr);
    if (!payload.ok()) return;
    int64_t bytes = 0;
    const auto deliver = [&](const ByteSpans& parts) {
      bytes = SizeOf(parts);
      PartReader(parts).CopyTo(lane.payload(), bytes);
      return absl::OkStatus();
    };
    const v1::Receipt receipt = Answer(
        endpoint_, envelope, {*payload}, deliver, [&] { return lane.closed(); }, "shm",
        offer.read_only);
    if (!lane.Send(receipt, bytes).ok()) return;
  }
}

}  // namespace farstep::server
