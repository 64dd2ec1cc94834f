// State that may be on disk, and the buffers through which it passes.

#ifndef FARSTEP_SERVER_SPILL_BUFFER_POOL_H_
#define FARSTEP_SERVER_SPILL_BUFFER_POOL_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/base/mutex.h"
#include "server/spill/disk.h"
#include "server/spill/weight_copy.h"

namespace farstep::server {

class BufferPool;
struct Page;
struct Shelf;

enum class Access : uint8_t {
  kRead,
  kChange,
  kReplace,
  // As kRead, for weights that no slot can keep, and so will be pulled from the disk again.
  kStream,
};

// A request to hold a page, with its contents in memory.
struct Claim {
  std::shared_ptr<Page> page;
  Access access = Access::kRead;
  // Runs on any thread, the claimant's too, and must not wait. Finish or Release has to follow.
  std::function<void()> granted;
  // Once this is true, the claim is granted without the contents, for Release alone.
  const std::atomic<bool>* cancelled = nullptr;
};

// One chunk's state, on a server with a disk. It has one holder at a time. While a
// job moves, its successor shares the pages that stay.
struct Page {
  BufferPool& pool;
  const int64_t bytes;  // Aligned for the disk.
  const int node;
  const std::shared_ptr<const std::string> tensor;  // These two are for errors.
  const uint32_t chunk;
  std::atomic<bool> spilled = false;

  // The holder's.
  std::byte* home = nullptr;  // In `shelf`. Null if it is spilled.
  std::shared_ptr<Shelf> shelf;
  Disk::Extent extent;
  std::optional<uint64_t> checksum;  // Of the extent. Absent while it stands for zeros.
  WeightCopy weights;
  std::byte* buffer = nullptr;
  bool only_weights = false;  // The buffer has been given `weights`, and not the state.
  absl::Status failure;       // For good.

  // The pool's mutex guards these, and the holder's while there is none.
  bool held = false;
  std::vector<Claim> waiting;
};

// Gives out pages, reading them before and writing them after their use. A holder waits for nothing
// but the disk, so any number of claims share any number of buffers. Thread-safe.
class BufferPool {
 public:
  using Work = absl::FunctionRef<void(std::byte* contents)>;

  // One is null. Only Access::kStream may be given the weights.
  struct Contents {
    std::byte* state = nullptr;
    const std::byte* weights = nullptr;
  };

  // Each buffer has room for any page. The references outlive the pool.
  BufferPool(Disk& disk, std::vector<std::byte*> buffers);

  // Waits until all of the present buffers have come back, and goes on with these.
  void ReplaceBuffers(std::vector<std::byte*> buffers);

  // Returns at once. The claims get their buffers in order, and take turns with other calls'.
  void Request(std::vector<Claim> claims);
  // Succeeds only if the page is not spilled, and has no holder.
  bool TryHold(Page& page);
  // Checks a held page's contents, calls `work` and releases it. Does not wait for the write, whose
  // failure is the next holder's. DATA_LOSS names the chunk and the file; `work` has not run then.
  absl::Status Finish(const std::shared_ptr<Page>& page, Access access, Work work);
  void Release(const std::shared_ptr<Page>& page);

  // Claims, waits and finishes. Not for a worker, since holders may be queued behind it.
  absl::Status Use(const std::shared_ptr<Page>& page, Access access, Work work);
  // As Use, with the reads under way together. It sets each claim's `granted`, and calls `work`
  // with their indices, in any order.
  absl::Status UseEach(std::vector<Claim> claims, absl::FunctionRef<void(size_t, Contents)> work);
  // Starts to read a page that will be claimed soon, if a buffer is spare and likely to stay so.
  void ReadAhead(const std::shared_ptr<Page>& page, Access access);
  // Waits for the page, and returns the bytes of the disk that its copy of the weights gives up.
  int64_t DropWeights(const std::shared_ptr<Page>& page);

  // Waits until no page is held or claimed.
  void Drain();

 private:
  using Grants = std::vector<Claim>;

  // A buffer with the contents of a page that nobody holds.
  struct Ahead {
    std::weak_ptr<Page> page;
    std::byte* buffer;
  };

  // Takes the claim unless it has to wait for a buffer.
  bool Serve(Claim& claim, bool take_buffer, Grants& grants) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ServeQueues(Grants& grants) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Null if all are in use.
  std::byte* TakeBuffer() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Read(const std::shared_ptr<Page>& page, std::function<void()> then);
  // Waits until the claim, whose `granted` it sets, is granted.
  void Hold(Claim claim);
  // Where the contents of a held page lie, unless it has failed.
  std::byte* Checked(Page& page, Access access);
  // Releases the page once its copy of the weights, if it keeps one, is current.
  void WriteWeights(const std::shared_ptr<Page>& page);
  void Release(const std::shared_ptr<Page>& page, bool keep_buffer) ABSL_LOCKS_EXCLUDED(mutex_);

  Disk& disk_;
  Mutex mutex_;
  CondVar drained_;  // Also a buffer has come back, while they are being replaced.
  size_t buffers_ ABSL_GUARDED_BY(mutex_);
  bool replacing_ ABSL_GUARDED_BY(mutex_) = false;  // No buffer is given out meanwhile.
  std::vector<std::byte*> spare_ ABSL_GUARDED_BY(mutex_);
  std::vector<Ahead> ahead_ ABSL_GUARDED_BY(mutex_);
  // Claims that wait for a buffer. There are none while one is spare or ahead.
  std::list<std::deque<Claim>> queues_ ABSL_GUARDED_BY(mutex_);
  int64_t held_ ABSL_GUARDED_BY(mutex_) = 0;
  // Weights have been streamed from the disk since a page was last claimed for a change.
  bool streaming_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_SPILL_BUFFER_POOL_H_
