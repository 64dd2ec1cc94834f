#include "common/net/ucx/drivers.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <map>
#include <set>
#include <span>
#include <system_error>
#include <thread>

#include "common/base/descriptor.h"
#include "common/base/resources.h"
#include "common/base/status.h"
#include "common/protocol/endpoint.h"

namespace farstep::ucx {

class Drivers::Driver {
 public:
  ~Driver() {
    if (thread_.joinable()) thread_.join();
  }

  size_t load() const {
    const MutexLock lock(mutex_);
    return workers_.size();
  }

  absl::Status Add(Driven& worker, int descriptor) {
    const MutexLock lock(mutex_);
    epoll_event event{.events = EPOLLIN, .data = {.ptr = &worker}};
    if (epoll_ctl(events_.get(), EPOLL_CTL_ADD, descriptor, &event) != 0) {
      return Error(absl::StatusCode::kResourceExhausted, "cannot wait for UCX's events: {}",
                   std::generic_category().message(errno));
    }
    if (workers_.empty()) {
      if (thread_.joinable()) thread_.join();
      absl::Status started = StartThreads([this] { thread_ = std::thread(&Driver::Run, this); });
      if (!started.ok()) {
        epoll_ctl(events_.get(), EPOLL_CTL_DEL, descriptor, nullptr);
        return started;
      }
    }
    workers_[&worker] = descriptor;
    added_ = true;
    return absl::OkStatus();
  }

 private:
  void Run() {
    pthread_setname_np(pthread_self(), "farstep-ucx");
    std::set<Driven*> due;
    for (Clock::time_point look = Clock::now();;) {
      {
        // All of them now and then, for their timers.
        const MutexLock lock(mutex_);
        if (std::exchange(added_, false) || Clock::now() >= look) {
          for (const auto& [worker, descriptor] : workers_) due.insert(worker);
          look = Clock::now() + kPollInterval;
        }
      }
      std::array<epoll_event, 64> events;
      const int count = epoll_wait(events_.get(), events.data(), events.size(),
                                   due.empty() ? kPollInterval.count() : 0);
      for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
        due.insert(static_cast<Driven*>(event.data.ptr));
      }
      for (auto entry = due.begin(); entry != due.end();) {
        Driven& worker = **entry;
        const Driven::State state = worker.Drive();
        entry = state == Driven::State::kBusy ? std::next(entry) : due.erase(entry);
        if (state == Driven::State::kStopped && Remove(worker)) return;
      }
    }
  }

  // True if it was the last.
  bool Remove(Driven& worker) {
    bool last = false;
    {
      const MutexLock lock(mutex_);
      epoll_ctl(events_.get(), EPOLL_CTL_DEL, workers_.extract(&worker).mapped(), nullptr);
      last = workers_.empty();
    }
    worker.Finish();
    return last;
  }

  const Descriptor events_{epoll_create1(EPOLL_CLOEXEC)};
  mutable Mutex mutex_;
  std::map<Driven*, int> workers_ ABSL_GUARDED_BY(mutex_);  // With their descriptors.
  bool added_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

Drivers::Drivers() = default;
Drivers::~Drivers() = default;

absl::Status Drivers::Add(Driven& worker, int descriptor) {
  const MutexLock lock(mutex_);
  std::erase_if(drivers_, [](const auto& driver) { return driver->load() == 0; });
  if (drivers_.size() < std::max(std::thread::hardware_concurrency(), 1U)) {
    drivers_.push_back(std::make_unique<Driver>());
  }
  return (*std::ranges::min_element(drivers_, {}, &Driver::load))->Add(worker, descriptor);
}

}  // namespace farstep::ucx
