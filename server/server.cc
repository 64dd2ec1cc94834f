#include "server/server.h"

#include <algorithm>
#include <optional>
#include <system_error>
#include <type_traits>
#include <utility>

#include "absl/strings/str_join.h"
#include "common/base/bytes.h"
#include "common/base/log.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/protocol/error_detail.h"
#include "common/protocol/limits.h"
#include "kernels/cpu/kernels.h"
#include "server/job/job.h"

namespace farstep::server {
namespace {

absl::Status Stopping() { return absl::UnavailableError("the server is stopping"); }

absl::Status Moved(const v1::Move& move) {
  v1::ErrorDetail detail;
  detail.set_reason(v1::REASON_MOVED);
  *detail.mutable_servers() = move.to().servers();
  return WithDetail(Error(absl::StatusCode::kNotFound, "the job has moved to {}",
                          Printable(absl::StrJoin(move.to().servers(), ","))),
                    detail);
}

absl::Status CheckMove(const v1::Move& move) {
  constexpr size_t kMaxBytes = 128 << 10;
  const auto is_home = [](const v1::Home& home) {
    return !home.servers().empty() && home.servers_size() == home.incarnations_size();
  };
  if (is_home(move.from()) && is_home(move.to()) && move.from().job() != move.to().job() &&
      move.ByteSizeLong() <= kMaxBytes) {
    return absl::OkStatus();
  }
  return Invalid("a move needs two jobs and their servers, in at most {} bytes", kMaxBytes);
}

absl::Status CheckCreateRequest(const v1::CreateRequest& request) {
  if (request.has_move()) FARSTEP_RETURN_IF_ERROR(CheckMove(request.move()));
  if (request.has_move() && request.has_join()) return Invalid("a successor cannot join a job");
  const auto is_name = [](const std::string& name) {
    return !name.empty() && std::ssize(name) <= kMaxNameBytes;
  };
  if (request.stamp().job() == 0) return Invalid("a job needs an id");
  if (!is_name(request.name()) ||
      !std::all_of(request.servers().begin(), request.servers().end(), is_name)) {
    return Invalid("a job's name and its servers' addresses must have 1 to {} bytes",
                   kMaxNameBytes);
  }
  if (request.ranks() < 1 || request.ranks() > kMaxRanks) {
    return Invalid("a job must have 1 to {} ranks, not {}", kMaxRanks, request.ranks());
  }
  if (request.servers_size() > kMaxServers ||
      std::cmp_greater_equal(request.server(), request.servers_size())) {
    return Invalid("a job must have 1 to {} servers, this one among them", kMaxServers);
  }
  return absl::OkStatus();
}

// The job, or the part of it that answers a call by itself.
template <typename Part>
Part& PartOf(Job& job) {
  if constexpr (std::is_same_v<Part, SnapshotManager>) {
    return job.snapshots();
  } else if constexpr (std::is_same_v<Part, Publisher>) {
    return job.publisher();
  } else {
    return job;
  }
}

}  // namespace

Server::Server(const ServerOptions& options)
    : options_(options),
      incarnation_(RandomId()),
      workers_(std::make_unique<Workers>(options.threads)),
      memory_(options.memory, *workers_, options.available),
      tier_(options.spill ? Tier::Start(*options.spill, memory_, workers_->nodes())
                          : std::unique_ptr<Tier>()),
      data_dir_(options.data_dir),
      reaper_([this] { Reap(); }) {
  try {
    sweeper_ = std::thread([this] { Sweep(); });
  } catch (const std::system_error&) {
    Stop();
    reaper_.join();
    throw;
  }
  LogInfo("kernel: {}, {} threads on {} NUMA node{}, memory: {}", kernels::InstructionSet(),
          workers_->threads(), workers_->nodes(), workers_->nodes() > 1 ? "s" : "",
          FormatBytes(options.memory));
}

Server::~Server() {
  Stop();
  reaper_.join();
  sweeper_.join();
  if (tier() != nullptr) tier()->pool().Drain();
  // Queued updates hold blocks, which must go before `memory_`.
  workers_.reset();
}

void Server::Stop() {
  std::map<uint64_t, std::shared_ptr<Job>> jobs;
  {
    const MutexLock lock(mutex_);
    stopped_ = true;
    jobs.swap(jobs_);
    stopped_changed_.NotifyAll();
  }
  for (const auto& [id, job] : jobs) job->End(Stopping());
}

// In the same process a frame is a copy by the caller's thread, and more than this many add no
// memory bandwidth.
int Server::Lanes() const { return std::min(options_.threads, 16); }

const std::map<const google::protobuf::Descriptor*, Server::Handler>& Server::Handlers() {
  const auto route = []<typename Owner, typename Request, typename Reply>(
                         absl::Status (Owner::*method)(const Request&, Reply&, const Call&)) {
    Handler handler = [method](Server& server, const Call& call) -> absl::Status {
      const auto& request = static_cast<const Request&>(call.request);
      auto& reply = static_cast<Reply&>(call.reply);
      if constexpr (std::is_same_v<Owner, Server>) {
        return (server.*method)(request, reply, call);
      } else {
        FARSTEP_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, server.Find(request.stamp()));
        return (PartOf<Owner>(*job).*method)(request, reply, call);
      }
    };
    return std::pair(Request::descriptor(), std::move(handler));
  };
  static const auto* const kHandlers =
      new std::map<const google::protobuf::Descriptor*, Handler>{route(&Server::Describe),
                                                                 route(&Server::Create),
                                                                 route(&Server::Leave),
                                                                 route(&Server::Remove),
                                                                 route(&Job::Attach),
                                                                 route(&Job::Register),
                                                                 route(&Job::Push),
                                                                 route(&Job::Seal),
                                                                 route(&Job::Commit),
                                                                 route(&Job::Discard),
                                                                 route(&Job::Pull),
                                                                 route(&Job::Post),
                                                                 route(&Server::Probe),
                                                                 route(&SnapshotManager::Freeze),
                                                                 route(&SnapshotManager::Thaw),
                                                                 route(&Job::Dump),
                                                                 route(&Job::Load),
                                                                 route(&Job::Publish),
                                                                 route(&Publisher::Follow),
                                                                 route(&Publisher::Lease),
                                                                 route(&Server::Switch),
                                                                 route(&Job::Fetch),
                                                                 route(&Server::Ping),
                                                                 route(&Job::CatchUp),
                                                                 route(&Job::PullSums),
                                                                 route(&Server::Drain)};
  return *kHandlers;
}

