// Saving a job from outside, while its trainers do all that they may.

#include "client/lifecycle/operator_save.h"

#include <atomic>
#include <filesystem>
#include <future>
#include <thread>

#include "checkpoint/series.h"
#include "client/reading/find_job.h"
#include "tests/client/cluster.h"
#include "tests/client/observed.h"
#include "tests/statuses.h"

namespace farstep {
namespace {

class OperatorSaveTest : public testing::TestWithParam<bool> {
 protected:
  static bool shared() { return GetParam(); }

  JobOptions OnTwo(Resume resume = Resume::kNo, double timeout = 60) const {
    JobOptions options = cluster.Options("run", resume);
    options.servers.pop_back();
    options.timeout = timeout;
    return options;
  }

  static Trainer AtFirstStep(JobOptions options) {
    Trainer trainer(std::move(options));
    trainer.AddModel();
    trainer.Train(1);
    return trainer;
  }

  v1::JoinInfo Home() const { return client::FindJob(OnTwo(), OnTwo().servers).value(); }

  absl::StatusOr<int64_t> Save(const JobOptions& options) const {
    return client::SaveAsOperator(options, Home(), {folder});
  }

  // Runs `act` once the job is frozen and before anything is read, in each of the first `times`
  // saves.
  absl::StatusOr<int64_t> SaveWhile(const std::function<void()>& act, int times = 1) const {
    std::atomic<int> probes = 0;
    return Save(Observed::Through(OnTwo(), [&](const Call& call) {
      if (call.request.GetDescriptor() != v1::ProbeRequest::descriptor()) return;
      const int probe = probes++;
      if (probe % 2 == 0 && probe / 2 < times) act();
    }));
  }

  void ExpectSaved(const absl::StatusOr<int64_t>& saved, int step) const {
    ASSERT_OK(saved);
    EXPECT_EQ(*saved, step);
    const Cluster other(Wire::kInProcess, 1);
    Trainer loader(other.Options());
    loader.AddModel();
    EXPECT_EQ(loader->Load(folder).value().states,
              std::vector{"after step " + std::to_string(step)});
    EXPECT_EQ(loader.ReadAll(), Undisturbed(step));
  }

