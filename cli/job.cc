#include "farstep/job.h"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <limits>
#include <set>

#include "absl/strings/str_join.h"
#include "cli/survey.h"
#include "client/base/proto_convert.h"
#include "client/coordination/heartbeat.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/net/address.h"
#include "common/protocol/error_detail.h"

namespace farstep::cli {
namespace {

// What one server has of a job.
struct Share {
  const Surveyed* server;
  const v1::JobSummary* job;
};

bool IsCalled(const std::string& name, const std::string& own, uint64_t id) {
  return own == name || fmt::format("{:016x}", id) == name;
}

// All shares are of one job, and perhaps of successors that have not arrived.
absl::StatusOr<std::vector<Share>> Find(const std::vector<Surveyed>& servers,
                                        const std::string& name) {
  std::vector<Share> shares;
  std::set<uint64_t> ids;
  for (const Surveyed& server : servers) {
    FARSTEP_RETURN_IF_ERROR(server.status);
    for (const v1::JobSummary& job : server.description.jobs()) {
      if (!IsCalled(name, job.name(), job.id())) continue;
      shares.push_back({&server, &job});
      if (!job.arriving()) ids.insert(job.id());
    }
  }
  if (ids.size() <= 1) return shares;
  return Invalid("{} jobs are named {}; give the id that `farstep status` shows", ids.size(),
                 Quoted(name));
}

// Calls visit(server, move) wherever the job has left word, and says where it has gone.
template <typename Visit>
std::string Departures(const std::vector<Surveyed>& servers, const std::string& name, Visit visit) {
  std::string where;
  for (const Surveyed& server : servers) {
    for (const v1::Move& move : server.description.departures()) {
      if (!IsCalled(name, move.name(), move.from().job())) continue;
      where = "; it has moved to " + Printable(absl::StrJoin(move.to().servers(), ","));
      visit(server, move);
    }
  }
  return where;
}

absl::Status NoSuchJob(const ClientFlags& flags, const std::string& name, const std::string& hint) {
  return Error(absl::StatusCode::kNotFound, "there is no job {} on {}{}", Quoted(name),
               flags.servers, hint);
}

v1::Stamp StampOf(const Surveyed& server, uint64_t job) {
  v1::Stamp stamp;
  stamp.set_job(job);
  stamp.set_incarnation(server.description.incarnation());
  return stamp;
}

// As their user wrote them: a name that stands for several servers comes once.
std::set<std::string> Names(const std::vector<std::string>& addresses) {
  std::set<std::string> names;
  for (const std::string& address : addresses) {
    names.insert(ParseServer(address).value_or(ServerAddress()).Unpinned());
  }
  return names;
}

// No trainer is there to do it, so this process takes the job over as one would.
absl::Status MoveIdleJob(const ClientFlags& flags, const v1::JobSummary& job,
                         const std::vector<std::string>& to, double timeout) {
  FARSTEP_ASSIGN_OR_RETURN(const auto opened, Job::Open({.servers = SplitAddresses(flags.servers),
                                                         .name = job.name(),
                                                         .resume = Resume::kYes,
                                                         .credentials = flags.credentials,
                                                         .timeout = timeout}));
  return opened->Move(to).status();
}

// Adds to the job's series, as a trainer would. Only its trainers know how many to keep.
absl::Status SaveIdleJob(const ClientFlags& flags, const v1::JobSummary& job,
                         const SaveFlags& save) {
  FARSTEP_ASSIGN_OR_RETURN(
      const auto opened,
      Job::Open({.servers = SplitAddresses(flags.servers),
                 .name = job.name(),
                 .resume = Resume::kYes,
                 .checkpoints = {.folder = save.to, .keep = std::numeric_limits<int32_t>::max()},
                 .credentials = flags.credentials,
                 .timeout = save.wait}));
  FARSTEP_RETURN_IF_ERROR(opened->Save("", "").Wait());
  fmt::print("saved step {} of job {} in {}\n", opened->progress().step, Quoted(job.name()),
             Quoted(save.to));
  return absl::OkStatus();
}

absl::Status SaveJob(const ClientFlags& flags, const std::vector<Surveyed>& servers,
                     const std::string& name, const SaveFlags& save) {
  FARSTEP_ASSIGN_OR_RETURN(std::vector<Share> shares, Find(servers, name));
  std::erase_if(shares, [](const Share& share) { return share.job->arriving(); });
  if (shares.empty()) return NoSuchJob(flags, name, Departures(servers, name, [](auto&&...) {}));
  const v1::JobSummary& job = *shares[0].job;
  if (!job.keep())
    return Invalid("job {} has no name, so only its trainers can save it", Quoted(name));
  // A takeover may remove such a job.
  if (job.step() == 0) return OutOfOrder("job {} has taken no step to save", Quoted(name));
  if (!save.stop_trainers &&
      std::ranges::any_of(shares, [](const Share& s) { return s.job->holders() > 0; })) {
    return OutOfOrder("job {} has trainers, which this would stop; pass --stop-trainers to do so",
                      Quoted(name));
  }
  return At(fmt::format("job {}", Quoted(name)), SaveIdleJob(flags, job, save));
}

absl::Status AskTrainers(const ClientFlags& flags, const Share& first,
                         const std::vector<std::string>& to, double wait) {
  client::ServerClient& client = *first.server->client;
  const v1::Stamp stamp = StampOf(*first.server, first.job->id());
  const client::Topic operator_requests{&client, stamp, kOperatorTopic};
  const client::Topic answer{&client, stamp, fmt::format("wish {:x}", RandomId())};
  v1::OperatorRequest operator_request;
  operator_request.set_topic(answer.name);
  operator_request.mutable_move_to()->Add(to.begin(), to.end());
  FARSTEP_RETURN_IF_ERROR(
      operator_requests.Post(operator_request.SerializeAsString(), Seconds(flags.timeout)));
  static std::atomic<bool> interrupted;
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int) { interrupted = true; });
  fmt::print(stderr, "waiting for the trainers' next step\n");
  const auto result = answer.Follow(Seconds(wait), [] { return interrupted.load(); });
  if (result.ok()) return client::FromWire(*result);
  if (!absl::IsNotFound(result.status())) {
    operator_requests.Post("", Seconds(flags.timeout)).IgnoreError();
    return At("the request is withdrawn, unless the move has begun", result.status());
  }
  // The old job ends with the move, and its topics with it.
  const v1::ErrorDetail detail = DetailOf(result.status());
  const std::vector moved_to(detail.servers().begin(), detail.servers().end());
  return Names(moved_to) == Names(to) ? absl::OkStatus() : result.status();
}

}  // namespace

