#include "checkpoint/locks.h"

#include <fcntl.h>
#include <sys/file.h>

#include <atomic>
#include <cerrno>
#include <system_error>

#include "common/base/log.h"
#include "common/base/status.h"

namespace farstep::checkpoint {
namespace {

Handle Open(const Folder& folder, const std::string& name, int access) {
  const std::string path = folder.path() + "/" + name;
  return {open(path.c_str(), access | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC), path};
}

}  // namespace

absl::StatusOr<Handle> LockNewFile(const Folder& folder, const std::string& name) {
  // NFS gives an exclusive lock only to a writer. The wait is at most for another's IsLocked.
  Handle file = Open(folder, name, O_WRONLY);
  if (file.get() >= 0 && TEMP_FAILURE_RETRY(flock(file.get(), LOCK_EX)) == 0) return file;
  const int error = errno;
  const std::string reason = std::generic_category().message(error);
  if (error != ENOLCK && error != ENOSYS && error != EOPNOTSUPP) {
    return BadFile("cannot lock {}: {}", Quoted(file.path()), reason);
  }
  static std::atomic<bool> warned = false;
  if (!warned.exchange(true)) {
    LogWarning("the file system of {} has no locks ({}), so nothing keeps a second job out of it",
               Quoted(folder.path()), reason);
  }
  return file;
}

bool IsLocked(const Folder& folder, const std::string& name) {
  const Handle file = Open(folder, name, O_RDONLY);
  return file.get() >= 0 && flock(file.get(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

}  // namespace farstep::checkpoint
