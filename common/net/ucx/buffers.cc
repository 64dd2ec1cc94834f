#include "common/net/ucx/buffers.h"

#include <sys/mman.h>

#include "common/base/status.h"
#include "common/protocol/limits.h"

namespace farstep::ucx {

Buffers::Buffer::~Buffer() {
  pinnable.reset();
  registration.reset();
  if (data == nullptr) return;
  constexpr int kReserved = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
  if (spoilt) {
    std::ignore = mmap(data, kMaxPayloadBytes, PROT_NONE, kReserved, -1, 0);
  } else {
    munmap(data, kMaxPayloadBytes);
  }
}

absl::StatusOr<Buffers::Lease> Buffers::Take(const GiveUp& give_up) {
  {
    const MutexLock lock(mutex_);
    while (leased_ == most_) {
      FARSTEP_RETURN_IF_ERROR(give_up());
      given_.WaitUntil(mutex_, Clock::now() + kPollInterval);
    }
    ++leased_;
    if (!idle_.empty()) {
      Lease lease(idle_.back().release(), {this});
      idle_.pop_back();
      return lease;
    }
  }
  Lease lease(new Buffer, {this});
  void* mapped =
      mmap(nullptr, kMaxPayloadBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return absl::ResourceExhaustedError("no memory for a UCX buffer");
  madvise(mapped, kMaxPayloadBytes, MADV_HUGEPAGE);
  // After a fork, a write would move the process to a copy of the page that the card knows.
  madvise(mapped, kMaxPayloadBytes, MADV_DONTFORK);
  lease->data = static_cast<std::byte*>(mapped);
  lease->pinnable.emplace(std::span(lease->data, kFrameBytes));
  FARSTEP_ASSIGN_OR_RETURN(lease->registration,
                           context_->Register({lease->data, kMaxPayloadBytes}));
  return lease;
}

void Buffers::Give(std::unique_ptr<Buffer> buffer) {
  const MutexLock lock(mutex_);
  if (buffer->registration && !buffer->spoilt && std::ssize(idle_) < kept_) {
    idle_.push_back(std::move(buffer));
  } else if (buffer->spoilt) {
    buffer->registration.reset();
    std::byte* data = buffer->data;
    mprotect(data, kMaxPayloadBytes, PROT_NONE);
    spoilt_.KeepIfPinned(data, std::move(buffer));
  }
  --leased_;
  given_.NotifyOne();
}

}  // namespace farstep::ucx
