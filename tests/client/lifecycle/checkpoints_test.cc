// Saving, loading and restoring, through the trainer and by the servers themselves.

#include <atomic>
#include <filesystem>
#include <fstream>
#include <latch>
#include <limits>
#include <tuple>

#include "checkpoint/series.h"
#include "tests/client/cluster.h"
#include "tests/statuses.h"

namespace farstep {
namespace {

namespace fs = std::filesystem;

std::string ShardOf(const std::string& folder) {
  return folder + "/" + checkpoint::OpenCheckpoint(folder)->manifest.shards(0).file();
}

void FlipLastBit(const std::string& path) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  file.seekg(-1, std::ios::end);
  const int byte = file.get();
  file.seekp(-1, std::ios::end);
  file.put(static_cast<char>(byte ^ 1));
}

class CheckpointsTest : public testing::TestWithParam<std::tuple<Wire, bool>> {
 protected:
  static bool shared() { return get<1>(GetParam()); }
  Cluster Servers(int count) const {
    return {get<0>(GetParam()), count, 256 << 20, shared() ? scratch.path() : ""};
  }
  // The calls that carry the state, one way and the other.
  static const char* Outward() { return shared() ? "Dump" : "Thaw"; }
  static const char* Inward() { return shared() ? "Load" : "Push"; }

  JobOptions WithSeries(Resume resume, int64_t every = 2) const {
    JobOptions options = cluster.Options("run", resume);
    options.checkpoints = {.folder = scratch.path(), .every = every, .keep = 2};
    return options;
  }

  Trainer Trained(int steps, JobOptions options) const {
    Trainer trainer(std::move(options));
    trainer.AddModel();
    trainer.Train(steps);
    return trainer;
  }

  Values Loaded(const std::string& path) const {
    const Cluster other = Servers(3);
    Trainer trainer = Trained(0, other.Options());
    EXPECT_OK(trainer.Load(path));
    return trainer.ReadAll();
  }

