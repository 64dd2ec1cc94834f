// Quantized pushes. With beta1 = 0, a first moment is the gradient that was applied.

#include <cmath>
#include <limits>

#include "common/protocol/endpoint.h"
#include "farstep/v1/optimizer.pb.h"
#include "tests/client/cluster.h"
#include "tests/seeded.h"
#include "tests/statuses.h"

namespace farstep {
namespace {

constexpr int64_t kQuantizedSize = 2 * kChunkElements + 1000;

JobOptions Quantizing(JobOptions options, Gradients gradients = Gradients::kInt4) {
  options.gradients = gradients;
  return options;
}

Values NormalValues(int64_t size) {
  Seeded random;
  Values values(size);
  for (double& value : values) value = random.Normal();
  return values;
}

// Ends the step, and returns the sum of what has been pushed for the tensor.
Values Applied(Trainer& trainer, int tensor = 0) {
  EXPECT_OK(trainer.Commit({{tensor}}, {.groups = {{.beta1 = 0}}}));
  return trainer.Read(State::kExpAvg, tensor);
}

// A group's peak makes its scale 1, and its other elements round either way with even odds.
Values Halves(int64_t size) {
  Values values(size, 0.5);
  for (int64_t i = 0; i < size; i += 32) values[i] = 7;
  return values;
}

// Of two roundings of Halves: if they are independent, half of the sums are 1.
void ExpectIndependentRoundings(const Values& first, const Values& second = {}) {
  double ones = 0;
  for (size_t i = 0; i < first.size(); ++i) {
    ones += first[i] + (second.empty() ? 0 : second[i]) == 1 ? 1 : 0;
  }
  const double draws = static_cast<double>(first.size()) * 31 / 32;
  EXPECT_NEAR(ones, draws / 2, 5 * std::sqrt(draws) / 2);
}

// A server from before pushes could be quantized.
class ServerWithoutCodings final : public Endpoint {
 public:
  explicit ServerWithoutCodings(std::shared_ptr<Endpoint> server) : server_(std::move(server)) {}

  int Lanes() const override { return server_->Lanes(); }
  absl::Status Invoke(const Call& call) override {
    absl::Status status = server_->Invoke(call);
    if (auto* reply = dynamic_cast<v1::DescribeReply*>(&call.reply)) reply->clear_codings();
    return status;
  }

