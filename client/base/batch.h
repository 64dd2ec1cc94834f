#ifndef FARSTEP_CLIENT_BASE_BATCH_H_
#define FARSTEP_CLIENT_BASE_BATCH_H_

#include <atomic>
#include <functional>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "common/base/mutex.h"
#include "common/protocol/endpoint.h"

namespace farstep::client {

// Tasks that succeed or fail together. The first failure cancels the others, and the batch is done
// once none of them can touch its buffers again. Thread-safe.
class Batch {
 public:
  // Counts the threads in Wait, over batches that may hold each other up.
  using Waiters = std::atomic<int>;

  // `interrupted` may be empty.
  Batch(size_t tasks, std::function<bool()> interrupted,
        std::shared_ptr<Waiters> waiters = std::make_shared<Waiters>(0))
      : interrupted_(std::move(interrupted)), waiters_(std::move(waiters)), unfinished_(tasks) {}

  // Runs one of the tasks, unless the batch has failed.
  void Run(const std::function<absl::Status()>& task);
  // Keeps the first failure. Does nothing to a batch that has succeeded.
  void Fail(absl::Status status);
  bool failed() const { return failed_; }

  bool Done() const;
  // An interrupt fails the batch.
  absl::Status Wait();
  // Waits without counting as a waiter.
  void Observe() const;
  // As Done, for an owner who polls instead of waiting.
  bool Poll();
  // Whether there is a waiter now, or a poll was made within the last `period`.
  bool Awaited(Clock::duration period) const;
  // Fails the batch and waits for the tasks that have begun.
  void Cancel();

  // Set once a transfer's owner has waited for it.
  std::atomic<bool> heard = false;

 private:
  bool DoneLocked() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return running_ == 0 && (unfinished_ == 0 || failed_);
  }

  const std::function<bool()> interrupted_;
  const std::shared_ptr<Waiters> waiters_;
  std::atomic<Clock::time_point> polled_ = Clock::time_point::min();
  std::atomic<bool> failed_ = false;
  mutable Mutex mutex_;
  mutable CondVar done_;
  size_t unfinished_ ABSL_GUARDED_BY(mutex_);
  int running_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_BASE_BATCH_H_
