#include "server/job/step_machine.h"

#include <map>
#include <optional>
#include <tuple>

#include "common/protocol/limits.h"
#include "tests/messages.h"
#include "tests/seeded.h"
#include "tests/statuses.h"

namespace farstep::server {
namespace {

constexpr int kRanks = 2;
constexpr int kTensors = 2;

v1::Epoch Epoch(uint64_t number, uint64_t id = 0) {
  v1::Epoch epoch;
  epoch.set_number(number);
  epoch.set_id(id);
  return epoch;
}

// Sends a machine the messages of one epoch and attempt, as the server does.
struct Sender {
  template <typename Request>
  Request Stamped(Request request = {}) const {
    *request.mutable_stamp()->mutable_epoch() = Epoch(epoch);
    request.mutable_stamp()->set_attempt(attempt);
    return request;
  }

  absl::StatusOr<Delivery> Push(uint32_t rank, uint64_t sequence) const {
    auto request = Stamped<v1::PushRequest>();
    request.set_rank(rank);
    request.set_sequence(sequence);
    absl::StatusOr<Delivery> delivery = machine.CheckFrame(request);
    if (delivery.ok() && *delivery == Delivery::kNew) machine.AddFrame(request);
    return delivery;
  }

  absl::Status Seal(const std::vector<uint64_t>& frames = {0, 0},
                    const std::vector<uint32_t>& tensors = {0}) const {
    auto request = Stamped<v1::SealRequest>();
    request.mutable_frames()->Add(frames.begin(), frames.end());
    request.mutable_tensors()->Add(tensors.begin(), tensors.end());
    absl::Status status = machine.CheckSeal(request);
    if (status.ok()) machine.Seal(request);
    return status;
  }

  absl::StatusOr<Delivery> Commit(
      const std::string& record = "progress { loss_scale: 1 tensor_steps: [0, 0] }") const {
    return machine.Commit(Stamped(FromText<v1::CommitRequest>("record {" + record + "}")),
                          kTensors);
  }

  absl::Status Discard() const { return machine.Discard(Stamped<v1::DiscardRequest>().stamp()); }

  absl::Status Pull(uint64_t version) const {
    auto request = Stamped<v1::PullRequest>();
    request.set_version(version);
    return machine.CheckPull(request);
  }

  absl::StatusOr<Delivery> Register(const std::string& text) const {
    const auto request = Stamped(FromText<v1::RegisterRequest>(text));
    absl::StatusOr<Delivery> delivery = machine.CheckRegistration(request);
    if (delivery.ok() && *delivery == Delivery::kNew) machine.AddRegistration(request);
    return delivery;
  }