absl::Status RemoveJob(const ClientFlags& flags, const std::string& name) {
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<Surveyed> servers, Survey(flags));
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<Share> shares, Find(servers, name));
  absl::Status status;
  const auto remove = [&](const Surveyed& server, uint64_t job) {
    v1::RemoveRequest request;
    *request.mutable_stamp() = StampOf(server, job);
    request.set_forget(true);
    v1::RemoveReply reply;
    status.Update(server.client->Invoke(
        {.request = request, .reply = reply, .deadline = Clock::now() + Seconds(flags.timeout)}));
  };
  for (const Share& share : shares) remove(*share.server, share.job->id());
  const std::string gone = Departures(
      servers, name,
      [&](const Surveyed& server, const v1::Move& move) { remove(server, move.from().job()); });
  FARSTEP_RETURN_IF_ERROR(status);
  if (shares.empty()) {
    return NoSuchJob(flags, name,
                     gone.empty() ? "" : gone + ", which these servers have now forgotten");
  }
  fmt::print("removed job {}\n", Quoted(name));
  return absl::OkStatus();
}

absl::Status MoveJob(const ClientFlags& flags, const std::string& name, const MoveFlags& move) {
  const std::vector<std::string> to = SplitAddresses(move.to);
  FARSTEP_RETURN_IF_ERROR(At("--to", client::CheckServers(to, /*parse=*/true)));
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<Surveyed> servers, Survey(flags));
  FARSTEP_ASSIGN_OR_RETURN(std::vector<Share> shares, Find(servers, name));
  std::erase_if(shares, [](const Share& share) { return share.job->arriving(); });
  if (shares.empty()) return NoSuchJob(flags, name, Departures(servers, name, [](auto&&...) {}));
  const v1::JobSummary& job = *shares[0].job;
  const auto first = std::ranges::find(shares, 0, [](const Share& s) { return s.job->server(); });
  if (first == shares.end()) {
    return Invalid("job {} lives on {}; list them in --servers", Quoted(name),
                   Printable(absl::StrJoin(job.servers(), ",")));
  }
  const bool idle =
      std::ranges::all_of(shares, [](const Share& s) { return s.job->holders() == 0; });
  FARSTEP_RETURN_IF_ERROR(idle && job.keep() ? MoveIdleJob(flags, job, to, move.wait)
                                             : AskTrainers(flags, *first, to, move.wait));
  fmt::print("job {} is on {}\n", Quoted(name), Printable(absl::StrJoin(to, ",")));
  return absl::OkStatus();
}

absl::Status SaveJobs(const ClientFlags& flags, const std::string& name, const SaveFlags& save) {
  if (save.to.empty()) return Invalid("--to needs a folder");
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<Surveyed> servers, Survey(flags));
  if (!name.empty()) return SaveJob(flags, servers, name, save);
  std::set<std::string> names;
  for (const Surveyed& server : servers) {
    FARSTEP_RETURN_IF_ERROR(server.status);
    for (const v1::JobSummary& job : server.description.jobs()) {
      if (job.keep() && !job.arriving() && job.step() > 0) names.insert(job.name());
    }
  }
  if (names.empty()) {
    return Error(absl::StatusCode::kNotFound, "no job on {} has a name (job=) and has taken a step",
                 flags.servers);
  }
  // One that fails must not cost the others their steps.
  std::vector<std::string> failures;
  for (const std::string& each : names) {
    const absl::Status status = SaveJob(flags, servers, each, save);
    if (!status.ok()) failures.push_back(MessageOf(status));
  }
  return failures.empty() ? absl::OkStatus() : BadFile("{}", absl::StrJoin(failures, "; "));
}

}  // namespace farstep::cli
