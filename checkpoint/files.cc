#include "checkpoint/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <new>
#include <system_error>

#include "absl/strings/str_split.h"
#include "checkpoint/damage.h"
#include "common/base/status.h"
#include "common/protocol/limits.h"
#include "common/protocol/state_layout.h"

namespace farstep::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kBlock = 4096;
constexpr int64_t kHugePage = 2 << 20;
// The most that a writer is given at once, and the least that it writes at once.
constexpr int64_t kMostAtOnce = std::max(kMaxPayloadBytes, kMaxChunkBytes);
constexpr int64_t kLeastWrite = 2 << 20;

constexpr int64_t RoundUp(int64_t bytes) { return (bytes + kBlock - 1) / kBlock * kBlock; }

absl::Status Cannot(const char* verb, const std::string& path, int error = errno) {
  return BadFile("cannot {} {}: {}", verb, Quoted(path), std::generic_category().message(error));
}

bool IsEntry(const std::string& name) {
  return !name.empty() && name != "." && name != ".." &&
         name.find_first_of(std::string_view("/\0", 2)) == std::string::npos;
}

absl::Status CheckPath(const std::string& path) {
  if (!path.empty() && path.find('\0') == std::string::npos) return absl::OkStatus();
  return Invalid("{} is not a folder's path", Quoted(path));
}

// Only advice: a file system without direct transfers refuses it, and the file still works.
void BypassCache(const Handle& file) { fcntl(file.get(), F_SETFL, O_DIRECT); }

// Repeats a direct transfer through the cache if it is refused, as it is where the file system
// wants more alignment than kBlock. Not all of those say so in statx, and none before Linux 6.1.
template <typename Transfer>
ssize_t DirectOrCached(const Handle& file, Transfer transfer) {
  const ssize_t count = transfer();
  if (count >= 0 || errno != EINVAL) return count;
  fcntl(file.get(), F_SETFL, 0);
  return transfer();
}

}  // namespace

Handle::~Handle() {
  // A forked worker would otherwise keep a lock through its copy of the descriptor.
  if (get() >= 0) flock(get(), LOCK_UN);
}

std::byte* Buffer::Reserve(int64_t bytes) {
  if (bytes > size_) {
    // In huge pages a transfer is a few segments, and not one for each page to pin and describe.
    const int64_t unit = bytes >= kHugePage / 2 ? kHugePage : kBlock;
    size_ = (bytes + unit - 1) / unit * unit;
    memory_.reset(static_cast<std::byte*>(std::aligned_alloc(unit, size_)));
    if (!memory_) throw std::bad_alloc();
    if (unit == kHugePage) madvise(memory_.get(), size_, MADV_HUGEPAGE);
  }
  return memory_.get();
}

absl::Status Writer::Write(int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = DirectOrCached(
        file_, [&] { return pwrite(file_.get(), start_ + done, bytes - done, written_ + done); });
    if (count < 0 && errno != EINTR) return Cannot("write", file_.path());
    done += std::max<ssize_t>(count, 0);
  }
  written_ += bytes;
  return absl::OkStatus();
}

absl::StatusOr<std::span<std::byte>> Writer::Extend(int64_t bytes) {
  if (bytes > kMostAtOnce) return Invalid("{} bytes are too many for one write", bytes);
  start_ = buffer_.Reserve(kLeastWrite + kMostAtOnce);
  if (held_ >= kLeastWrite) {
    const int64_t whole = held_ / kBlock * kBlock;
    FARSTEP_RETURN_IF_ERROR(Write(whole));
    held_ -= whole;
    std::memcpy(start_, start_ + whole, held_);
  }
  return std::span(start_ + std::exchange(held_, held_ + bytes), bytes);
}

