#include "server/spill/disk.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <future>
#include <limits>
#include <system_error>

#include "checkpoint/files.h"
#include "common/base/bytes.h"
#include "common/base/log.h"
#include "common/base/status.h"

namespace farstep::server {
namespace {

std::string Reason() { return std::generic_category().message(errno); }

void Join(std::map<int64_t, int64_t>& ranges, int64_t begin, int64_t end) {
  if (const auto next = ranges.extract(end)) end = next.mapped();
  const auto after = ranges.lower_bound(begin);
  if (after != ranges.begin() && std::prev(after)->second == begin) begin = std::prev(after)->first;
  ranges[begin] = end;
}

// If it fails, the space is only wasted until it is reserved again.
void Punch(const Descriptor& file, int64_t offset, int64_t bytes) {
  fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes);
}

}  // namespace

Disk::Extent& Disk::Extent::operator=(Extent&& other) noexcept {
  std::swap(disk_, other.disk_);
  std::swap(offset_, other.offset_);
  std::swap(bytes_, other.bytes_);
  std::swap(borrowed_, other.borrowed_);
  return *this;
}

Disk::Extent::~Extent() {
  if (bytes_ == 0) return;
  const MutexLock lock(disk_->mutex_);
  Join(disk_->dead_, offset_, offset_ + bytes_);
  disk_->used_ -= bytes_;
  if (borrowed_) disk_->borrowed_ -= bytes_;
}

Disk::Extent Disk::Extent::Split(int64_t bytes) {
  bytes_ -= bytes;
  return {disk_, std::exchange(offset_, offset_ + bytes), bytes, borrowed_};
}

absl::StatusOr<std::shared_ptr<Disk>> Disk::Open(const std::string& folder,
                                                 std::optional<int64_t> budget) {
  FARSTEP_ASSIGN_OR_RETURN(const checkpoint::Folder made, checkpoint::Folder::Make(folder));
  const std::string& path = made.path();
  constexpr const char* kAdvice = "choose a folder on a local disk, with ext4 or XFS";
  Descriptor file(open(path.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600));
  struct stat status {};
  struct statfs system {};
  if (file.get() < 0 || fstat(file.get(), &status) != 0 || fstatfs(file.get(), &system) != 0) {
    return OutOfOrder("cannot make a file without a name in {}: {}; {}", Quoted(path), Reason(),
                      kAdvice);
  }
  // A newer kernel's tmpfs accepts the flag, and is memory all the same.
  if (system.f_type == TMPFS_MAGIC || fcntl(file.get(), F_SETFL, O_DIRECT) != 0) {
    return OutOfOrder("the file system of {} has no direct I/O; {}", Quoted(path), kAdvice);
  }
  FARSTEP_ASSIGN_OR_RETURN(std::unique_ptr<IoUring> ring, IoUring::Start());
  const std::shared_ptr<Disk> disk(new Disk(
      std::move(file), fmt::format("{}/#{}", path, status.st_ino), budget, std::move(ring)));

  checkpoint::Buffer buffer;
  const std::span block(buffer.Reserve(Align(1)), Align(1));
  std::ranges::fill(block, std::byte{0});
  FARSTEP_ASSIGN_OR_RETURN(const Extent extent, disk->Reserve(std::ssize(block)));
  absl::Status tried = disk->Write(extent.offset(), block);
  if (tried.ok()) tried = disk->Read(extent.offset(), block);
  if (!tried.ok()) {
    return OutOfOrder("{}; direct I/O by io_uring needs Linux 5.6; {}", MessageOf(tried), kAdvice);
  }
  disk->read_ = disk->written_ = 0;
  return disk;
}

Disk::Disk(Descriptor file, std::string name, std::optional<int64_t> budget,
           std::unique_ptr<IoUring> ring)
    : file_(std::move(file)),
      name_(std::move(name)),
      holes_{{0, std::numeric_limits<int64_t>::max()}},
      budget_(budget.value_or(Available())),
      ring_(std::move(ring)) {}

int64_t Disk::Align(int64_t bytes) {
  static const int64_t kPage = sysconf(_SC_PAGESIZE);
  return (bytes + kPage - 1) / kPage * kPage;
}

int64_t Disk::Available() const {
  struct statfs system {};
  int64_t bytes = fstatfs(file_.get(), &system) == 0 ? system.f_bavail * system.f_bsize : 0;
  const MutexLock lock(mutex_);
  for (const auto& [begin, end] : dead_) bytes += end - begin;
  return bytes;
}

int64_t Disk::Unused() const {
  const int64_t available = Available();
  const MutexLock lock(mutex_);
  return std::min(budget_ - used_, available);
}

bool Disk::AnyBorrowed() const {
  const MutexLock lock(mutex_);
  return borrowed_ > 0;
}

