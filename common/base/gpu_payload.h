#ifndef FARSTEP_COMMON_BASE_GPU_PAYLOAD_H_
#define FARSTEP_COMMON_BASE_GPU_PAYLOAD_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"

namespace farstep {

// A push's payload that is still on a GPU, so that whoever needs the bytes can say where they go.
// Each copy has ended when its method returns, however that ends. Not thread-safe.
class GpuPayload {
 public:
  virtual ~GpuPayload() = default;

  virtual int64_t size() const = 0;

  // Fills `places`, which have size() bytes in all, by DMA. False, with nothing written, if they
  // cannot be pinned (common/base/pinnable.h) or are too scattered.
  virtual absl::StatusOr<bool> CopyTo(const std::vector<std::span<std::byte>>& places) = 0;

  // These two lay it end to end in memory that lasts until the call returns, and then holds other
  // calls' bytes. The first is the host's, and the second the GPU's.
  virtual absl::StatusOr<std::span<const std::byte>> Stage() = 0;
  virtual absl::StatusOr<std::span<const std::byte>> Gather() = 0;

  // Makes the GPU the calling thread's current one. Any thread of Farstep's own may call it.
  virtual void EnterGpu() = 0;
};

}  // namespace farstep

#endif  // FARSTEP_COMMON_BASE_GPU_PAYLOAD_H_
