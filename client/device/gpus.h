#ifndef FARSTEP_CLIENT_DEVICE_GPUS_H_
#define FARSTEP_CLIENT_DEVICE_GPUS_H_

#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "client/device/staging_pool.h"
#include "farstep/job.h"

namespace farstep::client {

// The GPUs that one rank of a job has reserved. Not thread-safe.
class Gpus {
 public:
  // The fences of one transfer: one for each stream that it names.
  using Fences = std::vector<std::pair<Gpu, std::shared_ptr<Fence>>>;

  // `options` outlives this.
  explicit Gpus(const JobOptions& options) : options_(options), pins_(options.pin_memory) {}

  // `frames` says how many the links can have under way in each direction.
  absl::Status Reserve(int index, const std::function<int()>& frames);
  // No transfer may be under way.
  void Release();

  // Checks that `data` is on the GPU, and returns the fence for its stream, which is added to
  // `fences` if it is the first there.
  absl::StatusOr<std::shared_ptr<Fence>> Admit(const Gpu& gpu, const void* data, Fences& fences);

 private:
  const JobOptions& options_;
  Pins pins_;
  std::map<int, std::unique_ptr<StagingPool>> pools_;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_DEVICE_GPUS_H_
