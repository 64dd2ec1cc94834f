// Other update rules, smaller moments and the average, through the client. The kernels' own tests
// check the arithmetic. Here the oracle is one kernel call on each whole tensor, bit for bit.

#include <algorithm>
#include <cmath>
#include <thread>

#include "checkpoint/series.h"
#include "kernels/cpu/kernels.h"
#include "kernels/random_bits.h"
#include "tests/client/observed.h"
#include "tests/seeded.h"
#include "tests/server/spill/spilling.h"

namespace farstep {
namespace {

constexpr GroupOptions kEveryOption{
    .lr = 0.01, .momentum = 0.9, .dampening = 0.25, .lr_decay = 0.5, .average_decay = 0.75};

const StateLayout& LayoutOfSpec(const TensorSpec& spec) {
  return LayoutOf(static_cast<v1::Rule>(spec.rule), static_cast<v1::Moments>(spec.moments),
                  spec.average);
}

// Gradients whose sums are exact in bf16.
Values GradientAt(int64_t size, int64_t step) {
  Values gradient(size);
  for (int64_t at = 0; at < size; ++at) gradient[at] = (at * 7 + step * 5) % 23 - 11;
  return gradient;
}

// One tensor's state, with no chunks, slots or servers.
class WholeTensor {
 public:
  explicit WholeTensor(TensorSpec spec)
      : spec_(std::move(spec)), layout_(LayoutOfSpec(spec_)), size_(spec_.shape[0]) {
    for (const StateArray& array : layout_.arrays()) arrays_.emplace_back(array.Bytes(size_) / 4);
    std::ranges::fill(arrays_[0], 1);
  }

  void Step(double scale) {
    const Values gradient = GradientAt(size_, steps_);
    const std::vector<float> narrow(gradient.begin(), gradient.end());
    kernels::RuleSpans spans{.size = size_,
                             .gradient = narrow.data(),
                             .gradient_dtype = Dtype::kFp32,
                             .master = arrays_[0].data(),
                             .format = layout_.format(),
                             .weight_dtype = spec_.dtype};
    auto next = arrays_.begin() + 1;
    if (spec_.average) spans.average = (next++)->data();
    for (int i = 0; next != arrays_.end(); ++i) spans.moments[i] = (next++)->data();
    const GroupOptions& o = kEveryOption;
    ++steps_;
    kernels::Update({.rule = layout_.kernel(),
                     .lr = o.lr,
                     .weight_decay = o.weight_decay,
                     .grad_scale = scale,
                     .step = steps_,
                     .beta1 = o.beta1,
                     .beta2 = o.beta2,
                     .eps = o.eps,
                     .momentum = o.momentum,
                     .dampening = o.dampening,
                     .lr_decay = o.lr_decay,
                     .fresh = steps_ == 1,
                     .average_decay = o.average_decay,
                     .key = kernels::KeyOf(spec_.name)},
                    spans);
  }

  Values All() const {
    Values all;
    std::vector<float> values(size_);
    for (auto stored = arrays_.begin(); const StateArray& array : layout_.arrays()) {
      kernels::DecodeMoments((stored++)->data(), array.format, array.sign, 0, size_, values.data());
      all.insert(all.end(), values.begin(), values.end());
    }
    return all;
  }

  std::vector<uint32_t> Rounded(bool average) const {
    kernels::Array weights(spec_.dtype, size_);
    const bool started = average && spec_.average && steps_ > 0;
    kernels::Narrow(arrays_[started ? 1 : 0].data(), size_, spec_.dtype, weights.data());
    return weights.AllBits();
  }

