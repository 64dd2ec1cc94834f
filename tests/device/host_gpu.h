// A GPU made of host memory and threads. It is as asynchronous as a real one, and much slower to
// start each piece of work, so a missing wait gives wrong bytes every time.

#ifndef FARSTEP_TESTS_DEVICE_HOST_GPU_H_
#define FARSTEP_TESTS_DEVICE_HOST_GPU_H_

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "client/device/device.h"
#include "common/lanes.h"
#include "common/mutex.h"

namespace farstep::client {

// Work that runs in order on a thread of its own. The destructor finishes it.
class HostStream {
 public:
  using Mark = std::shared_ptr<std::atomic<bool>>;

  void Add(std::function<void()> work) { lane_.Add(std::move(work)); }
  // Turns true once the work added so far has run.
  Mark Record();
  static void Wait(const Mark& mark) { mark->wait(false); }
  void Synchronize() { Wait(Record()); }

 private:
  Lanes lane_{1};
};

// Its addresses crash a CPU that follows them, and work that leaves an allocation aborts.
// Thread-safe.
class HostGpu {
 public:
  // Null if there is no room.
  std::byte* Allocate(int64_t bytes);
  void Free(std::byte* address);
  bool Owns(const void* address);
  int64_t FreeBytes();
  // The host's view of device memory.
  std::byte* Resolve(const std::byte* address, int64_t bytes);

  // Null unless `can_pin`.
  std::byte* Pin(int64_t bytes);
  void Unpin(std::byte* address, int64_t bytes);

  void Upload(HostStream& stream, std::byte* to, const std::byte* from, int64_t bytes);
  void Download(HostStream& stream, std::byte* to, const std::byte* from, int64_t bytes);
  void Launch(HostStream& stream, Device::Kernel kernel, kernels::Tile* tiles, int count);

  // Counts a call that can fail, and says whether it is the one that should.
  bool NextCallFails() { return --calls_until_failure == 0; }
  // A trainer's stream handle is a HostStream*, or null for the default one.
  HostStream& StreamOf(void* handle) {
    return handle == nullptr ? default_stream_ : *static_cast<HostStream*>(handle);
  }

  std::unique_ptr<Device> Open(std::string name);

  std::atomic<int64_t> capacity = int64_t{1} << 30;
  std::atomic<bool> can_pin = true;
  std::atomic<std::chrono::microseconds> delay{std::chrono::microseconds(500)};
  std::atomic<int64_t> calls_until_failure = 0;

  std::atomic<int64_t> pinned = 0;
  std::atomic<int64_t> allocations = 0;  // Attempts, here and pinned.
  std::atomic<int64_t> downloaded = 0;
  std::atomic<int64_t> launches = 0;
  std::atomic<int64_t> copies = 0;
  std::atomic<int64_t> unfinished = 0;  // Copies and launches.

 private:
  void Queue(HostStream& stream, std::function<void()> work);
  void Run(Device::Kernel kernel, kernels::Tile& tile);

  Mutex mutex_;
  std::map<const std::byte*, std::vector<std::byte>> blocks_ ABSL_GUARDED_BY(mutex_);
  uintptr_t next_address_ ABSL_GUARDED_BY(mutex_) = 0;
  HostStream default_stream_;
};

}  // namespace farstep::client

#endif  // FARSTEP_TESTS_DEVICE_HOST_GPU_H_