  const Scratch scratch;
  const std::string folder = scratch / "a/b";
  Cluster cluster = Servers(2);
};
// Servers that share the folder send no frames for it, so two transports are enough there.
INSTANTIATE_TEST_SUITE_P(
    , CheckpointsTest, testing::ValuesIn([] {
      std::vector<std::tuple<Wire, bool>> cases = {{Wire::kInProcess, true}, {Wire::kGrpc, true}};
      for (const Wire wire : kWires) cases.emplace_back(wire, false);
      return cases;
    }()),
    [](const auto& info) {
      return NameOf(std::get<0>(info.param)) + (std::get<1>(info.param) ? "Shared" : "Streamed");
    });

TEST_P(CheckpointsTest, ARunGoesOnBitForBitOnOtherServersThoughRepliesAreLost) {
  Trainer saver = Trained(2, cluster.Options());
  cluster.Inject(0, "Freeze", Fault::kDropReply);
  cluster.Inject(1, Outward(), Fault::kDropReply);
  ASSERT_OK(saver->Save(folder, "now").Wait());
  EXPECT_EQ(cluster.Fired(), 2);

  Cluster other = Servers(3);
  Trainer loader = Trained(0, other.Options());
  other.Inject(2, Inward(), Fault::kDropReply);
  ASSERT_OK(loader.Load(folder));
  EXPECT_EQ(other.Fired(), 1);
  loader.Train(2);
  EXPECT_EQ(loader.ReadAll(), Undisturbed(4));
  const auto loaded = loader->Load(folder).value();
  EXPECT_EQ(loaded.states, std::vector<std::string>{"after step 2"});
  EXPECT_EQ(loaded.saver_state, "now");
}

TEST_P(CheckpointsTest, AStepCommitsDuringASaveAndNeitherItNorAnEditLeaksIn) {
  Trainer trainer = Trained(1, cluster.Options());
  const int64_t memory = cluster.Inspect(0).memory;
  cluster.Inject(0, "Probe", Fault::kDropRequest, kAlways);
  const Transfer save = trainer->Save(folder, "");
  ASSERT_OK(trainer.Push(0, Values(trainer.weight(0).size(), 1)));
  ASSERT_OK(trainer.Commit({{0}}));
  std::vector<float> edited = {7, 7, 7};
  const Buffer buffer{1, edited.data()};
  const Transfer edit = trainer->AdoptEdits({&buffer, 1});
  // Another job is not held up by the updates that wait.
  EXPECT_EQ(Trained(1, cluster.Options()).ReadAll(), Undisturbed(1));
  EXPECT_FALSE(save.Done());
  EXPECT_FALSE(edit.Done());
  EXPECT_EQ(cluster.Inspect(0).memory, memory);
  cluster.Inject(0, "Probe", Fault::kDropRequest, 0);
  ASSERT_OK(save.Wait());
  ASSERT_OK(edit.Wait());
  EXPECT_GT(cluster.Fired(), 0);
  EXPECT_EQ(Loaded(folder), Undisturbed(1));
  EXPECT_EQ(trainer.Read(State::kMaster, 1), Values(3, 7));
}

TEST_P(CheckpointsTest, ASaveThatFailsOrIsFencedDoesNotHoldUpTheJob) {
  Trainer trainer = Trained(1, cluster.Options("run"));
  std::ofstream(scratch / "file") << "x";
  EXPECT_FAILS(trainer->Save(scratch / "file/x", "").Wait(), kUnknown, "Not a directory");
  trainer.Train(1);

  cluster.Inject(0, "Probe", Fault::kDropRequest, kAlways);
  const Transfer save = trainer->Save(folder, "");
  Trainer heir(cluster.Options("run", Resume::kYes));
  heir.Train(1);
  EXPECT_EQ(heir.ReadAll(), Undisturbed(3));
  cluster.Inject(0, "Probe", Fault::kDropRequest, 0);
  EXPECT_FAILS(save.Wait(), kAborted, "fenced");
  EXPECT_TRUE(fs::is_empty(folder));
}

TEST_P(CheckpointsTest, ASnapshotThatNobodyThawsEndsWithItsLease) {
  JobOptions options = cluster.Options();
  options.timeout = 1;
  Trainer trainer = Trained(1, options);
  for (const char* method : {"Probe", "Thaw"})
    cluster.Inject(0, method, Fault::kDropRequest, kAlways);
  EXPECT_FAILS(trainer->Save(folder, "").Wait(), kUnavailable, "out of reach");
  std::vector<float> values(trainer.weight(0).size(), 5);
  const Buffer buffer{0, values.data()};
  for (int tries = 0; !trainer->Write(State::kMaster, {&buffer, 1}).Wait().ok(); ++tries) {
    ASSERT_LT(tries, 30);
    trainer->Abort("");
  }
  EXPECT_EQ(trainer.Read(State::kMaster, 0), Values(values.size(), 5));
}

TEST_P(CheckpointsTest, DamageLeavesATrainedJobAsItWasAndAFreshOneUnusable) {
  Trainer trainer = Trained(1, cluster.Options());
  ASSERT_OK(trainer->Save(folder, "").Wait());
  trainer.Train(1);
  const std::string shard = ShardOf(folder);
  FlipLastBit(shard);
  EXPECT_FAILS(trainer.Load(folder), kUnknown, shard + "' is damaged");
  trainer.Train(1);
  EXPECT_EQ(trainer.ReadAll(), Undisturbed(3));

  Trainer fresh = Trained(0, cluster.Options("run"));
  EXPECT_FAILS(fresh.Load(folder), kUnknown, "of no use until a load succeeds");
  EXPECT_FAILS(fresh->Save(folder, "").Wait(), kFailedPrecondition, "load it again");
  EXPECT_FAILS(fresh.Step({{1, {1, 1, 1}}}), kFailedPrecondition, "load it again");
  FlipLastBit(shard);
  ASSERT_OK(fresh.Load(folder));
  EXPECT_EQ(fresh.ReadAll(), Undisturbed(1));

  fs::resize_file(shard, fs::file_size(shard) - 1);
  Trainer another = Trained(0, cluster.Options());
  EXPECT_FAILS(another.Load(folder), kUnknown, shard + "' is truncated");
  EXPECT_EQ(another.ReadAll(), Undisturbed(0));
}

TEST_P(CheckpointsTest, TensorsAreMatchedByNameAndMustAllFit) {
  Trainer saver(cluster.Options());
  saver.Add("a", {1});
  saver.Add("b", {2, 2});
  ASSERT_OK(saver.Step({{1, {1, 1}}}));
  ASSERT_OK(saver->Save(folder, "").Wait());

  Trainer loader(cluster.Options());
  loader.Add("b", {0, 0}, Dtype::kFp16);
  EXPECT_FAILS(loader.Load(folder), kInvalidArgument,
               "has tensor 'a', which the optimizer has not");
  loader.Add("a", {0});
  ASSERT_OK(loader.Load(folder));
  EXPECT_TRUE(Near(loader.Read(State::kMaster, 0), {1.9, 1.9}));
  EXPECT_EQ(loader->progress().tensor_steps, (std::vector<int64_t>{1, 0}));
  loader.Add("c", {0});
  EXPECT_FAILS(loader.Load(folder), kInvalidArgument, "has no tensor 'c'");
  Trainer reshaped(cluster.Options());
  reshaped.Add("a", {0, 0});
  EXPECT_FAILS(reshaped.Load(folder), kInvalidArgument, "bf16[2] in the job, but bf16[1]");
}

TEST_P(CheckpointsTest, AResumeRestoresTheNewestWholeCheckpointOnceAServerIsLost) {
  Trained(7, WithSeries(Resume::kNo));
  const std::vector<std::string> series = checkpoint::ListSeries(scratch / "run").value();
  ASSERT_EQ(series, (std::vector{scratch / "run/000003-step-6", scratch / "run/000002-step-4"}));
  EXPECT_EQ(Trainer(WithSeries(Resume::kYes))->progress().step, 7);

  cluster.Restart(1);
  EXPECT_FAILS(Job::Open(cluster.Options("run", Resume::kYes)), kDataLoss, "restarted empty");
  {
    Trainer heir(WithSeries(Resume::kYes, /*every=*/0));
    EXPECT_EQ(heir->restored_from(), series[0]);
    EXPECT_EQ(heir->resumed_states(), std::vector<std::string>{"after step 6"});
    heir.Train(2);
    EXPECT_EQ(heir.ReadAll(), Undisturbed(8));
  }

  for (const int server : {0, 1}) cluster.Restart(server);
  EXPECT_FAILS(Job::Open(WithSeries(Resume::kNo)), kAlreadyExists, "already has checkpoints");
  FlipLastBit(ShardOf(series[0]));
  EXPECT_EQ(Trainer(WithSeries(Resume::kIfPresent)).ReadAll(), Undisturbed(4));
  EXPECT_TRUE(fs::exists(series[0] + ".damaged"));
  EXPECT_EQ(checkpoint::ListSeries(scratch / "run").value(), std::vector{series[1]});

  cluster.Restart(0);
  FlipLastBit(ShardOf(series[1]));
  EXPECT_FAILS(Job::Open(WithSeries(Resume::kIfPresent)), kUnknown, "no whole checkpoint");
  EXPECT_EQ(cluster.Inspect(0).jobs + cluster.Inspect(1).jobs, 0);
}

TEST_P(CheckpointsTest, ATrainerThatDiesInARestoreOrALoadLeavesItToTheNext) {
  Trained(3, WithSeries(Resume::kNo));
  JobOptions dying = WithSeries(Resume::kYes);
  std::atomic<int> fired = 0;
  dying.interrupted = [&] { return cluster.Fired() > fired; };
  for (const bool restoring : {true, false}) {
    if (restoring) cluster.Restart(0);
    cluster.Inject(1, Inward(), Fault::kDropRequest, kAlways);
    if (restoring) {
      EXPECT_FAILS(Job::Open(dying), kCancelled, "interrupted");
    } else {
      Trainer trainer(dying);
      ASSERT_OK(trainer->Restore({}, ""));
      EXPECT_FAILS(trainer.Load(scratch / "run"), kCancelled, "interrupted");
      EXPECT_FAILS(Job::Open(cluster.Options("run", Resume::kYes)), kDataLoss, "while loading");
    }
    cluster.Inject(1, Inward(), Fault::kDropRequest, 0);
    fired = cluster.Fired();
    EXPECT_EQ(Trainer(WithSeries(Resume::kYes)).ReadAll(), Undisturbed(2));
  }
}

TEST_P(CheckpointsTest, AMistakenListOfServersDoesNotCostALiveJob) {
  const Cluster three = Servers(3);
  JobOptions options = three.Options("run");
  options.checkpoints = {.folder = scratch.path(), .every = 2};
  const std::string third = options.servers[2];
  options.servers.pop_back();
  Trainer trainer = Trained(3, options);
  options.servers[1] = third;
  options.resume = Resume::kYes;
  ASSERT_OK(trainer->Save("", "").Wait());
  EXPECT_FAILS(Job::Open(options), kInvalidArgument, "list all of them");
  trainer.Train(1);
  EXPECT_EQ(trainer.ReadAll(), Undisturbed(4));
}

TEST_P(CheckpointsTest, AMovedJobIsRestoredWhereItLivesAndNotForAStall) {
  Cluster three = Servers(3);
  JobOptions options = three.Options("run");
  const std::vector<std::string> all = options.servers;
  options.checkpoints = {.folder = scratch.path(), .every = 2};
  options.servers = {all[0], all[1]};
  ASSERT_OK(Trained(3, options)->Move({all[1], all[2]}));
  options.resume = Resume::kIfPresent;
  JobOptions impatient = options;
  impatient.timeout = 0.5;
  three.Inject(2, "Describe", Fault::kDropRequest, kAlways);
  EXPECT_FAILS(Job::Open(impatient), kUnavailable, all[2]);
  three.Inject(2, "Describe", Fault::kDropRequest, 0);
  EXPECT_EQ(Trainer(options).ReadAll(), Undisturbed(3));

  three.Restart(1);
  options.servers = {all[0]};
  JobOptions without_series = options;
  without_series.checkpoints = {};
  EXPECT_FAILS(Job::Open(without_series), kDataLoss, "missing from " + all[1]);
  Trainer heir(options);
  EXPECT_EQ(heir->servers(), (std::vector{all[1], all[2]}));
  EXPECT_EQ(heir.ReadAll(), Undisturbed(2));
  EXPECT_EQ(three.Inspect(2).jobs, 1);
}

TEST_P(CheckpointsTest, AJobThatHasBeenOvertakenElsewhereIsNotResumedButARollbackIs) {
  Trained(3, WithSeries(Resume::kNo));
  const Cluster other = Servers(1);
  JobOptions elsewhere = other.Options("run", Resume::kYes);
  elsewhere.checkpoints = WithSeries(Resume::kYes).checkpoints;
  Trainer(elsewhere).Train(2);
  EXPECT_FAILS(Job::Open(WithSeries(Resume::kYes)), kFailedPrecondition, "further elsewhere");
  ASSERT_OK(Trainer(elsewhere).Load(scratch / "run/000001-step-2"));
  EXPECT_EQ(Trainer(elsewhere)->progress().step, 2);
}

TEST_P(CheckpointsTest, AnUnnamedJobPrunesAnEarlierRunOnlyIfItContinuesIt) {
  JobOptions options = cluster.Options();
  options.checkpoints = {.folder = folder, .every = 1, .keep = 1};
  Trained(2, options);
  Trained(1, options);
  EXPECT_EQ(checkpoint::ListSeries(folder).value().size(), 2);
  Trainer heir = Trained(0, options);
  ASSERT_OK(heir.Load(folder));
  ASSERT_OK(heir->Save(folder, "").Wait());
  EXPECT_EQ(checkpoint::ListSeries(folder).value(), std::vector{folder + "/000004-step-1"});
}

TEST_P(CheckpointsTest, ClosingReportsASaveThatFailedUnheardAndKeepsTheJob) {
  Trainer trainer = Trained(1, cluster.Options("run"));
  trainer->Save("/proc/none", "");
  ASSERT_OK(trainer->Save(folder, "").Wait());
  EXPECT_FAILS(trainer->Close(/*remove=*/true), kUnknown, "/proc/none");
  EXPECT_EQ(cluster.Inspect(0).step, 1);
}

TEST_P(CheckpointsTest, MorePullsThanAJobsShareOfTrafficMayWaitForASave) {
  constexpr int kRanks = 70;
  std::latch pulling(kRanks);
  cluster.Inject(0, "Probe", Fault::kDropRequest, kAlways);
  OnRanks(cluster.Options(), kRanks, [&](const JobOptions& options) {
    Trainer trainer(options);
    trainer.Add("w", {1});
    // A push of the first weights would wait for the save.
    EXPECT_OK(trainer.Commit({}));
    std::optional<Transfer> save;
    if (options.rank == 0) save = trainer->Save(folder, "");
    EXPECT_OK(trainer.Push(0, {1}, /*sum=*/true));
    EXPECT_OK(trainer.Commit({{0}}));
    const Buffer buffer{0, trainer.weight(0).data()};
    const Transfer pull = trainer->Pull({&buffer, 1}, /*guard=*/false);
    pulling.arrive_and_wait();
    // A few more tries, for the pulls to arrive in.
    if (save) cluster.Inject(0, "Probe", Fault::kDropRequest, 3);
    EXPECT_OK(pull.Wait());
    EXPECT_NEAR(trainer.weight(0)[0], 0.9, 0x1p-9);
    EXPECT_OK(save.value_or(pull).Wait());
  });
}

TEST_P(CheckpointsTest, EveryRankHearsTheOutcomeOfASaveOrALoad) {
  OnRanks(cluster.Options(), 3, [&](const JobOptions& options) {
    Trainer trainer(options);
    trainer.Add("w", {1});
    const auto step = [&] {
      return trainer.Step({{0, {1}}},
                          {.groups = Plain().groups, .state = std::to_string(options.rank)});
    };
    ASSERT_OK(step());
    if (options.rank == 0) {
      EXPECT_OK(trainer->Save(scratch / "alone", "").Wait());
    }
    EXPECT_FAILS(trainer->Save("/proc/none", "").Wait(), kUnknown, "/proc/none");
    ASSERT_OK(trainer->Save(folder, "").Wait());
    EXPECT_OK(checkpoint::OpenCheckpoint(folder));
    EXPECT_FAILS(trainer.Load(scratch / "none"), kUnknown, "No such file");
    ASSERT_OK(step());
    EXPECT_EQ(trainer->Load(scratch / "alone").value().states,
              (std::vector<std::string>{"0", "1", "2"}));
    EXPECT_TRUE(Near(trainer.Read(State::kMaster, 0), {0.9}));
    EXPECT_OK(step());
  });
}

}  // namespace
}  // namespace farstep
