#include "client/lifecycle/operator_save.h"

#include <algorithm>
#include <future>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/str_join.h"
#include "checkpoint/owner.h"
#include "checkpoint/series.h"
#include "client/lifecycle/snapshot_writer.h"
#include "common/base/log.h"
#include "common/base/random.h"
#include "common/base/resources.h"
#include "common/protocol/error_detail.h"

namespace farstep::client {
namespace {

// The longest that an operator who has died holds the trainers up.
constexpr double kLeaseSeconds = 5;
constexpr std::chrono::seconds kRenewEvery{1};
// Each one that is cut short has held the trainers up for nothing.
constexpr int kMostSaves = 3;
constexpr std::chrono::milliseconds kLongestPause{100};

// The job as its first server has it, with the most holders that any has.
absl::StatusOr<v1::JobSummary> Summarize(ServerGroup& servers) {
  FARSTEP_ASSIGN_OR_RETURN(const Descriptions descriptions, servers.Describe());
  v1::JobSummary summary;
  for (const int server : servers.Live()) {
    if (!descriptions[server].operator_snapshots()) {
      return Error(absl::StatusCode::kUnimplemented,
                   "server {} is too old to save a job for anyone but its trainers; upgrade it",
                   servers.client(server).address());
    }
    for (const v1::JobSummary& job : descriptions[server].jobs()) {
      if (job.id() != servers.join_info().job()) continue;
      if (summary.id() == 0) summary = job;
      if (servers.monitor() != nullptr) servers.monitor()->Learn(job.view());
      summary.set_holders(std::max(summary.holders(), job.holders()));
    }
  }
  return summary;
}

// A commit may have reached some servers and not yet the others, which then catch up. Frozen chunks
// keep the trainers from getting much further.
absl::StatusOr<v1::FreezeReply> FreezeOneVersion(ServerGroup& servers, uint64_t snapshot) {
  v1::FreezeRequest request;
  request.set_snapshot(snapshot);
  request.set_lease(kLeaseSeconds);
  request.set_version(1);
  // With replicas, only rank 0 knows which servers it has given the ranks' states.
  const auto describe = [&](int server, v1::FreezeRequest& own) {
    own.set_describe(server == 0 || servers.join_info().has_view());
  };
  for (const Clock::time_point latest = Clock::now() + kBriefly; Clock::now() < latest;) {
    auto replies = servers.Broadcast<v1::FreezeReply>(request, kBriefly, describe);
    if (ReasonOf(replies.status()) == v1::REASON_WAIT_TIMEOUT) break;
    // The others are not kept frozen for a slow server. The next try finds out if it is dead.
    if (absl::IsUnavailable(replies.status()) || absl::IsDeadlineExceeded(replies.status())) {
      return OutOfOrder("{}", MessageOf(replies.status()));
    }
    FARSTEP_RETURN_IF_ERROR(replies.status());
    std::erase_if(*replies, [](const v1::FreezeReply& reply) { return reply.version() == 0; });
    if (replies->empty()) return GivenUp();
    const auto [low, high] = std::ranges::minmax_element(*replies, {}, &v1::FreezeReply::version);
    if (low->version() == high->version()) {
      const auto full = std::ranges::find_if(*replies, [](const v1::FreezeReply& reply) {
        return reply.has_record() && !reply.record().states_elsewhere();
      });
      if (full != replies->end()) return std::move(*full);
      return OutOfOrder("the servers that had the ranks' states are gone; a step would mend that");
    }
    request.set_version(high->version());
  }
  return OutOfOrder(
      "the job's last commit has not reached all of its servers, and only a takeover finishes it");
}

absl::Status Plan(const v1::JobSummary& job, const v1::FreezeReply& frozen, int servers,
                  SnapshotWriter& writer) {
  const v1::Record& record = frozen.record();
  Catalog catalog;
  bool whole = record.progress().tensor_steps_size() == frozen.tensors_size();
  for (const v1::Tensor& tensor : frozen.tensors()) {
    if (!v1::Rule_IsValid(tensor.rule()) || !v1::Moments_IsValid(tensor.moments())) {
      return Invalid("tensor {} has a kind of state that this program is too old for; upgrade it",
                     Quoted(tensor.name()));
    }
    FARSTEP_RETURN_IF_ERROR(catalog.Add(tensor));
    whole &= std::cmp_equal(tensor.placement_size(), catalog[catalog.size() - 1].chunks.size());
    whole &= tensor.backups().empty() || tensor.backups_size() == tensor.placement_size();
    for (const auto* places : {&tensor.placement(), &tensor.backups()}) {
      for (const uint32_t server : *places) {
        if (std::cmp_greater_equal(server, servers)) return OutOfOrder("the job has a new server");
      }
    }
  }
  for (const uint32_t id : record.tensors()) whole &= std::cmp_less(id, catalog.size());
  if (!whole) return absl::InternalError("the first server's account of the job is malformed");
  v1::Manifest& manifest = writer.manifest;
  if (job.keep()) manifest.set_job(job.name());
  manifest.set_job_id(job.id());
  *manifest.mutable_progress() = record.progress();
  *manifest.mutable_rank_states() = record.rank_states();
  if (manifest.rank_states().empty()) manifest.add_rank_states("");
  writer.AddTensors(catalog, {record.tensors().begin(), record.tensors().end()});
  return absl::OkStatus();
}

absl::StatusOr<checkpoint::Folder> MakeFolder(const v1::JobSummary& job, int64_t step,
                                              const SaveTarget& target) {
  if (!target.series) {
    // A manifest at the top of a series would hide it.
    const auto saves = checkpoint::ListSeries(target.folder);
    if (!saves.ok() || saves->empty()) return checkpoint::Folder::Make(target.folder);
    return Invalid("{} is a series of checkpoints; name a new folder", Quoted(target.folder));
  }
  FARSTEP_ASSIGN_OR_RETURN(
      const checkpoint::Folder series,
      checkpoint::Folder::Make(checkpoint::SeriesOf(target.folder, job.name())));
  const std::vector<std::string> owner = checkpoint::ServersOfLiveOwner(series);
  // A job with replicas lists every server that it has had.
  const bool own = job.has_view() ? std::ranges::find_first_of(owner, job.servers()) != owner.end()
                                  : std::ranges::is_permutation(owner, job.servers());
  if (!owner.empty() && !own) {
    return Invalid("{} belongs to a job that trains on {}; save to a new folder instead",
                   Quoted(series.path()), Printable(absl::StrJoin(owner, ",")));
  }
  return checkpoint::ExtendSeries(series.path(), step);
}

// A server whose shards wait their turn would hear nothing of the snapshot.
absl::Status WriteAndRenew(const StateCopier& copier, checkpoint::Folder folder,
                           SnapshotWriter& writer) {
  std::promise<void> written;
  const auto renew = [&copier, snapshot = writer.snapshot, done = written.get_future().share()] {
    while (done.wait_for(kRenewEvery) == std::future_status::timeout) {
      copier.Renew(snapshot, kLeaseSeconds);
    }
  };
  std::thread renewer;
  FARSTEP_RETURN_IF_ERROR(StartThreads([&] { renewer = std::thread(renew); }));
  absl::Status status = writer.Write(copier, std::move(folder));
  written.set_value();
  renewer.join();
  return status;
}

// As the first of its old servers to answer has it.
std::optional<v1::JoinInfo> SuccessorOf(ServerGroup& servers) {
  for (int server = 0; server < servers.size(); ++server) {
    v1::DescribeReply reply;
    const absl::Status status = servers.client(server).Invoke(
        {.request = v1::DescribeRequest(), .reply = reply, .deadline = Clock::now() + kBriefly});
    if (!status.ok()) continue;
    for (const v1::Move& move : reply.departures()) {
      if (move.from().job() != servers.join_info().job()) continue;
      v1::JoinInfo home;
      home.set_job(move.to().job());
      *home.mutable_servers() = move.to().servers();
      *home.mutable_incarnations() = move.to().incarnations();
      return home;
    }
  }
  return std::nullopt;
}

struct Attempt {
  bool attended = false;  // The job has trainers.
  bool frozen = false;
  int64_t step = 0;
};

absl::Status TryToSave(ServerGroup& servers, const SaveTarget& target, Attempt& attempt) {
  FARSTEP_ASSIGN_OR_RETURN(const v1::JobSummary job, Summarize(servers));
  attempt.attended = job.holders() > 0;
  FARSTEP_RETURN_IF_ERROR(servers.AddNewMembers());
  const StateCopier copier(servers, servers.options().interrupted);
  SnapshotWriter writer;
  const uint64_t snapshot = writer.snapshot = RandomId();
  const auto save = [&]() -> absl::Status {
    FARSTEP_ASSIGN_OR_RETURN(const v1::FreezeReply frozen, FreezeOneVersion(servers, snapshot));
    attempt.frozen = true;
    attempt.step = frozen.record().progress().step();
    FARSTEP_RETURN_IF_ERROR(Plan(job, frozen, servers.size(), writer));
    FARSTEP_ASSIGN_OR_RETURN(checkpoint::Folder folder, MakeFolder(job, attempt.step, target));
    return WriteAndRenew(copier, std::move(folder), writer);
  };
  absl::Status status = save();
  copier.Thaw(snapshot);
  // The metrics tell how much a resume would lose, and a resume looks only in the series.
  if (status.ok() && target.series) copier.ReportSave(snapshot, true);
  return status;
}

}  // namespace

absl::StatusOr<int64_t> SaveAsOperator(const JobOptions& options, const v1::JoinInfo& home,
                                       const SaveTarget& target) {
  auto servers = std::make_unique<ServerGroup>(options, home);
  const Clock::time_point began = Clock::now();
  int saves = 0;
  bool warned = false;
  for (Clock::duration pause = std::chrono::milliseconds(1);;
       pause = std::min<Clock::duration>(2 * pause, kLongestPause)) {
    Attempt attempt;
    const absl::Status status = TryToSave(*servers, target, attempt);
    if (status.ok()) return attempt.step;
    const bool moved = ReasonOf(status) == v1::REASON_MOVED;
    if (!moved && !absl::IsFailedPrecondition(status)) return status;
    const Clock::duration waited = Clock::now() - began;
    if (attempt.frozen && ++saves == kMostSaves) {
      return At(fmt::format("{} saves were cut short, by the trainers' own or for holding up a "
                            "step for half of their timeout",
                            kMostSaves),
                status);
    }
    // Without trainers, nothing will mend it.
    const bool hopeless = !attempt.attended && !moved && waited > kBriefly;
    if (!attempt.frozen && (hopeless || waited > servers->timeout())) return status;
    if (waited > kBriefly && !std::exchange(warned, true)) {
      LogWarning("trying again: {}", MessageOf(status));
    }
    std::this_thread::sleep_for(pause);
    if (options.interrupted && options.interrupted()) return absl::CancelledError("interrupted");
    if (!moved) continue;
    const std::optional<v1::JoinInfo> successor = SuccessorOf(*servers);
    if (!successor) return status;
    servers = std::make_unique<ServerGroup>(options, *successor);
  }
}

}  // namespace farstep::client
