// One trainer, and servers that behave.

#include "farstep/job.h"

#include <cmath>
#include <limits>

#include "tests/client/cluster.h"
#include "tests/seeded.h"
#include "tests/statuses.h"

namespace farstep {
namespace {

using kernels::Decode;
using kernels::Encode;
using Counts = std::vector<int64_t>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Adam as its paper states it, in float64.
struct ReferenceAdam {
  explicit ReferenceAdam(const Values& weights) : w(weights), m(w.size()), v(w.size()) {}

  void Step(const Values& gradient, double scale, const AdamOptions& adam) {
    ++t;
    const double correction1 = 1 - std::pow(adam.beta1, t);
    const double correction2 = 1 - std::pow(adam.beta2, t);
    for (size_t i = 0; i < w.size(); ++i) {
      double g = gradient[i] * (adam.maximize ? -scale : scale);
      if (adam.decoupled) {
        w[i] *= 1 - adam.lr * adam.weight_decay;
      } else {
        g += adam.weight_decay * w[i];
      }
      m[i] = adam.beta1 * m[i] + (1 - adam.beta1) * g;
      v[i] = adam.beta2 * v[i] + (1 - adam.beta2) * g * g;
      w[i] -= adam.lr * (m[i] / correction1) / (std::sqrt(v[i] / correction2) + adam.eps);
    }
  }

  Values w;
  Values m;
  Values v;
  int t = 0;
};

// Tensors of each dtype in two groups, and some steps' gradients, all exact in their dtypes.
class Workload {
 public:
  static constexpr double kLossScale = 4;

  Workload() {
    for (const auto& [size, dtype] : shapes_) weights_.push_back(RandomValues(size, dtype, 1));
    for (int step = 0; step < 5; ++step) {
      std::map<int, Values>& gradients = steps_.emplace_back();
      for (int id = 0; id < std::ssize(shapes_); ++id) {
        if (id == 1 && step == 2) continue;
        // Only the even steps are large enough to be clipped.
        gradients[id] = RandomValues(shapes_[id].first, shapes_[id].second, step % 2 ? 0.25 : 4);
      }
    }
  }

  Trainer Open(const Cluster& cluster) const {
    JobOptions options = cluster.Options();
    options.loss_scale.initial = kLossScale;
    Trainer trainer(options);
    for (size_t id = 0; id < shapes_.size(); ++id) {
      trainer.Add(std::to_string(id), weights_[id], shapes_[id].second);
    }
    return trainer;
  }

  const std::vector<Values>& weights() const { return weights_; }
  const std::vector<std::map<int, Values>>& steps() const { return steps_; }
  const StepOptions& options() const { return options_; }

 private:
  Values RandomValues(int64_t size, Dtype dtype, double deviation) {
    Values values(size);
    for (double& value : values) value = Decode(Encode(deviation * random_.Normal(), dtype), dtype);
    return values;
  }

