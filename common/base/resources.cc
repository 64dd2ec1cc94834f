#include "common/base/resources.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <future>
#include <system_error>
#include <thread>
#include <vector>

#include "common/base/status.h"

namespace farstep {

absl::Status StartThreads(const std::function<void()>& start) {
  try {
    start();
    return absl::OkStatus();
  } catch (const std::system_error& error) {
    return Error(absl::StatusCode::kUnavailable,
                 "this process cannot start another thread ({}); raise `ulimit -u`, or its "
                 "container's or cgroup's limit on pids",
                 error.what());
  }
}

absl::Status CheckSpareThreads(int count) {
  std::promise<void> release;
  const std::shared_future<void> released = release.get_future();
  std::vector<pid_t> ids(count);
  std::vector<std::thread> threads;
  absl::Status status = StartThreads([&] {
    for (pid_t& id : ids) {
      threads.emplace_back([&id, released] {
        // glibc 2.28 has neither gettid() nor tgkill().
        id = static_cast<pid_t>(syscall(SYS_gettid));
        released.wait();
      });
    }
  });
  release.set_value();
  for (std::thread& thread : threads) thread.join();
  // A thread counts against the limits for a moment after it has been joined.
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  for (const pid_t id : ids) {
    while (id != 0 && syscall(SYS_tgkill, getpid(), id, 0) == 0 &&
           std::chrono::steady_clock::now() < end) {
      std::this_thread::yield();
    }
  }
  return status;
}

absl::Status CheckSpareDescriptors(int count) {
  // Opening them would take them from other threads. The highest numbers are the last to be used.
  const int limit = getdtablesize();
  int spare = 0;
  for (int number = limit - 1; number >= 0 && spare < count; --number) {
    if (fcntl(number, F_GETFD) < 0) ++spare;
  }
  if (spare == count) return absl::OkStatus();
  return Error(absl::StatusCode::kUnavailable,
               "this process has too many open files: it needs {} more, and has {} of its {} left; "
               "raise `ulimit -n`",
               count, spare, limit);
}

}  // namespace farstep
