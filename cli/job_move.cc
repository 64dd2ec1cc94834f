#include "cli/job_move.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "absl/strings/str_join.h"
#include "cli/interrupt.h"
#include "cli/takeover.h"
#include "client/base/proto_convert.h"
#include "client/coordination/heartbeat.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/net/address.h"
#include "common/protocol/error_detail.h"

namespace farstep::cli {
namespace {

// While no answer comes, the job is looked at this often.
constexpr std::chrono::seconds kLookAtJobEvery{1};

// As their user wrote them: a name that stands for several servers comes once.
std::set<std::string> Names(const std::vector<std::string>& addresses) {
  std::set<std::string> names;
  for (const std::string& address : addresses) {
    names.insert(ParseServer(address).value_or(ServerAddress()).Unpinned());
  }
  return names;
}

// A request to a job's trainers, which one of its servers carries.
class MoveRequest {
 public:
  // `arrivals` are the destination's servers, and matter only with replicas.
  MoveRequest(const ClientFlags& flags, const Destination& to, std::vector<Surveyed> arrivals)
      : to_(to), arrivals_(std::move(arrivals)), timeout_(Seconds(flags.timeout)) {}

  bool IsMetBy(const v1::View& view) const {
    const auto& members = view.members();
    const auto staying = [&](const v1::Member& member) { return Stays(member); };
    return std::ranges::count(members, false, &v1::Member::given_up) == std::ssize(arrivals_) &&
           std::ranges::count_if(members, staying) == std::ssize(arrivals_);
  }

  // Returns nothing if no answer will come that way, because the trainers or the server have left.
  std::optional<absl::Status> Send(const SurveyedJob& job) {
    const Share& carrier = CarrierOf(job);
    const client::Topic requests{{carrier.client}, {carrier.Stamp()}, kOperatorTopic};
    const client::Topic answers{
        {carrier.client}, {carrier.Stamp()}, fmt::format("wish {:x}", RandomId())};
    v1::OperatorRequest request;
    request.set_topic(answers.name);
    request.mutable_move_to()->Add(to_.servers.begin(), to_.servers.end());
    absl::Status status = requests.Post(request.SerializeAsString(), timeout_);
    if (!status.ok() && !job.replicated()) return status;
    if (!std::exchange(announced_, true)) {
      fmt::print(stderr, "waiting for the trainers' next step\n");
    }
    for (std::string note;;) {
      const bool waits = status.ok() || IsSilence(status);
      const bool over = to_.cancelled() || Clock::now() >= deadline_;
      if (absl::IsNotFound(status) && !job.replicated()) return AfterDeparture(status);
      if (!over && !status.ok() && IsFutile(job, carrier, /*begun=*/!note.empty())) {
        requests.Post("", std::min<Clock::duration>(timeout_, kLookAtJobEvery)).IgnoreError();
        return std::nullopt;
      }
      if (over || !waits) break;
      const absl::StatusOr<std::string> next =
          answers.Watch(note, std::min<Clock::duration>(kLookAtJobEvery, deadline_ - Clock::now()),
                        to_.cancelled);
      status = next.status();
      if (!next.ok()) continue;
      note = *next;
      deadline_ = Clock::now() + Seconds(to_.wait);
      if (v1::Beat beat; beat.ParseFromString(note) && beat.has_result()) {
        return client::FromWire(beat.result());
      }
    }
    requests.Post("", timeout_).IgnoreError();
    if (to_.cancelled()) {
      status = absl::CancelledError("the call was cancelled");
    } else if (Clock::now() >= deadline_) {
      status = Error(absl::StatusCode::kDeadlineExceeded,
                     "the trainers have not answered for {:g} s", to_.wait);
    }
    return At("the request is withdrawn, unless the move has begun", status);
  }

 private:
  bool Stays(const v1::Member& member) const {
    return !member.given_up() && std::ranges::any_of(arrivals_, [&](const Surveyed& server) {
      return server.status.ok() ? server.description.incarnation() == member.incarnation()
                                : server.client->address() == member.address();
    });
  }