  const std::vector<std::pair<int64_t, Dtype>> shapes_ = {{2 * kChunkElements + 17, Dtype::kBf16},
                                                          {1001, Dtype::kFp16},
                                                          {4099, Dtype::kFp32},
                                                          {1, Dtype::kBf16},
                                                          {0, Dtype::kBf16}};
  const StepOptions options_{.groups = {{.lr = 0.01, .weight_decay = 0.1},
                                        {.lr = 0.003,
                                         .beta1 = 0.8,
                                         .beta2 = 0.95,
                                         .eps = 1e-3,
                                         .weight_decay = 0.05,
                                         .decoupled = false,
                                         .maximize = true}},
                             .max_grad_norm = 100};
  Seeded random_;
  std::vector<Values> weights_;
  std::vector<std::map<int, Values>> steps_;
};

using JobTest = TransportTest;
FARSTEP_ON_EACH_TRANSPORT(JobTest);

TEST_P(JobTest, MatchesAdamInFloat64ElementByElement) {
  const Workload workload;
  const Cluster cluster(GetParam(), 2);
  Trainer trainer = workload.Open(cluster);
  std::vector<ReferenceAdam> reference(workload.weights().begin(), workload.weights().end());
  int clipped = 0;
  for (const auto& gradients : workload.steps()) {
    double squares = 0;
    for (const auto& [id, gradient] : gradients) {
      for (const double g : gradient) squares += g * g;
    }
    const double norm = std::sqrt(squares) / Workload::kLossScale;
    const double clip = std::min(workload.options().max_grad_norm / (norm + 1e-6), 1.0);
    clipped += clip < 1 ? 1 : 0;
    for (const auto& [id, gradient] : gradients) {
      reference[id].Step(gradient, clip / Workload::kLossScale, workload.options().groups[id % 2]);
    }
    EXPECT_NEAR(trainer.Step(gradients, workload.options()).value().grad_norm, norm, 1e-6 * norm);
  }
  EXPECT_EQ(clipped, 3);
  EXPECT_EQ(trainer->progress().tensor_steps, (Counts{5, 4, 5, 5, 5}));
  for (int id = 0; id < std::ssize(reference); ++id) {
    SCOPED_TRACE(id);
    const Values masters = trainer.Read(State::kMaster, id);
    EXPECT_TRUE(Near(masters, reference[id].w, 2e-6, 0.1));
    EXPECT_TRUE(Near(trainer.Read(State::kExpAvg, id), reference[id].m, 2e-6, 0.1));
    EXPECT_TRUE(Near(trainer.Read(State::kExpAvgSq, id), reference[id].v, 1e-5, 1e-6));
    const kernels::Array& weights = trainer.weight(id);
    for (int64_t i = 0; i < weights.size(); ++i) {
      ASSERT_EQ(weights.Bits(i), Encode(masters[i], weights.dtype())) << i;
    }
  }
}

TEST_P(JobTest, ThreeServersGiveTheBitsOfOneEmbeddedServer) {
  const Workload workload;
  const Cluster one(Wire::kInProcess, 1);
  const Cluster three(GetParam(), 3);
  Trainer on_one = workload.Open(one);
  Trainer on_three = workload.Open(three);
  for (const auto& gradients : workload.steps()) {
    EXPECT_EQ(on_three.Step(gradients, workload.options()).value().grad_norm,
              on_one.Step(gradients, workload.options()).value().grad_norm);
  }
  for (int server = 0; server < 3; ++server) EXPECT_GT(three.Inspect(server).parameters, 0);
  EXPECT_TRUE(Near(on_three.ReadAll(), on_one.ReadAll(), 0));
}

TEST_P(JobTest, ATensorOfManyFramesMovesExactlyWhereItsGradientIsMarked) {
  const Cluster cluster(GetParam(), 1);
  Trainer trainer(cluster.Options());
  constexpr int64_t kSize = 9 * kChunkElements + 3;
  const int id = trainer.Add("w", Values(kSize, 1), Dtype::kFp32);
  Values gradient(kSize);
  Values expected(kSize, 1);
  for (const int64_t i : Counts{0, 2 * kChunkElements - 1, 2 * kChunkElements, kSize - 1}) {
    gradient[i] = 1;
    expected[i] = 0.9;
  }
  const int64_t seeded = trainer->traffic().pushed;
  EXPECT_EQ(trainer.Step({{id, gradient}}).value().grad_norm, 2);
  EXPECT_EQ(trainer->traffic().pushed - seeded, 4 * kSize);
  EXPECT_EQ(trainer->traffic().pulled, 4 * kSize);
  EXPECT_TRUE(Near({trainer.weight(id).floats(), trainer.weight(id).floats(kSize)}, expected));
}

TEST_P(JobTest, ClipsByTheNormOverAllServers) {
  const Cluster cluster(GetParam(), 2);
  Trainer trainer(cluster.Options());
  const int a = trainer.Add("a", {1});
  const int b = trainer.Add("b", {1});
  ASSERT_EQ(cluster.Inspect(1).parameters, 1);
  EXPECT_EQ(trainer.Step({{a, {3}}, {b, {4}}}, Plain(1)).value().grad_norm, 5);
  EXPECT_TRUE(Near(trainer.Read(State::kExpAvg, a), {0.06}));
  EXPECT_TRUE(Near(trainer.Read(State::kExpAvg, b), {0.08}));
}

TEST_P(JobTest, AnInfinityOnOneServerSkipsTheStepOnAll) {
  const Cluster cluster(GetParam(), 2);
  JobOptions options = cluster.Options();
  options.max_skips = 2;
  Trainer trainer(options);
  const int a = trainer.Add("a", {1, 1});
  const int b = trainer.Add("b", {1, 1});
  ASSERT_OK(trainer.Step({{a, {1, 1}}, {b, {1, 1}}}));
  const Values before = trainer.ReadAll();
  const std::map<int, Values> overflowed = {{a, {1, 1}}, {b, {1, kInfinity}}};
  const StepResult result = trainer.Step(overflowed).value();
  EXPECT_TRUE(result.skipped);
  EXPECT_EQ(result.culprit, b);
  EXPECT_FAILS(trainer.Step(overflowed), kOutOfRange, "tensor 'b' is not finite");
  EXPECT_EQ(trainer.ReadAll(), before);
  ASSERT_OK(trainer.Step({{a, {1, 1}}}));
  EXPECT_EQ(trainer->progress().tensor_steps, (Counts{2, 1}));
}

TEST_P(JobTest, AnEditReplacesOnlyTheEditedMasters) {
  const Cluster cluster(GetParam(), 1);
  Trainer trainer(cluster.Options());
  const int id = trainer.Add("w", {1, 1});
  ASSERT_OK(trainer.Step({{id, {1, 1}}}));
  trainer.weight(id).Set(1, 5);
  const Buffer buffer{id, trainer.weight(id).data()};
  EXPECT_FAILS(trainer->Pull({&buffer, 1}, /*guard=*/true).Wait(), kFailedPrecondition, "edited");
  ASSERT_OK(trainer.Step({{id, {1, 1}}}));
  EXPECT_TRUE(Near(trainer.Read(State::kMaster, id), {0.8, 4.9}));
}

TEST_P(JobTest, PushesOfOneStepAddUpFromTheLastDrop) {
  const Cluster cluster(GetParam(), 1);
  Trainer trainer(cluster.Options());
  const int id = trainer.Add("w", {1});
  ASSERT_OK(trainer.Push(id, {100}));
  ASSERT_OK(trainer->DropGradients({&id, 1}));
  ASSERT_OK(trainer.Push(id, {256}));
  for (int i = 0; i < 8; ++i) ASSERT_OK(trainer.Push(id, {1}));
  EXPECT_EQ(trainer.Commit({{id}}).value().grad_norm, 264);
  EXPECT_TRUE(Near(trainer.Read(State::kExpAvg, id), {26.4}));
}

TEST_P(JobTest, AGradientThatIsAbsentOrDroppedCannotBeCommitted) {
  const Cluster cluster(GetParam(), 1);
  Trainer trainer(cluster.Options());
  const int id = trainer.Add("w", {1});
  EXPECT_FAILS(trainer.Commit({{id}}), kFailedPrecondition, "tensor 'w' is missing");
  ASSERT_OK(trainer.Push(id, {100}));
  ASSERT_OK(trainer->DropGradients({&id, 1}));
  EXPECT_FAILS(trainer.Commit({{id}}), kFailedPrecondition, "tensor 'w' is missing");
  ASSERT_OK(trainer.Step({{id, {1}}}));
  EXPECT_TRUE(Near(trainer.ReadAll(), {0.9, 0.1, 0.001}));
}

TEST_P(JobTest, StateWrittenIntoAnotherJobContinuesBitForBit) {
  const Cluster cluster(GetParam(), 2);
  Trainer source(cluster.Options());
  Trainer copy(cluster.Options());
  const int id = source.Add("w", {1, 2, 3});
  ASSERT_EQ(copy.Add("w", {0, 0, 0}), id);
  ASSERT_OK(source.Step({{id, {3, -1, 2}}}));
  for (const State state : {State::kMaster, State::kExpAvg, State::kExpAvgSq}) {
    kernels::Array values(Dtype::kFp32, source.Read(state, id));
    const Buffer buffer{id, values.data()};
    ASSERT_OK(copy->Write(state, {&buffer, 1}).Wait());
  }
  ASSERT_OK(copy->Restore(source->progress(), ""));
  for (Trainer* trainer : {&source, &copy}) ASSERT_OK(trainer->Step({{id, {1, 5, -7}}}));
  EXPECT_EQ(copy.ReadAll(), source.ReadAll());
  EXPECT_EQ(copy->progress().step, 2);
}

TEST_P(JobTest, TensorsThatDoNotFitAreRefusedAndTheJobGoesOn) {
  const Cluster cluster(GetParam(), 2, /*memory=*/6 << 20);
  Trainer trainer(cluster.Options());
  const int id = trainer.Add("w", {1});
  const int64_t used = cluster.Inspect(0).memory + cluster.Inspect(1).memory;
  EXPECT_FAILS(trainer->Add({{"huge", {100'000'000}}}), kResourceExhausted, "1400000000 bytes");
  // Three chunks fit the sum of the budgets, but only one fits each server.
  EXPECT_FAILS(trainer->Add({{"awkward", {3, kChunkElements}}}), kResourceExhausted, "free");
  EXPECT_EQ(cluster.Inspect(0).memory + cluster.Inspect(1).memory, used);
  const int late = trainer.Add("late", {1});
  ASSERT_OK(trainer.Step({{id, {1}}, {late, {1}}}));
  EXPECT_TRUE(Near(trainer.Read(State::kMaster, late), {0.9}));
}

TEST_P(JobTest, MistakesInACallAreNamedAndTheJobGoesOn) {
  const Cluster cluster(GetParam(), 1);
  Trainer trainer(cluster.Options());
  const int id = trainer.Add("w", {1});
  EXPECT_FAILS(trainer->Add({{"w", {2}}}), kInvalidArgument, "bf16[1] in the job");
  EXPECT_FAILS(trainer->Add({{"x", {1}}, {"x", {1}}}), kInvalidArgument, "two tensors");
  EXPECT_FAILS(trainer.Commit({{7}}), kInvalidArgument, "no tensor 7");
  EXPECT_FAILS(trainer.Commit({{id, 1}}), kInvalidArgument, "one of 1 groups");
  EXPECT_FAILS(trainer.Step({{id, {9}}}, {.groups = {{.lr = -1}}}), kInvalidArgument, "lr");
  EXPECT_FAILS(trainer.Push(id, {9, 9}, false, Region{.run = 2}), kInvalidArgument, "do not fit");
  EXPECT_FAILS(trainer.Commit({}), kInvalidArgument, "do not fit");
  ASSERT_OK(trainer.Step({{id, {1}}}));
  EXPECT_TRUE(Near(trainer.ReadAll(), {0.9, 0.1, 0.001}));
}

TEST_P(JobTest, OnlyANamedJobOutlivesItsTrainer) {
  const Cluster cluster(GetParam(), 1);
  for (const char* name : {"", "run"}) {
    Trainer trainer(cluster.Options(name));
    ASSERT_OK(trainer.Step({{trainer.Add("w", {1}), {1}}}));
  }
  EXPECT_EQ(cluster.Inspect(0).jobs, 1);
  EXPECT_FAILS(Job::Open(cluster.Options("run")), kAlreadyExists, "at step 1");
  Trainer trainer(cluster.Options("run", Resume::kYes));
  EXPECT_OK(trainer->Close(/*remove=*/true));
  EXPECT_EQ(cluster.Inspect(0).jobs, 0);
  EXPECT_FAILS(trainer.Commit({}), kFailedPrecondition, "closed");
}

TEST_P(JobTest, AServerListedTwiceIsRefused) {
  const Cluster cluster(GetParam(), 1);
  JobOptions options = cluster.Options();
  options.servers.push_back(options.servers[0]);
  EXPECT_FAILS(Job::Open(options), kInvalidArgument, "the same server");
}

}  // namespace
}  // namespace farstep
