#ifndef FARSTEP_SERVER_JOB_JOB_CORE_H_
#define FARSTEP_SERVER_JOB_JOB_CORE_H_

#include <utility>

#include "common/base/mutex.h"
#include "common/protocol/replicas.h"
#include "server/job/await.h"
#include "server/job/job_stats.h"
#include "server/job/step_machine.h"
#include "server/job/uncommitted_writes.h"
#include "server/store/store.h"

namespace farstep::server {

// The state that a Job shares with its UpdateScheduler and its SnapshotManager. All three set and
// test the chunks' marks, so they use one mutex.
struct JobCore {
  JobCore(v1::Epoch epoch, int ranks, int server)
      : server(server), machine(std::move(epoch), ranks) {}

  // Whether pulls of the chunk come to this server, and not to its other one.
  bool Serves(const StoredTensor& tensor, const StoredChunk& chunk) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    const int primary = PairOf(tensor.spec, chunk.index).primary;
    return primary == server || primary >= std::ssize(live) || !live[primary];
  }

  // Waits on `changed`, unless the job has ended.
  absl::Status Await(const Call& call, const Ready& ready, const Awaited& awaited)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return AwaitReady(mutex, changed, ended, call, ready, awaited);
  }

  // Begins a method that needs the mutex and is called by another of the three. The compiler's
  // analysis cannot see that their references name one core.
  void AssumeLocked() const ABSL_ASSERT_EXCLUSIVE_LOCK(mutex) {}

  const int server;  // This one's index.
  mutable Mutex mutex;
  CondVar changed;  // A chunk's marks, the machine or `ended`.
  StepMachine machine ABSL_GUARDED_BY(mutex);
  Tensors tensors ABSL_GUARDED_BY(mutex);
  ServerSet live ABSL_GUARDED_BY(mutex);  // As the view has it. Empty without replicas.
  UncommittedWrites uncommitted ABSL_GUARDED_BY(mutex);
  int writes_under_way ABSL_GUARDED_BY(mutex) = 0;  // Frames of any field but the gradient.
  JobStats stats ABSL_GUARDED_BY(mutex);
  absl::Status ended ABSL_GUARDED_BY(mutex);  // What calls are told once the job is over.
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_JOB_CORE_H_
