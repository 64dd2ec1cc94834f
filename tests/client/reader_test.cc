// Readers of published versions. The oracle is what the trainer's own weights were at that step.

#include "farstep/reader.h"

#include <atomic>
#include <thread>

#include "common/protocol/error_detail.h"
#include "tests/client/observed.h"
#include "tests/seeded.h"
#include "tests/server/spill/spilling.h"

namespace farstep {
namespace {

using Bits = std::vector<std::vector<uint32_t>>;

JobOptions Publishing(JobOptions options, int64_t every = 1) {
  options.publish_every = every;
  return options;
}

std::unique_ptr<Reader> ReaderOf(const JobOptions& job) {
  return Reader::Open({.servers = job.servers,
                       .job = job.name,
                       .label = "rollouts",
                       .transport = job.transport,
                       .timeout = job.timeout,
                       .connect = job.connect})
      .value();
}

Bits BitsOf(Trainer& trainer) {
  Bits bits;
  for (size_t id = 0; id < trainer->tensors().size(); ++id) {
    bits.push_back(trainer.weight(static_cast<int>(id)).AllBits());
  }
  return bits;
}

// A reader's copy of the weights.
class Model {
 public:
  absl::Status Update(Snapshot& snapshot, bool average = false) {
    return snapshot.Update(BuffersFor(snapshot), average);
  }
  absl::Status Read(Snapshot& snapshot) { return snapshot.Read(BuffersFor(snapshot)); }
  // Returns the step.
  int64_t Update(Reader& reader, bool average = false) {
    const auto snapshot = reader.Lease().value();
    EXPECT_OK(Update(*snapshot, average));
    return snapshot->step();
  }

  Bits bits() const {
    Bits all;
    for (const kernels::Array& weights : weights_) all.push_back(weights.AllBits());
    return all;
  }
  kernels::Array& operator[](size_t index) { return weights_[index]; }

 private:
  std::vector<Buffer> BuffersFor(const Snapshot& snapshot) {
    std::vector<Buffer> buffers;
    for (const TensorSpec& spec : snapshot.tensors()) {
      const size_t index = buffers.size();
      if (index == weights_.size()) weights_.emplace_back(spec.dtype, spec.shape[0]);
      buffers.push_back({static_cast<int>(index), weights_[index].data()});
    }
    return buffers;
  }

