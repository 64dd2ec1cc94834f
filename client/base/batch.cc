#include "client/base/batch.h"

#include "absl/cleanup/cleanup.h"
#include "farstep/job.h"

namespace farstep {

absl::Status Transfer::Wait() const {
  batch_->heard = true;
  return batch_->Wait();
}

bool Transfer::Done() const { return batch_->Poll(); }

void Transfer::Observe() const { batch_->Observe(); }

namespace client {

void Batch::Run(const std::function<absl::Status()>& task) {
  {
    const MutexLock lock(mutex_);
    if (failed_) return;
    ++running_;
  }
  if (absl::Status status = task(); !status.ok()) Fail(std::move(status));
  const MutexLock lock(mutex_);
  --running_;
  --unfinished_;
  if (DoneLocked()) done_.NotifyAll();
}

void Batch::Fail(absl::Status status) {
  const MutexLock lock(mutex_);
  if (failed_ || unfinished_ == 0) return;
  status_ = std::move(status);
  failed_ = true;
  done_.NotifyAll();
}

bool Batch::Done() const {
  const MutexLock lock(mutex_);
  return DoneLocked();
}

bool Batch::Poll() {
  polled_ = Clock::now();
  return Done();
}

bool Batch::Awaited(Clock::duration period) const {
  return *waiters_ > 0 || polled_.load() > Clock::now() - period;
}

absl::Status Batch::Wait() {
  ++*waiters_;
  const absl::Cleanup leave = [this] { --*waiters_; };
  // Once seen, an interrupt is reported even if the batch has just succeeded: asking consumed it.
  for (bool interrupted = false;;) {
    {
      const MutexLock lock(mutex_);
      if (!DoneLocked()) done_.WaitUntil(mutex_, Clock::now() + kPollInterval);
      if (DoneLocked()) return interrupted ? absl::CancelledError("interrupted") : status_;
    }
    if (!interrupted && interrupted_ && interrupted_()) {
      interrupted = true;
      Fail(absl::CancelledError("interrupted"));
    }
  }
}

void Batch::Observe() const {
  const MutexLock lock(mutex_);
  while (!DoneLocked()) done_.Wait(mutex_);
}

void Batch::Cancel() {
  Fail(absl::CancelledError("the transfer was cancelled"));
  Observe();
}

}  // namespace client
}  // namespace farstep