  StepMachine& machine;
  uint64_t epoch = 1;
  uint64_t attempt = 0;
};

class StepMachineTest : public testing::Test {
 protected:
  StepMachine machine{Epoch(1), kRanks};
  const Sender first{machine};
  const Sender second{machine, 1, 1};
};

TEST_F(StepMachineTest, ASealNeedsExactlyTheListedFrames) {
  ASSERT_OK(first.Push(1, 1));
  EXPECT_FAILS(first.Seal({0, 2}), kFailedPrecondition, "rank 1 lists 2 frames");
  EXPECT_FAILS(first.Seal({0, 0}), kFailedPrecondition, "1 out of order");
  ASSERT_OK(first.Push(1, 0));
  EXPECT_FAILS(first.Seal({0, 1}), kFailedPrecondition, "2 arrived");
  EXPECT_FAILS(first.Seal({0}), kInvalidArgument, "the job has 2");
  EXPECT_FAILS(first.Seal({0, 2}, {1, 1}), kInvalidArgument, "twice");
  EXPECT_FALSE(machine.sealed());
  EXPECT_OK(first.Seal({0, 2}));
}

TEST_F(StepMachineTest, ASealedAttemptTakesOnlyRepeats) {
  ASSERT_OK(first.Push(0, 0));
  ASSERT_OK(first.Seal({1, 0}));
  EXPECT_EQ(first.Push(0, 0).value(), Delivery::kRepeat);
  EXPECT_OK(first.Seal({1, 0}));
  EXPECT_FAILS(first.Push(0, 1), kFailedPrecondition, "sealed");
  EXPECT_FAILS(first.Seal({1, 0}, {1}), kFailedPrecondition, "other tensors");
  EXPECT_FAILS(first.Register("revision: 1"), kFailedPrecondition, "sealed");
}

TEST_F(StepMachineTest, FramesCannotRunAheadWithoutBound) {
  EXPECT_OK(first.Push(0, kMaxFramesAhead));
  EXPECT_FAILS(first.Push(0, kMaxFramesAhead + 1), kInvalidArgument, "ahead");
  EXPECT_FAILS(first.Push(kRanks, 0), kInvalidArgument, "no rank 2");
}

TEST_F(StepMachineTest, ACommitAppliesOnceAndCannotBeDiscarded) {
  EXPECT_FAILS(first.Commit(), kFailedPrecondition, "not sealed");
  ASSERT_OK(first.Seal());
  EXPECT_EQ(first.Commit().value(), Delivery::kNew);
  ASSERT_OK(second.Seal());
  EXPECT_EQ(first.Commit().value(), Delivery::kRepeat);
  EXPECT_FAILS(first.Discard(), kFailedPrecondition, "committed");
  EXPECT_EQ(machine.version(), 1);
  EXPECT_TRUE(machine.sealed());
}

TEST_F(StepMachineTest, AMalformedRecordLeavesTheAttemptSealed) {
  ASSERT_OK(first.Seal());
  const std::string progress = " progress { loss_scale: 1 tensor_steps: [1, 1] }";
  for (const auto& [record, text] : std::vector<std::pair<std::string, std::string>>{
           {"", "loss scale"},
           {"progress { loss_scale: 1 tensor_steps: [1] }", "the job has 2"},
           {"progress { loss_scale: 1 tensor_steps: [-1, 0] }", "step counts"},
           {"groups { lr: nan }" + progress, "lr"},
           {"groups {} tensors: 1 tensor_groups: 0" + progress, "not sealed"},
           {"groups {} tensors: [0, 0] tensor_groups: [0, 0]" + progress, "twice"},
           {"groups {} tensors: 0" + progress, "groups for 0"},
           {"groups {} tensors: 0 tensor_groups: 1" + progress, "no group"},
           {"groups {} tensors: 0 tensor_groups: 0 progress { loss_scale: 1 tensor_steps: [0, 0] }",
            "no step"}}) {
    EXPECT_FAILS(first.Commit(record), kInvalidArgument, text) << record;
  }
  EXPECT_EQ(first.Commit("groups {} tensors: 0 tensor_groups: 0" + progress).value(),
            Delivery::kNew);
}

TEST_F(StepMachineTest, AVersionIsReadableUntilTheNextCommit) {
  EXPECT_FAILS(first.Pull(1), kFailedPrecondition, "at version 0");
  ASSERT_OK(first.Discard());
  ASSERT_OK(second.Seal());
  EXPECT_OK(first.Pull(0));
  ASSERT_OK(second.Commit());
  EXPECT_FAILS(first.Pull(0), kFailedPrecondition, "at version 1");
  EXPECT_OK(first.Pull(1));
}

TEST_F(StepMachineTest, ANewEpochFencesTheOldAndInheritsItsSeal) {
  ASSERT_OK(first.Seal());
  ASSERT_OK(machine.Fence(Epoch(2), 3));
  EXPECT_FAILS(first.Commit(), kAborted, "fenced");
  EXPECT_FAILS(first.Discard(), kAborted, "fenced");
  EXPECT_FAILS(first.Pull(0), kAborted, "fenced");
  const Sender heir{machine, 2, 0};
  EXPECT_FAILS(heir.Push(0, 0), kFailedPrecondition, "commit or discard it");
  EXPECT_EQ(heir.Commit().value(), Delivery::kNew);
  EXPECT_OK((Sender{machine, 2, 1}.Push(2, 0)));
}

TEST_F(StepMachineTest, OfTwoEpochsWithOneNumberTheHigherIdWins) {
  EXPECT_EQ(machine.Fence(Epoch(2, 5), kRanks).value(), Delivery::kNew);
  EXPECT_EQ(machine.Fence(Epoch(2, 7), kRanks).value(), Delivery::kNew);
  EXPECT_FAILS(machine.Fence(Epoch(2, 5), kRanks), kAborted, "fenced");
  EXPECT_EQ(machine.Fence(Epoch(2, 7), kRanks).value(), Delivery::kRepeat);
}

TEST_F(StepMachineTest, ALateRegistrationIsARepeatAndCommittedTensorsStay) {
  EXPECT_FAILS(first.Register(""), kInvalidArgument, "revisions");
  EXPECT_EQ(first.Register("revision: 2").value(), Delivery::kNew);
  EXPECT_EQ(first.Register("revision: 1").value(), Delivery::kRepeat);
  ASSERT_OK(first.Seal());
  ASSERT_OK(first.Commit());
  EXPECT_FAILS(second.Register("revision: 3 first: 1"), kFailedPrecondition, "cannot be dropped");
  EXPECT_EQ(second.Register("revision: 3 first: 2").value(), Delivery::kNew);
}

// The protocol's rules, stated over the whole history instead of over a current state.
struct History {
  uint64_t Attempt() const { return closed.empty() ? 0 : *closed.rbegin() + 1; }
  bool IsOpen(const Sender& sender) const {
    return sender.epoch == epoch && sender.attempt == Attempt() && !inherited.contains(Attempt());
  }
  bool IsLastCommit(uint64_t attempt) const {
    return !committed.empty() && committed.back() == attempt;
  }

