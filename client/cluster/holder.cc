#include "client/cluster/holder.h"

#include <utility>

#include "common/base/resources.h"
#include "common/base/status.h"

namespace farstep::client {

Holder::Hold::Hold(std::shared_ptr<ServerClient> client, v1::HoldRequest request,
                   const Holder& holder)
    : client(std::move(client)),
      request(std::move(request)),
      call{.request = this->request, .reply = reply, .cancelled = [this, &holder] {
             return holder.cancelled_ || this->client->given_up();
           }} {}

Holder::~Holder() {
  {
    const MutexLock lock(mutex_);
    cancelled_ = true;
    changed_.NotifyAll();
  }
  if (thread_.joinable()) thread_.join();
  const MutexLock lock(mutex_);
  while (open_ > 0) changed_.Wait(mutex_);
}

absl::Status Holder::Add(std::shared_ptr<ServerClient> client, const v1::HoldRequest& request) {
  Hold* hold = nullptr;
  {
    const MutexLock lock(mutex_);
    if (!thread_.joinable()) {
      FARSTEP_RETURN_IF_ERROR(
          StartThreads([this] { thread_ = std::thread(&Holder::ReopenUntilCancelled, this); }));
    }
    hold = &holds_.emplace_back(std::move(client), request, *this);
  }
  Begin(*hold);
  return absl::OkStatus();
}

void Holder::Begin(Hold& hold) {
  if (hold.call.cancelled()) return;
  {
    const MutexLock lock(mutex_);
    ++open_;
  }
  hold.client->endpoint().Begin(hold.call, [this, &hold](const absl::Status& status) {
    const MutexLock lock(mutex_);
    // A server that shuts down cancels its calls.
    if (absl::IsUnavailable(status) || absl::IsCancelled(status)) broken_.push_back(&hold);
    --open_;
    changed_.NotifyAll();
  });
}

void Holder::ReopenUntilCancelled() {
  for (;;) {
    std::vector<Hold*> broken;
    {
      const MutexLock lock(mutex_);
      while (broken_.empty() && !cancelled_) changed_.Wait(mutex_);
      const Clock::time_point retry = Clock::now() + kPollInterval;
      while (!cancelled_ && changed_.WaitUntil(mutex_, retry)) continue;
      if (cancelled_) return;
      broken.swap(broken_);
    }
    for (Hold* hold : broken) Begin(*hold);
  }
}

}  // namespace farstep::client
