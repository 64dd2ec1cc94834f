#include "client/lifecycle/open_job.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "absl/strings/str_join.h"
#include "checkpoint/series.h"
#include "client/cluster/discovery.h"
#include "client/coordination/joining.h"
#include "client/lifecycle/locate.h"
#include "client/lifecycle/migration.h"
#include "client/lifecycle/reconcile.h"
#include "client/lifecycle/resume_replicas.h"
#include "client/lifecycle/takeover_checks.h"
#include "common/base/log.h"
#include "common/base/random.h"
#include "common/base/status.h"

namespace farstep::client {
namespace {

absl::Status ListAll(const std::string& name, const v1::JobSummary& job) {
  return Invalid(
      "job {} lives on {}; list all of them, or, if one is lost for good, remove the rest "
      "of the job with `farstep job rm` and resume from a checkpoint",
      Quoted(name), absl::StrJoin(job.servers(), ", "));
}

absl::StatusOr<v1::JobState> Create(ServerGroup& server_group, const Descriptions& descriptions) {
  const JobOptions& options = server_group.options();
  server_group.Address(descriptions, RandomId(), 1);
  if (const absl::Status status = server_group.Create(); !status.ok()) {
    server_group.Abandon();
    return status;
  }
  v1::JobState job_state;
  job_state.mutable_progress()->set_loss_scale(options.loss_scale.initial);
  return job_state;
}

// What the servers have under the job's name.
struct Sighting {
  uint64_t job = 0;  // Zero if none has it.
  uint64_t epoch = 0;
  int64_t step = 0;
  std::vector<std::string> lacking;  // The servers without it.
  // Each server's. A dead trainer's late Create can leave a second job, of which neither is whole.
  std::vector<uint64_t> ids;
  std::vector<std::string> servers;  // As the job itself lists them.
  std::optional<v1::Move> move;
  bool early_weights = false;
};

absl::Status Remove(ServerGroup& server_group, const Sighting& sighting) {
  const auto readdress = [&](int server, v1::RemoveRequest& own) {
    own.mutable_stamp()->set_job(sighting.ids[server]);
  };
  return server_group
      .Broadcast<v1::RemoveReply>(v1::RemoveRequest(), server_group.timeout(), readdress)
      .status();
}

absl::StatusOr<Sighting> LookFor(ServerGroup& server_group, const Descriptions& descriptions) {
  const std::string& name = server_group.options().name;
  Sighting sighting{.ids = std::vector<uint64_t>(server_group.size())};
  bool mixed = false;
  bool in_use = false;
  for (int server = 0; server < server_group.size(); ++server) {
    const auto& jobs = descriptions[server].jobs();
    const auto job = std::find_if(jobs.begin(), jobs.end(), [&](const v1::JobSummary& summary) {
      return summary.keep() && summary.name() == name && !summary.arriving();
    });
    if (job == jobs.end()) {
      sighting.lacking.push_back(server_group.client(server).address());
      continue;
    }
    in_use |= job->step() > 0 || job->holders() > 0;
    if (sighting.job != 0 && sighting.job != job->id()) {
      mixed = true;
      sighting.lacking.push_back(server_group.client(server).address());
    }
    if (mixed && in_use) {
      return OutOfOrder("the servers hold different jobs named {}; list only one job's servers",
                        Quoted(name));
    }
    // Before any takeover, so that a mistaken list does not fence a job that is running.
    if (job->servers_size() > server_group.size() && server_group.options().resume != Resume::kNo) {
      return ListAll(name, *job);
    }
    sighting.job = sighting.ids[server] = job->id();
    sighting.servers.assign(job->servers().begin(), job->servers().end());
    if (job->has_move()) sighting.move = job->move();
    sighting.epoch = std::max(sighting.epoch, job->epoch().number());
    sighting.step = std::max(sighting.step, job->step());
    sighting.early_weights |= job->early_weights();
  }
  return sighting;
}

// Returns nothing, and removes the job, if it never came to a first commit.
absl::StatusOr<std::optional<Opened>> TakeOver(ServerGroup& server_group,
                                               const Descriptions& descriptions,
                                               const Sighting& sighting) {
  const JobOptions& options = server_group.options();
  server_group.Address(descriptions, sighting.job, sighting.epoch + 1);
  if (!sighting.lacking.empty()) {
    if (sighting.step > 0) {
      return Error(absl::StatusCode::kDataLoss,
                   "job {} is at step {}, but is missing from {}: a server has restarted empty, or "
                   "is not one of the job's",
                   Quoted(options.name), sighting.step, absl::StrJoin(sighting.lacking, ", "));
    }
    FARSTEP_RETURN_IF_ERROR(Remove(server_group, sighting));
    return std::nullopt;
  }
  // Before the takeover if it can be known, so that a job that is running is not fenced.
  const bool unfit = options.early_weights && !sighting.early_weights;
  if (unfit && sighting.step > 0) return LacksEarlyWeights(options.name);
  v1::AttachRequest request;
  request.set_ranks(options.ranks);
  request.set_knows_layouts(true);
  auto attached = server_group.Broadcast<v1::AttachReply>(request, server_group.timeout());
  // An earlier trainer that found it as empty may have sent a removal that has only now arrived.
  if (absl::IsNotFound(attached.status()) && sighting.step == 0) attached.emplace();
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<v1::AttachReply> listed, std::move(attached));
  if (std::ranges::all_of(listed, [](const auto& reply) { return reply.version() == 0; })) {
    FARSTEP_RETURN_IF_ERROR(Remove(server_group, sighting));
    return std::nullopt;
  }

