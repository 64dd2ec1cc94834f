#ifndef FARSTEP_COMMON_BASE_LANE_POOL_H_
#define FARSTEP_COMMON_BASE_LANE_POOL_H_

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <thread>
#include <utility>

#include "common/base/task_queue.h"

namespace farstep {

// The most threads for calls of one kind, however many servers there are. They mostly wait.
inline int CallThreads() {
  static const int kThreads =
      std::clamp(8 * static_cast<int>(std::thread::hardware_concurrency()), 16, 256);
  return kThreads;
}

// Queues that share one set of threads. Each one's tasks start in order, and only a few run at
// once, so a queue that stalls leaves threads for the others. The destructor finishes what is
// queued. Thread-safe.
class LanePool {
 public:
  LanePool() : threads_(CallThreads()) {}
  ~LanePool() {
    const MutexLock lock(mutex_);
    while (lanes_in_use_ > 0) idle_.Wait(mutex_);
  }

  // `lanes` is how many of the queue's tasks may run at once. Fails as TaskQueue::Add does.
  absl::Status Add(int queue, int lanes, std::function<void()> task) {
    {
      const MutexLock lock(mutex_);
      Queue& own = queues_[queue];
      own.tasks.push_back(std::move(task));
      if (own.lanes >= lanes) return absl::OkStatus();
      ++own.lanes;
      ++lanes_in_use_;
    }
    absl::Status status = threads_.Add([this, queue] { RunLane(queue); });
    if (status.ok()) return status;
    const MutexLock lock(mutex_);
    queues_[queue].tasks.pop_back();
    CloseLane(queue);
    return status;
  }

 private:
  struct Queue {
    std::deque<std::function<void()>> tasks;
    int lanes = 0;  // Each has a thread, or waits for one.
  };

  void CloseLane(int queue) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    --queues_[queue].lanes;
    if (--lanes_in_use_ == 0) idle_.NotifyAll();
  }

  void RunLane(int queue) {
    for (bool crowded = false; !crowded;) {
      std::function<void()> task;
      {
        const MutexLock lock(mutex_);
        auto& tasks = queues_[queue].tasks;
        if (tasks.empty()) return CloseLane(queue);
        task = std::move(tasks.front());
        tasks.pop_front();
        crowded = lanes_in_use_ > CallThreads();
      }
      task();
    }
    // The lanes that wait for a thread get their turn. This cannot fail, since there is one.
    threads_.Add([this, queue] { RunLane(queue); }).IgnoreError();
  }

  Mutex mutex_;
  CondVar idle_;
  std::map<int, Queue> queues_ ABSL_GUARDED_BY(mutex_);
  int lanes_in_use_ ABSL_GUARDED_BY(mutex_) = 0;
  TaskQueue threads_;  // Last, since its tasks use the rest.
};

}  // namespace farstep

#endif  // FARSTEP_COMMON_BASE_LANE_POOL_H_
