#ifndef FARSTEP_COMMON_NET_UCX_DRIVERS_H_
#define FARSTEP_COMMON_NET_UCX_DRIVERS_H_

#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "common/base/mutex.h"

namespace farstep::ucx {

// A UCX worker makes progress only while a thread drives it.
class Driven {
 public:
  enum class State { kBusy, kIdle, kStopped };

  // Does what can be done without waiting. After kIdle, its descriptor tells of more to do.
  virtual State Drive() = 0;
  // The last call, after kStopped.
  virtual void Finish() = 0;

 protected:
  ~Driven() = default;
};

// The threads that drive a context's workers. Each worker has its own until there is one for every
// core. A thread ends with its last worker, and all have by the destructor. Thread-safe.
class Drivers {
 public:
  Drivers();
  ~Drivers();

  absl::Status Add(Driven& worker, int descriptor);

 private:
  class Driver;

  Mutex mutex_;
  std::vector<std::unique_ptr<Driver>> drivers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace farstep::ucx

#endif  // FARSTEP_COMMON_NET_UCX_DRIVERS_H_