 private:
  const TensorSpec spec_;
  const StateLayout& layout_;
  const int64_t size_;
  std::vector<std::vector<float>> arrays_;
  int64_t steps_ = 0;
};

// Each of the job's tensors takes a step on GradientAt, which is pushed so many times.
void StepAll(Trainer& trainer, int pushes = 1) {
  StepOptions options{.groups = {kEveryOption, kEveryOption}};
  options.groups[1].momentum = 0;
  std::vector<Update> updates;
  std::vector<Buffer> weights;
  for (const TensorSpec& spec : trainer->tensors()) {
    const auto id = static_cast<int>(updates.size());
    updates.push_back({id, spec.rule == Rule::kSgd ? 1 : 0});
    weights.push_back({id, trainer.weight(id).data()});
  }
  trainer->ExpectCommit(updates, options);
  for (const Update& update : updates) {
    const int id = update.tensor;
    const Values gradient =
        GradientAt(trainer.weight(id).size(), trainer->progress().tensor_steps[id]);
    for (int i = 0; i < pushes; ++i) ASSERT_OK(trainer.Push(id, gradient));
  }
  ASSERT_OK(trainer.Commit(updates, options));
  ASSERT_OK(trainer->Pull(weights, /*guard=*/true).Wait());
}

std::vector<uint32_t> PulledAverage(Trainer& trainer, int id) {
  const Buffer buffer{id, trainer.weight(id).data()};
  EXPECT_OK(trainer->PullAverage({&buffer, 1}, /*guard=*/true).Wait());
  std::vector<uint32_t> bits = trainer.weight(id).AllBits();
  EXPECT_OK(trainer->Pull({&buffer, 1}, /*guard=*/true).Wait());
  return bits;
}

class LayoutsTest : public server::SpillTest {
 protected:
  static Trainer With(JobOptions options, const std::vector<TensorSpec>& specs) {
    Trainer trainer(std::move(options));
    for (const TensorSpec& spec : specs) trainer.Add(spec);
    return trainer;
  }

  // Random steps, sums, moves, saves, loads and takeovers change no bit.
  void CompareRandomRun(JobOptions options, const std::vector<TensorSpec>& specs, int actions) {
    std::optional<Trainer> trainer = With(options, specs);
    std::vector<WholeTensor> expected(specs.begin(), specs.end());
    const std::vector<std::string> servers = options.servers;
    for (int i = 0; i < actions; ++i) {
      const int64_t choice = i < 4 ? i : random_.Between(0, 3);
      SCOPED_TRACE(fmt::format("action {} is {}", i, choice));
      if (choice == 0) {
        for (int id = 0; id < std::ssize(specs); ++id) {
          ASSERT_TRUE(PulledAverage(*trainer, id) == expected[id].Rounded(/*average=*/true)) << id;
        }
      } else if (choice == 1) {
        ASSERT_OK((*trainer)->Save(scratch / "saved", "").Wait());
        StepAll(*trainer);
        ASSERT_OK(trainer->Load(scratch / "saved"));
      } else if (choice == 2) {
        options.servers = options.servers.size() > 1 ? std::vector{servers.back()} : servers;
        ASSERT_OK((*trainer)->Move(options.servers));
      } else {
        options.resume = Resume::kYes;
        trainer.emplace(options);
      }
      const auto pushes = static_cast<int>(random_.Between(1, 2));
      StepAll(*trainer, pushes);
      Values all;
      for (int id = 0; id < std::ssize(specs); ++id) {
        expected[id].Step(pushes);
        ASSERT_TRUE(trainer->weight(id).AllBits() == expected[id].Rounded(/*average=*/false)) << id;
        std::ranges::copy(expected[id].All(), std::back_inserter(all));
      }
      // Not always, since a read makes early weights write their state.
      const bool read = i % 3 == 0 || i == actions - 1;
      ASSERT_TRUE(!read || trainer->ReadAll() == all);
    }
  }

  // Of random sizes, with halves that end within a block of int8 moments.
  std::vector<TensorSpec> EveryLayout() {
    std::vector<TensorSpec> specs;
    for (const Rule rule : {Rule::kAdam, Rule::kAmsgrad, Rule::kSgd, Rule::kMomentumSgd,
                            Rule::kLion, Rule::kAdagrad}) {
      for (const Moments moments : {Moments::kFp32, Moments::kBf16, Moments::kInt8}) {
        if (rule == Rule::kAmsgrad && moments == Moments::kInt8) continue;
        for (const bool average : {false, true}) {
          specs.push_back({std::to_string(specs.size()),
                           {random_.Between(1, 6000)},
                           static_cast<Dtype>(random_.Between(1, 3)),
                           rule,
                           moments,
                           average});
        }
      }
    }
    return specs;
  }

