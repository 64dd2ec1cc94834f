// Jobs of several ranks, each a thread.

#include <functional>
#include <future>

#include "common/protocol/error_detail.h"
#include "tests/client/cluster.h"
#include "tests/statuses.h"

namespace farstep {
namespace {

// The leader finds the disagreement, and the others hear why it left.
void ExpectRefusal(const absl::Status& status, int rank, absl::StatusCode code,
                   const std::string& text) {
  EXPECT_TRUE(HasCode(status, rank == 0 ? code : absl::StatusCode::kAborted, text)) << rank;
}

using RanksTest = TransportTest;
FARSTEP_ON_EACH_TRANSPORT(RanksTest);

TEST_P(RanksTest, GradientsAreAveragedBeforeTheyAreClipped) {
  const Cluster cluster(GetParam(), 2);
  OnRanks(cluster.Options(), 2, [](const JobOptions& options) {
    Trainer trainer(options);
    const int id = trainer.Add("w", {1, 1});
    const Values gradient = options.rank == 0 ? Values{6, 0} : Values{0, 8};
    EXPECT_EQ(trainer.Step({{id, gradient}}, Plain(1)).value().grad_norm, 5);
    EXPECT_TRUE(Near(trainer.Read(State::kExpAvg, id), {0.06, 0.08}));
    EXPECT_NEAR(trainer.weight(id)[1], 0.9, 0x1p-9);
  });
  EXPECT_EQ(cluster.Inspect(0).jobs, 0);
}

TEST_P(RanksTest, FourRanksGiveTheBitsOfOneWithTheirExactAverage) {
  constexpr int kRanks = 4;
  constexpr int64_t kSize = kChunkElements + 5;
  const Cluster cluster(GetParam(), 2);
  const auto train = [&](const JobOptions& options) {
    Trainer trainer(options);
    const int id = trainer.Add("w", Values(kSize, 1));
    const double offset = options.ranks == 1 ? 1.5 : options.rank;
    for (int step = 0; step < 4; ++step) {
      Values gradient(kSize);
      for (int64_t i = 0; i < kSize; ++i) gradient[i] = (i + step) % 13 - 8 + offset;
      EXPECT_OK(trainer.Step({{id, gradient}}));
    }
    return trainer.ReadAll();
  };
  const Values expected = train(cluster.Options());
  OnRanks(cluster.Options(), kRanks,
          [&](const JobOptions& options) { EXPECT_TRUE(Near(train(options), expected, 0)); });
}

TEST_P(RanksTest, EachRankPushesAndPullsItsOwnColumns) {
  constexpr int64_t kRows = 600;
  constexpr int64_t kColumns = 1001;
  const Cluster cluster(GetParam(), 2);
  Values gradient(kRows * kColumns);
  for (size_t i = 0; i < gradient.size(); ++i) gradient[i] = i % 7 == 0 ? -10 : 10;
  OnRanks(cluster.Options(), 3, [&](const JobOptions& options) {
    // The last rank's shard is empty.
    const std::vector<int64_t> edges = {0, 400, kColumns, kColumns};
    const Region region{.offset = edges[options.rank],
                        .run = edges[options.rank + 1] - edges[options.rank],
                        .stride = kColumns,
                        .count = kRows};
    Values shard;
    for (int64_t row = 0; row < kRows; ++row) {
      const auto begin = gradient.begin() + region.offset + row * kColumns;
      shard.insert(shard.end(), begin, begin + region.run);
    }
    const std::unique_ptr<Job> job = Job::Open(options).value();
    const Update update{job->Add({{"w", {kRows, kColumns}, Dtype::kFp32}}).value()[0]};
    std::vector<float> weights(shard.size(), 1);
    std::vector<float> gradients(shard.begin(), shard.end());
    const Buffer weight_buffer{update.tensor, weights.data(), region};
    const Buffer gradient_buffer{update.tensor, gradients.data(), region};
    job->AdoptEdits({&weight_buffer, 1});
    job->Push({&gradient_buffer, 1}, /*sum=*/false);
    const double norm = job->Commit({&update, 1}, Plain()).value().grad_norm;
    EXPECT_NEAR(norm * norm, 100.0 * kRows * kColumns, 100);
    ASSERT_OK(job->Pull({&weight_buffer, 1}, /*guard=*/true).Wait());
    for (double& value : shard) value = 1 - value / 100;
    EXPECT_TRUE(Near({weights.begin(), weights.end()}, shard));

    std::vector<float> moments(gradient.size());
    const Buffer whole{update.tensor, moments.data()};
    ASSERT_OK(job->Read(State::kExpAvg, {&whole, 1}).Wait());
    for (float& moment : moments) moment *= 10;
    EXPECT_TRUE(Near({moments.begin(), moments.end()}, gradient));
  });
}

TEST_P(RanksTest, AGradientOnOnlyOneRankIsAveragedWithZeros) {
  const Cluster cluster(GetParam(), 1);
  OnRanks(cluster.Options(), 2, [](const JobOptions& options) {
    Trainer trainer(options);
    const int id = trainer.Add("w", {1});
    std::map<int, Values> gradients;
    if (options.rank == 1) gradients[id] = {2};
    EXPECT_EQ(trainer.Step(gradients).value().updated, std::vector{id});
    EXPECT_TRUE(Near(trainer.Read(State::kExpAvg, id), {0.1}));
  });
}

TEST_P(RanksTest, ARankAddsATensorWhileTheOthersWaitInTheirCommit) {
  const Cluster cluster(GetParam(), 2);
  OnRanks(cluster.Options(), 2, [](const JobOptions& options) {
    Trainer trainer(options);
    std::map<int, Values> gradients = {{trainer.Add("shared", {1}), {3}}};
    if (options.rank == 1) gradients[trainer.Add("unfrozen", {1})] = {8};
    EXPECT_EQ(trainer.Step(gradients).value().grad_norm, 5);
    EXPECT_EQ(trainer->progress().tensor_steps, (std::vector<int64_t>{1, 1}));
  });
}

TEST_P(RanksTest, ADropOnEveryRankForgetsAllTheirGradients) {
  const Cluster cluster(GetParam(), 1);
  OnRanks(cluster.Options(), 2, [](const JobOptions& options) {
    Trainer trainer(options);
    const int id = trainer.Add("w", {1});
    ASSERT_OK(trainer.Push(id, {100}, /*sum=*/true));
    ASSERT_OK(trainer->DropGradients({&id, 1}));
    EXPECT_EQ(trainer.Step({{id, {1}}}).value().grad_norm, 1);
  });
}

TEST_P(RanksTest, ADropOnOnlySomeRanksIsRefused) {
  const Cluster cluster(GetParam(), 1);
  OnRanks(cluster.Options("run"), 2, [](const JobOptions& options) {
    Trainer trainer(options);
    const int id = trainer.Add("w", {1});
    ASSERT_OK(trainer.Push(id, {100}, /*sum=*/true));
    if (options.rank == 1) {
      ASSERT_OK(trainer->DropGradients({&id, 1}));
    }
    ExpectRefusal(trainer.Step({{id, {1}}}).status(), options.rank,
                  absl::StatusCode::kFailedPrecondition, "ranks 0 and 1 have not cleared");
  });
  EXPECT_EQ(cluster.Inspect(0).step, 0);
}

TEST_P(RanksTest, UnequalHyperParametersAreRefused) {
  const Cluster cluster(GetParam(), 1);
  OnRanks(cluster.Options(), 2, [](const JobOptions& options) {
    Trainer trainer(options);
    const int id = trainer.Add("w", {1});
    ExpectRefusal(trainer.Step({{id, {1}}}, {.groups = {{.lr = 0.5 + options.rank}}}).status(),
                  options.rank, absl::StatusCode::kInvalidArgument, "'w' has lr 1.5");
  });
}

TEST_P(RanksTest, UnequalShapesAreRefusedOnAllRanks) {
  const Cluster cluster(GetParam(), 1);
  OnRanks(cluster.Options(), 2, [](const JobOptions& options) {
    Trainer trainer(options);
    EXPECT_FAILS(trainer->Add({{"w", {1 + options.rank}}}), kInvalidArgument,
                 "bf16[2] on rank 1, but bf16[1] on rank 0");
    EXPECT_EQ(trainer.Add("w", {1}), 0);
  });
}

TEST_P(RanksTest, ARankThatNeverComesIsNamed) {
  const Cluster cluster(GetParam(), 1);
  JobOptions impatient = cluster.Options();
  impatient.timeout = 3;
  OnRanks(impatient, 6, [](const JobOptions& options) {
    if (options.rank == 4) return;
    const absl::Status status = Job::Open(options).status();
    EXPECT_FAILS(status, kDeadlineExceeded, "waiting for rank 4");
    const v1::ErrorDetail detail = DetailOf(status);
    EXPECT_EQ(detail.reason(), v1::REASON_WAIT_TIMEOUT);
    EXPECT_EQ(std::vector(detail.ranks().begin(), detail.ranks().end()), std::vector<uint32_t>{4});
  });
}

TEST_P(RanksTest, ARankThatFailsGivesTheOthersItsReasonHoweverLong) {
  const Cluster cluster(GetParam(), 1);
  std::string reason = "a bad sample: ";
  for (int i = 0; i < 5000; ++i) reason += "\u20ac";
  OnRanks(cluster.Options(), 2, [&](const JobOptions& options) {
    Trainer trainer(options);
    const int id = trainer.Add("w", {1});
    if (options.rank == 1) trainer->Abort(reason);
    EXPECT_FAILS(trainer.Step({{id, {1}}}), kAborted,
                 options.rank == 0 ? "rank 1 has left the job: a bad sample" : "on this rank");
  });
}

TEST_P(RanksTest, EveryRankHearsWhyTheLeaderCouldNotOpenTheJob) {
  const Cluster cluster(GetParam(), 1);
  OnRanks(cluster.Options("run", Resume::kYes), 2, [](const JobOptions& options) {
    EXPECT_FAILS(Job::Open(options), kNotFound, "'run' cannot be resumed");
  });
}

TEST_P(RanksTest, MoreRanksResumeAJobWithEveryEarlierRanksStateAndRemoveIt) {
  const Cluster cluster(GetParam(), 2);
  OnRanks(cluster.Options("run"), 2, [](const JobOptions& options) {
    Trainer trainer(options);
    StepOptions step = Plain();
    step.state = "sample " + std::to_string(options.rank);
    EXPECT_OK(trainer.Step({{trainer.Add("w", {1}), {1}}}, step));
  });
  OnRanks(cluster.Options("run", Resume::kYes), 3, [](const JobOptions& options) {
    Trainer trainer(options);
    EXPECT_EQ(trainer->resumed_states(), (std::vector<std::string>{"sample 0", "sample 1"}));
    ASSERT_OK(trainer.Step({{0, {1}}}));
    EXPECT_TRUE(Near(trainer.Read(State::kMaster, 0), {0.8}));
    EXPECT_OK(trainer->Close(/*remove=*/true));
  });
  EXPECT_EQ(cluster.Inspect(0).jobs + cluster.Inspect(1).jobs, 0);
}

}  // namespace
}  // namespace farstep
