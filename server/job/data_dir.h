#ifndef FARSTEP_SERVER_JOB_DATA_DIR_H_
#define FARSTEP_SERVER_JOB_DATA_DIR_H_

#include <memory>
#include <string>
#include <utility>

#include "checkpoint/files.h"
#include "common/base/status.h"

namespace farstep::server {

// The only way in which a path from a client reaches the file system. Thread-safe.
class DataDir {
 public:
  // Null refuses every path.
  explicit DataDir(std::shared_ptr<const checkpoint::Folder> root) : root_(std::move(root)) {}

  absl::StatusOr<checkpoint::Folder> Open(const std::string& path) const {
    constexpr size_t kMaxPathBytes = 4096;
    if (!root_) return OutOfOrder("the server has no --data-dir");
    if (path.size() > kMaxPathBytes) return Invalid("a path may have {} bytes", kMaxPathBytes);
    return root_->Confine(path);
  }

 private:
  const std::shared_ptr<const checkpoint::Folder> root_;
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_DATA_DIR_H_
