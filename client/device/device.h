// The little that the staging pool needs of a GPU. cuda.cc implements it.

#ifndef FARSTEP_CLIENT_DEVICE_DEVICE_H_
#define FARSTEP_CLIENT_DEVICE_DEVICE_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/cuda/tile.h"

namespace farstep::client {

// One GPU. Any thread may call it, and its events, streams and memory may outlive it. Errors name
// the GPU, and a lack of memory is RESOURCE_EXHAUSTED.
class Device {
 public:
  enum class Kernel : uint8_t { kPack, kUnpack, kChecksum, kPatch, kQuantize };
  using Memory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

  struct Copy {
    std::byte* to;
    const std::byte* from;
    size_t bytes;
  };

  // A point in one of the trainer's streams. Thread-safe.
  class Event {
   public:
    virtual ~Event() = default;
    virtual absl::StatusOr<bool> Reached() = 0;
  };

  // A side stream. Its work runs in order, some time after the call, and waits for no other stream.
  // Memory on both sides is in use until Synchronize returns. Not thread-safe.
  class Stream {
   public:
    virtual ~Stream() = default;
    // The copies of one call do not overlap, and run in any order.
    virtual absl::Status Upload(std::span<const Copy> copies) = 0;
    virtual absl::Status Download(std::span<const Copy> copies) = 0;
    // Both arrays are on the device, and `count` is not zero. kQuantize's `sums` hold its specs.
    virtual absl::Status Launch(Kernel kernel, const kernels::Tile* tiles, int count,
                                uint64_t* sums) = 0;
    virtual absl::Status Synchronize() = 0;
  };

  virtual ~Device() = default;

  virtual std::string name() const = 0;
  virtual absl::StatusOr<int64_t> FreeBytes() = 0;
  // Both are aligned for any load.
  virtual absl::StatusOr<Memory> Allocate(int64_t bytes) = 0;
  virtual absl::StatusOr<Memory> AllocatePinned(int64_t bytes) = 0;
  // Pins whole pages of the host's, for every GPU, for as long as the result lives.
  virtual absl::StatusOr<std::shared_ptr<void>> Pin(std::span<std::byte> memory) = 0;
  // `pinned` says that the host's side of all its copies will be.
  virtual absl::StatusOr<std::unique_ptr<Stream>> NewStream(bool pinned) = 0;

  // For another library's calls. It lasts, so it is only for a thread of Farstep's own.
  virtual void MakeCurrent() = 0;
  // Fails unless `address` is in this GPU's memory. A kernel that found out would end all work on
  // the GPU.
  virtual absl::Status CheckAddress(const void* address) = 0;
  // Marks the work that the trainer's `stream` holds now.
  virtual absl::StatusOr<std::unique_ptr<Event>> Record(void* stream) = 0;
};

// Loads the CUDA driver if need be, and joins the primary context of that GPU and of no other.
absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int index);
// Whether this build has the CUDA path. It says nothing of the host.
bool BuiltWithCuda();

// Such as "cuda:0 (physical GPU 3)". `visible` is the value of CUDA_VISIBLE_DEVICES, or null.
std::string GpuName(int index, const char* visible);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_DEVICE_DEVICE_H_
