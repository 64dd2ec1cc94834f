#include "client/device/staging_pool.h"

#include <algorithm>
#include <thread>

#include "common/base/bytes.h"
#include "common/base/status.h"

namespace farstep::client {
namespace {

constexpr std::chrono::microseconds kFirstPause{10};
constexpr std::chrono::microseconds kLongestPause{500};

absl::Status Cancelled() { return absl::CancelledError("the transfer was cancelled"); }

}  // namespace

void BufferQueue::Give(StagingBuffer* staging) {
  const MutexLock lock(mutex_);
  free_.push_back(staging);
  given_.NotifyOne();
}

absl::StatusOr<BufferQueue::Lease> BufferQueue::Take(const std::function<bool()>& cancelled) {
  const MutexLock lock(mutex_);
  while (free_.empty()) {
    if (cancelled()) return Cancelled();
    given_.WaitUntil(mutex_, Clock::now() + kPollInterval);
  }
  // The one used last is the likeliest to be in the CPU's cache.
  Lease lease(free_.back(), {this});
  free_.pop_back();
  return lease;
}

StagingPool::Size StagingPool::SizeFor(int frames) {
  // A push keeps its buffer until the server has answered, and a pull only while it is copied.
  return {.outbound = std::clamp(frames, 2, 16), .inbound = std::clamp(frames, 2, 8)};
}

absl::StatusOr<std::unique_ptr<StagingPool>> StagingPool::Reserve(std::unique_ptr<Device> device,
                                                                  Size size, Pins& pins) {
  std::unique_ptr<StagingPool> pool(new StagingPool(std::move(device), pins));
  const absl::Status status = pool->Fill(size);
  if (status.ok()) return pool;
  if (!absl::IsResourceExhausted(status)) return status;
  pool->buffers_.clear();
  pool->on_device_.reset();
  const absl::StatusOr<int64_t> free = pool->device_->FreeBytes();
  if (!free.ok()) return status;
  return Error(status.code(),
               "{} is out of memory: the staging pool needs {} and {} is free; make the optimizer "
               "before the GPU fills up, or free some of it",
               pool->device_->name(), FormatBytes(size.bytes()), FormatBytes(*free));
}

absl::Status StagingPool::Fill(Size size) {
  FARSTEP_ASSIGN_OR_RETURN(on_device_, device_->Allocate(size.bytes()));
  on_host_ = pins_.Allocate(*device_, size.bytes());
  const bool pinned = on_host_ != nullptr;
  if (!pinned) {
    on_host_ = Device::Memory(new std::byte[size.bytes()](), std::default_delete<std::byte[]>());
  }
  for (int i = 0; i < size.outbound + size.inbound; ++i) {
    FARSTEP_ASSIGN_OR_RETURN(auto stream, device_->NewStream(pinned));
    const int64_t offset = i * StagingBuffer::kBytes;
    buffers_.emplace_back(on_host_.get() + offset, on_device_.get() + offset, std::move(stream));
    (i < size.outbound ? outbound_ : inbound_).Give(&buffers_.back());
  }
  return absl::OkStatus();
}

absl::Status Fence::Await(Clock::duration timeout, const std::function<bool()>& cancelled) {
  // Polled, since a blocking wait could not be ended if the trainer's stream hung in a collective.
  const Clock::time_point deadline = Clock::now() + timeout;
  for (auto pause = kFirstPause; !reached_; pause = std::min(2 * pause, kLongestPause)) {
    FARSTEP_ASSIGN_OR_RETURN(const bool reached, event_->Reached());
    if (reached) {
      reached_ = true;
      break;
    }
    if (cancelled()) return Cancelled();
    if (Clock::now() > deadline) {
      return Error(absl::StatusCode::kDeadlineExceeded,
                   "{}: the work queued on the trainer's stream before this transfer has not ended "
                   "in {:.1f} s; a collective may be waiting for another rank",
                   pool_.device().name(), std::chrono::duration<double>(timeout).count());
    }
    std::this_thread::sleep_for(pause);
  }
  return absl::OkStatus();
}

}  // namespace farstep::client