absl::Status Server::Invoke(const Call& call) {
  call.reply.Clear();
  if (!WaitsForRanks(call.request)) return Handlers().at(call.request.GetDescriptor())(*this, call);
  Mutex mutex;
  CondVar ended;
  std::optional<absl::Status> result;
  Begin(call, [&](const absl::Status& status) {
    const MutexLock lock(mutex);
    result = status;
    ended.NotifyAll();
  });
  const MutexLock lock(mutex);
  while (!result) ended.Wait(mutex);
  return *result;
}

void Server::Begin(const Call& call, Done done) {
  call.reply.Clear();
  const absl::StatusOr<std::shared_ptr<Job>> job = Find(*StampOf(call.request));
  job.ok() ? (*job)->membership().Begin(call, std::move(done)) : done(job.status());
}

void Server::OfferWeights(const v1::Stamp& stamp, const std::shared_ptr<WeightTargets>& targets) {
  // The seal reports a job that is missing.
  if (const auto job = Find(stamp); job.ok()) (*job)->OfferWeights(stamp, targets);
}

absl::Status Server::CheckServing(const v1::Stamp& stamp) const {
  if (stopped_) return Stopping();
  if (stamp.incarnation() == incarnation_) return absl::OkStatus();
  return WithReason(
      absl::NotFoundError("the server has restarted, and the state that it held is gone"),
      v1::REASON_RESTARTED);
}

absl::StatusOr<std::shared_ptr<Job>> Server::Find(const v1::Stamp& stamp) {
  const MutexLock lock(mutex_);
  FARSTEP_RETURN_IF_ERROR(CheckServing(stamp));
  const auto found = jobs_.find(stamp.job());
  if (found != jobs_.end()) return found->second;
  for (const v1::Move& move : departures_) {
    if (move.from().job() == stamp.job()) return Moved(move);
  }
  for (const auto& [id, reason] : losses_) {
    if (id == stamp.job()) return reason;
  }
  return Error(absl::StatusCode::kNotFound,
               "the server has no job {:016x}: it was removed, or freed after its trainers had "
               "been out of reach for --abandon-after",
               stamp.job());
}