  Seeded random_;
  // The largest chunk is larger than a frame.
  const std::vector<TensorSpec> large_ = {
      {"int8", {kChunkElements + 777}, Dtype::kBf16, Rule::kAdam, Moments::kInt8, true},
      {"largest", {kChunkElements + 1}, Dtype::kFp16, Rule::kAmsgrad, Moments::kFp32, true}};
};

TEST_F(LayoutsTest, EveryLayoutHasTheKernelsBitsWithAndWithoutEarlyWeights) {
  for (const bool early : {false, true}) {
    const Cluster cluster(Wire::kInProcess, 2, 256 << 20, early ? scratch.path() : "");
    JobOptions options = cluster.Options("run");
    options.early_weights = early;
    CompareRandomRun(options, EveryLayout(), 10);
  }
}

TEST_F(LayoutsTest, SpilledChunksHaveThemTooAndGetLargerBuffersBesideAJobThatTrains) {
  const int64_t memory = 2 * kSpillBufferBytes + 2 * kMaxChunkBytes + 4 * server::kMiB;
  const Cluster cluster(Wire::kInProcess, {Spilling(memory), Spilling(memory)});
  Trainer neighbour(cluster.Options());
  for (const char* name : {"a", "b"}) neighbour.Add(name, Values(5 * kChunkElements / 2, 1));
  {
    const std::jthread training([&] { neighbour.Train(10); });
    CompareRandomRun(cluster.Options("run"), large_, 5);
  }
  EXPECT_GT(disk(1).read(), kMaxChunkBytes);
  const Cluster roomy(Wire::kInProcess, 1);
  Trainer reference(roomy.Options());
  for (const char* name : {"a", "b"}) reference.Add(name, Values(5 * kChunkElements / 2, 1));
  reference.Train(10);
  EXPECT_TRUE(neighbour.ReadAll() == reference.ReadAll());
}

class LayoutsOnWiresTest : public LayoutsTest, public testing::WithParamInterface<Wire> {};
FARSTEP_ON_EACH_TRANSPORT(LayoutsOnWiresTest);

TEST_P(LayoutsOnWiresTest, AChunkThatIsLargerThanAFrameIsSavedLoadedAndMoved) {
  const Cluster cluster(GetParam(), 2);
  CompareRandomRun(cluster.Options("run"), large_, 3);
}

TEST_F(LayoutsTest, TheAverageStartsFromTheMastersBeforeTheFirstStepAndIgnoresASkippedOne) {
  const Cluster cluster(Wire::kInProcess, 1);
  Trainer trainer = With(cluster.Options(), {{"w", {2}, Dtype::kFp32, Rule::kSgd, {}, true}});
  EXPECT_EQ(trainer.Read(State::kAverage, 0), (Values{1, 1}));
  const StepOptions options{.groups = {{.lr = 1, .weight_decay = 0, .average_decay = 0.75}}};
  EXPECT_TRUE(trainer.Step({{0, {INFINITY, 0}}}, options)->skipped);
  trainer.weight(0).Set(1, 9);
  ASSERT_OK(trainer.Step({{0, {4, 8}}}, options));
  EXPECT_EQ(trainer.Read(State::kAverage, 0), (Values{0, 7}));
  EXPECT_TRUE(trainer.Step({{0, {INFINITY, 0}}}, options)->skipped);
  EXPECT_EQ(trainer.Read(State::kAverage, 0), (Values{0, 7}));
  EXPECT_EQ(trainer.Read(State::kMaster, 0), (Values{-3, 1}));
}

TEST_F(LayoutsTest, TheAverageOfATensorThatSitsStepsOutGoesOnTowardsItsMasters) {
  for (const bool spilled : {false, true}) {
    const Cluster cluster(Wire::kInProcess,
                          {Spilling(spilled ? server::kNoPage - server::kMiB : 64 * server::kMiB)});
    JobOptions options = cluster.Options();
    options.early_weights = !spilled;
    Trainer trainer = With(options, {{"w", {kChunkElements}, Dtype::kBf16, Rule::kSgd, {}, true},
                                     {"other", {1}, Dtype::kBf16, Rule::kSgd, {}, true}});
    ASSERT_EQ(cluster.Inspect(0).spilled > 0, spilled);
    const StepOptions step{.groups = {{.lr = 1, .weight_decay = 0, .average_decay = 0.5}}};
    ASSERT_OK(trainer.Step({{0, Values(kChunkElements, 16)}}, step));
    // A save defers the first of them.
    const Transfer save = trainer->Save(scratch / "saved", "");
    for (int i = 0; i < 2; ++i) ASSERT_OK(trainer.Step({{1, {0}}}, step));
    EXPECT_TRUE(trainer.Step({{1, {INFINITY}}}, step)->skipped);
    EXPECT_TRUE(trainer.Read(State::kAverage, 0) == Values(kChunkElements, -13));
    EXPECT_TRUE(trainer.Read(State::kMaster, 0) == Values(kChunkElements, -15));
    ASSERT_OK(save.Wait());
    ASSERT_OK(trainer.Load(scratch / "saved"));
    EXPECT_TRUE(trainer.Read(State::kAverage, 0) == Values(kChunkElements, -7));
  }
}

TEST_F(LayoutsTest, AnEditOfAPulledAverageNeverReachesTheMasters) {
  const Cluster cluster(Wire::kInProcess, 1);
  Trainer trainer = With(cluster.Options(), {{"w", {3}, Dtype::kFp32, Rule::kLion, {}, true}});
  StepAll(trainer);
  const Values before = trainer.ReadAll();
  const Buffer buffer{0, trainer.weight(0).data()};
  ASSERT_OK(trainer->PullAverage({&buffer, 1}, /*guard=*/true).Wait());
  ASSERT_OK(trainer->AdoptEdits({&buffer, 1}).Wait());
  trainer.weight(0).Set(0, 5);
  EXPECT_FAILS(trainer->AdoptEdits({&buffer, 1}).Wait(), kFailedPrecondition, "held its average");
  EXPECT_EQ(trainer.ReadAll(), before);
}

TEST_F(LayoutsTest, SmallMomentsAreWrittenAndReadByRegion) {
  const Cluster cluster(Wire::kInProcess, 1);
  for (const Moments moments : {Moments::kBf16, Moments::kInt8}) {
    Trainer trainer = With(cluster.Options(), {{"w", {1001}, Dtype::kBf16, Rule::kLion, moments}});
    Values expected(1001);
    for (const Region region : {Region{250, 9, 100, 8}, Region{.offset = 990, .run = 11}}) {
      // Powers of two from a narrow range, which every format holds exactly.
      std::vector<float> values(region.size());
      for (int64_t i = 0; i < region.size(); ++i) {
        values[i] = std::ldexp(i % 2 == 0 ? 1.0F : -1.0F, static_cast<int>(i % 5));
        expected[region.offset + i / region.run * region.stride + i % region.run] = values[i];
      }
      const Buffer from{0, values.data(), region};
      ASSERT_OK(trainer->Write(State::kExpAvg, {&from, 1}).Wait());
      std::vector<float> read(region.size());
      const Buffer to{0, read.data(), region};
      ASSERT_OK(trainer->Read(State::kExpAvg, {&to, 1}).Wait());
      EXPECT_EQ(read, values);
    }
    EXPECT_EQ(trainer.Read(State::kExpAvg, 0), expected);
  }
}

TEST_F(LayoutsTest, ALoadConvertsMomentsAndStartsOrDropsTheAverage) {
  for (const bool shared : {false, true}) {
    const Cluster cluster(Wire::kInProcess, 2, 256 << 20, shared ? scratch.path() : "");
    const auto with = [&](Moments moments, bool average) {
      return With(cluster.Options(), {{"a", {777}, Dtype::kBf16, Rule::kAdam, moments, average},
                                      {"b", {5}, Dtype::kBf16}});
    };
    Trainer exact = with(Moments::kFp32, false);
    for (int i = 0; i < 3; ++i) StepAll(exact);
    ASSERT_OK(exact->Save(scratch / "exact", "").Wait());
    EXPECT_EQ(checkpoint::OpenCheckpoint(scratch / "exact")->manifest.format(), 1);

    for (const auto& [moments, error] :
         {std::pair(Moments::kBf16, 0x1p-8), {Moments::kInt8, 0x1p-4}}) {
      Trainer small = with(moments, true);
      ASSERT_OK(small.Load(scratch / "exact"));
      EXPECT_EQ(small.Read(State::kAverage, 0), exact.Read(State::kMaster, 0));
      for (const State state : {State::kExpAvg, State::kExpAvgSq}) {
        EXPECT_TRUE(Near(small.Read(state, 0), exact.Read(state, 0), error, 1e-6));
        EXPECT_EQ(small.Read(state, 1), exact.Read(state, 1));
      }
      StepAll(small);
      ASSERT_OK(small->Save(scratch / "small", "").Wait());
      EXPECT_EQ(checkpoint::OpenCheckpoint(scratch / "small")->manifest.format(), 2);
      Trainer wide = with(Moments::kFp32, false);
      ASSERT_OK(wide.Load(scratch / "small"));
      for (const State state : {State::kMaster, State::kExpAvg, State::kExpAvgSq}) {
        EXPECT_EQ(wide.Read(state, 0), small.Read(state, 0));
      }
    }
  }
}

TEST_F(LayoutsTest, ACheckpointOfAnotherRuleIsRefusedByNameAndChangesNothing) {
  const Cluster cluster(Wire::kInProcess, 1);
  Trainer lion = With(cluster.Options(), {{"w", {9}, Dtype::kBf16, Rule::kLion}});
  ASSERT_OK(lion->Save(scratch / "lion", "").Wait());
  // Its state is as large.
  Trainer adagrad = With(cluster.Options(), {{"w", {9}, Dtype::kBf16, Rule::kAdagrad}});
  StepAll(adagrad);
  const Values before = adagrad.ReadAll();
  EXPECT_FAILS(adagrad.Load(scratch / "lion"), kInvalidArgument,
               "the update rule adagrad in the job, but lion in");
  EXPECT_EQ(adagrad.ReadAll(), before);
  StepAll(adagrad);
}

TEST_F(LayoutsTest, WhatMakesNoSenseIsRefused) {
  const Cluster cluster(Wire::kInProcess, 1);
  Trainer trainer = With(cluster.Options(), {{"w", {1}, Dtype::kBf16, Rule::kSgd}});
  const auto add = [&](const TensorSpec& spec) { return trainer->Add({spec}).status(); };
  EXPECT_FAILS(add({"a", {1}, Dtype::kBf16, Rule::kAmsgrad, Moments::kInt8}), kInvalidArgument,
               "amsgrad cannot have int8 moments, because");
  EXPECT_FAILS(add({"a", {1}, Dtype::kBf16, Rule::kAdam, static_cast<Moments>(3)}),
               kInvalidArgument, "moments of format 3");
  EXPECT_FAILS(add({"~unsaved/a", {1}, Dtype::kBf16, Rule::kRawBytes, {}, true}), kInvalidArgument,
               "no average");
  EXPECT_FAILS(add({"w", {1}, Dtype::kBf16, Rule::kSgd, {}, true}), kInvalidArgument,
               "(sgd, average) on rank 0, but bf16[1] (sgd) in the job; to change");
  float value = 0;
  const Buffer buffer{0, &value};
  EXPECT_FAILS(trainer->Read(State::kAverage, {&buffer, 1}).Wait(), kInvalidArgument,
               "no FIELD_AVERAGE");
  EXPECT_FAILS(trainer.Step({{0, {1}}}, {.groups = {{.momentum = 0.9}}}), kInvalidArgument,
               "keeps no momentum");
  EXPECT_EQ(trainer.Read(State::kMaster, 0), Values{1});
}

TEST_F(LayoutsTest, AnOlderServerIsRefusedByNameBeforeItHoldsAnything) {
  const Cluster cluster(Wire::kInProcess, 1);
  Trainer trainer(Observed::Through(cluster.Options(), [](const Call& call) {
    auto* described = google::protobuf::DynamicCastToGenerated<v1::DescribeReply>(&call.reply);
    if (described == nullptr) return;
    described->clear_rules();
    described->clear_moments();
    described->clear_averages();
  }));
  const auto add = [&](Rule rule, Moments moments, bool average) {
    return trainer->Add({{"w", {9}, Dtype::kBf16, rule, moments, average}}).status();
  };
  EXPECT_FAILS(add(Rule::kLion, {}, false), kInvalidArgument, "lacks the update rule lion");
  EXPECT_FAILS(add({}, Moments::kBf16, false), kInvalidArgument, "lacks bf16 moments");
  EXPECT_FAILS(add({}, {}, true), kInvalidArgument, "lacks the moving average");
  EXPECT_EQ(cluster.Inspect(0).parameters, 0);
  EXPECT_OK(add({}, {}, false));
}

TEST_F(LayoutsTest, AServerHoldsOnlyTheArraysThatTheRuleNeeds) {
  for (const auto& [rule, moments, average, bytes] :
       {std::tuple(Rule::kAdam, Moments::kBf16, false, 10.0),
        {Rule::kAdam, Moments::kInt8, false, 8.25},
        {Rule::kAdam, Moments::kFp32, true, 18},
        {Rule::kAmsgrad, Moments::kFp32, false, 18},
        {Rule::kSgd, Moments::kFp32, false, 6},
        {Rule::kMomentumSgd, Moments::kFp32, false, 10},
        {Rule::kLion, Moments::kInt8, false, 7.125},
        {Rule::kAdagrad, Moments::kFp32, false, 10}}) {
    constexpr int64_t kSize = 64 * kChunkElements;
    const Cluster cluster(Wire::kInProcess, 1, 1 << 30);
    Trainer trainer(cluster.Options());
    ASSERT_OK(trainer->Add({{"w", {kSize}, Dtype::kBf16, rule, moments, average}}));
    EXPECT_NEAR(static_cast<double>(cluster.Inspect(0).memory) / kSize, bytes, 0.13);
  }
}

}  // namespace
}  // namespace farstep
