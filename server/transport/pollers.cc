#include "server/transport/pollers.h"

#include <system_error>
#include <utility>

namespace farstep::server {
namespace {

// Idle threads beyond this number end. With few, each frame would start a new one.
constexpr int kMaxIdle = 64;

}  // namespace

void Pollers::Start(std::function<bool()> poll) {
  poll_ = std::move(poll);
  const MutexLock lock(mutex_);
  Spawn();
}

void Pollers::Spawn() {
  Threads added(1);
  added.front() = std::thread(&Pollers::Run, this, added.begin());
  threads_.splice(threads_.end(), added);
  ++unblocked_;
}

void Pollers::Block(const std::function<void()>& work) {
  try {
    const MutexLock lock(mutex_);
    if (unblocked_ == 1) Spawn();
    --unblocked_;
  } catch (const std::system_error&) {
    return;
  }
  work();
  const MutexLock lock(mutex_);
  ++unblocked_;
}

void Pollers::Run(Threads::iterator self) {
  std::thread previous;
  for (;;) {
    const bool more = poll_();
    const MutexLock lock(mutex_);
    if (more && unblocked_ <= kMaxIdle) continue;
    --unblocked_;
    previous = std::exchange(last_ended_, std::move(*self));
    threads_.erase(self);
    ended_.NotifyAll();
    break;
  }
  if (previous.joinable()) previous.join();
}

void Pollers::Join() {
  const MutexLock lock(mutex_);
  while (!threads_.empty()) ended_.Wait(mutex_);
  if (last_ended_.joinable()) last_ended_.join();
}

}  // namespace farstep::server
