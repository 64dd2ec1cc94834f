// How a command stands in for a job's trainers.

#ifndef FARSTEP_CLI_TAKEOVER_H_
#define FARSTEP_CLI_TAKEOVER_H_

#include "cli/job_shares.h"
#include "farstep/job.h"

namespace farstep::cli {

// Whether the job has no trainers. It looks again after a moment, since trainers hold no server
// while they take a job over, or while they reconnect.
bool IsIdle(const ClientFlags& flags, const SurveyedJob& job);

// With these, Job::Open takes the job over, and fences any trainers. SIGINT and SIGTERM interrupt
// it while an InterruptCatcher lives.
JobOptions TakeoverOptions(const ClientFlags& flags, const SurveyedJob& job);

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_TAKEOVER_H_
