#include "farstep/job.h"

#include <algorithm>
#include <limits>
#include <set>

#include "absl/strings/str_join.h"
#include "cli/interrupt.h"
#include "cli/survey.h"
#include "client/base/proto_convert.h"
#include "client/coordination/heartbeat.h"
#include "client/lifecycle/operator_save.h"
#include "client/reading/find_job.h"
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

// At least one.
absl::StatusOr<std::vector<Share>> FindArrived(const ClientFlags& flags,
                                               const std::vector<Surveyed>& servers,
                                               const std::string& name) {
  FARSTEP_ASSIGN_OR_RETURN(std::vector<Share> shares, Find(servers, name));
  std::erase_if(shares, [](const Share& share) { return share.job->arriving(); });
  if (shares.empty()) return NoSuchJob(flags, name, Departures(servers, name, [](auto&&...) {}));
  return shares;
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

// Saves as a trainer would. Only its trainers know how many of a series to keep.
absl::StatusOr<int64_t> TakeOverAndSave(JobOptions options, const SaveFlags& save) {
  options.resume = Resume::kYes;
  options.checkpoints = {.folder = save.to, .keep = std::numeric_limits<int32_t>::max()};
  FARSTEP_ASSIGN_OR_RETURN(const auto opened, Job::Open(options));
  FARSTEP_RETURN_IF_ERROR(opened->Save(save.folder, "").Wait());
  return opened->progress().step;
}

// Jobs without a name may have the same label, so one that is listed whole is not searched for.
absl::StatusOr<v1::JoinInfo> HomeOf(const JobOptions& options, const std::vector<Share>& shares) {
  v1::JoinInfo home;
  home.set_job(shares[0].job->id());
  for (int server = 0; server < shares[0].job->servers_size(); ++server) {
    const auto share = std::ranges::find_if(
        shares, [&](const Share& s) { return std::cmp_equal(s.job->server(), server); });
    if (share == shares.end()) {
      std::vector<std::string> listed;
      listed.reserve(shares.size());
      for (const Share& each : shares) listed.push_back(each.server->client->address());
      return client::FindJob(options, std::move(listed));
    }
    home.add_servers(share->server->client->address());
    home.add_incarnations(share->server->description.incarnation());
  }
  return home;
}

absl::StatusOr<int64_t> SaveBesideTrainers(JobOptions options, const std::vector<Share>& shares,
                                           const SaveFlags& save) {
  FARSTEP_ASSIGN_OR_RETURN(options.connect,
                           client::MakeConnector(options.credentials, options.transport));
  FARSTEP_ASSIGN_OR_RETURN(const v1::JoinInfo home, HomeOf(options, shares));
  // Dying at once would hold the trainers up until the snapshot's lease ran out.
  const InterruptCatcher catcher;
  options.interrupted = InterruptCatcher::Caught;
  const bool series = save.folder.empty();
  return client::SaveAsOperator(options, home, {series ? save.to : save.folder, series});
}

absl::Status SaveAndReport(const ClientFlags& flags, const std::string& name,
                           const SaveFlags& save) {
  FARSTEP_ASSIGN_OR_RETURN(const int64_t step, SaveJob(flags, name, save));
  fmt::print("saved step {} of job {} in {}\n", step, Quoted(name),
             Quoted(save.folder.empty() ? save.to : save.folder));
  return absl::OkStatus();
}

absl::Status AskTrainers(const ClientFlags& flags, const Share& first,
                         const std::vector<std::string>& to, double wait) {
  const v1::Stamp stamp = StampOf(*first.server, first.job->id());
  const client::Topic operator_requests{{first.server->client}, {stamp}, kOperatorTopic};
  const client::Topic answer{{first.server->client}, {stamp}, fmt::format("wish {:x}", RandomId())};
  v1::OperatorRequest operator_request;
  operator_request.set_topic(answer.name);
  operator_request.mutable_move_to()->Add(to.begin(), to.end());
  FARSTEP_RETURN_IF_ERROR(
      operator_requests.Post(operator_request.SerializeAsString(), Seconds(flags.timeout)));
  const InterruptCatcher catcher;
  fmt::print(stderr, "waiting for the trainers' next step\n");
  const auto result = answer.Follow(Seconds(wait), InterruptCatcher::Caught);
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
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<Share> shares, FindArrived(flags, servers, name));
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

absl::StatusOr<int64_t> SaveJob(const ClientFlags& flags, const std::string& name,
                                const SaveFlags& save) {
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<Surveyed> servers, Survey(flags));
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<Share> shares, FindArrived(flags, servers, name));
  const v1::JobSummary& job = *shares[0].job;
  if (!job.keep() && (save.folder.empty() || save.stop_trainers)) {
    return Invalid(
        "job {} has no name (job=), so give a folder, and neither --to nor "
        "--stop-trainers",
        Quoted(name));
  }
  // A takeover may remove such a job.
  if (job.step() == 0) return OutOfOrder("job {} has taken no step to save", Quoted(name));
  const JobOptions options{.servers = SplitAddresses(flags.servers),
                           .name = job.name(),
                           .credentials = flags.credentials,
                           .timeout = save.wait};
  const absl::StatusOr<int64_t> step = save.stop_trainers
                                           ? TakeOverAndSave(options, save)
                                           : SaveBesideTrainers(options, shares, save);
  FARSTEP_RETURN_IF_ERROR(At(fmt::format("job {}", Quoted(name)), step.status()));
  return *step;
}

absl::Status SaveJobs(const ClientFlags& flags, const std::string& name, const SaveFlags& save) {
  if (save.folder.empty() == save.to.empty()) {
    return Invalid("give either a folder for one checkpoint, or --to for the job's series");
  }
  if (!name.empty()) return SaveAndReport(flags, name, save);
  if (save.to.empty()) return Invalid("the job's name is empty");
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<Surveyed> servers, Survey(flags));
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
    const absl::Status status = SaveAndReport(flags, each, save);
    if (!status.ok()) failures.push_back(MessageOf(status));
    if (InterruptCatcher::Caught()) break;
  }
  return failures.empty() ? absl::OkStatus() : BadFile("{}", absl::StrJoin(failures, "; "));
}

}  // namespace farstep::cli
