// The disk tier. The oracle is a server with memory to spare, bit for bit.

#include <filesystem>
#include <future>

#include "tests/server/spill/spilling.h"

namespace farstep::server {
namespace {

constexpr int64_t kLarge = 7 * kChunkElements / 2;

TEST_F(SpillTest, StateIsTheSameHoweverMuchOfItIsOnDisk) {
  const Values expected = Undisturbed(2);
  for (const auto& [memory, spilled] :
       {std::pair(kNoPage, kState), {kOnePage, kState - kPage}, {32 * kMiB, 0}}) {
    const Cluster cluster(Wire::kInProcess, {Spilling(memory)});
    EXPECT_EQ(Trained(2, cluster.Options("run")).ReadAll(), expected);
    EXPECT_NEAR(cluster.Inspect(0).spilled, spilled, spilled > 0 ? kPage / 2 : 0);
    EXPECT_EQ(disks.back()->Describe().used(), cluster.Inspect(0).spilled);
    EXPECT_TRUE(std::filesystem::is_empty(scratch / "spill"));
  }
}

TEST_F(SpillTest, AStepMovesEachPageOnceAndPullsNeedNoDisk) {
  const Cluster cluster(Wire::kInProcess, {Spilling(kNoPage)});
  JobOptions options = cluster.Options();
  options.deltas = Deltas::kOff;
  Trainer trainer = Trained(0, options);
  const auto pull = [&](Region region, double expected) {
    kernels::Array weights(Dtype::kBf16, region.size());
    const Buffer buffer{0, weights.data(), region};
    ASSERT_OK(trainer->Pull({&buffer, 1}, /*guard=*/false).Wait());
    EXPECT_EQ(weights.AllBits(),
              std::vector(region.size(), kernels::Encode(expected, Dtype::kBf16)));
  };
  for (int steps = 0; steps < 3; ++steps) {
    if (steps > 0) {
      ASSERT_OK(trainer.Push(0, Values(kLarge, 1)));
      ASSERT_OK(trainer.Commit({{0}}));
    }
    pull({.run = kLarge}, 1 - 0.1 * steps);
    pull({.run = 5, .stride = 1024, .count = kLarge / 1024}, 1 - 0.1 * steps);
    EXPECT_EQ(disk().read(), steps * kState);
    EXPECT_TRUE(Eventually([&] { return disk().written() == (1 + steps) * kState; }));
  }
}

TEST_F(SpillTest, ReadsStartBeforeTheCommit) {
  const Cluster cluster(Wire::kInProcess, {Spilling(kNoPage)});
  Trainer trainer = Trained(0, cluster.Options());
  // A push reads ahead only once the earlier write has freed a buffer, which a read waits for.
  trainer.Read(State::kMaster, 0);
  const int64_t before = disk().read();
  ASSERT_OK(trainer.Push(0, Values(kLarge, 1)));
  EXPECT_TRUE(Eventually([&] { return disk().read() >= before + 3 * kPage / 2; }));
  ASSERT_OK(trainer.Commit({{0}}));
  EXPECT_TRUE(Eventually([&] { return disk().written() == 2 * kState; }));
  EXPECT_EQ(disk().read(), before + kState);
  EXPECT_TRUE(Near(trainer.Read(State::kMaster, 0), Values(kLarge, 0.9)));
}

TEST_F(SpillTest, DeltasComeFromTheSlotAndWholeWeightsCostOneRead) {
  const Cluster cluster(Wire::kInProcess, {Spilling(kNoPage)});
  Trainer trainer = Trained(0, cluster.Options());
  StepOptions slow = Plain();
  slow.groups[0].lr = 1e-3;
  int64_t pulled = 0;
  for (int step = 0; step < 4; ++step) {
    pulled = trainer->traffic().pulled;
    ASSERT_OK(trainer.Step({{0, Values(kLarge, 1)}}, slow));
  }
  EXPECT_LT(trainer->traffic().pulled - pulled, kLarge / 2);
  EXPECT_EQ(disk().read(), 4 * kState);
  for (int again = 0; again < 2; ++again) {
    kernels::Array weights(Dtype::kBf16, kLarge);
    const Buffer buffer{0, weights.data()};
    ASSERT_OK(trainer->Pull({&buffer, 1}, /*guard=*/false).Wait());
    EXPECT_EQ(weights.AllBits(), trainer.weight(0).AllBits());
    EXPECT_EQ(disk().read(), 5 * kState);
  }
}

TEST_F(SpillTest, TheCopyOfTheWeightsFollowsUpdatesEditsAndLoadsAndGoesWhenUnused) {
  const Cluster cluster(Wire::kInProcess, {Spilling(kNoPage)});
  JobOptions options = cluster.Options();
  options.deltas = Deltas::kOff;
  Trainer trainer = Trained(1, options);
  const auto expect_pull = [&](Region region) {
    const Values masters = trainer.Read(State::kMaster, 0);
    Values expected;
    for (int64_t i = 0; i < region.size(); ++i) {
      expected.push_back(masters[region.offset + i / region.run * region.stride + i % region.run]);
    }
    const int64_t before = disk().read();
    EXPECT_EQ(PullBehindAGradient(trainer, region).value(),
              kernels::Array(Dtype::kBf16, expected).AllBits());
    EXPECT_EQ(disk().read() - before, kState / 6);
    ASSERT_OK(trainer.Commit({{0}}));
  };
  ASSERT_OK(PullBehindAGradient(trainer, {.run = kLarge}));
  ASSERT_OK(trainer.Commit({{0}}));
  expect_pull({.run = kLarge});
  EXPECT_EQ(disk().used(), kState + kState / 6);
  ASSERT_OK(trainer->Save(scratch / "saved", "").Wait());
  kernels::Array edit(Dtype::kBf16, Values{5, 6});
  const Buffer buffer{0, edit.data(), Region{.offset = kChunkElements - 1, .run = 2}};
  ASSERT_OK(trainer->AdoptEdits({&buffer, 1}).Wait());
  expect_pull({.offset = 1021, .run = 5, .stride = 1024, .count = kLarge / 1024 - 1});
  ASSERT_OK(trainer.Load(scratch / "saved"));
  expect_pull({.run = kLarge});
  trainer.Train(4);
  EXPECT_EQ(disk().used(), kState);
}

TEST_F(SpillTest, CopiesOfTheWeightsMakeWayForState) {
  const Cluster cluster(Wire::kInProcess, {Spilling(kNoPage + kMiB, kState + kPage)});
  Trainer trainer = Trained(0, cluster.Options());
  ASSERT_OK(PullBehindAGradient(trainer, {.run = kLarge}));
  ASSERT_OK(trainer.Commit({{0}}));
  EXPECT_EQ(disk().used(), kState + kState / 6);
  EXPECT_EQ(disk().free(), kPage);
  Trainer other(cluster.Options());
  other.Add("w", Values(kChunkElements, 1));
  EXPECT_EQ(disk().used(), kState + kPage);
  EXPECT_EQ(PullBehindAGradient(trainer, {.run = kLarge}).value(),
            std::vector(kLarge, kernels::Encode(0.9, Dtype::kBf16)));
}

TEST_F(SpillTest, SumsOfTwoRanksAndEditsTakeTheirRoomFromPages) {
  const auto run = [](const Cluster& cluster) {
    Values state;
    OnRanks(cluster.Options("run"), 2, [&](const JobOptions& options) {
      Trainer trainer(options);
      trainer.Add("w", Values(kLarge, 1));
      for (int step = 1; step <= 2; ++step) {
        Values gradient(kLarge);
        for (int64_t i = 0; i < kLarge; ++i) gradient[i] = (i * step + options.rank) % 11;
        ASSERT_OK(trainer.Push(0, gradient, /*sum=*/true));
        ASSERT_OK(trainer.Commit({{0}}));
        if (options.rank != 0 || step != 1) continue;
        kernels::Array edit(Dtype::kBf16, Values{5, 6});
        const Buffer buffer{0, edit.data(), Region{.offset = kChunkElements - 1, .run = 2}};
        ASSERT_OK(trainer->AdoptEdits({&buffer, 1}).Wait());
      }
      if (options.rank == 0) state = trainer.ReadAll();
    });
    return state;
  };
  const Cluster cluster(Wire::kInProcess, {Spilling(kOnePage)});
  const Values state = run(cluster);
  EXPECT_EQ(state, run(Cluster(Wire::kInProcess, 1)));
  EXPECT_NEAR(state[kChunkElements], 6, 0.2);
  EXPECT_EQ(cluster.Inspect(0).spilled, kState);
}

TEST_F(SpillTest, JobsShareThePoolAndMemoryGoesToWhoeverIsLeft) {
  const Cluster cluster(Wire::kInProcess, {Spilling(kNoPage + kState, 64 * kMiB, /*threads=*/1)});
  Trainer first = Trained(1, cluster.Options());
  EXPECT_EQ(disk().used(), 0);
  auto training = std::async(std::launch::async, [&] { first.Train(2); });
  Trainer second = Trained(2, cluster.Options());
  training.get();
  EXPECT_GT(disk().used(), kState);
  EXPECT_EQ(first.ReadAll(), Undisturbed(3));
  ASSERT_OK(first->Close(/*remove=*/true));
  second.Train(1);
  EXPECT_TRUE(Eventually([&] { return disk().used() == 0; }));
  EXPECT_EQ(second.ReadAll(), Undisturbed(3));
}

TEST_F(SpillTest, JobsThatRegisterAtTheSameTimeAreNotRefusedForEachOthersPages) {
  // Either job's pages fill the memory, and the slots of both fit.
  const Cluster cluster(Wire::kInProcess, {Spilling(kOnePage + 2 * kMiB)});
  const auto register_often = [&] {
    for (int i = 0; i < 50; ++i) {
      Trainer job(cluster.Options());
      EXPECT_OK(job->Add({{"large", {2 * kChunkElements}, Dtype::kBf16}}).status());
    }
  };
  const std::jthread other(register_often);
  register_often();
}

TEST_F(SpillTest, ASaveBesideStepsHoldsItsOwnStep) {
  const Values saved = Undisturbed(1);
  const Values later = Undisturbed(3);
  for (const bool shared : {true, false}) {
    ServerOptions options = Spilling(kNoPage);
    if (!shared) options.data_dir = nullptr;
    const Cluster cluster(Wire::kInProcess, {options});
    Trainer trainer = Trained(1, cluster.Options());
    const std::string folder = scratch / (shared ? "shared" : "streamed");
    const Transfer saving = trainer->Save(folder, "");
    trainer.Train(2);
    ASSERT_OK(saving.Wait());
    EXPECT_EQ(trainer.ReadAll(), later);
    ASSERT_OK(trainer.Load(folder));
    EXPECT_EQ(trainer.ReadAll(), saved);
  }
}

TEST_F(SpillTest, AMoveKeepsThePagesThatStayAndFreesTheRest) {
  const Cluster cluster(
      Wire::kInProcess,
      {Spilling(kOnePage), Spilling(kNoPage), {.memory = 64 * kMiB, .threads = 1}});
  const std::vector<std::string> all = cluster.Options().servers;
  JobOptions options = cluster.Options("run");
  options.servers = {all[0]};
  Trainer trainer = Trained(1, options);
  EXPECT_LT(trainer->Move({all[0], all[1]}).value(), kLarge);
  trainer.Train(1);
  ASSERT_OK(trainer->Move({all[1]}));
  EXPECT_EQ(cluster.Inspect(1).spilled, kState);
  trainer.Train(1);
  ASSERT_OK(trainer->Move({all[1], all[2]}));
  EXPECT_TRUE(Eventually([&] { return disk(0).used() + disk(1).used() == 0; }));
  trainer.Train(1);
  EXPECT_EQ(trainer.ReadAll(), Undisturbed(4));
}

TEST_F(SpillTest, OtherServersMemoryIsUsedBeforeADisk) {
  for (const int64_t memory : {32 * kMiB, 5 * kMiB}) {
    const Cluster cluster(Wire::kInProcess, {Spilling(kNoPage), {.memory = memory, .threads = 1}});
    const Trainer trainer = Trained(1, cluster.Options());
    EXPECT_EQ(cluster.Inspect(0).spilled > 0, memory < kState);
    EXPECT_GT(cluster.Inspect(1).parameters, 0);
  }
}

TEST_F(SpillTest, PagesInMemoryAreSpreadOverTheModelAndStaySoWhenSomeLeave) {
  Workers workers(1);
  constexpr int kPages = 256;
  const int64_t bytes = Disk::Align(1);
  MemoryBudget memory(2 * kSpillBufferBytes + kPages / 2 * bytes, workers);
  const auto tier = Tier::Start(*Spilling(0).spill, memory, 1).value();
  Pages pages;
  for (uint32_t i = 0; i < kPages; ++i) {
    pages.emplace_back(new Page{tier->pool(), bytes, 0, std::make_shared<std::string>("w"), i});
  }
  const auto expect_resident = [&](int of_32) {
    for (auto begin = pages.begin(); begin != pages.end(); begin += 32) {
      EXPECT_NEAR(std::count_if(begin, begin + 32, [](auto& page) { return !page->spilled; }),
                  of_32, 2);
    }
  };
  ASSERT_OK(tier->Admit({}, 0, pages));
  expect_resident(16);
  {
    const auto block = tier->Admit(std::vector{kPages / 4 * bytes}, 0, {}).value();
    expect_resident(8);
  }
  tier->Tidy();
  expect_resident(16);
  tier->pool().Drain();
}

}  // namespace
}  // namespace farstep::server
