#ifndef FARSTEP_COMMON_PROTOCOL_WEIGHT_TARGETS_H_
#define FARSTEP_COMMON_PROTOCOL_WEIGHT_TARGETS_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/base/mutex.h"

namespace farstep {

// A trainer's memory for chunks' weights, into which a server in its process may write their next
// update. That saves the copy of a pull. The trainer can take the memory back at any time, and then
// pulls what is missing. Thread-safe.
class WeightTargets {
 public:
  // One whole chunk.
  struct Target {
    uint32_t tensor = 0;
    uint32_t chunk = 0;
    std::span<std::byte> weights;
  };
  // Writes all of a target's weights, and returns their kernels::Checksum.
  using Write = absl::FunctionRef<uint64_t(std::byte* weights)>;

  explicit WeightTargets(std::vector<Target> targets)
      : targets_(std::move(targets)), checksums_(targets_.size()) {}

  const std::vector<Target>& targets() const { return targets_; }

  // These two are the server's.
  // Promises one more call of Fill.
  void Accept();
  // Calls `write`, unless the targets are closed. Returns whether it did.
  bool Fill(size_t index, Write write);

  // Waits for the promised calls. It gives up after a kPollInterval without one, as when a save
  // holds the updates back, since a pull can wait with a deadline and say what for.
  void AwaitFilled(const std::function<bool()>& cancelled) const;
  // Waits for the writes that have begun, and allows no more. Returns, by target, the checksum of
  // each that has been filled.
  const std::vector<std::optional<uint64_t>>& Close();

 private:
  const std::vector<Target> targets_;
  mutable Mutex mutex_;
  mutable CondVar ended_;
  size_t unfilled_ ABSL_GUARDED_BY(mutex_) = 0;  // Of those that were accepted.
  int writing_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::optional<uint64_t>> checksums_;  // Each is its writer's until Close returns.
};

}  // namespace farstep

#endif  // FARSTEP_COMMON_PROTOCOL_WEIGHT_TARGETS_H_
