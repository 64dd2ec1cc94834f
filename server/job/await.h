#ifndef FARSTEP_SERVER_JOB_AWAIT_H_
#define FARSTEP_SERVER_JOB_AWAIT_H_

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "common/base/mutex.h"
#include "common/protocol/endpoint.h"

namespace farstep::server {

// Returns true when the wait is over, or fails to end it. It runs with the mutex held.
using Ready = std::function<absl::StatusOr<bool>()>;
// Ends the sentence "timed out waiting for". It runs with the mutex held.
using Awaited = std::function<std::string()>;

// Says what a call was waiting for at its deadline.
absl::Status WaitTimeout(const std::string& awaited);

// Waits on `condition` for `ready`, until the call is cancelled or reaches its deadline. Fails with
// `ended`, which the mutex guards, as soon as that is an error.
absl::Status AwaitReady(Mutex& mutex, CondVar& condition, const absl::Status& ended,
                        const Call& call, const Ready& ready, const Awaited& awaited)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_AWAIT_H_