absl::Status Writer::Append(Bytes bytes) {
  while (!bytes.empty()) {
    FARSTEP_ASSIGN_OR_RETURN(const auto place, Extend(std::min(std::ssize(bytes), kMostAtOnce)));
    std::memcpy(place.data(), bytes.data(), place.size());
    bytes = bytes.subspan(place.size());
  }
  return absl::OkStatus();
}

absl::Status Writer::Finish() {
  const int64_t size = written_ + held_;
  std::fill(start_ + held_, start_ + RoundUp(held_), std::byte{0});
  FARSTEP_RETURN_IF_ERROR(Write(RoundUp(held_)));
  if (ftruncate(file_.get(), size) != 0 || fsync(file_.get()) != 0) {
    return Cannot("write", file_.path());
  }
  return absl::OkStatus();
}

absl::StatusOr<Bytes> Reader::Read(int64_t offset, int64_t bytes, Buffer& buffer) const {
  const auto cut_short = [&] {
    return Damaged("{} is cut short: it has no {} bytes at offset {}", Quoted(path()), bytes,
                   offset);
  };
  if (offset < 0 || bytes < 0 || offset > size_ || bytes > size_ - offset) return cut_short();
  const int64_t lead = offset % kBlock;
  const int64_t padded = RoundUp(lead + bytes);
  std::byte* start = buffer.Reserve(padded);
  for (int64_t done = 0; done < lead + bytes;) {
    const ssize_t count = DirectOrCached(file_, [&] {
      return pread(file_.get(), start + done, padded - done, offset - lead + done);
    });
    if (count == 0) return cut_short();
    if (count < 0 && errno != EINTR) return Cannot("read", path());
    done += std::max<ssize_t>(count, 0);
  }
  return Bytes(start + lead, bytes);
}

absl::StatusOr<Folder> Folder::Open(const std::string& path) {
  FARSTEP_RETURN_IF_ERROR(CheckPath(path));
  std::error_code error;
  const std::string real = fs::canonical(path, error);
  if (error) return Cannot("open", path, error.value());
  const int descriptor = open(real.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return Cannot("open", path);
  return Folder(Handle(descriptor, real), 0);
}

absl::StatusOr<Folder> Folder::Make(const std::string& path) {
  FARSTEP_RETURN_IF_ERROR(CheckPath(path));
  std::error_code error;
  const fs::path whole = fs::absolute(path, error);
  if (error) return Cannot("make", path, error.value());
  if (!fs::exists(whole, error) && whole.has_relative_path()) {
    FARSTEP_ASSIGN_OR_RETURN(const Folder parent, Make(whole.parent_path()));
    if (mkdir(whole.c_str(), 0777) != 0 && errno != EEXIST) return Cannot("make", path);
    FARSTEP_RETURN_IF_ERROR(parent.Sync());
  }
  return Open(path);
}

absl::StatusOr<Folder> Folder::Confine(const std::string& path) const {
  const std::string root = this->path() == "/" ? "" : this->path();
  if (!(path + "/").starts_with(root + "/")) {
    return OutOfOrder("{} is not under --data-dir", Quoted(path));
  }
  // One component at a time, so that nothing can be swapped for a link between check and use.
  Folder folder(Handle(openat(handle_.get(), ".", O_RDONLY | O_CLOEXEC), root), O_NOFOLLOW);
  const std::vector<std::string> names =
      absl::StrSplit(path.substr(root.size()), '/', absl::SkipEmpty());
  for (const std::string& name : names) {
    FARSTEP_ASSIGN_OR_RETURN(folder.handle_, folder.OpenEntry(name, O_RDONLY | O_DIRECTORY));
  }
  return folder;
}

absl::StatusOr<Handle> Folder::OpenEntry(const std::string& name, int flags) const {
  if (!IsEntry(name)) return Invalid("{} is not the name of a file in a folder", Quoted(name));
  const std::string whole = path() + "/" + name;
  const int descriptor = openat(handle_.get(), name.c_str(), flags | link_flags_ | O_CLOEXEC, 0666);
  if (descriptor >= 0) return Handle(descriptor, whole);
  if ((flags & O_CREAT) != 0) return Cannot("create", whole);
  const int error = errno;
  const absl::Status status = Cannot("open", whole, error);
  return error == ENOENT ? Damaged("{}", MessageOf(status)) : status;
}

bool Folder::Writable() const { return faccessat(handle_.get(), ".", W_OK, AT_EACCESS) == 0; }

bool Folder::Has(const std::string& name) const {
  struct stat status {};
  return IsEntry(name) && fstatat(handle_.get(), name.c_str(), &status, AT_SYMLINK_NOFOLLOW) == 0;
}

absl::StatusOr<std::vector<std::string>> Folder::List() const {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(path(), error), end; entry != end; entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error) return Cannot("list", path(), error.value());
  std::ranges::sort(names);
  return names;
}

