#include "client/courier.h"

#include <algorithm>
#include <map>
#include <utility>

#include "common/log.h"
#include "common/save_report.h"
#include "common/status.h"

namespace farstep::client {
namespace {

constexpr int kTasksAtOnce = 4;

}  // namespace

Courier::Courier(Fleet& fleet, std::function<bool()> cancelled)
    : version_(fleet.version), timeout_(fleet.timeout()), cancelled_(std::move(cancelled)) {
  for (int server = 0; server < fleet.size(); ++server) {
    links_.push_back(&fleet.link(server));
    stamps_.push_back(fleet.Stamp(server));
  }
}

absl::Status Courier::RunAll(const std::vector<Task>& tasks) const {
  Batch batch(tasks.size(), cancelled_);
  std::map<int, Lanes> queues;
  for (const Task& task : tasks) {
    Lanes& queue = queues.try_emplace(task.queue, kTasksAtOnce).first->second;
    const absl::Status queued = queue.Add([&] { batch.Run([&] { return task.run(batch); }); });
    if (!queued.ok()) batch.Fail(queued);
  }
  return batch.Wait();
}

absl::Status Courier::OnEach(const Fleet::Task& task) const {
  std::vector<Task> tasks(size());
  for (int server = 0; server < size(); ++server) {
    tasks[server] = {server, std::bind_front(task, server)};
  }
  return RunAll(tasks);
}

absl::Status Courier::Read(int server, const checkpoint::Run& run, uint64_t snapshot,
                           std::span<std::byte> to, const Batch& batch) const {
  v1::PullRequest pull;
  pull.set_field(v1::FIELD_STATE);
  pull.set_version(version_);
  pull.set_snapshot(snapshot);
  run.AddPieces(*pull.mutable_pieces());
  v1::PullReply pulled;
  FARSTEP_RETURN_IF_ERROR(Send(server, pull, pulled, batch, {},
                               [&](const Parts& parts) { return CopyExactly(parts, to); }));
  if (snapshot == 0) return absl::OkStatus();
  v1::ThawRequest thaw;
  thaw.set_snapshot(snapshot);
  thaw.mutable_pieces()->Swap(pull.mutable_pieces());
  v1::ThawReply thawed;
  return Send(server, std::move(thaw), thawed, batch);
}

absl::Status Courier::Write(int server, const checkpoint::Run& run, checkpoint::Bytes from,
                            const Batch& batch) const {
  v1::PushRequest push;
  push.set_field(v1::FIELD_STATE);
  run.AddPieces(*push.mutable_pieces());
  v1::PushReply pushed;
  return Send(server, std::move(push), pushed, batch, {from});
}

template <typename Reply, typename Request>
void Courier::Tell(const Request& request) const {
  Courier brief = *this;
  brief.timeout_ = std::min<Clock::duration>(timeout_, kBriefly);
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

void Courier::Thaw(uint64_t snapshot) const {
  v1::ThawRequest request;
  request.set_snapshot(snapshot);
  Tell<v1::ThawReply>(request);
}

void Courier::ReportSave(uint64_t snapshot, bool saved) const {
  v1::PostRequest request;
  request.set_topic(saved ? kSavedTopic : kNotSavedTopic);
  request.set_note(std::to_string(snapshot));
  Tell<v1::PostReply>(request);
}

absl::StatusOr<bool> Courier::AllSee(const checkpoint::Folder& folder, const std::string& file,
                                     bool write) const {
  v1::ProbeRequest request;
  request.set_folder(folder.path());
  request.set_file(file);
  request.set_write(write);
  std::vector<absl::Status> answers(size());
  FARSTEP_RETURN_IF_ERROR(OnEach([&](int server, const Batch& batch) {
    v1::ProbeReply reply;
    const absl::Status& answer = answers[server] = Send(server, request, reply, batch);
    const bool no = absl::IsFailedPrecondition(answer) || absl::IsUnknown(answer);
    return no ? absl::OkStatus() : answer;
  }));
  const auto refusal = std::ranges::find_if_not(answers, &absl::Status::ok);
  if (refusal == answers.end()) return true;
  if (!std::ranges::all_of(answers, absl::IsFailedPrecondition)) {
    LogWarning("not all servers share {}, so its data passes through rank 0 ({})",
               Quoted(folder.path()), MessageOf(*refusal));
  }
  return false;
}

}  // namespace farstep::client
