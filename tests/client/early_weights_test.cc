// Early weights through the client, on servers with and without disks. The oracle is a job without
// them, bit for bit.

#include <algorithm>
#include <atomic>

#include "common/base/status.h"
#include "tests/client/observed.h"
#include "tests/seeded.h"
#include "tests/server/spill/spilling.h"

namespace farstep {
namespace {

JobOptions Early(JobOptions options) {
  options.early_weights = true;
  return options;
}

class EarlyJobTest : public server::SpillTest {
 protected:
  // Does the same random things to both jobs, whose weights must agree after each.
  void CompareRandomRuns(JobOptions options, int actions) {
    const Cluster reference(Wire::kInProcess, 1);
    Trainer plain(reference.Options());
    Trainer early(Early(options));
    const auto both = [&](const std::function<void(Trainer&)>& action) {
      action(plain);
      action(early);
    };
    both([](Trainer& each) {
      each.Add("large", Values(kChunkElements + 4099, 1));
      each.Add("half", Values(4097, 0.5), Dtype::kFp16);
      each.Add("wide", {1, 2, 3}, Dtype::kFp32);
    });
    Seeded random;
    std::string saved;
    for (int i = 0; i < actions; ++i) {
      const int64_t choice = random.Between(0, 11);
      SCOPED_TRACE(fmt::format("action {} is {}", i, choice));
      if (choice == 0) {
        ASSERT_TRUE(early.ReadAll() == plain.ReadAll());
      } else if (choice == 1) {
        saved = scratch / fmt::format("saved-{}", ++saves_);
        ASSERT_OK(early->Save(saved + "-early", "").Wait());
        ASSERT_OK(plain->Save(saved + "-plain", "").Wait());
      } else if (choice == 2 && !saved.empty()) {  // Each from the other's.
        ASSERT_OK(early.Load(saved + "-plain"));
        ASSERT_OK(plain.Load(saved + "-early"));
      } else if (choice == 3) {
        std::rotate(options.servers.begin(), options.servers.begin() + 1, options.servers.end());
        const std::vector<std::string> next(options.servers.begin(),
                                            options.servers.end() - random.Between(0, 1));
        ASSERT_OK(early->Move(next));
      }
      const Step step{.pattern = i,
                      .pushes = static_cast<int>(random.Between(1, 2)),
                      .edit = choice == 4,
                      .overflow = choice == 5,
                      .max_grad_norm = choice == 6 ? 1.0 : 0.0};
      both([&](Trainer& each) { Take(step, each); });
      for (int id = 0; id < 3; ++id) {
        ASSERT_TRUE(early.weight(id).AllBits() == plain.weight(id).AllBits());
      }
    }
    EXPECT_TRUE(early.ReadAll() == plain.ReadAll());
  }

 private:
  struct Step {
    int pattern;
    int pushes;
    bool edit;
    bool overflow;
    double max_grad_norm;
  };

  static void Take(const Step& step, Trainer& trainer) {
    const std::vector<Update> updates = {{0}, {1}, {2}};
    const StepOptions options{.groups = {{.lr = 1e-3 * (1 + step.pattern % 3)}},
                              .max_grad_norm = step.max_grad_norm};
    trainer->ExpectCommit(updates, options);
    std::vector<Buffer> weights;
    for (int id = 2; id >= 0; --id) {
      kernels::Array gradient(trainer.weight(id).dtype(), trainer.weight(id).size());
      for (int64_t at = 0; at < gradient.size(); at += 1 + at / 512) {
        gradient.Set(at, static_cast<double>((at + step.pattern) % 13 - 6));
      }
      if (step.overflow) gradient.Set(0, INFINITY);
      const Buffer buffer{id, gradient.data()};
      for (int i = 0; i < step.pushes; ++i) ASSERT_OK(trainer->Push({&buffer, 1}, false).Wait());
      if (step.edit) trainer.weight(id).Set(1, step.pattern);
      weights.push_back({id, trainer.weight(id).data()});
    }
    ASSERT_OK(trainer->AdoptEdits(weights).Wait());
    ASSERT_EQ(trainer->Commit(updates, options).value().skipped, step.overflow);
    ASSERT_OK(trainer->Pull(weights, /*guard=*/true).Wait());
  }