absl::StatusOr<Writer> Folder::Create(const std::string& name) const {
  FARSTEP_ASSIGN_OR_RETURN(Handle file, OpenEntry(name, O_WRONLY | O_CREAT | O_EXCL));
  BypassCache(file);
  return Writer(std::move(file));
}

absl::StatusOr<Reader> Folder::Read(const std::string& name) const {
  // Opening a pipe would otherwise wait for a writer.
  FARSTEP_ASSIGN_OR_RETURN(Handle file, OpenEntry(name, O_RDONLY | O_NONBLOCK));
  struct stat status {};
  if (fstat(file.get(), &status) != 0) return Cannot("read", file.path());
  if (!S_ISREG(status.st_mode)) return BadFile("{} is not a file", Quoted(file.path()));
  BypassCache(file);
  return Reader(std::move(file), status.st_size);
}

absl::StatusOr<std::string> Folder::ReadAll(const std::string& name, int64_t limit) const {
  FARSTEP_ASSIGN_OR_RETURN(const Reader file, Read(name));
  if (file.size() > limit) {
    return BadFile("{} has {} bytes; the limit is {}", Quoted(file.path()), file.size(), limit);
  }
  Buffer buffer;
  FARSTEP_ASSIGN_OR_RETURN(const Bytes bytes, file.Read(0, file.size(), buffer));
  return std::string(AsText(bytes));
}

absl::Status Folder::Write(const std::string& name, Bytes contents) const {
  FARSTEP_ASSIGN_OR_RETURN(Writer file, Create(name));
  FARSTEP_RETURN_IF_ERROR(file.Append(contents));
  return file.Finish();
}

absl::Status Folder::Link(const std::string& from, const std::string& to) const {
  if (linkat(handle_.get(), from.c_str(), handle_.get(), to.c_str(), 0) == 0) return Sync();
  if (errno == EEXIST) return absl::AlreadyExistsError(Quoted(path() + "/" + to) + " exists");
  return Cannot("link", path() + "/" + to);
}

absl::Status Folder::Publish(const std::string& from, const std::string& to) const {
  FARSTEP_RETURN_IF_ERROR(Sync());
  if (renameat(handle_.get(), from.c_str(), handle_.get(), to.c_str()) != 0) {
    return Cannot("publish", path() + "/" + to);
  }
  return Sync();
}

absl::Status Folder::Sync() const {
  // Some network file systems cannot sync a folder, since each of its changes is durable already.
  return fsync(handle_.get()) == 0 || errno == EINVAL ? absl::OkStatus() : Cannot("sync", path());
}

void Folder::Remove(const std::string& name) const {
  if (IsEntry(name) && unlinkat(handle_.get(), name.c_str(), 0) != 0) {
    unlinkat(handle_.get(), name.c_str(), AT_REMOVEDIR);
  }
}

absl::Status Folder::Lock() const {
  if (flock(handle_.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return absl::OkStatus();
  return BadFile("another job is saving to {}; give each its own folder", Quoted(path()));
}

}  // namespace farstep::checkpoint
