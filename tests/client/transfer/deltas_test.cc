// Delta pulls. The reference is the masters, rounded in double.

#include <gmock/gmock.h>

#include <atomic>
#include <random>

#include "client/cluster/bandwidth_estimator.h"
#include "client/cluster/server_client.h"
#include "farstep/v1/optimizer.pb.h"
#include "tests/client/cluster.h"
#include "tests/statuses.h"

namespace farstep {
namespace {

using Bits = std::vector<uint16_t>;
using std::chrono::milliseconds;

constexpr int64_t kSize = 2 * kChunkElements + 5000;
constexpr int64_t kDense = 2 * kSize;

class DeltasTest : public TransportTest {
 protected:
  DeltasTest() {
    std::normal_distribution<double> normal(0, 0.02);
    Values weights(kSize);
    for (double& weight : weights) weight = normal(random);
    trainer.Add("w", weights);
  }

  uint16_t* weights() { return static_cast<uint16_t*>(trainer.weight(0).data()); }

  // From now on the trainer is a new one, which has taken the job over.
  void TakeOver(JobOptions options) {
    options.resume = Resume::kYes;
    trainer = Trainer(std::move(options));
  }

  // With `sums`, the servers add two halves of the gradient.
  void Update(double lr = 1e-5, bool sums = false) {
    Values gradient(kSize);
    for (double& value : gradient) value = static_cast<double>(random() % 7) - 2;
    for (int i = 0; i < (sums ? 2 : 1); ++i) ASSERT_OK(trainer.Push(0, gradient, sums));
    ASSERT_OK(trainer.Commit({{0}}, {.groups = {{.lr = lr}}}));
  }

  // Returns the bytes that it took.
  int64_t Pull(uint16_t* to, std::optional<Region> region = {}, bool guard = false) {
    const int64_t before = trainer->traffic().pulled;
    EXPECT_OK(trainer->Pull({{{0, to, region}}}, guard).Wait());
    EXPECT_EQ(Wrong(to, region), 0);
    return trainer->traffic().pulled - before;
  }

  // The number that are not their rounded masters.
  int64_t Wrong(const uint16_t* held, std::optional<Region> region) {
    const Values masters = trainer.Read(State::kMaster, 0);
    const Region whole = region.value_or(Region{.run = kSize});
    int64_t wrong = 0;
    for (int64_t i = 0; i < whole.size(); ++i) {
      const double master = masters[whole.offset + i / whole.run * whole.stride + i % whole.run];
      wrong += held[i] == kernels::Encode(master, Dtype::kBf16) ? 0 : 1;
    }
    return wrong;
  }

  // Leaves the trainer with the present content version, and the servers knowing that it wants
  // deltas.
  void Begin() { ASSERT_EQ(Pull(weights()), kDense); }

  std::mt19937 random{1};
  Cluster cluster{GetParam(), 2};
  Trainer trainer{cluster.Options("run")};
};
FARSTEP_ON_EACH_TRANSPORT(DeltasTest);

TEST_P(DeltasTest, SmallStepsShrinkThePullAndWildOnesNeverGrowIt) {
  Begin();
  for (const bool sums : {false, true}) {
    Update(1e-5, sums);
    EXPECT_LT(Pull(weights(), {}, /*guard=*/sums), kDense / 6);
  }
  Update(10);
  EXPECT_LE(Pull(weights()), kDense);
}

TEST_P(DeltasTest, RareChangesTakeAFiftiethOfTheWeights) {
  Begin();
  Update(3e-7);
  EXPECT_LT(Pull(weights()), kDense / 50);
}

// Pulls as the release does, while `released` is set.
struct ReleasedWay final : Endpoint {
  absl::Status Invoke(const Call& call) override {
    const auto* pull = dynamic_cast<const v1::PullRequest*>(&call.request);
    if (pull == nullptr || !*released) return server->Invoke(call);
    v1::PullRequest request = *pull;
    for (v1::Piece& piece : *request.mutable_pieces()) piece.clear_sparse();
    return server->Invoke({.request = request,
                           .reply = call.reply,
                           .deliver = call.deliver,
                           .deadline = call.deadline,
                           .cancelled = call.cancelled});
  }
  int Lanes() const override { return 1; }

