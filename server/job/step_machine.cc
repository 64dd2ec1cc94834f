#include "server/job/step_machine.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "common/base/status.h"
#include "common/protocol/decision.h"
#include "common/protocol/group_options.h"
#include "common/protocol/limits.h"

namespace farstep::server {
namespace {

auto Key(const v1::Epoch& epoch) { return std::pair(epoch.number(), epoch.id()); }

absl::Status Fenced(const v1::Epoch& mine, const v1::Epoch& current) {
  return Error(absl::StatusCode::kAborted,
               "this trainer (epoch {}) is fenced: another (epoch {}) has taken the job over",
               mine.number(), current.number());
}

template <typename Tensors>
std::vector<uint32_t> Sorted(const Tensors& tensors) {
  std::vector<uint32_t> sorted(tensors.begin(), tensors.end());
  std::ranges::sort(sorted);
  return sorted;
}

}  // namespace

absl::Status CheckEpochIs(const v1::Epoch& current, const v1::Stamp& stamp) {
  if (Key(stamp.epoch()) < Key(current)) return Fenced(stamp.epoch(), current);
  if (Key(stamp.epoch()) > Key(current)) {
    return OutOfOrder("epoch {} has not attached to the job", stamp.epoch().number());
  }
  return absl::OkStatus();
}

absl::Status CheckRankAmong(int ranks, uint32_t rank) {
  if (std::cmp_less(rank, ranks)) return absl::OkStatus();
  return Invalid("there is no rank {} in a job of {} ranks", rank, ranks);
}

StepMachine::StepMachine(v1::Epoch epoch, int ranks) : epoch_(std::move(epoch)), frames_(ranks) {}

absl::Status StepMachine::CheckAttempt(const v1::Stamp& stamp) const {
  FARSTEP_RETURN_IF_ERROR(CheckEpoch(stamp));
  if (stamp.attempt() != attempt_) {
    return OutOfOrder("the message is for attempt {}, but the job is at attempt {}",
                      stamp.attempt(), attempt_);
  }
  if (inherited_) {
    return OutOfOrder("attempt {} belongs to an older epoch; commit or discard it", attempt_);
  }
  return absl::OkStatus();
}

void StepMachine::Join(uint64_t attempt, uint64_t version, const v1::Record& record) {
  record_ = std::make_shared<v1::Record>(record);
  record_attempt_ = attempt - 1;
  version_ = version;
  Open(attempt);
}

absl::StatusOr<Delivery> StepMachine::Fence(const v1::Epoch& epoch, int ranks) {
  if (Key(epoch) < Key(epoch_)) return Fenced(epoch, epoch_);
  if (Key(epoch) == Key(epoch_)) return Delivery::kRepeat;
  epoch_ = epoch;
  revision_ = 0;
  frames_.assign(ranks, {});
  inherited_ = true;
  return Delivery::kNew;
}

absl::StatusOr<Delivery> StepMachine::CheckRegistration(const v1::RegisterRequest& request) const {
  FARSTEP_RETURN_IF_ERROR(CheckEpoch(request.stamp()));
  if (request.revision() == 0) return Invalid("revisions start at 1");
  if (request.revision() <= revision_) return Delivery::kRepeat;
  FARSTEP_RETURN_IF_ERROR(CheckAttempt(request.stamp()));
  if (sealed_) return OutOfOrder("tensors cannot be registered while an attempt is sealed");
  if (std::cmp_less(request.first(), record_->progress().tensor_steps_size())) {
    return OutOfOrder("tensor {} is part of a commit and cannot be dropped", request.first());
  }
  return Delivery::kNew;
}

absl::StatusOr<Delivery> StepMachine::CheckFrame(const v1::PushRequest& request) const {
  FARSTEP_RETURN_IF_ERROR(CheckAttempt(request.stamp()));
  FARSTEP_RETURN_IF_ERROR(CheckRankAmong(ranks(), request.rank()));
  const Arrivals& arrivals = frames_[request.rank()];
  const bool counted = request.field() != v1::FIELD_STATE;
  if (counted &&
      (request.sequence() < arrivals.all_below || arrivals.ahead.contains(request.sequence()))) {
    return Delivery::kRepeat;
  }
  if (sealed_) return OutOfOrder("attempt {} is sealed", attempt_);
  if (counted && request.sequence() - arrivals.all_below > kMaxFramesAhead) {
    return Invalid("frame {} is more than {} ahead of frame {}, which has not arrived",
                   request.sequence(), kMaxFramesAhead, arrivals.all_below);
  }
  return Delivery::kNew;
}

void StepMachine::AddFrame(const v1::PushRequest& request) {
  if (request.field() == v1::FIELD_STATE) return;
  Arrivals& arrivals = frames_[request.rank()];
  arrivals.ahead.insert(request.sequence());
  while (arrivals.ahead.erase(arrivals.all_below) > 0) ++arrivals.all_below;
}

absl::Status StepMachine::CheckSeal(const v1::SealRequest& request) const {
  FARSTEP_RETURN_IF_ERROR(CheckAttempt(request.stamp()));
  if (request.frames_size() != ranks()) {
    return Invalid("the seal lists {} ranks, but the job has {}", request.frames_size(), ranks());
  }
  for (int rank = 0; rank < ranks(); ++rank) {
    const Arrivals& arrivals = frames_[rank];
    if (arrivals.all_below != request.frames(rank) || !arrivals.ahead.empty()) {
      return OutOfOrder("rank {} lists {} frames, but {} arrived in order and {} out of order",
                        rank, request.frames(rank), arrivals.all_below, arrivals.ahead.size());
    }
  }
  const std::vector<uint32_t> tensors = Sorted(request.tensors());
  if (std::ranges::adjacent_find(tensors) != tensors.end()) {
    return Invalid("the seal lists a tensor twice");
  }
  if (sealed_ && tensors != sealed_tensors_) {
    return OutOfOrder("attempt {} is already sealed with other tensors", attempt_);
  }
  return absl::OkStatus();
}

void StepMachine::Seal(const v1::SealRequest& request) {
  sealed_ = true;
  sealed_tensors_ = Sorted(request.tensors());
}

absl::Status StepMachine::CheckRecord(const v1::Record& record, int tensors) const {
  FARSTEP_RETURN_IF_ERROR(CheckProgress(record.progress()));
  for (const v1::Group& group : record.groups()) FARSTEP_RETURN_IF_ERROR(CheckGroup(group));
  FARSTEP_RETURN_IF_ERROR(CheckAverageDecay(record.average_decay()));
  if (record.progress().tensor_steps_size() != tensors) {
    return Invalid("the record counts the steps of {} tensors, but the job has {}",
                   record.progress().tensor_steps_size(), tensors);
  }
  if (!std::ranges::includes(sealed_tensors_, Sorted(record.tensors()))) {
    return Invalid("the record lists a tensor twice, or one that is not sealed");
  }
  if (record.tensor_groups_size() != record.tensors_size()) {
    return Invalid("the record has {} tensors but groups for {}", record.tensors_size(),
                   record.tensor_groups_size());
  }
  for (int i = 0; i < record.tensors_size(); ++i) {
    if (std::cmp_greater_equal(record.tensor_groups(i), record.groups_size()) ||
        record.progress().tensor_steps(static_cast<int>(record.tensors(i))) < 1) {
      return Invalid("the record gives tensor {} no group, or no step", record.tensors(i));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Delivery> StepMachine::Commit(const v1::CommitRequest& request, int tensors) {
  const v1::Stamp& stamp = request.stamp();
  FARSTEP_RETURN_IF_ERROR(CheckEpoch(stamp));
  if (version_ > 0 && stamp.attempt() == record_attempt_) return Delivery::kRepeat;
  if (stamp.attempt() != attempt_ || !sealed_) {
    return OutOfOrder("attempt {} cannot be committed: the job is at attempt {}, which is {}",
                      stamp.attempt(), attempt_, sealed_ ? "sealed" : "not sealed");
  }
  FARSTEP_RETURN_IF_ERROR(CheckRecord(request.record(), tensors));
  record_ = std::make_shared<v1::Record>(request.record());
  record_attempt_ = attempt_;
  ++version_;
  Open(attempt_ + 1);
  return Delivery::kNew;
}

absl::Status StepMachine::Discard(const v1::Stamp& stamp) {
  FARSTEP_RETURN_IF_ERROR(CheckEpoch(stamp));
  if (version_ > 0 && stamp.attempt() == record_attempt_) {
    return OutOfOrder("attempt {} is committed and cannot be discarded", stamp.attempt());
  }
  if (stamp.attempt() > std::numeric_limits<int64_t>::max()) {
    return Invalid("attempt {} is out of range", stamp.attempt());
  }
  if (stamp.attempt() >= attempt_) Open(stamp.attempt() + 1);
  return absl::OkStatus();
}

absl::Status StepMachine::CheckPull(const v1::PullRequest& request) const {
  FARSTEP_RETURN_IF_ERROR(CheckEpoch(request.stamp()));
  return CheckVersion(request.version());
}

absl::Status StepMachine::CheckVersion(uint64_t version) const {
  if (version == version_) return absl::OkStatus();
  return OutOfOrder("version {} cannot be read: the job is at version {}", version, version_);
}

void StepMachine::Open(uint64_t attempt) {
  attempt_ = attempt;
  frames_.assign(frames_.size(), {});
  inherited_ = false;
  sealed_ = false;
  sealed_tensors_.clear();
}

}  // namespace farstep::server
