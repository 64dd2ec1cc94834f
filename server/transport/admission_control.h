// Most calls count as a whole frame until their request has arrived, and a pull until its reply is
// made. So the bytes in flight can pass their limit, and only gRPC's receive buffers bound them. A
// reply that is stuck in a socket keeps its share even past its deadline. Calls over shared memory
// take no share, since their buffers are the trainer's memory.

#ifndef FARSTEP_SERVER_TRANSPORT_ADMISSION_CONTROL_H_
#define FARSTEP_SERVER_TRANSPORT_ADMISSION_CONTROL_H_

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/mutex.h"
#include "common/protocol/endpoint.h"
#include "common/protocol/limits.h"

namespace farstep::server {

struct TrafficLimits {
  int calls_per_connection = kMaxCallsPerConnection;
  int calls = kMaxCalls;
  int waiting_calls = kMaxWaitingCalls;
  int64_t bytes = kMaxBytesInFlight;
  // The transport keeps this one.
  int64_t receive_buffer_bytes = kMaxReceiveBufferBytes;
};

// Decides which calls a server takes on. A caller gets only a part of what the others have left:
// two thirds of the calls, and a quarter of the bytes or one frame. So whoever stalls or floods
// leaves room for the next, and nobody has to be timed or thrown out. Thread-safe, and never
// waits.
class AdmissionControl {
 public:
  class Permit;
  struct Totals {
    int64_t bytes = 0;  // In flight.
    int64_t refusals = 0;
  };

  explicit AdmissionControl(const TrafficLimits& limits) : limits_(limits) {}

  // True if the call is admitted, and charged the `expected` bytes, since its size is not yet
  // known. If bytes are short and there is an `invite`, it waits and the result is false: some
  // thread runs `invite` on admitting it, perhaps before this returns. Otherwise the error names
  // the limit.
  absl::StatusOr<bool> Enter(Permit& permit, const std::string& connection,
                             const std::string& caller, std::function<void()> invite = nullptr,
                             int64_t expected = kMaxPayloadBytes);
  // Replaces an admitted call's charge. The bytes exist already, so this may pass the limit.
  void Charge(Permit& permit, int64_t bytes);
  // The call will not wait, now or later. True if it was waiting, and so will not be invited.
  bool Withdraw(Permit& permit);
  // Gives back all that a call holds, if anything. It must not be waiting.
  void Leave(Permit& permit);

  Totals totals() const;

 private:
  struct Load {
    int64_t calls = 0;
    int64_t waiting = 0;
    int64_t bytes = 0;
  };
  struct Caller {
    Load load;
    int permits = 0;
    std::list<Permit*> queue;
  };
  using Callers = std::map<std::string, Caller>;
  using Connections = std::map<std::string, int>;
  using Invitations = std::vector<std::function<void()>>;

  bool HasCall(const Load& own) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool HasRoom(const Load& own) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool HasFrame(const Load& own) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Set(Permit& permit, const Load& load) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Invitations AdmitWaiting() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Refuse(const Permit& permit, const std::string& why)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const TrafficLimits limits_;
  mutable Mutex mutex_;
  int64_t refusals_ ABSL_GUARDED_BY(mutex_) = 0;
  Load total_ ABSL_GUARDED_BY(mutex_);
  Callers callers_ ABSL_GUARDED_BY(mutex_);
  Connections connections_ ABSL_GUARDED_BY(mutex_);
  // The callers with a queue, in the order of their turns.
  std::list<Caller*> turns_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point next_log_ ABSL_GUARDED_BY(mutex_);
};

// One call's admission. It stays where it is from Enter to Leave, which is due even
// after a refusal.
class AdmissionControl::Permit {
 private:
  friend class AdmissionControl;

  bool entered_ = false;
  bool withdrawn_ = false;
  Load load_;
  Callers::iterator caller_;
  Connections::iterator connection_;
  std::list<Permit*>::iterator seat_;
  std::function<void()> invite_;
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_TRANSPORT_ADMISSION_CONTROL_H_
