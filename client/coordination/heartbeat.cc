#include "client/coordination/heartbeat.h"

#include <algorithm>
#include <utility>

#include "client/base/proto_convert.h"
#include "common/base/log.h"
#include "common/base/resources.h"
#include "common/base/status.h"

namespace farstep::client {

Topic Topic::OfJob(const ServerGroup& servers, std::string name) {
  Topic topic{.clients = servers.clients(), .name = std::move(name)};
  for (int server = 0; server < servers.size(); ++server) {
    topic.stamps.push_back(servers.Stamp(server));
  }
  return topic;
}

absl::Status Topic::Post(const std::string& note, Clock::duration timeout, uint64_t number) const {
  v1::PostRequest request;
  request.set_topic(name);
  request.set_note(note);
  request.set_number(number);
  return CallFirstAndStandbys(clients, [&](int server) {
    *request.mutable_stamp() = stamps[server];
    v1::PostReply reply;
    return clients[server]->Invoke(
        {.request = request, .reply = reply, .deadline = Clock::now() + timeout});
  });
}

absl::StatusOr<std::string> Topic::Watch(const std::string& seen, Clock::duration timeout,
                                         const std::function<bool()>& cancelled) const {
  v1::WatchRequest request;
  request.set_topic(name);
  request.set_seen(seen);
  v1::WatchReply reply;
  FARSTEP_RETURN_IF_ERROR(
      CallFirstAvailable(clients, {}, cancelled, [&](int server, const Cancelled& ended) {
        *request.mutable_stamp() = stamps[server];
        return clients[server]->Invoke({.request = request,
                                        .reply = reply,
                                        .deadline = Clock::now() + timeout,
                                        .cancelled = ended});
      }));
  return reply.note();
}

absl::StatusOr<v1::Refusal> Topic::Follow(Clock::duration timeout,
                                          const std::function<bool()>& cancelled) const {
  for (std::string note;;) {
    FARSTEP_ASSIGN_OR_RETURN(note, Watch(note, timeout, cancelled));
    if (v1::Beat beat; beat.ParseFromString(note) && beat.has_result()) return beat.result();
  }
}

Heartbeat::Heartbeat(Topic topic, Clock::duration timeout)
    : topic_(std::move(topic)), timeout_(timeout) {
  const absl::Status started =
      StartThreads([this] { thread_ = std::thread(&Heartbeat::Beat, this); });
  if (!started.ok()) LogWarning("those who wait for rank 0 may time out: {}", MessageOf(started));
}

void Heartbeat::Beat() {
  const auto interval = std::min<Clock::duration>(timeout_ / 4, std::chrono::seconds(1));
  for (v1::Beat beat;;) {
    beat.set_count(beat.count() + 1);
    topic_.Post(beat.SerializeAsString(), std::min<Clock::duration>(timeout_, kBriefly))
        .IgnoreError();
    const auto next = Clock::now() + interval;
    const MutexLock lock(mutex_);
    while (!stopped_ && stopped_changed_.WaitUntil(mutex_, next)) continue;
    if (stopped_) return;
  }
}

void Heartbeat::Stop() {
  {
    const MutexLock lock(mutex_);
    stopped_ = true;
    stopped_changed_.NotifyAll();
  }
  if (thread_.joinable()) thread_.join();
}

void Heartbeat::Finish(const absl::Status& result) {
  Stop();
  v1::Beat beat;
  *beat.mutable_result() = ToWire(result);
  // After a failure a server without a standby may be the cause, and would only delay the error.
  const bool patient =
      result.ok() || topic_.clients[0]->standing() != ServerClient::Standing::kAlone;
  const auto timeout = patient ? timeout_ : std::min<Clock::duration>(timeout_, kBriefly);
  topic_.Post(beat.SerializeAsString(), timeout, /*number=*/1).IgnoreError();
}

}  // namespace farstep::client
