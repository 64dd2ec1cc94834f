#ifndef FARSTEP_SERVER_TRANSPORT_POLLERS_H_
#define FARSTEP_SERVER_TRANSPORT_POLLERS_H_

#include <functional>
#include <list>
#include <thread>

#include "common/base/mutex.h"

namespace farstep::server {

// Threads that take events from a queue. One that must block does so itself, with the request still
// in its cache, and another takes over the queue. So there is a thread for each blocked call, and a
// few more.
class Pollers {
 public:
  // `poll` handles one event, on any number of threads at once, and is false when none are left.
  void Start(std::function<bool()> poll);
  // Runs `work`, from within `poll`, unless no thread can be had to poll meanwhile.
  void Block(const std::function<void()>& work);
  // Waits until `poll` has ended all threads.
  void Join();

 private:
  using Threads = std::list<std::thread>;

  void Spawn() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Run(Threads::iterator self);

  std::function<bool()> poll_;
  Mutex mutex_;
  CondVar ended_;
  Threads threads_ ABSL_GUARDED_BY(mutex_);
  int unblocked_ ABSL_GUARDED_BY(mutex_) = 0;
  // Each thread that ends joins the one before it.
  std::thread last_ended_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_TRANSPORT_POLLERS_H_
