// The layout of raw bytes, beside Adam's, in everything that places, spills, copies or saves state.

#include "tests/seeded.h"
#include "tests/server/spill/spilling.h"

namespace farstep::server {
namespace {

using Words = std::vector<uint32_t>;

constexpr int64_t kRawWords = 7 * kChunkElements + 5;

TensorSpec RawSpec(const std::string& name = "~unsaved/raw", int64_t words = kRawWords) {
  return {name, {words}, Dtype::kFp32, Rule::kRawBytes};
}

// A server from before Describe listed rules.
class ServerWithoutRules final : public Endpoint {
 public:
  explicit ServerWithoutRules(std::shared_ptr<Endpoint> server) : server_(std::move(server)) {}

  int Lanes() const override { return server_->Lanes(); }
  absl::Status Invoke(const Call& call) override {
    absl::Status status = server_->Invoke(call);
    if (call.reply.GetDescriptor() == v1::DescribeReply::descriptor()) {
      static_cast<v1::DescribeReply&>(call.reply).clear_rules();
    }
    return status;
  }

 private:
  const std::shared_ptr<Endpoint> server_;
};

class RawBytesTest : public SpillTest {
 protected:
  // Adds a tensor of random bits, and returns its id.
  int AddRaw(Trainer& trainer, const TensorSpec& spec = RawSpec()) {
    const int id = trainer->Add({spec}).value()[0];
    Words& words = written_[id] = Words(spec.shape[0]);
    for (uint32_t& word : words) word = random_.Between(0, 65535) << 16 | random_.Between(0, 65535);
    const Buffer buffer{id, words.data()};
    EXPECT_OK(trainer->Write(State::kMaster, {&buffer, 1}).Wait());
    return id;
  }

  void ExpectIntact(Trainer& trainer) const {
    for (const auto& [id, written] : written_) {
      Words words(written.size());
      const Buffer buffer{id, words.data()};
      ASSERT_OK(trainer->Read(State::kMaster, {&buffer, 1}).Wait());
      EXPECT_TRUE(words == written) << "tensor " << id;
    }
  }

  // The job is on the first `servers`, and the cluster's last one is too old for raw bytes.
  static JobOptions WithAnOldServer(const Cluster& cluster, int servers) {
    JobOptions options = cluster.Options();
    options.connect = [connect = options.connect, old = options.servers.back()](
                          const std::string& address) -> std::shared_ptr<Endpoint> {
      if (address != old) return connect(address);
      return std::make_shared<ServerWithoutRules>(connect(address));
    };
    options.servers.resize(servers);
    return options;
  }

