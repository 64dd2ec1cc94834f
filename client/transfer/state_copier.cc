#include "client/transfer/state_copier.h"

#include <algorithm>
#include <utility>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/protocol/limits.h"
#include "common/protocol/save_report.h"

namespace farstep::client {
namespace {

constexpr int kTasksAtOnce = 4;

}  // namespace

StateCopier::StateCopier(ServerGroup& server_group, std::function<bool()> cancelled)
    : clients_(server_group.clients()),
      version_(server_group.version),
      timeout_(server_group.timeout()),
      cancelled_(std::move(cancelled)) {
  for (int server = 0; server < server_group.size(); ++server) {
    stamps_.push_back(server_group.Stamp(server));
  }
}

StateCopier StateCopier::WithTimeout(Clock::duration timeout) const {
  StateCopier copy = *this;
  copy.timeout_ = std::min(timeout_, timeout);
  return copy;
}

absl::Status StateCopier::RunAll(const std::vector<Task>& tasks) const {
  Batch batch(tasks.size(), cancelled_);
  LanePool pool;
  for (const Task& task : tasks) {
    const absl::Status queued =
        pool.Add(task.queue, kTasksAtOnce, [&] { batch.Run([&] { return task.run(batch); }); });
    if (!queued.ok()) batch.Fail(queued);
  }
  return batch.Wait();
}

v1::FetchRequest StateCopier::FetchFrom(int server) const {
  v1::FetchRequest request;
  request.set_address(clients_[server]->address());
  *request.mutable_source() = stamps_[server];
  request.set_version(version_);
  return request;
}

absl::Status StateCopier::OnEach(const ServerGroup::Task& task) const {
  std::vector<Task> tasks(size());
  for (int server = 0; server < size(); ++server) {
    tasks[server] = {server, std::bind_front(task, server)};
  }
  return RunAll(tasks);
}

absl::Status StateCopier::Read(int server, const checkpoint::Run& run, uint64_t snapshot,
                               std::span<std::byte> to, const Batch& batch) const {
  v1::PullRequest pull;
  pull.set_field(v1::FIELD_STATE);
  pull.set_version(version_);
  pull.set_snapshot(snapshot);
  run.AddPieces(*pull.mutable_pieces());
  v1::PullReply pulled;
  FARSTEP_RETURN_IF_ERROR(Send(
      server, pull, pulled, batch, {},
      [&](const ByteSpans& parts) { return CopyExactly(parts, to); },
      run.bytes > kMaxPayloadBytes));
  return snapshot == 0 ? absl::OkStatus() : Thaw(server, run, snapshot, batch);
}

absl::Status StateCopier::Thaw(int server, const checkpoint::Run& run, uint64_t snapshot,
                               const Batch& batch) const {
  v1::ThawRequest thaw;
  thaw.set_snapshot(snapshot);
  run.AddPieces(*thaw.mutable_pieces());
  v1::ThawReply thawed;
  return Send(server, std::move(thaw), thawed, batch);
}

absl::Status StateCopier::Write(int server, const checkpoint::Run& run, checkpoint::Bytes from,
                                const Batch& batch) const {
  v1::PushRequest push;
  push.set_field(v1::FIELD_STATE);
  run.AddPieces(*push.mutable_pieces());
  v1::PushReply pushed;
  return Send(server, std::move(push), pushed, batch, {from}, nullptr,
              run.bytes > kMaxPayloadBytes);
}

template <typename Reply, typename Request>
void StateCopier::Tell(const Request& request) const {
  StateCopier brief = WithTimeout(kBriefly);
  brief.cancelled_ = nullptr;
  const auto tell = [&](int server, const Batch& batch) {
    Reply reply;
    brief.Send(server, request, reply, batch).IgnoreError();
    return absl::OkStatus();
  };
  if (brief.OnEach(tell).ok()) return;
  // For lack of threads. A snapshot that was left would hold up the next step.
  for (int server = 0; server < size(); ++server) tell(server, Batch(1, nullptr)).IgnoreError();
}

void StateCopier::Renew(uint64_t snapshot, double lease) const {
  v1::FreezeRequest request;
  request.set_snapshot(snapshot);
  request.set_lease(lease);
  Tell<v1::FreezeReply>(request);
}

void StateCopier::Thaw(uint64_t snapshot) const {
  v1::ThawRequest request;
  request.set_snapshot(snapshot);
  Tell<v1::ThawReply>(request);
}

void StateCopier::ReportSave(uint64_t snapshot, bool saved) const {
  v1::PostRequest request;
  request.set_topic(saved ? kSavedTopic : kNotSavedTopic);
  request.set_note(std::to_string(snapshot));
  Tell<v1::PostReply>(request);
}

absl::StatusOr<bool> StateCopier::AllSee(const checkpoint::Folder& folder, const std::string& file,
                                         bool write) const {
  v1::ProbeRequest request;
  request.set_folder(folder.path());
  request.set_file(file);
  request.set_write(write);
  FARSTEP_ASSIGN_OR_RETURN(const auto answers, AskEach<v1::ProbeReply>(request));
  absl::Status refusal;
  bool surprising = false;
  for (int server = 0; server < size(); ++server) {
    const absl::Status& answer = answers[server].status();
    if (!absl::IsFailedPrecondition(answer) && !absl::IsUnknown(answer)) {
      FARSTEP_RETURN_IF_ERROR(answer);
    }
    refusal.Update(answer);
    surprising |= !absl::IsFailedPrecondition(answer) && !clients_[server]->given_up();
  }
  if (refusal.ok()) return true;
  if (surprising) {
    LogWarning("not all servers share {}, so its data passes through {} ({})",
               Quoted(folder.path()), stamps_[0].has_epoch() ? "rank 0" : "this process",
               MessageOf(refusal));
  }
  return false;
}

}  // namespace farstep::client
