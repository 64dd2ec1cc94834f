#ifndef FARSTEP_COMMON_BASE_TASK_QUEUE_H_
#define FARSTEP_COMMON_BASE_TASK_QUEUE_H_

#include <algorithm>
#include <deque>
#include <functional>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "common/base/mutex.h"
#include "common/base/resources.h"

namespace farstep {

// A queue whose tasks start in order, on a few threads that are made when first needed. The
// destructor finishes what is queued. Thread-safe.
class TaskQueue {
 public:
  explicit TaskQueue(int count) : count_(count) {}

  ~TaskQueue() {
    {
      const MutexLock lock(mutex_);
      closing_ = true;
      changed_.NotifyAll();
    }
    for (std::thread& thread : threads_) thread.join();
  }

  int count() const {
    const MutexLock lock(mutex_);
    return count_;
  }

  // Never lowers the count.
  TaskQueue& Widen(int count) {
    const MutexLock lock(mutex_);
    count_ = std::max(count_, count);
    return *this;
  }

  // Makes do with fewer threads if no more can be started. Fails, and drops the task, with none.
  absl::Status Add(std::function<void()> task) {
    {
      const MutexLock lock(mutex_);
      if (std::ssize(queue_) >= idle_ && std::ssize(threads_) < count_) {
        absl::Status started = StartThreads([this]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
          threads_.emplace_back(&TaskQueue::Work, this);
        });
        if (threads_.empty()) return started;
      }
      queue_.push_back(std::move(task));
    }
    // Outside the lock, for which the woken thread would otherwise sleep again at once.
    changed_.NotifyOne();
    return absl::OkStatus();
  }

 private:
  void Work() {
    for (;;) {
      std::function<void()> task;
      {
        const MutexLock lock(mutex_);
        ++idle_;
        while (queue_.empty() && !closing_) changed_.Wait(mutex_);
        --idle_;
        if (queue_.empty()) return;
        task = std::move(queue_.front());
        queue_.pop_front();
      }
      task();
    }
  }

  mutable Mutex mutex_;
  int count_ ABSL_GUARDED_BY(mutex_);
  CondVar changed_;
  std::deque<std::function<void()>> queue_ ABSL_GUARDED_BY(mutex_);
  int idle_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> threads_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace farstep

#endif  // FARSTEP_COMMON_BASE_TASK_QUEUE_H_