 private:
  Seeded random_;
  std::map<int, Words> written_;
};

TEST_F(RawBytesTest, TheyCostTheirOwnSizeAndAreNoParameters) {
  const Cluster cluster(Wire::kInProcess, 1, /*memory=*/8 * kMiB);
  Trainer trainer(cluster.Options());
  AddRaw(trainer);
  EXPECT_NEAR(cluster.Inspect(0).memory, 4 * kRawWords, 16384);
  EXPECT_EQ(cluster.Inspect(0).parameters, 0);
  EXPECT_EQ(trainer->tensors()[0].rule, Rule::kRawBytes);
  ExpectIntact(trainer);
}

TEST_F(RawBytesTest, TheySpillWithNoMemoryForSlots) {
  const Cluster cluster(Wire::kInProcess, {Spilling(2 * kSpillBufferBytes + kMiB / 2)});
  Trainer trainer(cluster.Options());
  AddRaw(trainer);
  EXPECT_EQ(cluster.Inspect(0).spilled, 7 * kMiB);
  ExpectIntact(trainer);
}

TEST_F(RawBytesTest, TheyMoveWithTrainedTensorsInMemoryAndOnDisk) {
  const Cluster cluster(Wire::kInProcess, {ServerOptions{.memory = 32 * kMiB, .threads = 1},
                                           Spilling(kOnePage), Spilling(32 * kMiB)});
  const std::vector<std::string> all = cluster.Options().servers;
  JobOptions options = cluster.Options();
  options.servers = {all[0]};
  Trainer trainer(options);
  AddRaw(trainer);
  trainer.AddModel();
  AddRaw(trainer, RawSpec("~unsaved/late", 3));
  int steps = 0;
  for (const std::vector<std::string>& next : std::vector<std::vector<std::string>>{
           {all[0], all[2]}, {all[1]}, all, {all[2], all[0]}, {all[0]}}) {
    trainer.Train(1);
    ++steps;
    ASSERT_OK(trainer->Move(next));
    ExpectIntact(trainer);
    if (next == std::vector{all[1]}) {
      EXPECT_GT(cluster.Inspect(1).spilled, kState);
    }
  }
  EXPECT_EQ(trainer.ReadAll(), Undisturbed(steps));
}

TEST_F(RawBytesTest, ASaveLeavesThemOutAndALoadLeavesThemAlone) {
  const Cluster cluster(Wire::kInProcess, {Spilling(kOnePage), Spilling(32 * kMiB)});
  Trainer trainer(cluster.Options());
  AddRaw(trainer);
  trainer.AddModel();
  trainer.Train(1);
  ASSERT_OK(trainer->Save(scratch / "saved", "").Wait());
  EXPECT_EQ(trainer->ListSaved(scratch / "saved").value().size(), 3);
  trainer.Train(1);
  ASSERT_OK(trainer->Load(scratch / "saved"));
  ExpectIntact(trainer);
  EXPECT_EQ(trainer.ReadAll(), Undisturbed(1));
}

TEST_F(RawBytesTest, TheyHaveNoGradientWeightOrMoments) {
  const Cluster cluster(Wire::kInProcess, 1);
  Trainer trainer(cluster.Options());
  float value = 0;
  const Buffer buffer{AddRaw(trainer, RawSpec("~unsaved/raw", 1)), &value};
  EXPECT_FAILS(trainer->Pull({&buffer, 1}, /*guard=*/false).Wait(), kInvalidArgument,
               "'~unsaved/raw' has the rule raw_bytes, and so no FIELD_WEIGHT");
  EXPECT_FAILS(trainer->Read(State::kExpAvg, {&buffer, 1}).Wait(), kInvalidArgument,
               "no FIELD_EXP_AVG");
  EXPECT_FAILS(trainer.Commit({{buffer.tensor}}), kFailedPrecondition, "gradient");
  EXPECT_FAILS(trainer->Push({&buffer, 1}, /*sum=*/false).Wait(), kInvalidArgument,
               "no FIELD_GRADIENT");
  trainer->Abort("the push was refused");
  ExpectIntact(trainer);
}

TEST_F(RawBytesTest, ANameKeepsItsRuleAndMustKeepThemOutOfCheckpoints) {
  const Cluster cluster(Wire::kInProcess, 1);
  Trainer trainer(cluster.Options());
  EXPECT_FAILS(trainer->Add({RawSpec("saved")}), kInvalidArgument, "with '~unsaved/'");
  ASSERT_OK(trainer->Add({{"~unsaved/raw", {2}, Dtype::kFp32}}));
  EXPECT_FAILS(trainer->Add({RawSpec("~unsaved/raw", 2)}), kInvalidArgument,
               "is fp32[2] (raw_bytes) on rank 0, but fp32[2] in the job");
}

TEST_F(RawBytesTest, AnOlderServerIsRefusedBeforeAnythingIsRegistered) {
  const Cluster cluster(Wire::kInProcess, 2);
  Trainer trainer(WithAnOldServer(cluster, 2));
  EXPECT_FAILS(trainer->Add({{"trained", {5}}, RawSpec()}), kInvalidArgument,
               "server server1:1 cannot hold tensor '~unsaved/raw'");
  EXPECT_EQ(cluster.Inspect(0).memory + cluster.Inspect(1).memory, 0);
  trainer.AddModel();
  trainer.Train(1);
  EXPECT_EQ(trainer.ReadAll(), Undisturbed(1));
}

TEST_F(RawBytesTest, AJobDoesNotMoveToAnOlderServer) {
  const Cluster cluster(Wire::kInProcess, 2);
  Trainer trainer(WithAnOldServer(cluster, 1));
  AddRaw(trainer);
  EXPECT_FAILS(trainer->Move(cluster.Options().servers), kInvalidArgument,
               "lacks the update rule raw_bytes");
  EXPECT_EQ(cluster.Inspect(1).jobs, 0);
  ExpectIntact(trainer);
}

}  // namespace
}  // namespace farstep::server