  // With replicas, rank 0 hears of a request from any server, and one that stays has the answer.
  const Share& CarrierOf(const SurveyedJob& job) const {
    if (!job.replicated()) return job.shares[0];
    const auto staying = std::ranges::find_if(job.shares, [&](const Share& share) {
      return Stays(job.summary.view().members(static_cast<int>(share.job.server())));
    });
    return staying == job.shares.end() ? job.shares[0] : *staying;
  }

  // A job without replicas ends with its move, and its topics with it.
  absl::Status AfterDeparture(const absl::Status& status) const {
    const v1::ErrorDetail detail = DetailOf(status);
    const std::vector moved_to(detail.servers().begin(), detail.servers().end());
    return Names(moved_to) == Names(to_.servers) ? absl::OkStatus() : status;
  }

  bool IsFutile(const SurveyedJob& job, const Share& carrier, bool begun) const {
    const Surveyed server = Survey(carrier.client, timeout_);
    const auto& jobs = server.description.jobs();
    const auto now = std::ranges::find(jobs, job.summary.id(), &v1::JobSummary::id);
    if (now == jobs.end()) return job.replicated();
    if (begun) return false;
    return (now->keep() && now->holders() == 0) || (job.replicated() && IsMetBy(now->view()));
  }

  const Destination& to_;
  const std::vector<Surveyed> arrivals_;
  const Clock::duration timeout_;
  Clock::time_point deadline_ = Clock::now() + Seconds(to_.wait);
  bool announced_ = false;
};

absl::Status MoveIdleJob(const ClientFlags& flags, const SurveyedJob& job, const Destination& to) {
  JobOptions options = TakeoverOptions(flags, job);
  options.timeout = to.wait;
  options.interrupted = to.cancelled;
  FARSTEP_ASSIGN_OR_RETURN(const auto opened, Job::Open(options));
  return opened->Move(to.servers).status();
}

}  // namespace

absl::Status MoveTo(const ClientFlags& flags, SurveyedJob job, const Destination& to) {
  ClientFlags around = flags;
  std::vector<Surveyed> arrivals;
  if (job.replicated()) {
    around.servers = absl::StrJoin(to.servers, ",");
    FARSTEP_ASSIGN_OR_RETURN(arrivals, Survey(around));
    for (const Share& share : job.shares) around.servers += "," + share.client->address();
  }
  MoveRequest request(flags, to, std::move(arrivals));
  for (;;) {
    if (!job.replicated() && job.shares[0].job.server() != 0) {
      return Invalid("job {} lives on {}; list them in --servers", Quoted(job.summary.name()),
                     Printable(absl::StrJoin(job.summary.servers(), ",")));
    }
    if (job.summary.keep() && IsIdle(flags, job)) return MoveIdleJob(flags, job, to);
    if (const std::optional<absl::Status> answer = request.Send(job)) return *answer;
    FARSTEP_ASSIGN_OR_RETURN(job, FindJob(around, job.id()));
    if (job.replicated() && request.IsMetBy(job.summary.view())) return absl::OkStatus();
  }
}

absl::Status MoveJob(const ClientFlags& flags, const std::string& name, const MoveFlags& move) {
  const Destination to{SplitAddresses(move.to), move.wait, InterruptCatcher::Caught};
  FARSTEP_RETURN_IF_ERROR(At("--to", client::CheckServers(to.servers, /*parse=*/true)));
  FARSTEP_ASSIGN_OR_RETURN(SurveyedJob job, FindJob(flags, name));
  const InterruptCatcher catcher;
  FARSTEP_RETURN_IF_ERROR(MoveTo(flags, std::move(job), to));
  fmt::print("job {} is on {}\n", Quoted(name), Printable(absl::StrJoin(to.servers, ",")));
  return absl::OkStatus();
}

}  // namespace farstep::cli