  std::deque<kernels::Array> weights_;
};

// Changes one weight in a hundred.
void StepRarely(Trainer& trainer) {
  Values gradient(trainer.weight(0).size());
  for (size_t at = trainer->progress().step % 100; at < gradient.size(); at += 100)
    gradient[at] = 1;
  ASSERT_OK(trainer.Step({{0, gradient}},
                         {.groups = {{.lr = 0.01, .weight_decay = 0, .average_decay = 0.5}}}));
}

const TensorSpec kRare{"w", {2 * kChunkElements + 5000}, Dtype::kBf16, Rule::kSgd, {}, true};

class ReaderTest : public server::SpillTest {
 protected:
  Cluster cluster{Wire::kInProcess, 2};
  const JobOptions job = Publishing(cluster.Options("run"));
};

class ReaderOnWiresTest : public TransportTest {};
FARSTEP_ON_EACH_TRANSPORT(ReaderOnWiresTest);

TEST_P(ReaderOnWiresTest, OneWhoHoldsThePreviousVersionGetsOnlyTheChange) {
  const Cluster cluster(GetParam(), 2);
  Trainer trainer(Publishing(cluster.Options("run")));
  trainer.Add(kRare);
  const auto reader = ReaderOf(cluster.Options("run"));
  Model model;
  const int64_t dense = 2 * kRare.shape[0];
  const auto bytes_of_update = [&] {
    const int64_t before = reader->pulled();
    EXPECT_EQ(model.Update(*reader), trainer->progress().step);
    EXPECT_TRUE(model.bits() == BitsOf(trainer));
    return reader->pulled() - before;
  };
  StepRarely(trainer);
  EXPECT_EQ(bytes_of_update(), dense);
  EXPECT_LT(bytes_of_update(), dense / 1000);
  StepRarely(trainer);
  EXPECT_LT(bytes_of_update(), dense / 50);
  // Neither a missed version nor an edit of its own misleads it.
  StepRarely(trainer);
  StepRarely(trainer);
  EXPECT_EQ(bytes_of_update(), dense);
  model[0].Set(7, 1234);
  StepRarely(trainer);
  EXPECT_GT(bytes_of_update(), 2 * kChunkElements);
}

TEST_F(ReaderTest, ASlowSnapshotStaysOneStepWhileOthersGetEveryNewOne) {
  Trainer trainer = Trained(1, job);
  const Bits first = BitsOf(trainer);
  const auto slow = ReaderOf(job);
  const auto fast = ReaderOf(job);
  const auto snapshot = slow->Lease().value();
  Model newest;
  for (int step = 2; step <= 5; ++step) {
    trainer.Train(1);
    EXPECT_EQ(newest.Update(*fast), step);
    EXPECT_TRUE(newest.bits() == BitsOf(trainer));
  }
  Model old;
  ASSERT_OK(old.Read(*snapshot));
  EXPECT_TRUE(old.bits() == first);
}

TEST_F(ReaderTest, WithBothVersionsLeasedTheOlderIsLostAndTrainingGoesOn) {
  Trainer trainer = Trained(1, job);
  const auto reader = ReaderOf(job);
  const auto first = reader->Lease().value();
  trainer.Train(1);
  const Bits second_bits = BitsOf(trainer);
  const auto second = reader->Lease().value();
  const int64_t memory = cluster.Inspect(0).memory;
  trainer.Train(2);
  Model model;
  const absl::Status lost = model.Read(*first);
  EXPECT_FAILS(lost, kFailedPrecondition, "the lease on step 1 is lost");
  EXPECT_TRUE(IsLeaseLost(lost));
  ASSERT_OK(model.Read(*second));
  EXPECT_TRUE(model.bits() == second_bits);
  EXPECT_EQ(cluster.Inspect(0).memory, memory);
  EXPECT_TRUE(trainer.ReadAll() == Undisturbed(4));
}

TEST_F(ReaderTest, ReadersBesideATrainerSeeOnlyWholeSteps) {
  constexpr int kSteps = 30;
  for (const bool hard : {false, true}) {
    const int64_t memory = server::kNoPage + 12 * server::kMiB;
    const Cluster servers(
        Wire::kInProcess,
        {Spilling(memory), Spilling(hard ? memory - 3 * server::kMiB : 64 * server::kMiB)});
    JobOptions options = Publishing(servers.Options("run"));
    options.early_weights = hard;
    std::vector<std::vector<std::pair<int64_t, std::vector<uint32_t>>>> seen(2);
    std::vector<std::jthread> readers;
    readers.reserve(seen.size());
    for (auto& own : seen) {
      readers.emplace_back([&] {
        const auto reader = ReaderOf(options);
        Model model;
        for (int64_t step = 0; step < kSteps;) {
          ASSERT_OK(reader->Wait(step, 60));
          const auto snapshot = reader->Lease();
          const absl::Status status = snapshot.ok() ? model.Update(**snapshot) : snapshot.status();
          if (IsLeaseLost(status)) continue;
          ASSERT_OK(status);
          ASSERT_GT((*snapshot)->step(), step);
          step = (*snapshot)->step();
          own.emplace_back(step, model[0].AllBits());
        }
      });
    }
    Trainer trainer(options);
    trainer.Add(kRare);
    std::vector<std::vector<uint32_t>> expected(1);
    for (int step = 1; step <= kSteps; ++step) {
      // An edit, which must wait for the copy of the step before.
      trainer.weight(0).Set(kRare.shape[0] - 1, step);
      StepRarely(trainer);
      expected.push_back(trainer.weight(0).AllBits());
    }
    readers.clear();
    for (const auto& own : seen) {
      ASSERT_FALSE(own.empty());
      for (const auto& [step, bits] : own) ASSERT_TRUE(bits == expected[step]) << step;
    }
  }
}

TEST_F(ReaderTest, TheAverageAndASliceCanBeRead) {
  Trainer trainer(job);
  trainer.Add(kRare);
  const auto reader = ReaderOf(job);
  Model model;
  for (int step = 1; step <= 2; ++step) {
    StepRarely(trainer);
    const int64_t before = reader->pulled();
    model.Update(*reader, /*average=*/true);
    const kernels::Array rounded(Dtype::kBf16, trainer.Read(State::kAverage, 0));
    EXPECT_TRUE(model[0].AllBits() == rounded.AllBits());
    EXPECT_EQ(reader->pulled() - before < kRare.shape[0] / 4, step == 2);
  }
  const Region region{.offset = 3, .run = 50, .stride = 1000, .count = 500};
  kernels::Array slice(Dtype::kBf16, region.size());
  const Buffer buffer{0, slice.data(), region};
  ASSERT_OK(reader->Lease().value()->Update({&buffer, 1}));
  for (int64_t i = 0; i < region.size(); ++i) {
    ASSERT_EQ(slice[i], trainer.weight(0)[3 + i / 50 * 1000 + i % 50]) << i;
  }
}

TEST_F(ReaderTest, AJobPaysOnlyOnceItPublishesAndThenOnlyWhenItSaysSo) {
  Trainer trainer = Trained(0, cluster.Options("run"));
  const auto reader = ReaderOf(job);
  EXPECT_FAILS(reader->Lease(), kNotFound, "has published nothing");
  EXPECT_FAILS(reader->Wait(-1, 0.01), kDeadlineExceeded, "publish_every= or publish()");
  const auto memory = [&] { return cluster.Inspect(0).memory + cluster.Inspect(1).memory; };
  const int64_t before = memory();
  ASSERT_OK(trainer->Publish());
  EXPECT_NEAR(static_cast<double>(memory() - before) / (3.5 * kChunkElements), 5, 0.05);
  const Bits first = BitsOf(trainer);
  const uint64_t id = reader->Lease().value()->id();
  ASSERT_OK(trainer->Publish());
  EXPECT_EQ(reader->Lease().value()->id(), id);
  trainer.Train(2);
  Model model;
  EXPECT_EQ(model.Update(*reader), 0);
  EXPECT_TRUE(model.bits() == first);
  EXPECT_FAILS(model.Update(*reader->Lease().value(), /*average=*/true), kInvalidArgument,
               "average=");

  trainer.Add("late", {4, 5});
  cluster.Inject(1, "Publish", Fault::kDropReply, 2);
  ASSERT_OK(trainer->Publish());
  EXPECT_EQ(cluster.Fired(), 2);
  EXPECT_EQ(model.Update(*reader), 2);
  EXPECT_TRUE(model.bits() == BitsOf(trainer));
}

TEST_F(ReaderTest, OnlyEverySoManyAppliedStepsArePublished) {
  Trainer trainer = Trained(5, Publishing(job, 2));
  EXPECT_EQ(ReaderOf(job)->Wait(3, 0).value(), 4);
  trainer.Train(1);
  const uint64_t id = ReaderOf(job)->Lease().value()->id();
  EXPECT_TRUE(trainer.Step({{1, {NAN, 0, 0}}})->skipped);
  EXPECT_EQ(ReaderOf(job)->Lease().value()->id(), id);
}

TEST_F(ReaderTest, MemoryThatIsShortIsRefusedUpFrontAndTheJobIsAsItWas) {
  const Cluster small(Wire::kInProcess, {{.memory = 16 * server::kMiB, .threads = 1}});
  Trainer refused(Publishing(small.Options("other")));
  EXPECT_FAILS(refused->Add({{"w", {kChunkElements * 7 / 2}}}), kResourceExhausted,
               "publishing takes 5");
  EXPECT_EQ(small.Inspect(0).memory, 0);

  Trainer trainer = Trained(1, small.Options("run"));
  const int64_t memory = small.Inspect(0).memory;
  EXPECT_FAILS(trainer->Publish(), kResourceExhausted, "publishing takes 5");
  EXPECT_EQ(small.Inspect(0).memory, memory);
  trainer.Train(1);
  EXPECT_TRUE(trainer.ReadAll() == Undisturbed(2));
}

TEST_F(ReaderTest, ARewindIsNeverTakenForNewerWeights) {
  Trainer trainer = Trained(1, job);
  ASSERT_OK(trainer->Save(scratch / "first", "").Wait());
  const Bits first = BitsOf(trainer);
  trainer.Train(2);
  const auto reader = ReaderOf(job);
  Model model;
  EXPECT_EQ(model.Update(*reader), 3);

  ASSERT_OK(trainer.Load(scratch / "first"));
  EXPECT_FAILS(reader->Wait(1, 0), kDeadlineExceeded, "the newest is 1");
  Model rewound;
  EXPECT_EQ(rewound.Update(*ReaderOf(job)), 1);
  EXPECT_TRUE(rewound.bits() == first);
  // Another history reaches the step that the first reader holds.
  trainer.weight(0).Set(0, 77);
  trainer.Train(2);
  EXPECT_EQ(model.Update(*reader), 3);
  EXPECT_TRUE(model.bits() == BitsOf(trainer));
}

TEST_F(ReaderTest, AReaderOutlastsARestartOfTheTrainerAndTheLossOfAServer) {
  JobOptions options = job;
  options.checkpoints = {.folder = scratch.path()};
  options.resume = Resume::kIfPresent;
  const auto reader = ReaderOf(job);
  EXPECT_FAILS(reader->Wait(-1, 0), kDeadlineExceeded, "there is no job 'run'");
  std::optional<Trainer> trainer = Trained(1, options);
  ASSERT_OK((*trainer)->Save("", "").Wait());
  const Bits saved = BitsOf(*trainer);
  trainer->Train(1);
  const auto held = reader->Lease().value();
  const Bits second = BitsOf(*trainer);

  trainer.emplace(options);
  trainer->Train(1);
  Model model;
  ASSERT_OK(model.Update(*held));
  EXPECT_TRUE(model.bits() == second);
  EXPECT_EQ(model.Update(*reader), 3);

  cluster.Restart(1);
  trainer.emplace(options);
  EXPECT_EQ(model.Update(*reader), 1);
  EXPECT_TRUE(model.bits() == saved);
  EXPECT_TRUE(IsLeaseLost(model.Read(*held)));
}

TEST_F(ReaderTest, ACommitThatReachedOnlySomeServersIsNotRead) {
  JobOptions options = job;
  options.timeout = 0.2;
  Trainer trainer = Trained(1, options);
  const Bits first = BitsOf(trainer);
  cluster.Inject(1, "Commit", Fault::kDropRequest, kAlways);
  EXPECT_FALSE(trainer.Step({{1, {1, 1, 1}}}).ok());
  const auto reader = ReaderOf(job);
  Model model;
  EXPECT_EQ(model.Update(*reader), 1);
  EXPECT_TRUE(model.bits() == first);

  cluster.Inject(1, "Commit", Fault::kDropRequest, 0);
  options = job;
  options.resume = Resume::kYes;
  Trainer successor(options);
  EXPECT_EQ(model.Update(*reader), 2);
  EXPECT_TRUE(model.bits() == BitsOf(successor));
}

TEST_F(ReaderTest, ASnapshotAndItsDeltasOutlastAMove) {
  const Cluster four(Wire::kInProcess, 4);
  for (const int64_t every : {1, 0}) {
    JobOptions options = Publishing(four.Options("run " + std::to_string(every)), every);
    const std::vector<std::string> all = options.servers;
    options.servers = {all[0], all[1]};
    Trainer trainer(options);
    trainer.Add(kRare);
    StepRarely(trainer);
    ASSERT_OK(trainer->Publish());
    options.servers.resize(1);
    const auto reader = ReaderOf(options);
    const auto snapshot = reader->Lease().value();
    ASSERT_OK(trainer->Move({all[1], all[2]}));
    ASSERT_OK(trainer->Move({all[3]}));
    Model model;
    ASSERT_OK(model.Update(*snapshot));
    EXPECT_TRUE(model.bits() == BitsOf(trainer));

    StepRarely(trainer);
    ASSERT_OK(trainer->Publish());
    const int64_t before = reader->pulled();
    EXPECT_EQ(model.Update(*reader), 2);
    EXPECT_LT(reader->pulled() - before, kRare.shape[0] / 4);
    EXPECT_TRUE(model.bits() == BitsOf(trainer));
  }
}

TEST_F(ReaderTest, AMoveLeavesReadersAVersionThoughTheLastIsOutOfDate) {
  Trainer trainer = Trained(1, Publishing(job, 0));
  ASSERT_OK(trainer->Publish());
  trainer.Train(1);
  ASSERT_OK(trainer->Move({job.servers[1]}));
  // Nor need the server that the job has left answer.
  cluster.Inject(0, "Describe", Fault::kDropRequest, kAlways);
  JobOptions impatient = job;
  impatient.timeout = 0.3;
  const auto reader = ReaderOf(impatient);
  ASSERT_OK(reader->Wait(1, 60));
  absl::StatusOr<std::unique_ptr<Snapshot>> snapshot = reader->Lease();
  for (int i = 0; i < 100 && absl::IsDeadlineExceeded(snapshot.status()); ++i)
    snapshot = reader->Lease();
  EXPECT_EQ(snapshot.value()->step(), 2);
}

TEST_F(ReaderTest, RestoredCountersArePublishedOnlyWithTheWeightsOfTheNextStep) {
  Trainer trainer = Trained(0, Publishing(job, 10));
  Progress progress = trainer->progress();
  progress.step = 5;
  ASSERT_OK(trainer->Restore(progress, ""));
  const auto reader = ReaderOf(job);
  EXPECT_FAILS(reader->Lease(), kNotFound, "has published nothing");
  trainer.weight(0).Set(0, 77);
  trainer.Train(1);
  const Bits first = BitsOf(trainer);
  trainer.Train(1);
  Model model;
  EXPECT_EQ(model.Update(*reader), 6);
  EXPECT_TRUE(model.bits() == first);
}

TEST_F(ReaderTest, SeveralRanksPublishTogether) {
  OnRanks(cluster.Options("run"), 2, [&](const JobOptions& options) {
    Trainer trainer(options);
    trainer.Add("w", {1, 2, 3});
    ASSERT_OK(trainer.Step({{0, {1, 1, 1}}}));
    ASSERT_OK(trainer->Publish());
    Model model;
    EXPECT_EQ(model.Update(*ReaderOf(job)), 1);
    EXPECT_TRUE(model.bits() == BitsOf(trainer));
  });
}

TEST_F(ReaderTest, AnOlderServerIsRefusedByName) {
  const JobOptions old = Observed::Through(job, [](const Call& call) {
    auto* described = google::protobuf::DynamicCastToGenerated<v1::DescribeReply>(&call.reply);
    if (described != nullptr) described->clear_publishes();
  });
  EXPECT_FAILS(Job::Open(old), kInvalidArgument, "cannot serve readers");
  EXPECT_EQ(cluster.Inspect(0).jobs, 0);
  EXPECT_FAILS(Reader::Open({.servers = old.servers, .job = "run", .connect = old.connect}),
               kInvalidArgument, "cannot serve readers");
  Trainer trainer = Trained(1, Publishing(old, 0));
  EXPECT_FAILS(trainer->Publish(), kInvalidArgument, "cannot serve readers");
  trainer.Train(1);
}

}  // namespace
}  // namespace farstep
