#include "common/protocol/weight_targets.h"

#include "absl/cleanup/cleanup.h"
#include "common/protocol/endpoint.h"

namespace farstep {

void WeightTargets::Accept() {
  const MutexLock lock(mutex_);
  ++unfilled_;
}

bool WeightTargets::Fill(size_t index, Write write) {
  {
    const MutexLock lock(mutex_);
    if (closed_) return false;
    ++writing_;
  }
  const absl::Cleanup end = [this] {
    const MutexLock lock(mutex_);
    --writing_;
    // Waking the trainer for each chunk would take a core from the update.
    if (--unfilled_ == 0 || closed_) ended_.NotifyAll();
  };
  checksums_[index] = write(targets_[index].weights.data());
  return true;
}

void WeightTargets::AwaitFilled(const std::function<bool()>& cancelled) const {
  const MutexLock lock(mutex_);
  while (unfilled_ > 0 && !closed_ && !cancelled()) {
    const size_t before = unfilled_;
    const Clock::time_point until = Clock::now() + kPollInterval;
    ended_.WaitUntil(mutex_, until);
    if (unfilled_ == before && Clock::now() >= until) return;
  }
}

const std::vector<std::optional<uint64_t>>& WeightTargets::Close() {
  const MutexLock lock(mutex_);
  closed_ = true;
  ended_.NotifyAll();
  // This needs no deadline: a writer only computes, on one chunk.
  while (writing_ > 0) ended_.Wait(mutex_);
  return checksums_;
}

}  // namespace farstep
