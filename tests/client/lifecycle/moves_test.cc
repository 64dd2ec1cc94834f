// Moving a live job. schedules_test.cc kills the trainer at every point of a move.

#include <limits>
#include <utility>

#include "tests/client/cluster.h"
#include "tests/statuses.h"

namespace farstep {
namespace {

constexpr int64_t kParameters = 7 * kChunkElements / 2 + 3;

class MovesTest : public TransportTest {
 protected:
  std::vector<std::string> Servers(const std::vector<int>& indices) const {
    std::vector<std::string> servers;
    servers.reserve(indices.size());
    for (const int index : indices) servers.push_back(cluster.Options().servers[index]);
    return servers;
  }

  JobOptions On(const std::vector<int>& indices, Resume resume = Resume::kNo) const {
    JobOptions options = cluster.Options("run", resume);
    options.servers = Servers(indices);
    return options;
  }

  std::vector<int64_t> Parameters() const {
    std::vector<int64_t> parameters(4);
    for (int server = 0; server < 4; ++server)
      parameters[server] = cluster.Inspect(server).parameters;
    return parameters;
  }

  Cluster cluster{GetParam(), 4};
};
FARSTEP_ON_EACH_TRANSPORT(MovesTest);

TEST_P(MovesTest, OnlyTheChunksThatMustMoveDoAndTheirMemoryIsFreed) {
  Trainer trainer(On({0}));
  trainer.AddModel();
  trainer.Train(1);
  int steps = 1;
  for (const std::vector<int>& next :
       std::vector<std::vector<int>>{{1, 0}, {0, 1}, {0, 2}, {2}, {0, 1, 2, 3}, {3, 1}, {0}}) {
    const std::vector<int64_t> before = Parameters();
    const int64_t moved = trainer->Move(Servers(next)).value();
    const std::vector<int64_t> after = Parameters();
    int64_t lost = 0;
    int64_t total = 0;
    for (int server = 0; server < 4; ++server) {
      lost += std::max<int64_t>(before[server] - after[server], 0);
      total += after[server];
      const bool listed = std::ranges::count(next, server) > 0;
      EXPECT_EQ(cluster.Inspect(server).jobs, listed);
      EXPECT_LE(after[server], listed * (kParameters / std::ssize(next) + kChunkElements));
      EXPECT_NEAR(cluster.Inspect(server).memory, 14 * after[server], listed * 32768);
    }
    EXPECT_EQ(moved, lost);
    EXPECT_EQ(total, kParameters);
    trainer.Train(1);
    ++steps;
  }
  EXPECT_EQ(trainer.ReadAll(), Undisturbed(steps));
  // The count goes on through the moves, and includes the first weights.
  EXPECT_EQ(trainer->traffic().pushed, (1 + steps) * (2 * kParameters + 6));
}

TEST_P(MovesTest, AResumeFindsTheJobFromItsOldServersAndAZombieIsToldWhereItIs) {
  Trainer zombie(On({0, 1}));
  zombie.AddModel();
  zombie.Train(1);
  {
    Trainer transfers(On({0, 1}, Resume::kYes));
    ASSERT_OK(transfers->Move(Servers({2})));
    ASSERT_OK(transfers->Move(Servers({3, 1})));
  }
  EXPECT_FAILS(zombie.Step({{1, {1, 1, 1}}}), kNotFound, "has moved to " + Servers({2})[0]);
  for (const std::vector<int>& listed : std::vector<std::vector<int>>{{0, 1}, {0}, {2}, {1, 3}}) {
    Trainer heir(On(listed, Resume::kYes));
    EXPECT_EQ(heir->servers(), Servers({3, 1}));
    EXPECT_EQ(heir->resumed_states(), std::vector<std::string>{"after step 1"});
    EXPECT_EQ(heir.ReadAll(), Undisturbed(1));
  }
}

TEST_P(MovesTest, ANewServerThatFailsAnywhereLeavesTheJobWhereItWas) {
  JobOptions options = On({0, 1});
  options.timeout = 1;
  Trainer trainer(options);
  trainer.AddModel();
  const int64_t memory = cluster.Inspect(0).memory;
  int steps = 0;
  for (const char* method : {"Create", "Register", "Push", "Commit"}) {
    const int fired = cluster.Fired();
    cluster.Inject(2, method, Fault::kDropReply, kAlways);
    EXPECT_FAILS(trainer->Move(Servers({0, 2})), kUnavailable, "the job has not moved");
    cluster.Inject(2, method, Fault::kDropReply, 0);
    EXPECT_GT(cluster.Fired(), fired);
    EXPECT_TRUE(trainer->settled());
    EXPECT_EQ(cluster.Inspect(0).memory, memory);
    EXPECT_EQ(cluster.Inspect(2).jobs, 0);
    trainer.Train(1);
    ++steps;
  }
  EXPECT_EQ(trainer.ReadAll(), Undisturbed(steps));
}

TEST_P(MovesTest, ASwitchWhoseOutcomeIsUnknownIsRepeatedByTheNextCall) {
  JobOptions options = On({0, 1});
  options.name = "";
  bool once = true;
  options.interrupted = [&] { return cluster.Fired() > 0 && std::exchange(once, false); };
  Trainer trainer(options);
  trainer.AddModel();
  trainer.Train(1);
  cluster.Inject(0, "Switch", Fault::kDropReply, kAlways);
  EXPECT_FAILS(trainer->Move(Servers({1, 2})), kCancelled, "interrupted");
  cluster.Inject(0, "Switch", Fault::kDropReply, 0);
  trainer.Train(1);
  EXPECT_EQ(trainer.ReadAll(), Undisturbed(2));
  EXPECT_EQ(cluster.Inspect(0).jobs, 0);
}

TEST_P(MovesTest, AnEmptyJobThatTookTheNameDuringTheMoveGivesWay) {
  JobOptions options = On({0});
  bool once = true;
  options.interrupted = [&] { return cluster.Fired() > 0 && std::exchange(once, false); };
  Trainer trainer(options);
  trainer.AddModel();
  trainer.Train(1);
  cluster.Inject(0, "Switch", Fault::kDropRequest, kAlways);
  EXPECT_FAILS(trainer->Move(Servers({1})), kCancelled, "interrupted");
  cluster.Inject(0, "Switch", Fault::kDropRequest, 0);
  ASSERT_OK(Job::Open(On({1})));
  EXPECT_EQ(cluster.Inspect(1).jobs, 2);
  ASSERT_OK(trainer->Settle());
  EXPECT_EQ(cluster.Inspect(1).jobs, 1);
  EXPECT_EQ(Trainer(On({1}, Resume::kYes)).ReadAll(), Undisturbed(1));
}

TEST_P(MovesTest, RanksMoveTogetherAndAllHearARefusal) {
  OnRanks(On({0, 1}), 2, [&](const JobOptions& options) {
    Trainer trainer(options);
    trainer.AddModel();
    trainer.Train(1);
    EXPECT_FAILS(trainer->Move(Servers({2, 2})), kInvalidArgument, "the same server");
    if (options.rank == 1) {
      EXPECT_OK(trainer.Push(1, {1, 1, 1}));
    }
    EXPECT_FAILS(trainer->Move(Servers({2})), kFailedPrecondition, "gradients have been pushed");
    EXPECT_OK(trainer->DropGradients(std::vector{1}));
    ASSERT_OK(trainer->Move(Servers({2, 1})));
    trainer.Train(1);
    EXPECT_EQ(trainer->servers(), Servers({2, 1}));
    EXPECT_TRUE(Near(trainer.ReadAll(), Undisturbed(2)));
  });
}

TEST_P(MovesTest, ServersThatAreTooSmallRefuse) {
  const Cluster small(GetParam(), 2, 8 << 20);
  Trainer trainer(small.Options());
  trainer.AddModel();
  EXPECT_FAILS(trainer->Move({small.Options().servers[1]}), kResourceExhausted, "budget is free");
  trainer.Train(1);
  EXPECT_EQ(trainer.ReadAll(), Undisturbed(1));
}

}  // namespace
}  // namespace farstep