  std::optional<Delivery> Push(const Sender& sender, uint32_t rank, uint64_t sequence) {
    if (!IsOpen(sender)) return std::nullopt;
    std::set<uint64_t>& seen = frames[{sender.attempt, rank}];
    if (seen.contains(sequence)) return Delivery::kRepeat;
    if (sealed.contains(sender.attempt)) return std::nullopt;
    seen.insert(sequence);
    return Delivery::kNew;
  }

  bool Seal(const Sender& sender, const std::vector<uint64_t>& counts) {
    if (!IsOpen(sender)) return false;
    for (uint32_t rank = 0; rank < kRanks; ++rank) {
      std::set<uint64_t> listed;
      while (listed.size() < counts[rank]) listed.insert(listed.size());
      if (frames[{sender.attempt, rank}] != listed) return false;
    }
    sealed.insert(sender.attempt);
    return true;
  }

  std::optional<Delivery> Commit(const Sender& sender) {
    if (sender.epoch != epoch) return std::nullopt;
    if (IsLastCommit(sender.attempt)) return Delivery::kRepeat;
    if (sender.attempt != Attempt() || !sealed.contains(sender.attempt)) return std::nullopt;
    committed.push_back(sender.attempt);
    closed.insert(sender.attempt);
    return Delivery::kNew;
  }

  bool Discard(const Sender& sender) {
    if (sender.epoch != epoch || IsLastCommit(sender.attempt)) return false;
    closed.insert(sender.attempt);
    return true;
  }

  std::optional<Delivery> Fence(uint64_t number) {
    if (number < epoch) return std::nullopt;
    if (number == epoch) return Delivery::kRepeat;
    epoch = number;
    inherited.insert(Attempt());
    return Delivery::kNew;
  }

  uint64_t epoch = 1;
  std::map<std::pair<uint64_t, uint32_t>, std::set<uint64_t>> frames;  // By attempt and rank.
  // These hold attempts.
  std::set<uint64_t> sealed;
  std::set<uint64_t> inherited;
  std::set<uint64_t> closed;
  std::vector<uint64_t> committed;
};

std::optional<Delivery> Accepted(const absl::StatusOr<Delivery>& result) {
  return result.ok() ? std::optional(*result) : std::nullopt;
}

TEST_F(StepMachineTest, RandomInterleavingsFollowTheRules) {
  Seeded random;
  History history;
  // Mostly the current number, and sometimes a late or an early one.
  const auto near = [&](uint64_t now) -> uint64_t {
    const int64_t slip = random.Between(0, 3) == 0 ? random.Between(-2, 1) : 0;
    return std::max<int64_t>(static_cast<int64_t>(now) + slip, 0);
  };
  for (int turn = 0; turn < 100'000; ++turn) {
    const Sender sender{machine, near(history.epoch), near(history.Attempt())};
    const int64_t kind = random.Between(0, 19);
    if (kind < 8) {
      const auto rank = static_cast<uint32_t>(random.Between(0, kRanks - 1));
      const uint64_t sequence = random.Between(0, 2);
      ASSERT_EQ(Accepted(sender.Push(rank, sequence)), history.Push(sender, rank, sequence))
          << turn;
    } else if (kind < 13) {
      const std::vector<uint64_t> counts = {near(history.frames[{sender.attempt, 0}].size()),
                                            near(history.frames[{sender.attempt, 1}].size())};
      ASSERT_EQ(sender.Seal(counts).ok(), history.Seal(sender, counts)) << turn;
    } else if (kind < 17) {
      ASSERT_EQ(Accepted(sender.Commit()), history.Commit(sender)) << turn;
    } else if (kind < 18) {
      ASSERT_EQ(sender.Discard().ok(), history.Discard(sender)) << turn;
    } else {
      ASSERT_EQ(Accepted(machine.Fence(Epoch(sender.epoch), kRanks)), history.Fence(sender.epoch))
          << turn;
    }
    ASSERT_EQ(std::tuple(machine.attempt(), machine.sealed(), machine.version()),
              std::tuple(history.Attempt(), history.sealed.contains(history.Attempt()),
                         history.committed.size()))
        << turn;
  }
  EXPECT_GT(history.committed.size(), 1000);
  EXPECT_GT(history.inherited.size(), 100);
}

}  // namespace
}  // namespace farstep::server
