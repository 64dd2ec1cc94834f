// `farstep drain`.

#include <algorithm>
#include <map>
#include <optional>
#include <thread>
#include <tuple>
#include <utility>

#include "absl/strings/str_join.h"
#include "cli/interrupt.h"
#include "cli/job_move.h"
#include "cli/takeover.h"
#include "client/base/proto_convert.h"
#include "client/coordinated_job.h"
#include "common/base/bytes.h"
#include "common/base/status.h"
#include "common/net/address.h"

namespace farstep::cli {
namespace {

constexpr std::chrono::milliseconds kLookAtServerEvery{200};
constexpr std::chrono::seconds kLeastTimeBetweenLines{1};
// A job is stuck once its obstacle has outlasted so many steps, and one of these times: the first
// if it has too few other servers, and otherwise the second, in which it tries a failed copy again.
constexpr int kStepsToBeStuck = 4;
constexpr std::chrono::seconds kStuckWithoutServers{2};
constexpr std::chrono::seconds kStuckWithServers{30};
// Rank 0 tells a server that it has been given up on, once that cannot surprise another rank.
constexpr std::chrono::seconds kTimeToBeDismissed{10};
// A trainer that comes back may take the job away from under the command.
constexpr int kMostTries = 3;

absl::Status SetDraining(const Surveyed& server, v1::Draining draining, Clock::duration timeout) {
  v1::DrainRequest request;
  request.set_draining(draining);
  v1::DrainReply reply;
  return server.client->Invoke(
      {.request = request, .reply = reply, .deadline = Clock::now() + timeout});
}

class Drainer {
 public:
  // The references outlive it.
  Drainer(const ClientFlags& flags, const DrainFlags& drain, const Connector& connect,
          const Surveyed& server)
      : flags_(flags), drain_(drain), connect_(connect), server_(server) {}

  absl::Status Run() {
    FARSTEP_RETURN_IF_ERROR(SetFlag(/*degrade=*/drain_.degrade && drain_.to.empty()));
    for (;; std::this_thread::sleep_for(kLookAtServerEvery)) {
      std::vector<Surveyed> servers = {Survey(server_.client, timeout_)};
      FARSTEP_RETURN_IF_ERROR(servers[0].status);
      if (servers[0].description.draining() == v1::DRAINING_NO) {
        return OutOfOrder("{} has been restarted, or told to take jobs again", address());
      }
      if (servers[0].description.jobs().empty()) return absl::OkStatus();
      const auto here = [&](const SurveyedJob& job) { return ShareHere(job) != nullptr; };
      SurveyMembers(servers, connect_, timeout_, here, /*read_logs=*/true);
      std::vector<SurveyedJob> jobs = JobsOn(servers);
      std::erase_if(jobs, std::not_fn(here));
      const absl::Status status = Advance(jobs);
      if (status.ok()) continue;
      return Reworded(status, fmt::format("{}\n{} is not empty. It takes no new job until it is "
                                          "restarted, or until `farstep drain {} --undo`.",
                                          MessageOf(status), address(), address()));
    }
  }

 private:
  // What is known of one job's way out.
  struct Exit {
    std::string state;  // As it was last printed.
    Clock::time_point printed;
    // What the job has here, its view's number and the server's flag, and since when.
    std::tuple<int64_t, uint64_t, v1::Draining> standing;
    Clock::time_point since;
    uint64_t version = 0;
    std::optional<Clock::time_point> outdated;  // Since when its share here has been.
    bool offered_spares = false;
    bool rebuilt = false;
    int tries = 0;
    absl::Status failure;
  };

  const std::string& address() const { return server_.client->address(); }
  bool Over() const { return InterruptCatcher::Caught() || Clock::now() >= deadline_; }
  bool IsHere(const Share& share) const {
    return share.incarnation == server_.description.incarnation();
  }

  const Share* ShareHere(const SurveyedJob& job) const {
    for (const std::vector<Share>* shares : {&job.shares, &job.outdated}) {
      for (const Share& share : *shares) {
        if (IsHere(share)) return &share;
      }
    }
    return nullptr;
  }

  absl::Status SetFlag(bool degrade) {
    const v1::Draining flag = degrade ? v1::DRAINING_DEGRADE : v1::DRAINING_YES;
    if (std::exchange(flag_, flag) == flag) return absl::OkStatus();
    for (auto& [id, exit] : exits_) exit.rebuilt = false;
    return SetDraining(server_, flag, timeout_);
  }

  absl::Status FindSpares() {
    if (drain_.to.empty()) return absl::OkStatus();
    spares_ = Survey(SplitAddresses(drain_.to), connect_, timeout_);
    absl::Status cause;
    for (const Surveyed& spare : spares_) cause.Update(spare.status);
    std::erase_if(spares_, [](const Surveyed& spare) {
      return !spare.status.ok() || spare.description.draining() != v1::DRAINING_NO;
    });
    if (!spares_.empty()) return absl::OkStatus();
    return OutOfOrder("no server of --to takes jobs: {}",
                      cause.ok() ? "each is being drained" : MessageOf(cause));
  }