  const Scratch scratch;
  const std::string folder = scratch / "saved";
  Cluster cluster{Wire::kInProcess, 3, 256 << 20, shared() ? scratch.path() : ""};
};
INSTANTIATE_TEST_SUITE_P(, OperatorSaveTest, testing::Bool(),
                         [](const auto& info) { return info.param ? "Shared" : "Streamed"; });

// A server that does not share the folder refuses the probe, which an observer then does not see.
using SharedOperatorSaveTest = OperatorSaveTest;
INSTANTIATE_TEST_SUITE_P(, SharedOperatorSaveTest, testing::Values(true));

TEST_P(OperatorSaveTest, ACommitBetweenTwoServersFreezesIsSavedWholeThoughRepliesAreLost) {
  Trainer trainer = AtFirstStep(OnTwo());
  cluster.Inject(0, "Freeze", Fault::kDropReply);
  cluster.Inject(1, "Freeze", Fault::kDropRequest, kAlways);
  std::future<void> step;
  std::atomic<bool> first = true;
  const auto saved = Save(Observed::Through(OnTwo(), [&](const Call& call) {
    if (call.request.GetDescriptor() != v1::FreezeRequest::descriptor()) return;
    if (!first.exchange(false)) return;
    step = std::async(std::launch::async, [&] { trainer.Train(1); });
    while (cluster.Inspect(1).step < 2) std::this_thread::yield();
    cluster.Inject(1, "Freeze", Fault::kDropRequest, 0);
  }));
  step.get();
  EXPECT_GT(cluster.Fired(), 0);
  ExpectSaved(saved, 2);
  trainer.Train(1);
  EXPECT_EQ(trainer.ReadAll(), Undisturbed(3));
}

TEST_P(OperatorSaveTest, EditsThatNoStepHasCommittedAreNotSaved) {
  Trainer trainer = AtFirstStep(OnTwo());
  std::vector<float> edited = {7, 7, 7};
  const Buffer buffer{1, edited.data()};
  ASSERT_OK(trainer->AdoptEdits({&buffer, 1}).Wait());
  EXPECT_FAILS(Save(OnTwo(Resume::kNo, 0.2)), kFailedPrecondition, "no step has committed");
  EXPECT_FALSE(std::filesystem::exists(folder));
  trainer.Train(1);
  EXPECT_EQ(Save(OnTwo()).value(), 2);
}

TEST_P(SharedOperatorSaveTest, ALaterStepDoesNotLeakIn) {
  Trainer trainer = AtFirstStep(OnTwo());
  std::future<void> step;
  const auto saved = SaveWhile([&] {
    step = std::async(std::launch::async, [&] { trainer.Train(1); });
    while (cluster.Inspect(0).step < 2 || cluster.Inspect(1).step < 2) std::this_thread::yield();
  });
  step.get();
  ExpectSaved(saved, 1);
  EXPECT_EQ(trainer.ReadAll(), Undisturbed(2));
}

TEST_P(SharedOperatorSaveTest, TheTrainersOwnSaveWinsAndTheOperatorGivesUpAfterThree) {
  Trainer trainer = AtFirstStep(OnTwo());
  const auto save_and_step = [&] {
    EXPECT_OK(trainer->Save(scratch / "own", "").Wait());
    trainer.Train(1);
  };
  ExpectSaved(SaveWhile(save_and_step), 2);
  EXPECT_FAILS(SaveWhile(save_and_step, 3), kFailedPrecondition, "3 saves were cut short");
  ASSERT_OK(trainer.Load(scratch / "own"));
  EXPECT_EQ(trainer.ReadAll(), Undisturbed(4));
  // The failures have left the earlier checkpoint alone.
  ExpectSaved(2, 2);
}

TEST_P(SharedOperatorSaveTest, ASaveThatStallsEndsBeforeAStepWouldTimeOut) {
  Trainer trainer = AtFirstStep(OnTwo(Resume::kNo, /*timeout=*/3));
  ExpectSaved(SaveWhile([&] { trainer.Train(1); }), 2);
}

TEST_P(SharedOperatorSaveTest, ItOutlastsATakeoverAndAMove) {
  AtFirstStep(OnTwo());
  std::optional<Trainer> heir;
  ExpectSaved(SaveWhile([&] { heir.emplace(OnTwo(Resume::kYes)).Train(1); }), 2);
  const std::vector<std::string> all = cluster.Options().servers;
  ExpectSaved(SaveWhile([&] { EXPECT_OK(heir.value()->Move({all[1], all[2]})); }), 2);
  heir.value().Train(1);
  EXPECT_EQ(heir.value().ReadAll(), Undisturbed(3));
}

TEST_P(SharedOperatorSaveTest, ADeadOperatorsSnapshotKeepsOthersOutUntilItsLeaseEndsForGood) {
  Trainer trainer = AtFirstStep(OnTwo());
  const JobOptions options = OnTwo();
  client::ServerGroup dead(options, Home());
  v1::FreezeRequest freeze;
  freeze.set_snapshot(7);
  freeze.set_version(1);
  freeze.set_lease(1);
  ASSERT_OK(dead.Broadcast<v1::FreezeReply>(freeze, kPatience));
  v1::FreezeRequest other = freeze;
  other.set_snapshot(8);
  EXPECT_FAILS(dead.Broadcast<v1::FreezeReply>(other, kPatience), kFailedPrecondition,
               "another save");
  const Clock::time_point began = Clock::now();
  trainer.Train(1);
  EXPECT_LT(Clock::now() - began, kPatience / 4);
  EXPECT_FAILS(dead.Broadcast<v1::FreezeReply>(freeze, kPatience), kFailedPrecondition,
               "given way");
  ExpectSaved(Save(OnTwo()), 2);
}

TEST_P(SharedOperatorSaveTest, ACommitThatHasReachedOneServerIsNotSaved) {
  {
    Trainer trainer = AtFirstStep(OnTwo(Resume::kNo, /*timeout=*/1));
    cluster.Inject(1, "Commit", Fault::kDropRequest, kAlways);
    EXPECT_ANY_THROW(trainer.Train(1));
  }
  EXPECT_FAILS(Save(OnTwo()), kFailedPrecondition, "has not reached all of its servers");
  cluster.Inject(1, "Commit", Fault::kDropRequest, 0);
  const Trainer heir(OnTwo(Resume::kYes));
  ExpectSaved(Save(OnTwo()), 2);
}

TEST_P(SharedOperatorSaveTest, AnOlderServerIsRefusedByName) {
  const Trainer trainer = AtFirstStep(OnTwo());
  const JobOptions older = Observed::Through(OnTwo(), [](const Call& call) {
    if (auto* reply = dynamic_cast<v1::DescribeReply*>(&call.reply)) {
      reply->clear_operator_snapshots();
    }
  });
  EXPECT_FAILS(Save(older), kUnimplemented, "server " + older.servers[0] + " is too old");
}

}  // namespace
}  // namespace farstep
