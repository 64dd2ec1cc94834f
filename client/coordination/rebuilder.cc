#include "client/coordination/rebuilder.h"

#include <algorithm>
#include <utility>

#include "client/base/proto_convert.h"
#include "client/coordination/joining.h"
#include "client/coordination/publishing.h"
#include "common/base/bytes.h"
#include "common/base/log.h"

namespace farstep::client {
namespace {

constexpr double kLeastEffort = 1.0 / 64;
constexpr int kMostDoublings = 7;

bool EndsTheStep(const absl::Status& status) {
  return absl::IsCancelled(status) || absl::IsAborted(status);
}

}  // namespace

Rebuilder::Rebuilder(ServerGroup& servers, const Catalog& catalog, bool networked)
    : servers_(servers),
      catalog_(catalog),
      failover_(FailoverOf(servers.options())),
      recruiter_(servers.options(), *servers.monitor(), servers.join_info().job(), networked) {}

Rebuilder::Situation Rebuilder::Now() const {
  Situation now{servers_.monitor()->view_number(), servers_.monitor()->draining()};
  for (int server = 0; server < servers_.size(); ++server) {
    if (servers_.client(server).given_up()) {
      now.draining[server] = v1::DRAINING_NO;
    } else if (!destination_.empty() &&
               !destination_.contains(servers_.join_info().incarnations(server))) {
      now.draining[server] = v1::DRAINING_YES;
    }
  }
  return now;
}

bool Rebuilder::HoldsChunks(int server) const {
  return std::ranges::any_of(pairs_, [&](Pair pair) { return pair.Has(server); });
}

void Rebuilder::Committed(const v1::Progress& progress) {
  const bool grown = !progress_ || progress_->tensor_steps_size() != progress.tensor_steps_size();
  progress_ = progress;
  republishing_ = false;
  if (std::exchange(relocating_, false) || grown) {
    pairs_.clear();
    for (const Catalog::Entry& entry : catalog_) AddPairs(entry.spec, pairs_);
    servers_.decider()->KeepOnly(pairs_);
    if (nothing_to_copy_) planned_in_.reset();
  }
  const auto whole = [&](Pair pair) {
    return pair.primary != pair.backup && !servers_.client(pair.primary).given_up() &&
           !servers_.client(pair.backup).given_up();
  };
  const bool degraded = !std::ranges::all_of(pairs_, whole);
  if (std::exchange(degraded_, degraded) && !degraded) {
    const bool together = std::ranges::any_of(pairs_, [&](Pair pair) {
      return servers_.client(pair.primary).host() == servers_.client(pair.backup).host();
    });
    Log(Severity::kNotice, fmt::format("every chunk of the job has two copies again{}",
                                       together ? ", but not on two hosts" : ""));
  }

  Situation now = Now();
  if (progress.loading() || (planned_in_ == now && Clock::now() < next_plan_)) return;
  const auto stays = [](v1::Draining draining) { return draining == v1::DRAINING_NO; };
  if (!degraded && newcomers_.empty() && std::ranges::all_of(now.draining, stays)) {
    nothing_to_copy_ = true;
    return SetObstacle(absl::OkStatus());
  }
  // A spare that is at hand would only take the copies from the survivors again.
  if (destination_.empty() && !recruiter_.Exhausted()) return;
  std::vector<ReplicaPlanner::Server> members;
  members.reserve(servers_.size());
  for (int server = 0; server < servers_.size(); ++server) {
    members.push_back({.leaving = !stays(now.draining[server]),
                       .newcomer = newcomers_.contains(server),
                       .host = servers_.client(server).host()});
  }
  if (planned_in_ != now) failures_in_a_row_ = 0;
  planned_in_ = std::move(now);
  nothing_to_copy_ = false;
  stager_.emplace(servers_, catalog_, std::move(members), effort_, thread_);
}

absl::Status Rebuilder::Add(const Recruiter::Candidate& candidate) {
  FARSTEP_RETURN_IF_ERROR(
      AddMember(servers_, catalog_, *progress_, candidate.address, candidate.description));
  newcomers_.insert(servers_.size() - 1);
  Log(Severity::kNotice, fmt::format("server {} has joined the job", candidate.address));
  return absl::OkStatus();
}

absl::Status Rebuilder::RetireServers(const Situation& now) {
  std::vector<int> retiring;
  ServerSet rest(servers_.size());
  for (const int server : servers_.Live()) rest[server] = true;
  for (const int server : servers_.Live()) {
    // The last commit has left the ranks' states with others only if it knew of this.
    if (now.draining[server] == v1::DRAINING_NO || server >= std::ssize(leaving_) ||
        !leaving_[server]) {
      continue;
    }
    const bool stuck = nothing_to_copy_ && planned_in_ == now;
    if (HoldsChunks(server) && !(stuck && now.draining[server] == v1::DRAINING_DEGRADE)) continue;
    rest[server] = false;
    if (servers_.decider()->Suffice(rest)) {
      retiring.push_back(server);
    } else {
      rest[server] = true;
    }
  }
  if (retiring.empty()) return absl::OkStatus();
  // A published version stays where its chunks were, so readers first get another.
  if (republished_for_ != retiring && !progress_->loading()) {
    republished_for_ = retiring;
    FARSTEP_ASSIGN_OR_RETURN(const Descriptions descriptions, servers_.Describe());
    if (OfferOf(servers_, descriptions).any) {
      FARSTEP_RETURN_IF_ERROR(AdmitVersions(servers_));
      republishing_ = true;
      return absl::OkStatus();
    }
  }
  // One that is being drained is welcome back, even if a move is what empties it.
  const std::vector<v1::Draining> drained = servers_.monitor()->draining();
  FARSTEP_RETURN_IF_ERROR(servers_.ChangeView([&](v1::View& view) {
    for (const int server : retiring) {
      view.mutable_members(server)->set_given_up(true);
      view.mutable_members(server)->set_left(!destination_.empty() &&
                                             drained[server] == v1::DRAINING_NO);
    }
  }));
  for (const int server : retiring) {
    Log(Severity::kNotice,
        fmt::format("server {} has left the job", servers_.client(server).address()));
  }
  return absl::OkStatus();
}

absl::Status Rebuilder::ChangeMembers() {
  const Situation now = Now();
  if (republishing_) republished_for_.clear();  // That attempt was not committed.
  republishing_ = false;
  absl::Status status;
  if (progress_ && progress_->tensor_steps_size() == catalog_.size()) {
    status = RetireServers(now);
    for (const Recruiter::Candidate& candidate : recruiter_.Take()) {
      if (!status.ok() || republishing_ || !destination_.empty()) break;
      status = At("server " + candidate.address + " has not joined the job", Add(candidate));
      if (absl::IsInvalidArgument(status)) recruiter_.Refuse(candidate.description.incarnation());
    }
  }
  leaving_.clear();
  for (const v1::Draining each : now.draining) leaving_.push_back(each != v1::DRAINING_NO);
  if (status.ok() || EndsTheStep(status)) return status;
  SetObstacle(status);
  // A view that has not reached every server holds up the seal, which then reports the cause.
  return servers_.AddNewMembers();
}

absl::Status Rebuilder::AddRelocations(const std::set<ChunkId>& unforwarded, v1::Record& draft) {
  std::map<ChunkId, Pair> relocations;
  if (stager_) {
    absl::StatusOr<ChunkStager::Result> result =
        stager_->CatchUp(republishing_ || servers_.options().publish_every > 0);
    stager_.reset();
    if (EndsTheStep(result.status())) return result.status();
    if (!result.ok()) result = ChunkStager::Result{.failure = result.status()};
    Review(*result);
    relocations = std::move(result->ready);
  }
  for (const ChunkId id : unforwarded) {
    const int primary = PairOf(catalog_[id.tensor].spec, id.chunk).primary;
    relocations[id] = {primary, primary};
  }
  for (const auto& [id, pair] : relocations) {
    if (!servers_.decider()->Keep(pair)) continue;
    *draft.add_relocations() = RelocationOf(id, pair);
    relocating_ = true;
    const Catalog::Entry& entry = catalog_[id.tensor];
    if (pair.primary != pair.backup && LayoutOf(entry.spec).trained()) {
      copied_parameters_ += ChunkSize(entry.elements, id.chunk);
    }
  }
  return absl::OkStatus();
}

void Rebuilder::Review(const ChunkStager::Result& result) {
  next_plan_ = Clock::now();
  if (!result.failure.ok()) {
    if (absl::IsDeadlineExceeded(result.failure)) effort_ = std::max(effort_ / 2, kLeastEffort);
    next_plan_ += failover_ * (1 << std::min(failures_in_a_row_++, kMostDoublings));
    // The loss of a server has been logged, and changes the plan.
    if (!IsGivenUp(result.failure)) SetObstacle(At("a copy has failed", result.failure));
    return;
  }
  failures_in_a_row_ = 0;
  effort_ = std::min(effort_ * 1.25, 1.0);
  nothing_to_copy_ = !result.planned_any;
  if (!nothing_to_copy_) return SetObstacle(absl::OkStatus());
  // One that has joined since the plan has yet to get its share.
  if (planned_in_ && std::ssize(planned_in_->draining) == servers_.size()) newcomers_.clear();
  // Another job may free some memory.
  next_plan_ += 3 * failover_;
  SetObstacle(
      result.unplaced == 0
          ? absl::OkStatus()
          : Error(
                absl::StatusCode::kResourceExhausted,
                "no other server has room for another copy of {} of its state, or none is running",
                FormatBytes(result.unplaced)));
}

void Rebuilder::SetObstacle(absl::Status obstacle) {
  if (obstacle.message() == obstacle_.message()) return;
  if (!obstacle.ok() && destination_.empty()) LogWarning("{}", MessageOf(obstacle));
  servers_.monitor()->SetObstacle(Shortened(MessageOf(obstacle)));
  obstacle_ = std::move(obstacle);
}

absl::Status Rebuilder::Recruit(const std::vector<Recruiter::Candidate>& servers) {
  for (const Recruiter::Candidate& server : servers) FARSTEP_RETURN_IF_ERROR(Add(server));
  if (!destination_.empty()) return absl::OkStatus();
  recruiter_.Look(/*patient=*/false);
  for (const Recruiter::Candidate& server : recruiter_.Take()) {
    FARSTEP_RETURN_IF_ERROR(Add(server));
  }
  recruiter_.Look();
  return absl::OkStatus();
}

void Rebuilder::MoveTo(std::set<uint64_t> incarnations) {
  destination_ = std::move(incarnations);
  planned_in_.reset();
}

bool Rebuilder::HasArrived() const {
  std::set<uint64_t> live;
  for (const int server : servers_.Live()) live.insert(servers_.join_info().incarnations(server));
  return live == destination_;
}

absl::StatusOr<bool> Rebuilder::AwaitCopies() {
  if (stager_) {
    FARSTEP_RETURN_IF_ERROR(stager_->AwaitStaged());
    return true;
  }
  const Situation now = Now();
  if (planned_in_ == now && !nothing_to_copy_) {
    // It has failed, and would wait before it tried again.
    constexpr int kMostFailures = 4;
    next_plan_ = Clock::now();
    return failures_in_a_row_ < kMostFailures;
  }
  if (destination_.empty() && !recruiter_.Exhausted()) {
    recruiter_.Look();
    return true;
  }
  ServerSet rest(servers_.size());
  bool leaves = false;
  for (const int server : servers_.Live()) {
    const bool may_leave = now.draining[server] == v1::DRAINING_DEGRADE ||
                           (now.draining[server] == v1::DRAINING_YES && !HoldsChunks(server));
    rest[server] = !may_leave;
    leaves |= may_leave;
  }
  const bool due = degraded_ || !newcomers_.empty() ||
                   std::ranges::count(now.draining, v1::DRAINING_NO) < servers_.size();
  return (due && planned_in_ != now) || (leaves && servers_.decider()->Suffice(rest));
}

}  // namespace farstep::client