  // The job's servers that are not being drained.
  static std::vector<std::string> Staying(const SurveyedJob& job) {
    std::vector<std::string> addresses;
    for (const Share& share : job.shares) {
      if (!share.draining) addresses.push_back(job.AddressOf(share));
    }
    return addresses;
  }

  // Those of --to that it does not have.
  std::vector<std::string> Newcomers(const SurveyedJob& job) const {
    std::vector<std::string> addresses;
    for (const Surveyed& spare : spares_) {
      if (std::ranges::count(job.shares, spare.description.incarnation(), &Share::incarnation) >
          0) {
        continue;
      }
      addresses.push_back(spare.client->address());
    }
    return addresses;
  }

  // Only a command can bring running trainers to a server that they do not know.
  bool MayOfferSpares(const SurveyedJob& job) {
    return job.replicated() && job.Held() && !exits_[job.summary.id()].offered_spares &&
           !Newcomers(job).empty();
  }

  void Say(const SurveyedJob& job, const std::string& state, bool at_once = false) {
    Exit& exit = exits_[job.summary.id()];
    if (state == exit.state || (!at_once && Clock::now() < exit.printed + kLeastTimeBetweenLines)) {
      return;
    }
    exit.state = state;
    exit.printed = Clock::now();
    fmt::print(stderr, "job {}: {}\n", Quoted(job.summary.name()), state);
  }

  // Fails once every job that is left has failed.
  absl::Status Advance(const std::vector<SurveyedJob>& jobs) {
    FARSTEP_RETURN_IF_ERROR(FindSpares());
    const auto may_offer = [&](const SurveyedJob& job) { return MayOfferSpares(job); };
    FARSTEP_RETURN_IF_ERROR(SetFlag(drain_.degrade && std::ranges::none_of(jobs, may_offer)));
    std::vector<std::string> lines;
    bool waits = false;
    for (const SurveyedJob& job : jobs) {
      Exit& exit = exits_[job.summary.id()];
      if (exit.failure.ok() && !Over()) {
        const absl::Status status = Evict(job, exit);
        const bool overtaken = absl::IsAborted(status) || absl::IsNotFound(status);
        if (!Over() && (!overtaken || ++exit.tries == kMostTries)) exit.failure = status;
      }
      waits |= exit.failure.ok();
      lines.push_back(fmt::format("job {}: {}", Quoted(job.summary.name()),
                                  exit.failure.ok() ? exit.state : MessageOf(exit.failure)));
    }
    if (waits && !Over()) return absl::OkStatus();
    if (waits) {
      lines.insert(lines.begin(), InterruptCatcher::Caught()
                                      ? "interrupted"
                                      : fmt::format("--wait is over after {:g} s", drain_.wait));
    }
    return OutOfOrder("{}", absl::StrJoin(lines, "\n"));
  }

  // Does what can be done for one job now.
  absl::Status Evict(const SurveyedJob& job, Exit& exit) {
    const Share& share = *ShareHere(job);
    if (std::ranges::any_of(job.outdated, [&](const Share& each) { return IsHere(each); })) {
      exit.outdated = exit.outdated.value_or(Clock::now());
      if (job.Held() && Clock::now() < *exit.outdated + kTimeToBeDismissed) {
        Say(job, "it has gone on without this server");
        return absl::OkStatus();
      }
      if (!job.Census().Whole()) {
        return OutOfOrder(
            "its share here is outdated, but the rest of the job is not whole; bring its servers "
            "back, or remove it with `farstep job rm {}`",
            job.id());
      }
      Say(job, "removing an outdated share", /*at_once=*/true);
      return share.Remove(timeout_);
    }
    if (share.job.arriving()) {
      Say(job, "waiting for its move to this server to end");
    } else if (!job.Held() && !job.summary.keep()) {
      Say(job, "waiting for the server to free it, since it has neither trainers nor a name");
    } else if (!job.replicated()) {
      return Move(job);
    } else if (job.Held()) {
      return Await(job, share, exit);
    } else if (exit.rebuilt) {
      if (drain_.degrade && flag_ != v1::DRAINING_DEGRADE) return absl::OkStatus();
      return Stuck("no other server has taken its copies");
    } else if (IsIdle(flags_, job)) {
      FARSTEP_RETURN_IF_ERROR(Rebuild(job));
      exit.rebuilt = true;
    }
    return absl::OkStatus();
  }

  absl::Status Stuck(const std::string& obstacle) const {
    return Error(absl::StatusCode::kResourceExhausted, "{}; give other servers in --to{}", obstacle,
                 drain_.degrade ? "" : ", or let it go on with one copy by --degrade");
  }

