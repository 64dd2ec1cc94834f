#include "server/job/barrier.h"

#include <utility>

#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/protocol/limits.h"

namespace farstep::server {

absl::Status Barrier::Arrive(const v1::MeetRequest& request) {
  if (request.round() > round_) {
    return OutOfOrder("meeting {} cannot begin before meeting {} ends", request.round(), round_);
  }
  std::optional<std::string>& note = current_[request.rank()];
  if (request.round() < round_ || note) return absl::OkStatus();
  // The leader gets all of them in one reply.
  constexpr int64_t kLimit = kMaxMessageBytes - 8 * kMaxRanks;
  if (bytes_ + std::ssize(request.note()) > kLimit) {
    return Invalid("the ranks' notes come to more than {} bytes", kLimit);
  }
  note = request.note();
  bytes_ += std::ssize(*note);
  if (++arrived_ == current_.size()) {
    previous_ = std::exchange(current_, Notes(current_.size()));
    arrived_ = 0;
    bytes_ = 0;
    ++round_;
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> Barrier::Collect(const v1::MeetRequest& request, v1::MeetReply& reply) const {
  if (request.round() == round_) {
    for (const auto& [rank, reason] : left_) {
      if (!current_[rank]) return CheckPresent(rank);
    }
    return false;
  }
  if (request.round() + 1 != round_) return OutOfOrder("meeting {} is over", request.round());
  const size_t notes = request.rank() == 0 ? previous_.size() : 1;
  for (size_t rank = 0; rank < notes; ++rank) reply.add_notes(*previous_[rank]);
  return true;
}

absl::Status Barrier::CheckPresent(uint32_t rank) const {
  if (!HasLeft(rank)) return absl::OkStatus();
  return Error(absl::StatusCode::kAborted, "rank {} has left the job: {}", rank, left_.at(rank));
}

std::string Barrier::Missing() const {
  constexpr size_t kShown = 32;
  std::vector<size_t> missing;
  for (size_t rank = 0; rank < current_.size() && missing.size() < kShown; ++rank) {
    if (!current_[rank]) missing.push_back(rank);
  }
  const size_t more = current_.size() - arrived_ - missing.size();
  return fmt::format("rank{} {}{}", missing.size() > 1 ? "s" : "", absl::StrJoin(missing, ", "),
                     more > 0 ? fmt::format(" and {} more", more) : "");
}

}  // namespace farstep::server