std::vector<std::shared_ptr<Job>> Server::Jobs() {
  const MutexLock lock(mutex_);
  std::vector<std::shared_ptr<Job>> jobs;
  jobs.reserve(jobs_.size());
  for (const auto& [id, job] : jobs_) jobs.push_back(job);
  return jobs;
}

std::map<uint64_t, JobStats> Server::Activities() {
  std::map<uint64_t, JobStats> activities;
  for (const auto& job : Jobs()) activities[job->create_request().stamp().job()] = job->stats();
  return activities;
}

absl::Status Server::Describe(const v1::DescribeRequest&, v1::DescribeReply& reply, const Call&) {
  reply.set_incarnation(incarnation_);
  reply.set_version(FARSTEP_VERSION);
  reply.set_rank_sets(true);
  for (const v1::Coding coding : {v1::CODING_INT8, v1::CODING_INT4}) reply.add_codings(coding);
  reply.set_early_weights(true);
  reply.set_instruction_set(std::string(kernels::InstructionSet()));
  reply.set_threads(workers_->threads());
  reply.set_memory_budget(memory_.budget());
  reply.set_memory_used(memory_.used());
  reply.set_memory_free(memory_.Free());
  for (int rule = v1::Rule_MIN; rule <= v1::Rule_MAX; ++rule) {
    reply.add_rules(static_cast<v1::Rule>(rule));
  }
  for (int moments = v1::Moments_MIN; moments <= v1::Moments_MAX; ++moments) {
    reply.add_moments(static_cast<v1::Moments>(moments));
  }
  reply.set_averages(true);
  reply.set_publishes(true);
  reply.set_operator_snapshots(true);
  reply.set_replicates(true);
  reply.set_host(options_.host);
  reply.set_draining(draining_);
  if (tier() != nullptr) *reply.mutable_spill() = tier()->Describe();
  for (const auto& job : Jobs()) *reply.add_jobs() = job->Summary();
  // After the jobs, so that one that moves meanwhile is seen twice rather than not at all.
  const MutexLock lock(mutex_);
  for (const v1::Move& move : departures_) *reply.add_departures() = move;
  for (const v1::Move& move : gone_on_) *reply.add_gone_on() = move;
  // It would otherwise pass for an empty one that can take a job.
  return stopped_ ? Stopping() : absl::OkStatus();
}

absl::StatusOr<bool> Server::CheckRoomFor(const v1::CreateRequest& request,
                                          std::shared_ptr<Job>& earlier) {
  FARSTEP_RETURN_IF_ERROR(CheckServing(request.stamp()));
  for (const auto& [id, job] : jobs_) {
    const v1::CreateRequest& other = job->create_request();
    if (id == request.stamp().job()) {
      if (other.server() == request.server()) return false;
      if (!IsNewer(request.join().view(), job->view())) {
        return Invalid("the job lists this server twice");
      }
      earlier = job;
    } else if (id == request.move().from().job()) {
      earlier = job;
    } else if (request.keep() && other.keep() && other.name() == request.name() &&
               !job->arriving()) {
      return Error(absl::StatusCode::kAlreadyExists,
                   "there is already a job named {}; see `farstep status` and `farstep job rm`",
                   Quoted(request.name()));
    }
  }
  if (draining_ != v1::DRAINING_NO) {
    return OutOfOrder(
        "the server is being drained; list others, or restart it, or run `farstep drain SERVER "
        "--undo`");
  }
  if (std::ssize(jobs_) >= kMaxJobs) {
    return Error(absl::StatusCode::kResourceExhausted, "the server has {} jobs, which is its limit",
                 kMaxJobs);
  }
  // A late repeat would bring back an empty one, which a late Switch would put in charge.
  if (std::ranges::count(latecomers_, std::pair(request.stamp().job(), request.server())) > 0) {
    return absl::NotFoundError("the job has been here, and is gone");
  }
  return true;
}