 private:
  const std::shared_ptr<Endpoint> server_;
};

JobOptions WithAnOldLastServer(JobOptions options) {
  options.connect = [connect = options.connect, old = options.servers.back()](
                        const std::string& address) -> std::shared_ptr<Endpoint> {
    if (address != old) return connect(address);
    return std::make_shared<ServerWithoutCodings>(connect(address));
  };
  return options;
}

// In 4 bits, since 8 hold Train's gradients exactly.
Values QuantizedRun(int steps) {
  const Cluster cluster(Wire::kInProcess, 1);
  Trainer trainer(Quantizing(cluster.Options()));
  trainer.AddModel();
  trainer.Train(steps);
  return trainer.ReadAll();
}

using QuantizedTransportTest = TransportTest;
FARSTEP_ON_EACH_TRANSPORT(QuantizedTransportTest);

TEST_P(QuantizedTransportTest, ServersTransportsAndRetriesChangeNoBit) {
  static const Values kExpected = QuantizedRun(2);
  Cluster cluster(GetParam(), 2);
  Trainer trainer(Quantizing(cluster.Options()));
  trainer.AddModel();
  for (const Fault fault : {Fault::kDropRequest, Fault::kDropReply}) {
    cluster.Inject(0, "Push", fault, 2);
    trainer.Train(1);
  }
  EXPECT_EQ(cluster.Fired(), 4);
  EXPECT_TRUE(trainer.ReadAll() == kExpected);
}

TEST(QuantizedTest, AStepIsTheExactOneOfTheRoundedGradientInAsLittleMemory) {
  const Values gradient = NormalValues(kQuantizedSize);
  for (const Gradients gradients : {Gradients::kInt8, Gradients::kInt4}) {
    for (const Dtype dtype : {Dtype::kBf16, Dtype::kFp16, Dtype::kFp32}) {
      const Cluster cluster(Wire::kInProcess, 1);
      const Cluster reference(Wire::kInProcess, 1);
      Trainer exact(reference.Options());
      exact.Add("w", gradient, dtype);
      Values rounded;
      {
        Trainer probe(Quantizing(cluster.Options(), gradients));
        probe.Add("w", gradient, dtype);
        const int64_t before = probe->traffic().pushed;
        ASSERT_OK(probe.Push(0, gradient));
        const int64_t groups = (kQuantizedSize + 31) / 32;
        EXPECT_EQ(probe->traffic().pushed - before,
                  groups * (gradients == Gradients::kInt8 ? 34 : 18));
        EXPECT_EQ(cluster.Inspect(0).memory, reference.Inspect(0).memory);
        rounded = Applied(probe);
      }
      EXPECT_TRUE(Near(rounded, gradient, gradients == Gradients::kInt8 ? 0.07 : 1));

      Trainer trainer(Quantizing(cluster.Options(), gradients));
      trainer.Add("w", gradient, dtype);
      const double norm = trainer.Step({{0, gradient}}, Plain(1)).value().grad_norm;
      EXPECT_EQ(norm, exact.Step({{0, rounded}}, Plain(1)).value().grad_norm);
      EXPECT_TRUE(trainer.ReadAll() == exact.ReadAll());
    }
  }
}

TEST(QuantizedTest, TensorsChunksStepsAndPassesAreRoundedIndependently) {
  const Cluster cluster(Wire::kInProcess, 1);
  Trainer trainer(Quantizing(cluster.Options()));
  const Values halves = Halves(2 * kChunkElements);
  const auto applied = [&](int tensor, int passes) {
    for (int pass = 0; pass < passes; ++pass) EXPECT_OK(trainer.Push(tensor, halves));
    return Applied(trainer, tensor);
  };
  const Values first = applied(trainer.Add("a", halves), 1);
  ExpectIndependentRoundings(first, applied(trainer.Add("b", halves), 1));
  ExpectIndependentRoundings({first.begin(), first.begin() + kChunkElements},
                             {first.begin() + kChunkElements, first.end()});
  ExpectIndependentRoundings(first, applied(0, 1));
  ExpectIndependentRoundings(applied(0, 2));
}

TEST(QuantizedTest, RanksAreRoundedIndependently) {
  const Cluster cluster(Wire::kInProcess, 1);
  const Values halves = Halves(kChunkElements);
  OnRanks(Quantizing(cluster.Options()), 2, [&](const JobOptions& options) {
    Trainer trainer(options);
    ASSERT_OK(trainer.Push(trainer.Add("w", halves), halves, /*sum=*/true));
    ExpectIndependentRoundings(Applied(trainer));
  });
}

TEST(QuantizedTest, RanksThatShareOutAContributionRoundAsOneRankDoes) {
  const Cluster cluster(Wire::kInProcess, 2);
  constexpr int64_t kRun = 96;
  constexpr int64_t kRows = 3000;
  const Values whole = NormalValues(2 * kRun * kRows);
  Trainer alone(Quantizing(cluster.Options()));
  ASSERT_OK(alone.Push(alone.Add("w", whole), whole));
  const Values expected = Applied(alone);

  OnRanks(Quantizing(cluster.Options()), 2, [&](const JobOptions& options) {
    Trainer trainer(options);
    trainer.Add("gives the next another id", {1});
    const int id = trainer.Add("w", whole);
    EXPECT_FAILS(trainer->SetContributor({{7}}, 0), kInvalidArgument, "no tensor 7");
    ASSERT_OK(trainer->SetContributor({{id}}, 0));
    const Region columns{options.rank * kRun, kRun, 2 * kRun, kRows};
    Values own(columns.size());
    for (int64_t i = 0; i < columns.size(); ++i) {
      own[i] = whole[columns.offset + i / kRun * columns.stride + i % kRun];
    }
    ASSERT_OK(trainer.Push(id, own, /*sum=*/false, columns));
    EXPECT_TRUE(Applied(trainer, id) == expected);
  });
}

TEST(QuantizedTest, DroppedAbandonedAndSkippedGradientsLeaveNoTrace) {
  const Cluster cluster(Wire::kInProcess, 1);
  Trainer trainer(Quantizing(cluster.Options()));
  trainer.AddModel();
  const Values other = {1, 0.3, -0.7};
  ASSERT_OK(trainer.Push(1, other));
  trainer->Abort("a test");
  for (const double bad : {std::numeric_limits<double>::infinity(), std::nan("")}) {
    const StepResult result = trainer.Step({{1, {1, bad, 1}}}).value();
    EXPECT_TRUE(result.skipped);
    EXPECT_EQ(result.culprit, 1);
  }
  ASSERT_OK(trainer.Push(0, Halves(trainer.weight(0).size())));
  ASSERT_OK(trainer->DropGradients({{0}}));
  trainer.Train(1);
  EXPECT_TRUE(trainer.ReadAll() == QuantizedRun(1));
}

TEST(QuantizedTest, ResumesMovesAndLoadsChangeNoBit) {
  const Scratch scratch;
  const Cluster cluster(Wire::kInProcess, 2);
  const std::vector<std::string> servers = cluster.Options().servers;
  {
    Trainer first(Quantizing(cluster.Options("run")));
    first.AddModel();
    first.Train(1);
  }
  Trainer second(Quantizing(cluster.Options("run", Resume::kYes)));
  second.Train(1);
  ASSERT_OK(second->Save(scratch / "saved", "").Wait());
  second.Train(1);
  ASSERT_OK(second.Load(scratch / "saved"));
  ASSERT_OK(second->Move({servers[1]}));
  second.Train(1);
  const Values expected = QuantizedRun(3);
  EXPECT_TRUE(second.ReadAll() == expected);
  EXPECT_FALSE(expected == Undisturbed(3));
}

TEST(QuantizedTest, AnOlderServerIsRefusedBeforeTheJobIsTakenOver) {
  const Cluster cluster(Wire::kInProcess, 2);
  Trainer exact(WithAnOldLastServer(cluster.Options("run")));
  exact.AddModel();
  exact.Train(1);
  const auto refused =
      Job::Open(Quantizing(WithAnOldLastServer(cluster.Options("run", Resume::kYes))));
  EXPECT_FAILS(refused, kInvalidArgument, "server server1:1 runs Farstep");
  EXPECT_FAILS(refused, kInvalidArgument, "lacks gradients=\"int4\"");
  exact.Train(1);
}

TEST(QuantizedTest, AJobDoesNotMoveToAnOlderServer) {
  const Cluster cluster(Wire::kInProcess, 2);
  JobOptions options = Quantizing(WithAnOldLastServer(cluster.Options()));
  options.servers.resize(1);
  Trainer trainer(options);
  trainer.AddModel();
  EXPECT_FAILS(trainer->Move(cluster.Options().servers), kInvalidArgument, "lacks gradients=");
  EXPECT_EQ(cluster.Inspect(1).jobs, 0);
  trainer.Train(1);
}

TEST(QuantizedTest, AnUnknownFormAndRanksThatDifferAreRefused) {
  const Cluster cluster(Wire::kInProcess, 1);
  EXPECT_FAILS(Job::Open(Quantizing(cluster.Options(), static_cast<Gradients>(3))),
               kInvalidArgument, "exact, int8 or int4");
  OnRanks(cluster.Options(), 2, [](const JobOptions& options) {
    const absl::Status status =
        Job::Open(options.rank == 0 ? options : Quantizing(options)).status();
    EXPECT_NE(status.message().find("rank 1 has gradients=\"int4\""), std::string::npos) << status;
  });
}

}  // namespace
}  // namespace farstep
