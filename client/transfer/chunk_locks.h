#ifndef FARSTEP_CLIENT_TRANSFER_CHUNK_LOCKS_H_
#define FARSTEP_CLIENT_TRANSFER_CHUNK_LOCKS_H_

#include <algorithm>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "client/transfer/frame_planner.h"
#include "common/base/mutex.h"

namespace farstep::client {

// Makes frames that carry one chunk's weights take turns. Two that had both found the old weights
// there would otherwise both apply the delta. Thread-safe.
class ChunkLocks {
 public:
  // Waits until all of the frame's chunks are free, and holds them for as long as the result lives.
  // It needs no deadline of its own: a holder is in a call that has one.
  absl::StatusOr<std::shared_ptr<void>> Claim(const PlannedFrame& frame,
                                              const std::function<bool()>& cancelled) {
    std::vector<bool*> marks;
    marks.reserve(frame.slices.size());
    for (const Slice& slice : frame.slices) marks.push_back(&slice.entry->claimed[slice.chunk]);
    {
      const MutexLock lock(mutex_);
      while (std::ranges::any_of(marks, [](const bool* mark) { return *mark; })) {
        if (cancelled()) return absl::CancelledError("the transfer was cancelled");
        released_.WaitUntil(mutex_, Clock::now() + kPollInterval);
      }
      for (bool* mark : marks) *mark = true;
    }
    return std::shared_ptr<void>(nullptr, [this, marks = std::move(marks)](void*) {
      const MutexLock lock(mutex_);
      for (bool* mark : marks) *mark = false;
      released_.NotifyAll();
    });
  }

 private:
  Mutex mutex_;
  CondVar released_;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_TRANSFER_CHUNK_LOCKS_H_