  int saves_ = 0;
};

TEST_F(EarlyJobTest, RandomStepsEditsSavesLoadsAndMovesChangeNoBit) {
  const Cluster cluster(Wire::kInProcess, 3, 256 << 20, scratch.path());
  for (const Deltas deltas : {Deltas::kOff, Deltas::kOn}) {
    JobOptions options = cluster.Options();
    options.deltas = deltas;
    CompareRandomRuns(options, 60);
  }
}

TEST_F(EarlyJobTest, NorDoTheyWherePagesAreSpilledOrCouldBe) {
  for (const int64_t memory : {2 * kSpillBufferBytes + 3 * server::kMiB, 32 * server::kMiB}) {
    const Cluster cluster(Wire::kInProcess, {Spilling(memory), Spilling(memory)});
    CompareRandomRuns(cluster.Options(), 40);
  }
  EXPECT_GT(disk(0).written() + disk(1).written(), 0);
}

TEST_F(EarlyJobTest, PushesCarryAForecastUnlessTheLastStepClippedOrBeliedOne) {
  const Cluster cluster(Wire::kInProcess, 1);
  std::atomic<double> expected_scale = 0;
  JobOptions options = Observed::Through(Early(cluster.Options()), [&](const Call& call) {
    const auto* push = dynamic_cast<const v1::PushRequest*>(&call.request);
    if (push != nullptr && !push->expected().empty())
      expected_scale = push->expected(0).grad_scale();
  });
  options.loss_scale = {.initial = 4};
  Trainer trainer(options);
  trainer.Add("w", {1});
  const std::vector<Update> updates = {{.tensor = 0, .scale = 0.5}};
  const auto step = [&](double gradient, double lr) {
    StepOptions plain = Plain(/*max_grad_norm=*/1);
    trainer->ExpectCommit(updates, plain);
    plain.groups[0].lr = lr;
    EXPECT_OK(trainer.Push(0, {gradient}));
    EXPECT_OK(trainer.Commit(updates, plain));
    return expected_scale.exchange(0);
  };
  EXPECT_EQ(step(1, 0.1), 0.125);
  EXPECT_EQ(step(100, 0.1), 0.125);
  EXPECT_EQ(step(1, 0.1), 0);
  EXPECT_EQ(step(1, 0.2), 0.125);
  EXPECT_EQ(step(1, 0.1), 0);
  EXPECT_EQ(step(1, 0.1), 0.125);
}

TEST_F(EarlyJobTest, TheirMemoryIsAdmittedWithTheTensors) {
  const Cluster cluster(Wire::kInProcess, 1, 15 << 20);
  const std::vector<TensorSpec> tensors = {{"w", {1 << 20}, Dtype::kBf16}};
  EXPECT_FAILS(Trainer(Early(cluster.Options()))->Add(tensors), kResourceExhausted, "16");
  EXPECT_OK(Trainer(cluster.Options())->Add(tensors));
}

TEST_F(EarlyJobTest, AnOlderServerIsRefusedAtTheStartAndInAMove) {
  const Cluster cluster(Wire::kInProcess, 2);
  std::atomic<bool> older = true;
  JobOptions options = Observed::Through(Early(cluster.Options("run")), [&](const Call& call) {
    auto* description = dynamic_cast<v1::DescribeReply*>(&call.reply);
    if (description != nullptr && older) description->clear_early_weights();
  });
  const std::string other = options.servers.back();
  options.servers.pop_back();
  EXPECT_FAILS(Job::Open(options), kInvalidArgument, "lacks early_weights; upgrade");
  EXPECT_EQ(cluster.Inspect(0).jobs, 0);
  older = false;
  Trainer trainer = Trained(1, options);
  older = true;
  EXPECT_FAILS(trainer->Move({other}), kInvalidArgument, "lacks early_weights; upgrade");
  EXPECT_EQ(cluster.Inspect(1).jobs, 0);
}

TEST_F(EarlyJobTest, AJobKeepsThemAndOneWithoutThemIsNotTakenOverWithThem) {
  const Cluster cluster(Wire::kInProcess, 2);
  Trainer running = Trained(1, cluster.Options("plain"));
  EXPECT_FAILS(Job::Open(Early(cluster.Options("plain", Resume::kYes))), kInvalidArgument,
               "was made without early_weights");
  running.Train(1);  // It has not been fenced.

  Trained(1, Early(cluster.Options("early")));
  Trainer successor(cluster.Options("early", Resume::kYes));
  successor.Train(1);
  EXPECT_TRUE(successor.ReadAll() == running.ReadAll());
}

TEST_F(EarlyJobTest, AJobThatIsRestoredHasThemIfItsTrainerAsks) {
  const Cluster cluster(Wire::kInProcess, 1);
  JobOptions options = cluster.Options("run", Resume::kIfPresent);
  options.checkpoints.folder = scratch.path();
  std::vector<double> memory;
  for (const bool early_weights : {false, true, false}) {
    options.early_weights = early_weights;
    Trainer trainer(options);
    if (memory.empty()) trainer.AddModel();
    trainer.Train(1);
    memory.push_back(static_cast<double>(cluster.Inspect(0).memory));
    ASSERT_OK(trainer->Save("", "").Wait());
    if (memory.size() == 3) {
      EXPECT_TRUE(trainer.ReadAll() == Undisturbed(3));
    }
    ASSERT_OK(trainer->Close(/*remove=*/true));
    ASSERT_TRUE(Eventually([&] { return cluster.Inspect(0).memory == 0; }));
  }
  EXPECT_NEAR(memory[1] / memory[0], 16.0 / 14, 0.01);
  EXPECT_NEAR(memory[2] / memory[0], 1, 0.01);
}

}  // namespace
}  // namespace farstep
