#ifndef FARSTEP_CLIENT_TRANSFER_OFFERED_WEIGHTS_H_
#define FARSTEP_CLIENT_TRANSFER_OFFERED_WEIGHTS_H_

#include <functional>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "client/transfer/frame_planner.h"
#include "common/protocol/weight_targets.h"

namespace farstep::client {

// The trainer's side of WeightTargets. Until it is withdrawn, it has the claim on its chunks.
// Thread-safe.
class OfferedWeights {
 public:
  // Offers the frames' whole chunks in host memory.
  explicit OfferedWeights(const std::vector<PlannedFrame>& frames);

  const std::shared_ptr<WeightTargets>& targets() const { return targets_; }

  // Takes the memory back, and notes the weights that it has been given, as a pull would.
  void Withdraw();
  // Waits for the update and withdraws. Then removes the slices that have their weights from the
  // frame of a pull, and returns their bytes.
  int64_t RemoveFilled(PlannedFrame& frame, const std::function<bool()>& cancelled);

 private:
  std::shared_ptr<WeightTargets> targets_;
  std::vector<Catalog::Known*> known_;  // By target.
  std::once_flag withdrawn_;
  std::unordered_map<const Catalog::Known*, std::span<std::byte>> filled_;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_TRANSFER_OFFERED_WEIGHTS_H_
