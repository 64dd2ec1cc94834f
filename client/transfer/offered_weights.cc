#include "client/transfer/offered_weights.h"

#include <utility>

namespace farstep::client {

OfferedWeights::OfferedWeights(const std::vector<PlannedFrame>& frames) {
  std::vector<WeightTargets::Target> targets;
  for (const PlannedFrame& frame : frames) {
    if (frame.fence) continue;
    for (const Slice& slice : frame.slices) {
      if (slice.piece().size != ChunkSize(slice.entry->elements, slice.chunk)) continue;
      targets.push_back(
          {static_cast<uint32_t>(slice.tensor), static_cast<uint32_t>(slice.chunk), slice.bytes});
      known_.push_back(&slice.known());
    }
  }
  targets_ = std::make_shared<WeightTargets>(std::move(targets));
}

void OfferedWeights::Withdraw() {
  std::call_once(withdrawn_, [this] {
    const std::vector<std::optional<uint64_t>>& checksums = targets_->Close();
    for (size_t i = 0; i < checksums.size(); ++i) {
      if (!checksums[i]) continue;
      *known_[i] = {checksums[i]};
      filled_.emplace(known_[i], targets_->targets()[i].weights);
    }
  });
}

int64_t OfferedWeights::RemoveFilled(PlannedFrame& frame, const std::function<bool()>& cancelled) {
  targets_->AwaitFilled(cancelled);
  Withdraw();
  int64_t bytes = 0;
  std::erase_if(frame.slices, [&](const Slice& slice) {
    const auto filled = filled_.find(&slice.known());
    if (filled == filled_.end() || filled->second.data() != slice.bytes.data() ||
        filled->second.size() != slice.bytes.size()) {
      return false;
    }
    bytes += std::ssize(slice.bytes);
    return true;
  });
  frame.bytes -= bytes;
  return bytes;
}

}  // namespace farstep::client