  std::shared_ptr<Endpoint> server;
  std::shared_ptr<std::atomic<bool>> released;
};

using BlockKindsTest = DeltasTest;
INSTANTIATE_TEST_SUITE_P(, BlockKindsTest, testing::Values(Wire::kInProcess));

TEST_P(BlockKindsTest, OnlyAPullThatAsksForSparseBlocksGetsThem) {
  const auto released = std::make_shared<std::atomic<bool>>(false);
  JobOptions options = cluster.Options("run");
  options.connect = [released, connect = options.connect](const std::string& address) {
    auto way = std::make_shared<ReleasedWay>();
    way->server = connect(address);
    way->released = released;
    return way;
  };
  Update();
  TakeOver(options);
  const auto bytes_of_step = [&] {
    Update(3e-7);
    return Pull(weights());
  };
  const auto bitmaps = testing::AllOf(testing::Gt(kDense / 16), testing::Lt(kDense / 12));
  bytes_of_step();
  EXPECT_LT(bytes_of_step(), kDense / 50);

  *released = true;
  EXPECT_EQ(bytes_of_step(), kDense) << "the slot has sparse blocks";
  EXPECT_THAT(bytes_of_step(), bitmaps);

  *released = false;
  EXPECT_THAT(bytes_of_step(), bitmaps) << "the pull before the update decides";
  EXPECT_LT(bytes_of_step(), kDense / 50);
}

TEST_P(DeltasTest, ADeltaWhoseReplyIsLostAppliesOnce) {
  Begin();
  Update();
  cluster.Inject(0, "Pull", Fault::kDropReply, 2);
  EXPECT_LT(Pull(weights()), kDense / 6);
  EXPECT_EQ(cluster.Fired(), 2);
}

TEST_P(DeltasTest, PullsOfTheSameWeightsSideBySideApplyADeltaOnce) {
  const Buffer buffer{0, weights(), Region{.run = 200'000}};
  Pull(weights(), buffer.region);
  for (const bool guard : {false, true}) {
    Update();
    const Transfer first = trainer->Pull({&buffer, 1}, guard);
    ASSERT_OK(trainer->Pull({&buffer, 1}, guard).Wait());
    ASSERT_OK(first.Wait());
    EXPECT_EQ(Wrong(weights(), buffer.region), 0);
  }
}

TEST_P(DeltasTest, AGradientThatTakesTheSlotFirstLeavesTheDenseForm) {
  Begin();
  Update();
  ASSERT_OK(trainer.Push(0, Values(kSize, 1)));
  EXPECT_EQ(Pull(weights()), kDense);
}

TEST_P(DeltasTest, WhoeverHoldsAnythingButThePreviousVersionGetsTheDenseForm) {
  Begin();
  Update();
  Bits elsewhere(kSize);
  EXPECT_EQ(Pull(elsewhere.data()), kDense) << "another buffer";
  Update();
  EXPECT_EQ(Pull(weights()), kDense) << "two versions behind";
  EXPECT_EQ(Pull(weights()), kDense) << "the same version";

  Update();
  weights()[kChunkElements + 9] ^= 1;
  EXPECT_GT(Pull(weights()), 2 * kChunkElements) << "an edit of the trainer's";

  std::vector<float> masters(kSize, 0.25F);
  ASSERT_OK(trainer->Write(State::kMaster, {{{0, masters.data()}}}).Wait());
  Update();
  EXPECT_EQ(Pull(weights()), kDense) << "masters that were written";
  Update();
  EXPECT_LT(Pull(weights()), kDense / 6);
}

TEST_P(DeltasTest, AShardThatIgnoresChunksGetsItsOwnBlocks) {
  const Region shard{.offset = 100'001, .run = 300'007};
  Bits held(shard.size());
  Pull(held.data(), shard);
  Update();
  EXPECT_LT(Pull(held.data(), shard), 2 * shard.size() / 6);
  Update();
  // The same bytes in the buffer, but of other weights.
  EXPECT_EQ(Pull(held.data(), Region{.offset = 100'002, .run = 300'007}), 2 * shard.size());

  const Region columns{.offset = 3, .run = 2000, .stride = 4000, .count = 60};
  for (int i = 0; i < 2; ++i) {
    Update();
    EXPECT_EQ(Pull(held.data(), columns), 2 * columns.size());
  }
}

TEST(BandwidthEstimatorTest, CountsOnlyTheTimeWhileAPushIsUnderWay) {
  client::BandwidthEstimator bandwidth;
  const Clock::time_point start;
  bandwidth.Begin(start);
  bandwidth.Begin(start + milliseconds(100));
  bandwidth.End(start + milliseconds(200), 2 << 20);
  bandwidth.End(start + milliseconds(250), 2 << 20);
  EXPECT_FALSE(bandwidth.BytesPerSecond());
  bandwidth.Begin(start + milliseconds(9000));
  bandwidth.End(start + milliseconds(9250), 4 << 20);
  EXPECT_DOUBLE_EQ(bandwidth.BytesPerSecond().value_or(0), 16 << 20);
}

struct Way final : Endpoint {
  absl::Status Invoke(const Call&) override { return absl::OkStatus(); }
  int Lanes() const override { return 1; }
  bool OverNetwork() const override { return network; }
  bool network = true;
};

TEST(BandwidthEstimatorTest, ALinkGetsALaneMoreForEachFrameThatItHoldsDuringARoundTrip) {
  client::ServerClient client("server:1", std::make_shared<Way>());
  client.bandwidth().Begin({});
  client.bandwidth().End(Clock::time_point(milliseconds(1000)), 1000 * kFrameBytes);
  EXPECT_EQ(client.LanesWanted(), 1);
  client.bandwidth().Answered(milliseconds(100));
  EXPECT_EQ(client.LanesWanted(), 16);
  client.bandwidth().Answered(std::chrono::microseconds(2500));
  client.bandwidth().Answered(milliseconds(50));
  EXPECT_EQ(client.LanesWanted(), 3);
}

TEST(BandwidthEstimatorTest, DeltasAreChosenOnlyForANetworkThatIsSlowerThanTheCoder) {
  const auto chosen = [](bool network, double times_the_coder) {
    auto way = std::make_shared<Way>();
    way->network = network;
    client::ServerClient client("server:1", way);
    EXPECT_FALSE(client.SlowerThanCoder());
    client.bandwidth().Begin({});
    const double seconds = (1 << 30) / (times_the_coder * client::CoderBytesPerSecond());
    client.bandwidth().End(Clock::time_point(Seconds(seconds)), 1 << 30);
    return client.SlowerThanCoder();
  };
  EXPECT_TRUE(chosen(true, 0.5));
  EXPECT_FALSE(chosen(true, 2));
  EXPECT_FALSE(chosen(false, 0.5));
}

}  // namespace
}  // namespace farstep
