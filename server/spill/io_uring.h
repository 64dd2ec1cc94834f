#ifndef FARSTEP_SERVER_SPILL_IO_URING_H_
#define FARSTEP_SERVER_SPILL_IO_URING_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/descriptor.h"
#include "common/base/mutex.h"

struct io_uring;

namespace farstep::server {

// Reads and writes files through io_uring. One thread owns the ring, so no request depends on its
// caller's thread, and every buffer changes hands under a mutex, where ThreadSanitizer sees it.
// Thread-safe.
class IoUring {
 public:
  // The most transfers that callers may have under way.
  static constexpr int kDepth = 255;

  struct Transfer {
    int file = -1;
    bool write = false;
    int64_t offset = 0;
    std::span<std::byte> bytes;
    // Runs on the ring's thread, and must not wait. `bytes` is the caller's again by then.
    std::function<void(const absl::Status&)> done;
  };

  static absl::StatusOr<std::unique_ptr<IoUring>> Start();
  // Finishes what was submitted.
  ~IoUring();

  void Submit(Transfer transfer);

 private:
  IoUring(std::unique_ptr<io_uring> ring, Descriptor bell);

  void Run();
  void Issue(std::unique_ptr<Transfer> transfer);
  // False if there is more of it to do, which has been issued.
  bool Complete(std::unique_ptr<Transfer> transfer, int result);

  const std::unique_ptr<io_uring> ring_;
  const Descriptor bell_;  // An eventfd that wakes the thread.
  Mutex mutex_;
  std::vector<Transfer> submitted_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_SPILL_IO_URING_H_
