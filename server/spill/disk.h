// The file needs direct I/O, O_TMPFILE and fallocate. A systemd filter stricter than
// @system-service must add @aio for io_uring. A disk that hangs shows only as a trainer's timeout.

#ifndef FARSTEP_SERVER_SPILL_DISK_H_
#define FARSTEP_SERVER_SPILL_DISK_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/base/descriptor.h"
#include "common/base/mutex.h"
#include "farstep/v1/optimizer.pb.h"
#include "server/spill/io_uring.h"

namespace farstep::server {

// A server's spill file and the budget for its space. The file has no name in its folder, so it
// goes with the process however that ends. Thread-safe. Must outlive its extents.
class Disk {
 public:
  // Space that is allocated in the file. Destruction returns it.
  class Extent {
   public:
    Extent() = default;
    Extent(Extent&& other) noexcept { *this = std::move(other); }
    Extent& operator=(Extent&& other) noexcept;
    ~Extent();

    int64_t offset() const { return offset_; }
    int64_t bytes() const { return bytes_; }
    // Gives up its first `bytes`.
    Extent Split(int64_t bytes);

   private:
    friend class Disk;
    Extent(Disk* disk, int64_t offset, int64_t bytes, bool borrowed)
        : disk_(disk), offset_(offset), bytes_(bytes), borrowed_(borrowed) {}

    Disk* disk_ = nullptr;
    int64_t offset_ = 0;
    int64_t bytes_ = 0;
    bool borrowed_ = false;
  };

  using Done = std::function<void(const absl::Status&)>;

  // Makes the folder if need be, and tries a transfer. The default budget is what the disk has
  // free.
  static absl::StatusOr<std::shared_ptr<Disk>> Open(const std::string& folder,
                                                    std::optional<int64_t> budget = {});

  // Every size, offset and address is a multiple of the system's page.
  static int64_t Align(int64_t bytes);

  // If it needs borrowed space, it has `reclaim` destroy at least so many bytes of that.
  // RESOURCE_EXHAUSTED gives the bytes needed and free, and changes nothing else.
  absl::StatusOr<Extent> Reserve(
      int64_t bytes, absl::FunctionRef<void(int64_t)> reclaim = [](int64_t) {});
  // For a cache: the space still counts as free. Empty if there is none to spare.
  Extent Borrow(int64_t bytes);
  bool AnyBorrowed() const;
  // Gives the space of dead extents back to the file system.
  void Sweep();

  // `done` is as in IoUring::Transfer. Its error is DATA_LOSS, and names the file and the bytes.
  void Read(int64_t offset, std::span<std::byte> bytes, Done done);
  void Write(int64_t offset, std::span<std::byte> bytes, Done done);
  // These wait.
  absl::Status Read(int64_t offset, std::span<std::byte> bytes);
  absl::Status Write(int64_t offset, std::span<std::byte> bytes);
  // Counts and describes bytes that are not what was written.
  absl::Status Corrupt(int64_t offset, int64_t bytes);

  // As `lsof` shows it: the folder, '#' and the inode.
  const std::string& name() const { return name_; }
  // All but `movable`.
  v1::Spill Describe() const;

 private:
  using Ranges = std::map<int64_t, int64_t>;  // From begin to end. None touch.

  Disk(Descriptor file, std::string name, std::optional<int64_t> budget,
       std::unique_ptr<IoUring> ring);

  void Submit(bool write, int64_t offset, std::span<std::byte> bytes, Done done);
  absl::Status Transfer(bool write, int64_t offset, std::span<std::byte> bytes);
  int64_t Available() const;
  // What is neither reserved nor borrowed.
  int64_t Unused() const;
  absl::Status CheckRoom(int64_t bytes) const;
  absl::StatusOr<Extent> Allocate(int64_t bytes, bool borrowed)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(allocating_);

  const Descriptor file_;
  const std::string name_;
  std::atomic<int64_t> read_ = 0;
  std::atomic<int64_t> written_ = 0;
  std::atomic<int64_t> errors_ = 0;

  // Held while the file system allocates or frees, which is too slow for `mutex_`.
  Mutex allocating_ ABSL_ACQUIRED_BEFORE(mutex_);
  Ranges holes_ ABSL_GUARDED_BY(allocating_);  // The last has no end.
  int reclaiming_ ABSL_GUARDED_BY(allocating_) =
      0;  // Calls of Reserve, which Borrow must not undo.
  bool warned_ ABSL_GUARDED_BY(allocating_) = false;
  mutable Mutex mutex_;
  Ranges dead_ ABSL_GUARDED_BY(mutex_);  // Still allocated.
  int64_t used_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t borrowed_ ABSL_GUARDED_BY(mutex_) = 0;  // A part of that.
  const int64_t budget_;

  const std::unique_ptr<IoUring> ring_;  // Last, since its thread uses the rest.
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_SPILL_DISK_H_