absl::Status Server::Create(const v1::CreateRequest& request, v1::CreateReply&, const Call&) {
  FARSTEP_RETURN_IF_ERROR(CheckCreateRequest(request));
  const uint64_t id = request.stamp().job();
  const auto make = [&](const std::shared_ptr<Job>& predecessor) {
    return std::make_shared<Job>(
        request, predecessor, Storage{memory_, tier()}, *workers_, data_dir_, options_.connect,
        [this, id](const absl::Status& reason) { DropLostJob(id, reason); });
  };
  std::shared_ptr<Job> job;
  if (request.has_join()) {
    job = make(nullptr);
    FARSTEP_RETURN_IF_ERROR(job->Join(request.join()));
  }
  std::shared_ptr<Job> earlier;
  {
    const MutexLock lock(mutex_);
    FARSTEP_ASSIGN_OR_RETURN(const bool fresh, CheckRoomFor(request, earlier));
    if (!fresh) return absl::OkStatus();
    if (request.has_move() || request.has_join()) {
      if (std::ssize(latecomers_) == kMaxJobs) latecomers_.pop_front();
      latecomers_.emplace_back(id, request.server());
    }
    jobs_[id] = job ? job : make(earlier);
    std::erase_if(losses_, [&](const auto& loss) { return loss.first == id; });
    std::erase_if(gone_on_, [&](const v1::Move& move) { return move.name() == request.name(); });
  }
  if (job && earlier) earlier->End(GivenUp());
  LogInfo("job {}: {}", Quoted(request.name()), job ? "joined" : "created");
  return absl::OkStatus();
}

absl::Status Server::Ping(const v1::PingRequest& request, v1::PingReply& reply, const Call& call) {
  FARSTEP_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, Find(request.stamp()));
  reply.set_draining(draining_);
  absl::Status status = job->Ping(request, reply, call);
  if (ReasonOf(status) != v1::REASON_GIVEN_UP) return status;
  v1::Move whereabouts;
  whereabouts.set_name(job->create_request().name());
  whereabouts.mutable_from()->set_job(request.stamp().job());
  whereabouts.mutable_to()->set_job(request.stamp().job());
  for (const std::string& address : AddressesOf(request.view(), LiveIn(request.view()))) {
    whereabouts.mutable_to()->add_servers(address);
  }
  {
    const MutexLock lock(mutex_);
    // The server may have become a new member meanwhile.
    const auto found = jobs_.find(request.stamp().job());
    if (found == jobs_.end() || found->second != job) return status;
    ForgetJob(request.stamp().job(), status);
    if (job->create_request().keep()) {
      if (std::ssize(gone_on_) == kMaxJobs) gone_on_.pop_front();
      gone_on_.push_back(std::move(whereabouts));
    }
  }
  job->End(status);
  LogInfo("job {}: freed: it has gone on without this server",
          Quoted(job->create_request().name()));
  return status;
}

absl::Status Server::Drain(const v1::DrainRequest& request, v1::DrainReply&, const Call&) {
  if (!v1::Draining_IsValid(request.draining())) return Invalid("there is no such way to drain");
  if (draining_.exchange(request.draining()) != request.draining()) {
    LogInfo("{}", request.draining() == v1::DRAINING_NO ? "taking jobs again" : "draining");
  }
  return absl::OkStatus();
}

absl::Status Server::Leave(const v1::LeaveRequest& request, v1::LeaveReply& reply,
                           const Call& call) {
  const absl::StatusOr<std::shared_ptr<Job>> job = Find(request.stamp());
  if (!job.ok()) return absl::IsNotFound(job.status()) ? absl::OkStatus() : job.status();
  FARSTEP_RETURN_IF_ERROR((*job)->Leave(request, reply, call));
  if (!(*job)->create_request().keep() && (*job)->membership().EveryoneLeft()) {
    Free(request.stamp().job(), "its trainers closed it");
  }
  return absl::OkStatus();
}

absl::Status Server::Remove(const v1::RemoveRequest& request, v1::RemoveReply&, const Call&) {
  if (request.forget()) {
    const MutexLock lock(mutex_);
    const auto of_job = [&](const v1::Move& move) {
      return move.from().job() == request.stamp().job();
    };
    std::erase_if(departures_, of_job);
    std::erase_if(gone_on_, of_job);
  }
  const absl::StatusOr<std::shared_ptr<Job>> job = Find(request.stamp());
  if (!job.ok()) return absl::IsNotFound(job.status()) ? absl::OkStatus() : job.status();
  FARSTEP_RETURN_IF_ERROR((*job)->ForbidTakeover(request.stamp()));
  Free(request.stamp().job(), "it was removed");
  return absl::OkStatus();
}

