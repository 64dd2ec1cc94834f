#include "server/job/await.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/protocol/error_detail.h"

namespace farstep::server {

absl::Status WaitTimeout(const std::string& awaited) {
  return WithReason(absl::DeadlineExceededError("timed out waiting for " + awaited),
                    v1::REASON_WAIT_TIMEOUT);
}

absl::Status AwaitReady(Mutex& mutex, CondVar& condition, const absl::Status& ended,
                        const Call& call, const Ready& ready, const Awaited& awaited) {
  for (Clock::time_point poll = Clock::now() + kPollInterval;;) {
    FARSTEP_RETURN_IF_ERROR(ended);
    FARSTEP_ASSIGN_OR_RETURN(const bool done, ready());
    if (done) return absl::OkStatus();
    const Clock::time_point now = Clock::now();
    if (now >= call.deadline) return WaitTimeout(awaited());
    if (now >= poll) {
      if (call.cancelled()) return absl::CancelledError("the call was cancelled");
      poll = now + kPollInterval;
    }
    condition.WaitUntil(mutex, std::min(poll, call.deadline));
  }
}

}  // namespace farstep::server
