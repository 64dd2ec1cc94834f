// All of a checkpoint's file operations. Data bypasses the page cache where the file system allows,
// so a save neither evicts a trainer's data nor counts against a server's memory.

#ifndef FARSTEP_CHECKPOINT_FILES_H_
#define FARSTEP_CHECKPOINT_FILES_H_

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/descriptor.h"

namespace farstep::checkpoint {

using Bytes = std::span<const std::byte>;

inline Bytes AsBytes(std::string_view text) { return std::as_bytes(std::span(text)); }
inline std::string_view AsText(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// An open file or folder, and its path for errors.
class Handle {
 public:
  Handle(int descriptor, std::string path) : descriptor_(descriptor), path_(std::move(path)) {}
  Handle(Handle&& other) noexcept = default;
  Handle& operator=(Handle&& other) noexcept = default;
  ~Handle();

  int get() const { return descriptor_.get(); }
  const std::string& path() const { return path_; }

 private:
  Descriptor descriptor_;
  std::string path_;
};

// Memory that is aligned for the disk.
class Buffer {
 public:
  // Keeps the contents only if it has the room already.
  std::byte* Reserve(int64_t bytes);

 private:
  std::unique_ptr<std::byte, void (*)(void*)> memory_{nullptr, std::free};
  int64_t size_ = 0;
};

class Writer {
 public:
  explicit Writer(Handle file) : file_(std::move(file)) {}

  // The place for the file's next `bytes`, to be filled before the next call.
  absl::StatusOr<std::span<std::byte>> Extend(int64_t bytes);
  absl::Status Append(Bytes bytes);
  // Writes the rest and syncs it. The folder has yet to be synced.
  absl::Status Finish();

 private:
  absl::Status Write(int64_t bytes);

  Handle file_;
  Buffer buffer_;
  std::byte* start_ = nullptr;
  int64_t held_ = 0;
  int64_t written_ = 0;
};

// Thread-safe, given a buffer for each thread.
class Reader {
 public:
  Reader(Handle file, int64_t size) : file_(std::move(file)), size_(size) {}

  const std::string& path() const { return file_.path(); }
  int64_t size() const { return size_; }
  // The bytes lie in `buffer`. A range outside the file is an error.
  absl::StatusOr<Bytes> Read(int64_t offset, int64_t bytes, Buffer& buffer) const;

 private:
  Handle file_;
  int64_t size_;
};

// Every `name` is that of an entry of the folder itself; any other is refused. Thread-safe.
class Folder {
 public:
  static absl::StatusOr<Folder> Open(const std::string& path);
  // Also makes it, and its parents, durably.
  static absl::StatusOr<Folder> Make(const std::string& path);
  // For a path from a client, which must be this folder's or start with it. Below this folder no
  // symbolic link is followed, now or by the result.
  absl::StatusOr<Folder> Confine(const std::string& path) const;

  // Absolute, and without symbolic links.
  const std::string& path() const { return handle_.path(); }
  bool Writable() const;
  bool Has(const std::string& name) const;
  absl::StatusOr<std::vector<std::string>> List() const;

  // The file must not exist.
  absl::StatusOr<Writer> Create(const std::string& name) const;
  absl::StatusOr<Reader> Read(const std::string& name) const;
  absl::StatusOr<std::string> ReadAll(const std::string& name, int64_t limit) const;
  absl::Status Write(const std::string& name, Bytes contents) const;

  // Renames a finished file. After a crash, if it has its new name, every file that was finished
  // before is there too.
  absl::Status Publish(const std::string& from, const std::string& to) const;
  // Gives a finished file a second name. Of two that try one name, one gets ALREADY_EXISTS.
  absl::Status Link(const std::string& from, const std::string& to) const;
  absl::Status Sync() const;
  // A file or an empty folder. What cannot be removed only wastes space, so nothing is reported.
  void Remove(const std::string& name) const;

  // Keeps other writers out for as long as this object lives, where the file system has locks.
  absl::Status Lock() const;

 private:
  Folder(Handle handle, int link_flags) : handle_(std::move(handle)), link_flags_(link_flags) {}
  absl::StatusOr<Handle> OpenEntry(const std::string& name, int flags) const;

  Handle handle_;
  int link_flags_;
};

}  // namespace farstep::checkpoint

#endif  // FARSTEP_CHECKPOINT_FILES_H_
