// A pool is sized once, when its GPU is reserved, and stays so when the job moves. Transfers to a
// server start in order, so one that waits for a slow stream delays those behind it. The wait for a
// side stream has no deadline, because the trainer's memory is in use until it ends.

#ifndef FARSTEP_CLIENT_DEVICE_STAGING_POOL_H_
#define FARSTEP_CLIENT_DEVICE_STAGING_POOL_H_

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "client/device/device.h"
#include "client/device/pins.h"
#include "client/device/staging_buffer.h"
#include "common/base/mutex.h"
#include "common/protocol/endpoint.h"

namespace farstep::client {

// Buffers that take turns. Thread-safe.
class BufferQueue {
 public:
  struct GiveBack {
    void operator()(StagingBuffer* staging) const { queue->Give(staging); }
    BufferQueue* queue;
  };
  using Lease = std::unique_ptr<StagingBuffer, GiveBack>;

  void Give(StagingBuffer* staging);
  // Needs no deadline of its own: a holder waits only for a side stream, or for a call that has
  // one.
  absl::StatusOr<Lease> Take(const std::function<bool()>& cancelled);

 private:
  Mutex mutex_;
  CondVar given_;
  std::vector<StagingBuffer*> free_ ABSL_GUARDED_BY(mutex_);
};

// All the memory that a job's transfers use for one GPU. Thread-safe.
//
// It cannot deadlock, however few the buffers and however many the lanes. No buffer is held while
// the trainer's stream is awaited. A pull takes one only once its bytes have arrived. And the two
// directions have their own, since a push may wait on the server for a pull to be delivered.
class StagingPool {
 public:
  struct Size {
    int64_t bytes() const { return (outbound + inbound) * StagingBuffer::kBytes; }

    int outbound = 0;
    int inbound = 0;
  };

  // The size for links that can have this many frames under way in each direction.
  static Size SizeFor(int frames);

  // `pins` outlives the staging pool.
  static absl::StatusOr<std::unique_ptr<StagingPool>> Reserve(std::unique_ptr<Device> device,
                                                              Size size, Pins& pins);

  // The same bytes as a buffer can copy them, if that takes no staging.
  std::optional<ByteSpans> Pin(const ByteSpans& parts) {
    return pins_.Pin(*device_, parts, StagingBuffer::kMaxDirectCopies);
  }

  Device& device() { return *device_; }
  BufferQueue& outbound() { return outbound_; }
  BufferQueue& inbound() { return inbound_; }

 private:
  StagingPool(std::unique_ptr<Device> device, Pins& pins)
      : device_(std::move(device)), pins_(pins) {}
  absl::Status Fill(Size size);

  const std::unique_ptr<Device> device_;
  Pins& pins_;
  Device::Memory on_device_;
  Device::Memory on_host_;
  std::deque<StagingBuffer> buffers_;
  BufferQueue outbound_;
  BufferQueue inbound_;
};

// The work that one of the trainer's streams held when a transfer was asked for. Thread-safe.
class Fence {
 public:
  // `pool` outlives the calls, though not necessarily the fence.
  Fence(StagingPool& pool, std::unique_ptr<Device::Event> event)
      : pool_(pool), event_(std::move(event)) {}

  // Returns once that work is done.
  absl::Status Await(Clock::duration timeout, const std::function<bool()>& cancelled);
  StagingPool& pool() const { return pool_; }

 private:
  StagingPool& pool_;
  const std::unique_ptr<Device::Event> event_;
  std::atomic<bool> reached_ = false;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_DEVICE_STAGING_POOL_H_
