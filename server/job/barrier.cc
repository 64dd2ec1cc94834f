#include "server/job/barrier.h"

#include <algorithm>
#include <functional>
#include <string_view>
#include <unordered_set>
#include <utility>

#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/protocol/limits.h"

namespace farstep::server {
namespace {

// The first rank gets all of a round's notes in one reply.
constexpr int64_t kMaxRoundBytes = kMaxMessageBytes - 16 * kMaxRanks;
// What one set can come to, with its current round and the one before. More sets get no more.
constexpr int64_t kMaxHeldBytes = 2 * kMaxRoundBytes;

std::vector<uint32_t> SetOf(const v1::MeetRequest& request) {
  return {request.among().begin(), request.among().end()};
}

std::optional<size_t> PlaceIn(const std::vector<uint32_t>& set, uint32_t rank) {
  if (set.empty()) return rank;
  const auto found = std::ranges::find(set, rank);
  if (found == set.end()) return std::nullopt;
  return found - set.begin();
}

}  // namespace

std::string NameRanks(const std::vector<uint32_t>& ranks) {
  const int64_t shown = std::min<int64_t>(std::ssize(ranks), 32);
  const int64_t more = std::ssize(ranks) - shown;
  return fmt::format("rank{} {}{}", shown > 1 ? "s" : "",
                     absl::StrJoin(ranks.begin(), ranks.begin() + shown, ", "),
                     more > 0 ? fmt::format(" and {} more", more) : "");
}

absl::Status Barrier::AddSet(const RankSet& set) {
  if (std::ranges::adjacent_find(set, std::greater_equal()) != set.end() || set.back() >= ranks_) {
    return Invalid("a meeting's ranks must be ascending, and below {}", ranks_);
  }
  if (listed_ranks_ + set.size() > kMaxSetsPerRank * ranks_) {
    return Invalid("the sets of ranks that meet may have {} members in all",
                   kMaxSetsPerRank * ranks_);
  }
  listed_ranks_ += set.size();
  sets_[set].current.resize(set.size());
  return absl::OkStatus();
}

void Barrier::SkipTo(uint64_t round, Rounds& rounds) {
  if (round <= rounds.round) return;
  held_bytes_ -= std::exchange(rounds.bytes, 0) + std::exchange(rounds.previous_bytes, 0);
  rounds.current.assign(rounds.current.size(), std::nullopt);
  rounds.previous.clear();
  rounds.arrived = 0;
  rounds.round = round;
}

absl::StatusOr<bool> Barrier::Decide(const v1::MeetRequest& request, Rounds& rounds) {
  if (rounds.decided >= request.round()) return false;
  SkipTo(request.round() + 1, rounds);
  // The first rank has no more use for the proposals.
  rounds.previous.clear();
  held_bytes_ -= std::exchange(rounds.previous_bytes, 0);
  const int64_t growth = std::ssize(request.note()) - std::ssize(rounds.decision);
  if (held_bytes_ + growth > kMaxHeldBytes) {
    return Invalid("the ranks' notes come to more than {} bytes", kMaxRoundBytes);
  }
  held_bytes_ += growth;
  rounds.decided = request.round();
  rounds.decision = request.note();
  return true;
}

absl::StatusOr<bool> Barrier::Arrive(const v1::MeetRequest& request) {
  const RankSet set = SetOf(request);
  const std::optional<size_t> place = PlaceIn(set, request.rank());
  if (!place) return Invalid("rank {} is not among the meeting's ranks", request.rank());
  if (!sets_.contains(set)) FARSTEP_RETURN_IF_ERROR(AddSet(set));
  Rounds& rounds = sets_.at(set);
  if (request.role() != v1::ROLE_UNSPECIFIED) {
    if (!v1::Role_IsValid(request.role()) ||
        (request.role() == v1::ROLE_PROPOSE) == (*place == 0)) {
      return Invalid("the first of a meeting's ranks gathers and decides, and the others propose");
    }
    if (request.role() == v1::ROLE_DECIDE) return Decide(request, rounds);
    SkipTo(request.round(), rounds);
  }
  if (request.round() > rounds.round) {
    return OutOfOrder("meeting {} cannot begin before meeting {} ends", request.round(),
                      rounds.round);
  }
  std::optional<Note>& note = rounds.current[*place];
  if (request.round() < rounds.round || note) return false;
  const int64_t bytes =
      std::ssize(request.note()) + std::ssize(request.shared()) + std::ssize(request.state());
  if (rounds.bytes + bytes > kMaxRoundBytes || held_bytes_ + bytes > kMaxHeldBytes) {
    return Invalid("the ranks' notes come to more than {} bytes", kMaxRoundBytes);
  }
  note = {request.note(), request.shared(), request.state()};
  rounds.bytes += bytes;
  held_bytes_ += bytes;
  if (++rounds.arrived < rounds.current.size()) return false;
  held_bytes_ -= rounds.previous_bytes;
  rounds.previous = std::exchange(rounds.current, Notes(rounds.current.size()));
  rounds.previous_bytes = std::exchange(rounds.bytes, 0);
  rounds.arrived = 0;
  ++rounds.round;
  return true;
}

absl::StatusOr<bool> Barrier::Collect(const v1::MeetRequest& request, v1::MeetReply& reply) const {
  if (request.role() == v1::ROLE_DECIDE) return true;
  const RankSet set = SetOf(request);
  const Rounds& rounds = sets_.at(set);
  if (request.role() == v1::ROLE_PROPOSE) {
    if (rounds.decided == request.round()) {
      reply.add_notes(rounds.decision);
      return true;
    }
    if (AwaitsDecision(request)) {
      FARSTEP_RETURN_IF_ERROR(CheckPresent(set.empty() ? 0 : set[0]));
      return false;
    }
  }
  if (request.round() == rounds.round) {
    for (const auto& [rank, reason] : left_) {
      const std::optional<size_t> place = PlaceIn(set, rank);
      if (place && !rounds.current[*place]) return CheckPresent(rank);
    }
    return false;
  }
  if (request.round() + 1 != rounds.round || rounds.previous.empty()) {
    return OutOfOrder("meeting {} is over", request.round());
  }
  const size_t notes = PlaceIn(set, request.rank()) == size_t{0} ? rounds.previous.size() : 1;
  for (size_t place = 0; place < notes; ++place) reply.add_notes(rounds.previous[place]->own);
  if (request.role() != v1::ROLE_GATHER) return true;
  std::unordered_set<std::string_view> seen;
  for (const std::optional<Note>& note : rounds.previous) {
    reply.add_shared(seen.insert(note->shared).second ? note->shared : "");
    reply.add_states(note->state);
  }
  return true;
}

std::vector<std::string> Barrier::States() const {
  std::vector<std::string> states;
  for (const std::optional<Note>& note : sets_.at({}).previous) states.push_back(note->state);
  return states;
}

bool Barrier::AwaitsDecision(const v1::MeetRequest& request) const {
  return request.role() == v1::ROLE_PROPOSE &&
         request.round() + 1 == sets_.at(SetOf(request)).round;
}

absl::Status Barrier::CheckPresent(uint32_t rank) const {
  if (!HasLeft(rank)) return absl::OkStatus();
  return Error(absl::StatusCode::kAborted, "rank {} has left the job: {}", rank, left_.at(rank));
}

std::vector<uint32_t> Barrier::Missing(const v1::MeetRequest& request) const {
  const RankSet set = SetOf(request);
  if (AwaitsDecision(request)) return {set.empty() ? 0 : set[0]};
  const Notes& notes = sets_.at(set).current;
  std::vector<uint32_t> missing;
  for (uint32_t place = 0; place < notes.size(); ++place) {
    if (!notes[place]) missing.push_back(set.empty() ? place : set[place]);
  }
  return missing;
}

}  // namespace farstep::server
