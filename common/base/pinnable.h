// Host memory that a GPU may copy to and from directly, once it is pinned: an embedded server's
// slots and the transports' buffers. Their owners know nothing of GPUs, and only offer the memory.
// Like the driver's own record of pinned memory, the offers belong to the process, and are found by
// address.

#ifndef FARSTEP_COMMON_BASE_PINNABLE_H_
#define FARSTEP_COMMON_BASE_PINNABLE_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/mutex.h"

namespace farstep {

// An offer. It must end before its memory is unmapped, and while no copy uses that.
class Pinnable {
 public:
  // What is pinned at once. Small enough that pinning holds up no step for long, and that a bound
  // or a refusal leaves most of a large offer pinned.
  static constexpr int64_t kSectionBytes = 64 << 20;

  // Pinned from its first Hold until its last Drop, or the end of its offer. Thread-safe.
  class Section {
   public:
    // Pins memory for as long as the result lives.
    using Pin = std::function<absl::StatusOr<std::shared_ptr<void>>(std::span<std::byte>)>;

    explicit Section(std::span<std::byte> memory) : memory_(memory) {}

    std::span<std::byte> memory() const { return memory_; }
    bool pinned() const;
    // The offer must last until it returns. A failure changes nothing.
    absl::Status Hold(const Pin& pin);
    void Drop();

   private:
    friend class Pinnable;

    const std::span<std::byte> memory_;
    mutable Mutex mutex_;
    int holders_ ABSL_GUARDED_BY(mutex_) = 0;
    std::shared_ptr<void> pin_ ABSL_GUARDED_BY(mutex_);
  };

  // `memory` is whole pages, which no other offer has.
  explicit Pinnable(std::span<std::byte> memory);
  Pinnable(const Pinnable&) = delete;
  Pinnable& operator=(const Pinnable&) = delete;
  ~Pinnable();

  // Null if that byte is not on offer. Thread-safe.
  static std::shared_ptr<Section> Find(const std::byte* address);

 private:
  std::vector<std::shared_ptr<Section>> sections_;
};

// Keeps the owners of pinned buffers that a failed call has left. Unpinning may wait for all of a
// GPU's work, and the call may have been cancelled because a collective there never ends.
// Thread-safe.
class DeferredUnpins {
 public:
  // `owner` is let go at once if `buffer` is not pinned, and else once many others have followed.
  void KeepIfPinned(const std::byte* buffer, std::shared_ptr<void> owner);

 private:
  Mutex mutex_;
  std::deque<std::shared_ptr<void>> owners_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace farstep

#endif  // FARSTEP_COMMON_BASE_PINNABLE_H_
