#ifndef FARSTEP_SERVER_JOB_MEMBERSHIP_H_
#define FARSTEP_SERVER_JOB_MEMBERSHIP_H_

#include <cstdint>
#include <list>
#include <string>

#include "absl/functional/function_ref.h"
#include "common/base/mutex.h"
#include "common/protocol/endpoint.h"
#include "farstep/v1/optimizer.pb.h"
#include "server/job/barrier.h"
#include "server/job/topic_store.h"

namespace farstep::server {

// A job's ranks on one server: who holds the job, who has left, and what they tell each other.
// A rank that waits here takes no thread, and does not contend with pushes and pulls. It calls
// nothing else of the job, which may therefore call it with the job's mutex held. Thread-safe.
class Membership {
 public:
  Membership(v1::Epoch epoch, int ranks);

  // As Endpoint::Begin, for a Hold, a Meet or a Watch. optimizer.proto has their contracts. `done`
  // may be called with the job's mutex held.
  void Begin(const Call& call, Endpoint::Done done);
  // Ends the calls that are cancelled or overdue, and returns the next deadline.
  Clock::time_point Sweep();

  // These two calls come through the job, which also takes note of them.
  absl::Status Leave(const v1::LeaveRequest& request);
  absl::Status Post(const v1::PostRequest& request);

  std::string Read(const std::string& topic) const;
  // As Barrier::States.
  std::vector<std::string> States() const;
  int holders() const;
  bool EveryoneLeft() const;
  // Whether nobody has held the job for `grace`.
  bool UnheldFor(Clock::duration grace) const;

  // Replaces the ranks with those of a newer epoch, and fences the calls of the others.
  void Fence(const v1::Epoch& epoch, int ranks);
  // For the replies to Meet.
  void NoteView(const v1::View& view);
  // Fails later calls with `reason`. Those that wait notice at the next sweep.
  void Close(absl::Status reason);
  // Fails later calls with `reason`, and those that wait at once.
  void End(absl::Status reason);

 private:
  struct Waiter {
    const Call* call;
    Endpoint::Done done;
    absl::Status status;
  };

  // True once the call's wait is over.
  absl::StatusOr<bool> Answer(const Call& call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status TimedOut(const Call& call) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Ends the calls for which `over` sets a status.
  void Finish(absl::FunctionRef<bool(Waiter&)> over) ABSL_LOCKS_EXCLUDED(mutex_);
  bool Answered(Waiter& waiter) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AnswerAll() ABSL_LOCKS_EXCLUDED(mutex_);

  absl::Status CheckCaller(const v1::Stamp& stamp, uint32_t rank) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // An operator names no epoch, and is never fenced.
  absl::Status CheckEpochIfAny(const v1::Stamp& stamp) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable Mutex mutex_;
  std::list<Waiter> waiters_ ABSL_GUARDED_BY(mutex_);
  v1::View view_ ABSL_GUARDED_BY(mutex_);
  v1::Epoch epoch_ ABSL_GUARDED_BY(mutex_);
  int ranks_ ABSL_GUARDED_BY(mutex_);
  Barrier barrier_ ABSL_GUARDED_BY(mutex_);
  TopicStore topics_ ABSL_GUARDED_BY(mutex_);
  int holders_ ABSL_GUARDED_BY(mutex_) = 0;
  Clock::time_point last_held_ ABSL_GUARDED_BY(mutex_);
  absl::Status ended_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_MEMBERSHIP_H_
