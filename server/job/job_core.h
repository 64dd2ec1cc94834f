#ifndef FARSTEP_SERVER_JOB_JOB_CORE_H_
#define FARSTEP_SERVER_JOB_JOB_CORE_H_

#include <utility>

#include "common/base/mutex.h"
#include "server/job/await.h"
#include "server/job/job_stats.h"
#include "server/job/step_machine.h"
#include "server/job/uncommitted_writes.h"
#include "server/store/store.h"

namespace farstep::server {

// The state that a Job shares with its UpdateScheduler and its SnapshotManager. All three set and
// test the chunks' marks, so they use one mutex.
struct JobCore {
  JobCore(v1::Epoch epoch, int ranks) : machine(std::move(epoch), ranks) {}

  // Waits on `changed`, unless the job has ended.
  absl::Status Await(const Call& call, const Ready& ready, const Awaited& awaited)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return AwaitReady(mutex, changed, ended, call, ready, awaited);
  }

  // Begins a method that needs the mutex and is called by another of the three. The compiler's
  // analysis cannot see that their references name one core.
  void AssumeLocked() const ABSL_ASSERT_EXCLUSIVE_LOCK(mutex) {}

  mutable Mutex mutex;
  CondVar changed;  // A chunk's marks, the machine or `ended`.
  StepMachine machine ABSL_GUARDED_BY(mutex);
  Tensors tensors ABSL_GUARDED_BY(mutex);
  UncommittedWrites uncommitted ABSL_GUARDED_BY(mutex);
  int writes_under_way ABSL_GUARDED_BY(mutex) = 0;  // Frames of any field but the gradient.
  JobStats stats ABSL_GUARDED_BY(mutex);
  absl::Status ended ABSL_GUARDED_BY(mutex);  // What calls are told once the job is over.
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_JOB_CORE_H_
