#ifndef FARSTEP_SERVER_JOB_STEP_MACHINE_H_
#define FARSTEP_SERVER_JOB_STEP_MACHINE_H_

#include <algorithm>
#include <cstdint>
#include <memory>
#include <set>
#include <vector>

#include "absl/status/statusor.h"
#include "farstep/v1/optimizer.pb.h"

namespace farstep::server {

// Whether a message that is in order has been seen before.
enum class Delivery : uint8_t { kNew, kRepeat };

// Refuses a stamp of any epoch but `current`. An older one is told that it is fenced.
absl::Status CheckEpochIs(const v1::Epoch& current, const v1::Stamp& stamp);
absl::Status CheckRankAmong(int ranks, uint32_t rank);

// The order of one job's messages on one server: which are due, which are repeats and which are
// refused. It holds no tensor data and knows nothing of threads, clocks or transports. A method
// that returns an error has changed nothing. Not thread-safe.
class StepMachine {
 public:
  StepMachine(v1::Epoch epoch, int ranks);

  absl::Status CheckEpoch(const v1::Stamp& stamp) const { return CheckEpochIs(epoch_, stamp); }
  // The stamp must also be of the open attempt, which this epoch has begun.
  absl::Status CheckAttempt(const v1::Stamp& stamp) const;

  // For a new machine of a server that joins a job in the given attempt, which follows a commit.
  void Join(uint64_t attempt, uint64_t version, const v1::Record& record);

  // Moves to a newer epoch. The attempt stays, sealed or not, for that epoch to settle.
  absl::StatusOr<Delivery> Fence(const v1::Epoch& epoch, int ranks);

  absl::StatusOr<Delivery> CheckRegistration(const v1::RegisterRequest& request) const;
  void AddRegistration(const v1::RegisterRequest& request) { revision_ = request.revision(); }

  // A new frame must be added before the machine is asked anything else.
  absl::StatusOr<Delivery> CheckFrame(const v1::PushRequest& request) const;
  void AddFrame(const v1::PushRequest& request);

  absl::Status CheckSeal(const v1::SealRequest& request) const;
  void Seal(const v1::SealRequest& request);

  // `tensors` is the number of registered tensors.
  absl::StatusOr<Delivery> Commit(const v1::CommitRequest& request, int tensors);
  absl::Status Discard(const v1::Stamp& stamp);

  absl::Status CheckPull(const v1::PullRequest& request) const;
  absl::Status CheckVersion(uint64_t version) const;

  const v1::Epoch& epoch() const { return epoch_; }
  int ranks() const { return static_cast<int>(frames_.size()); }
  uint64_t attempt() const { return attempt_; }
  bool sealed() const { return sealed_; }
  bool IsSealed(uint32_t tensor) const {
    return std::ranges::binary_search(sealed_tensors_, tensor);
  }
  uint64_t version() const { return version_; }
  // The last commit. Empty at version 0.
  const std::shared_ptr<const v1::Record>& record() const { return record_; }
  uint64_t record_attempt() const { return record_attempt_; }

 private:
  // The sequence numbers that have arrived from one rank.
  struct Arrivals {
    uint64_t all_below = 0;
    std::set<uint64_t> ahead;
  };

  absl::Status CheckRecord(const v1::Record& record, int tensors) const;
  void Open(uint64_t attempt);

  v1::Epoch epoch_;
  uint64_t revision_ = 0;
  uint64_t attempt_ = 0;
  std::vector<Arrivals> frames_;  // By rank.
  // The attempt was begun by an older epoch, so it can only be committed or discarded.
  bool inherited_ = false;
  bool sealed_ = false;
  std::vector<uint32_t> sealed_tensors_;  // Sorted.
  uint64_t version_ = 0;
  std::shared_ptr<const v1::Record> record_ = std::make_shared<v1::Record>();
  uint64_t record_attempt_ = 0;
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_JOB_STEP_MACHINE_H_