absl::Status Server::Probe(const v1::ProbeRequest& request, v1::ProbeReply&, const Call&) {
  FARSTEP_ASSIGN_OR_RETURN(const checkpoint::Folder folder, data_dir_.Open(request.folder()));
  FARSTEP_RETURN_IF_ERROR(folder.Read(request.file()).status());
  if (!request.write() || folder.Writable()) return absl::OkStatus();
  return BadFile("the server may not write in {}", Quoted(folder.path()));
}

absl::Status Server::Switch(const v1::SwitchRequest& request, v1::SwitchReply&, const Call& call) {
  const v1::Move& move = request.move();
  FARSTEP_RETURN_IF_ERROR(CheckMove(move));
  if (request.stamp().job() != move.from().job()) return Invalid("the stamp is another job's");
  const absl::StatusOr<std::shared_ptr<Job>> old = Find(request.stamp());
  if (old.ok()) {
    FARSTEP_RETURN_IF_ERROR((*old)->DrainAndClose(request.stamp(), Moved(move), call));
    {
      const MutexLock lock(mutex_);
      std::erase_if(departures_, [&](const v1::Move& earlier) {
        return !move.name().empty() && earlier.name() == move.name();
      });
      if (std::ssize(departures_) == kMaxJobs) departures_.pop_front();
      departures_.push_back(move);
      jobs_.erase(move.from().job());
    }
    (*old)->End(Moved(move));
    LogInfo("job {}: {}", Quoted((*old)->create_request().name()), MessageOf(Moved(move)));
  } else if (!absl::IsNotFound(old.status()) ||
             (request.stamp().has_epoch() && old.status() != Moved(move))) {
    return old.status();
  }
  const std::vector<std::shared_ptr<Job>> jobs = Jobs();
  for (const auto& job : jobs) {
    const uint64_t id = job->create_request().stamp().job();
    if (job->create_request().move().from().job() != move.from().job()) continue;
    if (id == move.to().job()) {
      // While it was arriving, a dead trainer's late Create may have taken its name.
      for (const auto& other : jobs) {
        const v1::JobSummary rival = other->Summary();
        if (rival.id() != id && rival.keep() && rival.name() == move.name() && !rival.arriving() &&
            rival.step() == 0 && job->arriving()) {
          Free(rival.id(), "a job that has moved here has its name");
        }
      }
      job->Arrive();
    } else if (job->arriving()) {
      Free(id, "its move was abandoned");
    }
  }
  return absl::OkStatus();
}

void Server::Free(uint64_t id, const std::string& why) {
  std::shared_ptr<Job> job;
  {
    const MutexLock lock(mutex_);
    auto entry = jobs_.extract(id);
    if (entry.empty()) return;
    job = std::move(entry.mapped());
    std::erase_if(departures_, [&](const v1::Move& move) { return move.to().job() == id; });
  }
  job->End(Error(absl::StatusCode::kNotFound, "the job is gone: {}", why));
  LogInfo("job {}: freed: {}", Quoted(job->create_request().name()), why);
}

void Server::ForgetJob(uint64_t id, const absl::Status& reason) {
  jobs_.erase(id);
  if (std::ssize(losses_) == kMaxJobs) losses_.pop_front();
  losses_.emplace_back(id, reason);
}

void Server::DropLostJob(uint64_t id, const absl::Status& reason) {
  const MutexLock lock(mutex_);
  if (!jobs_.contains(id)) return;
  ForgetJob(id, reason);
  LogWarning("{}", MessageOf(reason));
}

bool Server::SleepUntil(Clock::time_point time) {
  const MutexLock lock(mutex_);
  if (!stopped_) stopped_changed_.WaitUntil(mutex_, time);
  return !stopped_;
}

void Server::Sweep() {
  for (Clock::time_point next = Clock::now(); SleepUntil(next);) {
    next = Clock::now() + kPollInterval;
    for (const auto& job : Jobs()) next = std::min(next, job->membership().Sweep());
  }
}

void Server::Reap() {
  while (SleepUntil(Clock::now() + 5 * kPollInterval)) {
    for (const auto& job : Jobs()) {
      job->snapshots().Expire();
      if (job->Abandoned(options_.abandon_after)) {
        Free(job->create_request().stamp().job(), "its trainers are gone");
      }
    }
    if (tier() != nullptr) tier()->Tidy();
  }
}

}  // namespace farstep::server