absl::Status Disk::CheckRoom(int64_t bytes) const {
  const v1::Spill now = Describe();
  if (bytes <= now.free()) return absl::OkStatus();
  if (budget_ - now.used() <= Available()) {
    return Error(absl::StatusCode::kResourceExhausted,
                 "needs {} on disk, but only {} of the server's {} there is free; raise --spill or "
                 "--memory, or add servers",
                 FormatExactly(bytes), FormatExactly(now.free()), FormatBytes(budget_));
  }
  return Error(absl::StatusCode::kResourceExhausted,
               "needs {} on disk, but only {} is free on the disk of {}; make room there or add "
               "servers",
               FormatExactly(bytes), FormatExactly(now.free()), Quoted(name_));
}

absl::StatusOr<Disk::Extent> Disk::Reserve(int64_t bytes,
                                           absl::FunctionRef<void(int64_t)> reclaim) {
  if (bytes == 0) return Extent();
  int64_t missing = 0;
  {
    const MutexLock allocating(allocating_);
    FARSTEP_RETURN_IF_ERROR(CheckRoom(bytes));
    missing = bytes - Unused();
    ++reclaiming_;
  }
  // Without the lock, since it waits for those who may be about to borrow.
  if (missing > 0) reclaim(missing);
  Sweep();
  const MutexLock allocating(allocating_);
  --reclaiming_;
  FARSTEP_RETURN_IF_ERROR(CheckRoom(bytes));
  return Allocate(bytes, /*borrowed=*/false);
}

Disk::Extent Disk::Borrow(int64_t bytes) {
  const MutexLock allocating(allocating_);
  if (reclaiming_ > 0) return {};
  if (bytes <= Unused()) {
    if (auto extent = Allocate(bytes, /*borrowed=*/true); extent.ok()) return *std::move(extent);
  }
  if (!std::exchange(warned_, true)) {
    LogWarning(
        "{} has no room for a copy of streamed weights, so pulls read their whole state; raise "
        "--spill, or make room on that disk",
        Quoted(name_));
  }
  return {};
}

absl::StatusOr<Disk::Extent> Disk::Allocate(int64_t bytes, bool borrowed) {
  const auto [begin, end] = *std::ranges::find_if(
      holes_, [&](const auto& hole) { return hole.second - hole.first >= bytes; });
  while (fallocate(file_.get(), 0, begin, bytes) != 0) {
    if (errno == EINTR) continue;
    const std::string reason = Reason();
    Punch(file_, begin, bytes);
    return Error(absl::StatusCode::kResourceExhausted,
                 "cannot reserve {} in {}: {}; make room on that disk or add servers",
                 FormatExactly(bytes), Quoted(name_), reason);
  }
  holes_.erase(begin);
  if (begin + bytes < end) holes_[begin + bytes] = end;
  const MutexLock lock(mutex_);
  used_ += bytes;
  if (borrowed) borrowed_ += bytes;
  return Extent(this, begin, bytes, borrowed);
}

void Disk::Sweep() {
  const MutexLock allocating(allocating_);
  Ranges dead;
  {
    const MutexLock lock(mutex_);
    dead.swap(dead_);
  }
  for (const auto& [begin, end] : dead) {
    Punch(file_, begin, end - begin);
    Join(holes_, begin, end);
  }
}

void Disk::Submit(bool write, int64_t offset, std::span<std::byte> bytes, Done done) {
  const auto report = [=, this, done = std::move(done)](const absl::Status& status) {
    if (status.ok()) {
      (write ? written_ : read_) += std::ssize(bytes);
      return done(status);
    }
    ++errors_;
    done(At(fmt::format("cannot {} bytes {} to {} of {}", write ? "write" : "read", offset,
                        offset + std::ssize(bytes), Quoted(name_)),
            status));
  };
  ring_->Submit({file_.get(), write, offset, bytes, report});
}

absl::Status Disk::Transfer(bool write, int64_t offset, std::span<std::byte> bytes) {
  const auto result = std::make_shared<std::promise<absl::Status>>();
  std::future<absl::Status> future = result->get_future();
  Submit(write, offset, bytes, [result](const absl::Status& status) { result->set_value(status); });
  return future.get();
}

void Disk::Read(int64_t offset, std::span<std::byte> bytes, Done done) {
  Submit(/*write=*/false, offset, bytes, std::move(done));
}

void Disk::Write(int64_t offset, std::span<std::byte> bytes, Done done) {
  Submit(/*write=*/true, offset, bytes, std::move(done));
}

absl::Status Disk::Read(int64_t offset, std::span<std::byte> bytes) {
  return Transfer(/*write=*/false, offset, bytes);
}

absl::Status Disk::Write(int64_t offset, std::span<std::byte> bytes) {
  return Transfer(/*write=*/true, offset, bytes);
}

absl::Status Disk::Corrupt(int64_t offset, int64_t bytes) {
  ++errors_;
  return Error(absl::StatusCode::kDataLoss, "{} is damaged: bytes {} to {} fail their checksum",
               Quoted(name_), offset, offset + bytes);
}

v1::Spill Disk::Describe() const {
  const int64_t available = Available();
  v1::Spill spill;
  spill.set_budget(budget_);
  spill.set_read(read_);
  spill.set_written(written_);
  spill.set_errors(errors_);
  const MutexLock lock(mutex_);
  spill.set_used(used_);
  spill.set_free(std::min(budget_ - used_, available) + borrowed_);
  return spill;
}

}  // namespace farstep::server
