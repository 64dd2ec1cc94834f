#ifndef FARSTEP_SERVER_JOB_BARRIER_H_
#define FARSTEP_SERVER_JOB_BARRIER_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "farstep/v1/optimizer.pb.h"

namespace farstep::server {

// Who of one epoch's ranks has come to the current barrier, and who has left for good. Ranks are
// checked by the caller. Not thread-safe.
class Barrier {
 public:
  explicit Barrier(int ranks) : current_(ranks) {}

  absl::Status Arrive(const v1::MeetRequest& request);

  // Fills the reply and returns true if the round is complete. Fails if it never can be.
  absl::StatusOr<bool> Collect(const v1::MeetRequest& request, v1::MeetReply& reply) const;

  // Such as "ranks 2, 5": those that the current round waits for.
  std::string Missing() const;

  void Leave(uint32_t rank, const std::string& reason) { left_.emplace(rank, reason); }
  bool HasLeft(uint32_t rank) const { return left_.contains(rank); }
  // Fails, with the rank's reason, if it has left.
  absl::Status CheckPresent(uint32_t rank) const;
  bool EveryoneLeft() const { return left_.size() == current_.size(); }

 private:
  using Notes = std::vector<std::optional<std::string>>;  // By rank.

  uint64_t round_ = 0;
  Notes current_;
  size_t arrived_ = 0;
  int64_t bytes_ = 0;
  // No rank is further behind than this, since the next round waits for it.
  Notes previous_;
  std::map<uint32_t, std::string> left_;
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_BARRIER_H_