  // Placements count servers in the job's order, which need not be the caller's.
  v1::JoinInfo join_info = server_group.join_info();
  std::vector<v1::AttachReply> replies(listed.size());
  for (int server = 0; server < server_group.size(); ++server) {
    const auto index = static_cast<int>(listed[server].server());
    join_info.set_servers(index, server_group.client(server).address());
    join_info.set_incarnations(index, descriptions[server].incarnation());
    replies[index] = listed[server];
  }
  Opened opened{std::make_unique<ServerGroup>(options, join_info)};
  FARSTEP_ASSIGN_OR_RETURN(opened.job_state, Reconcile(*opened.server_group, replies));
  if (unfit && opened.job_state.tensors_size() > 0) return LacksEarlyWeights(options.name);
  return opened;
}

// A server that is missing from the list, and still has the job, is a mistake and not a loss.
absl::Status CheckUnlisted(const JobOptions& options, const Descriptions& listed,
                           const Sighting& sighting) {
  std::set<uint64_t> incarnations;
  for (const v1::DescribeReply& server : listed) incarnations.insert(server.incarnation());
  for (const std::string& address : sighting.servers) {
    if (std::ranges::count(options.servers, address) > 0) continue;
    const auto replies = ServerGroup(options, std::vector{address})
                             .Broadcast<v1::DescribeReply>(v1::DescribeRequest(), kBriefly);
    if (absl::IsCancelled(replies.status())) return replies.status();
    if (!replies.ok() || incarnations.contains(replies->front().incarnation())) continue;
    for (const v1::JobSummary& job : replies->front().jobs()) {
      if (job.id() == sighting.job) return ListAll(options.name, job);
    }
  }
  return absl::OkStatus();
}

bool HasReplicas(const Descriptions& descriptions, const std::string& name) {
  const auto here = [&](const v1::JobSummary& job) {
    return job.keep() && job.name() == name && job.has_view();
  };
  const auto gone = [&](const v1::Move& move) { return move.name() == name; };
  return std::ranges::any_of(descriptions, [&](const v1::DescribeReply& server) {
    return std::any_of(server.jobs().begin(), server.jobs().end(), here) ||
           std::any_of(server.gone_on().begin(), server.gone_on().end(), gone);
  });
}

// For a job that has no replicas so far.
absl::StatusOr<Opened> OpenOn(Located located, const std::string& newest_checkpoint) {
  const JobOptions& options = located.server_group->options();
  auto& [server_group, descriptions, undecided] = located;
  FARSTEP_RETURN_IF_ERROR(CheckServersServeOptions(*server_group, descriptions));
  if (options.replicas > 1)
    FARSTEP_RETURN_IF_ERROR(CheckReplicaServers(*server_group, descriptions));
  FARSTEP_ASSIGN_OR_RETURN(const Sighting sighting, LookFor(*server_group, descriptions));
  const bool restorable = !newest_checkpoint.empty();
  if (options.resume == Resume::kNo && sighting.job != 0) {
    return Error(absl::StatusCode::kAlreadyExists,
                 "there is already a job named {}, at step {}; pass resume=True to continue it, "
                 "or remove it with `farstep job rm`",
                 Quoted(options.name), sighting.step);
  }
  std::set<uint64_t> own(sighting.ids.begin(), sighting.ids.end());
  if (sighting.move) own.insert(sighting.move->from().job());
  FARSTEP_RETURN_IF_ERROR(CheckNoRival(options, own));
  if (options.resume == Resume::kNo && restorable) {
    return Error(absl::StatusCode::kAlreadyExists,
                 "job {} already has checkpoints, such as {}; pass resume=True to continue it, or "
                 "remove them",
                 Quoted(options.name), Quoted(newest_checkpoint));
  }
  if (sighting.job != 0) {
    if (restorable && sighting.lacking.empty()) {
      FARSTEP_RETURN_IF_ERROR(
          CheckNotOvertaken(options.name, sighting.job, sighting.step, newest_checkpoint));
    }
    absl::StatusOr<std::optional<Opened>> taken = TakeOver(*server_group, descriptions, sighting);
    if (taken.ok() && *taken) {
      for (const v1::Move& move : undecided) {
        if (move.from().job() == sighting.job) ServerGroupAt(options, move.to())->Abandon();
      }
      // With no commit since its move, the rank that moved it may have died before it had told the
      // old servers.
      if (sighting.move && (*taken)->job_state.version() == 1) Dismiss(options, *sighting.move);
      return **std::move(taken);
    }
    if (!taken.ok()) {
      if (!absl::IsDataLoss(taken.status()) || !restorable) return taken.status();
      FARSTEP_RETURN_IF_ERROR(CheckUnlisted(options, descriptions, sighting));
      LogWarning("{}", MessageOf(taken.status()));
      FARSTEP_RETURN_IF_ERROR(Remove(*server_group, sighting));
    }
  }
  if (options.resume == Resume::kYes && !restorable) {
    return Error(
        absl::StatusCode::kNotFound,
        "job {} cannot be resumed: {} no step of it{}; a server may have restarted empty",
        Quoted(options.name),
        absl::StrJoin(options.servers, ", ") + (server_group->size() > 1 ? " have" : " has"),
        options.checkpoints.folder.empty()
            ? ""
            : ", and " + Quoted(options.checkpoints.folder) + " no checkpoint");
  }
  FARSTEP_ASSIGN_OR_RETURN(v1::JobState job_state, Create(*server_group, descriptions));
  job_state.set_restoring(restorable);
  return Opened{std::move(server_group), std::move(job_state)};
}

absl::StatusOr<Opened> OpenOnce(JobOptions& options, bool networked,
                                const std::string& newest_checkpoint) {
  const auto resume_replicas = [&] {
    return ResumeReplicas(options, networked, newest_checkpoint);
  };
  const bool resuming = options.resume != Resume::kNo;
  if (resuming && options.replicas > 1) {
    FARSTEP_ASSIGN_OR_RETURN(std::optional<Opened> resumed, resume_replicas());
    if (resumed) return *std::move(resumed);
  }
  if (networked) {
    FARSTEP_ASSIGN_OR_RETURN(options.servers, DiscoverAll(options.servers, options));
  }
  FARSTEP_ASSIGN_OR_RETURN(Located located, Locate(options));
  if (resuming && HasReplicas(located.descriptions, options.name)) {
    FARSTEP_ASSIGN_OR_RETURN(std::optional<Opened> resumed, resume_replicas());
    if (resumed) return *std::move(resumed);
    FARSTEP_ASSIGN_OR_RETURN(located, Locate(options));
  }
  FARSTEP_ASSIGN_OR_RETURN(Opened opened, OpenOn(std::move(located), newest_checkpoint));
  if (options.replicas == 1) return opened;
  const absl::Status status = BeginReplicas(*opened.server_group, opened.job_state);
  if (status.ok()) return opened;
  if (opened.job_state.version() == 0) opened.server_group->Abandon();
  return status;
}

}  // namespace

absl::StatusOr<Opened> OpenAsLeader(JobOptions& options, bool networked) {
  std::string newest;
  if (!options.checkpoints.folder.empty()) {
    // Now, and not hours later at the first save, is the time to learn that this fails.
    const std::string series = checkpoint::SeriesOf(options.checkpoints.folder, options.name);
    FARSTEP_ASSIGN_OR_RETURN(const std::vector<std::string> paths, checkpoint::ListSeries(series));
    FARSTEP_ASSIGN_OR_RETURN(const checkpoint::Folder folder, checkpoint::Folder::Make(series));
    if (!folder.Writable()) return BadFile("cannot write in {}", Quoted(folder.path()));
    if (!paths.empty() && !options.name.empty()) newest = paths[0];
  }
  absl::StatusOr<Opened> opened = OpenOnce(options, networked, newest);
  // A dead trainer's last message may have moved the job between the look and the takeover.
  if (absl::IsNotFound(opened.status()) && options.resume != Resume::kNo) {
    return OpenOnce(options, networked, newest);
  }
  return opened;
}

}  // namespace farstep::client