  absl::Status Move(const SurveyedJob& job) {
    Destination to{Staying(job), drain_.wait, [this] { return Over(); }};
    std::ranges::move(Newcomers(job), std::back_inserter(to.servers));
    if (!job.replicated() && std::ssize(job.shares) < job.summary.servers_size()) {
      return OutOfOrder(
          "it has no replicas, and is not whole on {}; bring them back, or remove it with "
          "`farstep job rm {}`",
          Printable(absl::StrJoin(job.summary.servers(), ",")), job.id());
    }
    if (to.servers.empty()) return OutOfOrder("it has no other server; give some in --to");
    Say(job, "moving it to " + Printable(absl::StrJoin(to.servers, ",")), /*at_once=*/true);
    ClientFlags own = flags_;
    own.servers = absl::StrJoin(job.summary.servers(), ",");
    return MoveTo(own, job, to);
  }

  absl::Status Rebuild(const SurveyedJob& job) {
    Say(job, "it has no trainers, so this command makes its copies", /*at_once=*/true);
    JobOptions options = TakeoverOptions(flags_, job);
    options.spares = Newcomers(job);
    options.interrupted = [this] { return Over(); };
    FARSTEP_ASSIGN_OR_RETURN(const auto opened, client::CoordinatedJob::Open(options));
    return opened->Rebuild();
  }

  // Its trainers have seen the flag, and leave in the course of their steps.
  absl::Status Await(const SurveyedJob& job, const Share& share, Exit& exit) {
    exit.rebuilt = false;
    const std::string obstacle = Printable(job.summary.obstacle());
    const int64_t bytes = share.job.memory() + share.job.spilled();
    Say(job, fmt::format("{} is left, for its trainers' next steps to move{}", FormatBytes(bytes),
                         obstacle.empty() ? "" : " (" + obstacle + ")"));
    const std::tuple standing(bytes, job.summary.view().number(), flag_);
    if (std::exchange(exit.standing, standing) != standing || obstacle.empty()) {
      exit.since = Clock::now();
      exit.version = job.summary.version();
    }
    const size_t staying = Staying(job).size();
    const bool too_few = staying < (flag_ == v1::DRAINING_DEGRADE ? 1 : 2);
    if (job.summary.version() < exit.version + kStepsToBeStuck ||
        Clock::now() < exit.since + (too_few ? kStuckWithoutServers : kStuckWithServers)) {
      return absl::OkStatus();
    }
    if (MayOfferSpares(job)) {
      exit.offered_spares = true;
      absl::Status status = staying + Newcomers(job).size() < 2 ? Stuck(obstacle) : Move(job);
      if (status.ok() || !drain_.degrade) return status;
      Say(job, MessageOf(status), /*at_once=*/true);
    }
    return drain_.degrade && flag_ != v1::DRAINING_DEGRADE ? absl::OkStatus() : Stuck(obstacle);
  }

  const ClientFlags& flags_;
  const DrainFlags& drain_;
  const Connector& connect_;
  const Surveyed& server_;
  const Clock::duration timeout_ = Seconds(flags_.timeout);
  const Clock::time_point deadline_ = Clock::now() + Seconds(drain_.wait);
  v1::Draining flag_ = v1::DRAINING_NO;
  std::vector<Surveyed> spares_;
  std::map<uint64_t, Exit> exits_;
};

}  // namespace

absl::Status Drain(const ClientFlags& flags, const DrainFlags& drain) {
  FARSTEP_RETURN_IF_ERROR(ParseServer(flags.servers).status());
  if (!drain.to.empty()) {
    FARSTEP_RETURN_IF_ERROR(
        At("--to", client::CheckServers(SplitAddresses(drain.to), /*parse=*/true)));
  }
  FARSTEP_ASSIGN_OR_RETURN(const Connector connect, client::MakeConnector(flags.credentials));
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<Surveyed> servers, Survey(flags, connect));
  if (servers.size() != 1) {
    return Invalid("{} stands for {} servers; name one of them, as `farstep status` shows it",
                   flags.servers, servers.size());
  }
  const Surveyed& server = servers[0];
  FARSTEP_RETURN_IF_ERROR(server.status);
  if (!server.description.replicates()) {
    return Error(absl::StatusCode::kUnimplemented,
                 "server {} is too old to be drained; use `farstep job move` for each of its jobs",
                 flags.servers);
  }
  if (drain.undo) {
    FARSTEP_RETURN_IF_ERROR(SetDraining(server, v1::DRAINING_NO, Seconds(flags.timeout)));
    fmt::print("{} takes jobs again\n", flags.servers);
    return absl::OkStatus();
  }
  const InterruptCatcher catcher;
  FARSTEP_RETURN_IF_ERROR(Drainer(flags, drain, connect, server).Run());
  fmt::print("{} is empty, and takes no new job until it is restarted\n", flags.servers);
  return absl::OkStatus();
}

}  // namespace farstep::cli
